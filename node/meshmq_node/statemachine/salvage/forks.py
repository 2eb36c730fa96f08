"""Notes what a new generation goes on with by itself, so that salvage does not repeat it."""

from msgspec.structs import replace

from meshmq.errors import outcome_unknown
from meshmq.wire import Outcome
from meshmq_mesh.generations import Fork
from meshmq_node.statemachine.commands import ProducerSequence
from meshmq_node.statemachine.producers import IDLE_MS_MAX
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.state import State

MAY_BE_SALVAGED = outcome_unknown(
    "The site could not take this message when it was sent again, but an earlier generation of the "
    "site may hold it"
)


def record_fork(state: State, ended: str, fork: Fork, *, is_in_doubt: bool) -> None:
    """Call as a generation begins from the log of the incarnation `ended`."""
    ledger = state.salvage
    rule_inputs: dict[str, dict[str, int]] = {}
    for tenant in state.tenants.values():
        for name, rule in tenant.rule_table.rules.items():
            queue = tenant.queues.get(rule.queue or QueueKind.RULE.queue_name(name))
            if queue is not None and queue.backlog.count:
                rule_inputs.setdefault(tenant.name, {})[name] = queue.arrived_end
    known = replace(ledger.of(ended), forked_ms=state.now_ms, rule_inputs=rule_inputs)
    ledger.put(
        ended, replace(known, is_whole=not is_in_doubt, forked_clock_ms=state.producers.clock_ms)
    )
    if not is_in_doubt:  # A later leader of the old voters may have logged the same batches again.
        for node, boot in state.boots.items():
            ledger.record_boot(node, boot.number, boot.next_batch)
    # The old site may have replaced these entries, and stored the clients' resends in later ones.
    for client, each in state.producers.by_id.items():
        uncertain = [outcome for outcome in each.unseen if outcome.index > fork.committed]
        ledger.record_resends(*client, uncertain)
        if fork.last > fork.committed:  # A refusal does not say which entry it is from.
            each.unseen = doubt_refusals(each.unseen)


def note_publish(
    state: State,
    tenant: str,
    numbers: ProducerSequence,
    recalled: list[Outcome],
    outcomes: list[Outcome],
) -> list[Outcome]:
    """Record what an old log may hold too, and return the outcomes that the client may be given.

    An old region may go on for a while after the fork, and be sent again what came here first.
    """
    latest = state.generations[-1]
    ended = state.salvage.of(latest.incarnations[-2])
    began_ms = max(latest.started_ms, ended.forked_ms)
    is_early = numbers.since_ms <= began_ms + IDLE_MS_MAX
    if is_early or is_recent(state) or not numbers.is_first:
        state.salvage.record_resends(tenant, numbers.producer, recalled + outcomes)
    if not is_early or (numbers.is_first and numbers.since_ms > began_ms):
        return outcomes
    return doubt_refusals(outcomes)


def is_recent(state: State) -> bool:
    """Whether clients may still resend what they sent before the fork, whatever the clocks say."""
    if not state.generations:
        return False
    ended = state.salvage.of(state.generations[-1].incarnations[-2])
    return state.producers.clock_ms <= ended.forked_clock_ms + IDLE_MS_MAX


def doubt_refusals(outcomes: list[Outcome]) -> list[Outcome]:
    """A refusal says that a message is stored nowhere, but salvage may yet bring these."""
    return [
        each if each.problem is None else Outcome(each.sequence, each.count, MAY_BE_SALVAGED)
        for each in outcomes
    ]


def is_heir(state: State, node: str) -> bool:
    """A promoted node sends the new leader the batches that the old one left unanswered."""
    return any(node in each.heirs for each in state.generations)


def heirs_batches(state: State) -> list[tuple[str, int, int]]:
    """Return promoted nodes' boots, each with the number of its batches that were applied."""
    running = [
        (node, boot.number, boot.next_batch)
        for node, boot in state.boots.items()
        if is_heir(state, node)
    ]
    return [(*boot, count) for boot, count in state.salvage.heirs_boots.items()] + running
