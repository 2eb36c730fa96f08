"""Handles an entry that raises when applied: describes it, and skips its commands on request."""

import traceback
from collections.abc import Iterable
from pathlib import PurePath

from msgspec.structs import replace

from meshmq.envelope import topic_of
from meshmq.errors import Problem, quoted
from meshmq.wire import Outcome
from meshmq_node.base.context import Halt
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.apply import (
    dead_letter_exchanges,
    import_commands,
    replay_commands,
    timer_postponement,
)
from meshmq_node.statemachine.commands import Batch, Command
from meshmq_node.statemachine.mqtt.commands import SendCopies
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.rules.commands import Claim, Report
from meshmq_node.statemachine.state import Boot, State

Skips = dict[tuple[int, int], frozenset[int]]  # Commands' slots, by their entry's index and term.

TIMERS = -1  # In place of a slot: the timers that fall due in the entry.

SKIPPED = Problem(
    "entry-skipped",
    f"The site could not apply this, and its operator has skipped it. {problems.NOWHERE}",
    "Sending the same again may stop the site again. Tell its operator.",
)

_NAMED_MAX = 10
_ACTION = "skip entry {}: "
_NAMING_FIELDS = "tenant", "site", "queue", "name", "user", "client_id"


class EntryFailed(Halt):
    """`slot` is the command's place in its batch, or None if it failed after the last of them."""

    def __init__(self, index: int, batch: Batch, slot: int | None, error: Exception) -> None:
        self.index, self.slot = index, slot
        kinds = ", ".join(dict.fromkeys(type(each).__name__ for each in batch.commands))
        step = f"what follows its commands ({kinds})"
        if slot is not None:
            step = f"its command {describe(batch.commands[slot])}"
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{PurePath(frame.filename).name}:{frame.lineno}"
        self.cause = (
            f"Log entry {index} cannot be applied: {step} raised {error!r:.300} at {where}."
        )
        super().__init__(
            f"{self.cause} Nothing was lost. Run a release that can apply it, or start every node "
            f"with --skip-entry {index}."
        )


def describe(command: Command) -> str:
    """Describe a command, with no body and no secret, in the same words on every node."""
    facts = [
        f"{name} {quoted(value)}"
        for name in _NAMING_FIELDS
        if isinstance(value := getattr(command, name, None), str) and value
    ]
    if isinstance(command, commands.WithMessages) and any(command.envelopes[:1]):
        topic = topic_of(command.envelopes[0]).decode(errors="replace")
        facts += f"messages {len(command.envelopes)}", f"first topic {quoted(topic)}"
    return type(command).__name__ + (f" ({', '.join(facts)})" if facts else "")


def skip(state: State, boot: Boot, command: Command, arrival: Run | None, index: int) -> Problem:
    """Record the skip, and keep whoever would send the command again from doing so."""
    _record(state, index, describe(command))
    match command:
        case commands.Import() if arrival is not None:
            import_commands.keep_as_dead(state, command, arrival)
        case commands.Publish() if command.source is not None:
            _disable_rule(state, boot, command.source.claim)
        case commands.Publish() if command.dead_letters is not None:
            dead_letter_exchanges.keep_all(state, command, command.dead_letters)
        case commands.Publish():
            _refuse_publish(state, command)
        case Report():
            _disable_rule(state, boot, command.claim)
        case commands.Replayed() | commands.ReplayScanned():
            if queue := state.find_queue(command.tenant, command.queue, command.queue_id):
                replay_commands.fail(state, queue, "The site could not apply it, and skipped it.")
        case commands.Withhold() | commands.Reclaim() if command.site in state.sites:
            if (outbox := state.sites[command.site].outboxes.get(command.tenant)) is not None:
                outbox.review, outbox.forgotten_end = None, 0
        case SendCopies() if command.site in state.sites:
            state.sites[command.site].owed.pop(command.tenant, None)
    return SKIPPED


def skip_timers(state: State, index: int) -> None:
    names = timer_postponement.postpone_timers(state)
    listed = ", ".join(names[:_NAMED_MAX]) + ", ..." * (len(names) > _NAMED_MAX)
    _record(state, index, f"timers, which are put off for a day ({listed})")


def _record(state: State, index: int, skipped: str) -> None:
    state.raise_version(2)  # Version 1 cannot store the list of skipped entries.
    if index not in state.skipped:
        state.skipped.append(index)
    action = _ACTION.format(index) + skipped
    state.audit.extend([AuditEntry(state.now_ms, "", "change", "", "", "", action, "done")])


def descriptions(state: State, indexes: Iterable[int]) -> list[str]:
    """What was skipped of these entries, as the audit log has it."""
    starts = tuple(map(_ACTION.format, indexes))
    actions = (each.action for each in state.audit.entries() if not each.node)
    return [action for action in actions if action.startswith(starts)]


def _disable_rule(state: State, boot: Boot, claim: Claim) -> None:
    if (consumer := boot.consumers.get(claim.consumer)) is not None:
        rules = state.tenants[consumer.queue.tenant].rule_table.rules
        if claim.rule in rules:
            rules[claim.rule] = replace(rules[claim.rule], enabled=False)
            state.rule_changes += 1


def _refuse_publish(state: State, command: commands.Publish) -> None:
    if command.sender is not None and command.sender.will:
        key = command.tenant, command.client_id
        if key in state.due_wills and state.due_wills[key].generation == command.sender.will:
            del state.due_wills[key]
    elif (numbers := command.numbering) is not None:
        count = command.sequence_count
        producer = state.producers.admit(command.tenant, numbers, count, state.now_ms)
        start, end = producer.next_sequence, numbers.sequence + count
        if numbers.sequence <= start < end:
            producer.record([Outcome(start, end - start, SKIPPED)])
