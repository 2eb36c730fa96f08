"""Applies the commands of rules."""

from meshmq.errors import Problem
from meshmq_node.statemachine import problems as common
from meshmq_node.statemachine.apply import (
    consumer_commands,
    exclusions,
    message_lifecycle,
    publish_commands,
    queue_commands,
)
from meshmq_node.statemachine.commands import Publish
from meshmq_node.statemachine.declared.problems import queue_locked
from meshmq_node.statemachine.effects import Published, Result
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Consumer, Queue
from meshmq_node.statemachine.rules import commands, problems, seen_topics
from meshmq_node.statemachine.rules.commands import (
    EVENT_FILTERED,
    PAYLOAD_FILTERED,
    SENT,
    Claim,
    RuleInput,
)
from meshmq_node.statemachine.rules.parts import PARTS_MAX, Rule
from meshmq_node.statemachine.rules.rule_table import Progress, behaviour_of
from meshmq_node.statemachine.semp_notes import OVERTAKEN
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.statemachine.sites import remote_queues
from meshmq_node.statemachine.state import Boot, State
from meshmq_node.statemachine.tenant import Tenant

SET_ASIDE_MS = 3_600_000


def run(state: State, boot: Boot, command: commands.Base) -> Result:
    match command:
        case commands.Report():
            return _report(state, boot, command)
        case commands.Sighted() if tenant := state.tenants.get(command.tenant):
            seen_topics.record(tenant.rule_table.seen, command.counts, state.now_ms)
        case commands.PutPart() | commands.DeletePart():
            if (tenant := state.tenants.get(command.tenant)) is None:
                return common.tenant_not_found(command.tenant)
            state.rule_changes += 1
            if isinstance(command, commands.PutPart):
                return _put(state, tenant, command)
            return _delete(state, tenant, command)
    return None


def _put(state: State, tenant: Tenant, command: commands.PutPart) -> Problem | None:
    name, part = command.name, command.part
    parts = tenant.rule_table.parts[part.KIND]
    if command.based_on not in (None, parts.get(name)):
        return OVERTAKEN
    if name not in parts and len(parts) >= PARTS_MAX:
        return common.too_many(f"{part.KIND.replace('-', ' ')}s in a tenant", PARTS_MAX)
    if isinstance(part, Rule):
        problem = _missing(tenant, part) or busy(state, command)
        if problem := problem or _provide_queue(state, tenant, name, part):
            return problem
        progress = tenant.rule_table.progress.setdefault(name, Progress())
        if state.version == 1:
            progress.is_held_up = False
        elif behaviour_of(part) != behaviour_of(parts.get(name)):
            progress.end_outage()
    if name not in parts:
        state.record_created(tenant.name, part.KIND, name)
    elif part != parts[name]:
        state.record_changed(tenant.name, part.KIND, name)
    parts[name] = part
    return None


def busy(state: State, command: commands.PutPart) -> Problem | None:
    """Refuse to move a rule to another queue while its own, which would go, holds messages."""
    own = state.find_queue(command.tenant, QueueKind.RULE.queue_name(command.name))
    is_moving = isinstance(command.part, Rule) and command.part.queue is not None
    return problems.not_drained(command.name) if is_moving and own and own.backlog.count else None


def _missing(tenant: Tenant, rule: Rule) -> Problem | None:
    for kind, name in rule.references():
        if name not in tenant.rule_table.parts[kind]:
            return problems.missing(kind, name)
    if rule.queue is None:
        return None
    if rule.queue not in tenant.queues:
        return problems.missing("queue", rule.queue)
    if tenant.queues[rule.queue].connection:
        return queue_locked(rule.queue)
    # A rule acknowledges in the entry that stores its output, so both need the same log.
    return remote_queues.only_at_home(tenant.queues[rule.queue], "consumed by a rule")


def _provide_queue(state: State, tenant: Tenant, name: str, rule: Rule) -> Problem | None:
    if rule.queue is None:
        changes = QueueChanges(subscriptions=rule.subscriptions)
        return queue_commands.define(state, tenant, QueueKind.RULE.queue_name(name), changes)
    if (own := tenant.queues.get(QueueKind.RULE.queue_name(name))) is not None:
        queue_commands.delete(state, own)
    return None


def _delete(state: State, tenant: Tenant, command: commands.DeletePart) -> Problem | int:
    """Returns how many messages went with it."""
    rule_table, kind, name = tenant.rule_table, command.kind, command.name
    if name not in rule_table.parts[kind]:
        return problems.not_found(kind, name)
    if users := rule_table.users_of(kind, name):
        return problems.in_use(kind, name, users)
    del rule_table.parts[kind][name]
    state.record_deleted(tenant.name, kind, name)
    if kind != "rule":
        return 0
    del rule_table.progress[name]
    own = tenant.queues.get(QueueKind.RULE.queue_name(name))
    return queue_commands.delete(state, own) if own else 0


def _claimant(state: State, boot: Boot, claim: Claim) -> tuple[Consumer, Progress] | None:
    consumer = boot.consumers.get(claim.consumer)
    if consumer is None or not consumer_commands.is_current(consumer, claim.epoch):
        return None
    progress = state.tenants[consumer.queue.tenant].rule_table.progress.get(claim.rule)
    return None if progress is None else (consumer, progress)


def republish(
    state: State, boot: Boot, command: Publish, source: RuleInput, arrival: Run
) -> Published | Problem:
    """Store a rule's output and acknowledge its input in one step, so neither happens alone.

    Any refusal ends the consumer's epoch. That voids the commands behind this one, and so keeps the
    messages in order.
    """
    if (found := _claimant(state, boot, source.claim)) is None:
        return consumer_commands.STALE
    (consumer, progress), start, fates = found, source.start, source.fates
    # An operator has removed some of the messages.
    if any(consumer.in_flight.outside(start, start + len(fates))):
        _restart_epoch(state, consumer)
        return consumer_commands.STALE
    if isinstance(published := _store(state, consumer, command, arrival), Problem):
        return published
    outcomes = published.outcomes
    if (problem := outcomes[-1].problem) is not None:
        places = [place for place, fate in enumerate(fates) if fate == SENT]
        fates = fates[: places[-outcomes[-1].count]]
    progress.published += _finish(state, consumer, progress, start, fates)
    if problem is not None:
        _record_problem(state, progress, problem.message.removesuffix(f" {common.NOWHERE}"))
        progress.is_held_up = True
        _restart_epoch(state, consumer)
    return published


def _store(state: State, consumer: Consumer, command: Publish, arrival: Run) -> Published | Problem:
    """Publish, leaving the rule's backlog out of the tenant's limit so a full tenant can drain."""
    tenant, backlog_bytes = state.tenants[consumer.queue.tenant], consumer.queue.backlog.bytes
    tenant.queued_bytes -= backlog_bytes
    published = publish_commands.publish(state, command, arrival)
    tenant.queued_bytes += backlog_bytes
    return published


def _restart_epoch(state: State, consumer: Consumer) -> None:
    message_lifecycle.deactivate(state, consumer)
    state.dirty_queues[consumer.queue] = None


def _finish(state: State, consumer: Consumer, progress: Progress, start: int, fates: bytes) -> int:
    """Acknowledge messages, and return how many of them had been sent on."""
    queue, sent = consumer.queue, 0
    for first, end in queue.take_back(consumer, start, start + len(fates)) if fates else ():
        queue.counters.acknowledged += end - first
        taken = fates[first - start : end - start]
        exclusions.record_filtered(state, queue, first, taken)
        message_lifecycle.remove(state, queue, first, end, Event.ACKNOWLEDGED)
        progress.event_filtered += taken.count(EVENT_FILTERED)
        progress.payload_filtered += taken.count(PAYLOAD_FILTERED)
        sent += taken.count(SENT)
    # An answer from one URL does not end a receiver's outage. The worker reports when it ends.
    if sent and progress.is_held_up and not progress.receiver:
        progress.is_held_up = False
        if state.version > 1:
            progress.end_outage()
    return sent


def _report(state: State, boot: Boot, command: commands.Report) -> Problem | None:
    if (found := _claimant(state, boot, command.claim)) is None:
        return consumer_commands.STALE
    consumer, progress = found
    queue = consumer.queue
    progress.requests += command.requests
    progress.failed_requests += command.failed_requests
    for start, fates in command.finished:
        progress.posted += _finish(state, consumer, progress, start, fates)
    for sequence in command.released:
        for span in queue.take_back(consumer, sequence, sequence + 1):
            message_lifecycle.requeue(state, queue, *span, is_failure=False)
    for sequence, reason in command.dead:
        for span in queue.take_back(consumer, sequence, sequence + 1):
            if _is_last(state, consumer):
                _set_aside(state, queue, sequence)
            else:
                progress.dead_lettered += 1
                message_lifecycle.dead_letter(state, queue, *span, reason)
    if command.problem:
        _record_problem(state, progress, command.problem, command.receiver)
    if command.problem or command.is_held_up:
        progress.is_held_up = command.is_held_up
    if progress.receiver in command.recovered:
        progress.end_outage()
    return None


def _is_last(state: State, consumer: Consumer) -> bool:
    """Return whether the consumer's queue is its own dead-letter queue."""
    tenant, name = state.tenants[consumer.queue.tenant], consumer.queue.settings.dead_letter_queue
    return name is not None and tenant.queues.get(name, tenant.dead_queue) is consumer.queue


def _set_aside(state: State, queue: Queue, sequence: int) -> None:
    """Delay a failed message that has no further dead-letter queue to go to.

    If the worker kept the message, it would use up the worker's credit.
    """
    span, time_ms = (sequence, sequence + 1), state.now_ms + SET_ASIDE_MS
    if sequence in queue.expired:
        message_lifecycle.requeue(state, queue, *span, is_failure=False)
        return
    state.history.record(Event.RETURNED, queue.place, *span)
    state.dirty_queues[queue] = None
    # A message in back-off keeps its place in its key's order. Without keys it would hold up all
    # the rest, so there it is scheduled instead.
    if queue.settings.order_by_key:
        queue.backing_off.add(*span)
        queue.backoff_times.add(time_ms, *span, queue.backing_off)
    else:
        queue.scheduled.add(*span)
        queue.due_times.add(time_ms, *span, queue.scheduled)


def _record_problem(state: State, progress: Progress, problem: str, receiver: str = "") -> None:
    progress.problem, progress.problem_ms, progress.receiver = problem, state.now_ms, receiver
