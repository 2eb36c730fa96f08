"""Commands with which an operator deletes, copies and moves a queue's messages."""

from collections.abc import Iterator

from meshmq.errors import Problem, quoted
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.apply import message_lifecycle, outbox_commands, replay_commands
from meshmq_node.statemachine.commands import Move, Purge, Remove
from meshmq_node.statemachine.effects import Moved
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.state import State


def purge(state: State, command: Purge) -> Problem | int:
    """Returns how many messages went."""
    if (queue := state.find_queue(command.tenant, command.queue)) is None:
        return problems.queue_not_found(command.queue)
    replay_commands.fail(state, queue, replay_commands.PURGED)
    return message_lifecycle.purge(state, queue)


def remove(state: State, command: Remove) -> int:
    """Delete one message. Returns 1, or 0 if a consumer was quicker."""
    queue = state.find_queue(command.tenant, command.queue, command.queue_id)
    if queue is None or command.sequence not in queue.backlog.held:
        return 0
    tenant = state.tenants[queue.tenant]
    if command.sequence in queue.scheduled and tenant.replay_log and state.version > 1:
        position = queue.backlog.position(command.sequence)
        tenant.replay_log.cancel(position, queue.id, tenant.last_queue_id)
    message_lifecycle.force_remove(
        state, queue, command.sequence, command.sequence + 1, Event.REMOVED
    )
    return 1


def move(state: State, command: Move) -> Moved:
    """Move or copy messages, stopping at the first refusal so that they keep their order."""
    source = state.find_queue(command.tenant, command.queue, command.queue_id)
    if source is not None and kind_of(command.target) is QueueKind.OUTBOX and state.version > 1:
        return outbox_commands.move_to_outbox(state, source, command)
    target = state.find_queue(command.tenant, command.target)
    if source is None or target is None:
        return Moved(0, problems.queue_not_found(command.target if source else command.queue))
    if target.kind is QueueKind.MQTT_SESSION:
        return Moved(0, problems.kept_for_mqtt(target.name))
    count = 0
    for start, end, attributes in command.messages:
        for first, run in _runs(state, command, source, target, start, end):
            stop = first + len(run.sizes)
            own_attributes = attributes.cut(first - start, stop - start)
            adds_bytes = _adds_bytes(command, source, first, stop)
            if problem := target_refusal(state, target, run, own_attributes, adds_bytes):
                return Moved(count, problem)
            if not command.is_copy:
                message_lifecycle.force_remove(state, source, first, stop, Event.MOVED)
            message_lifecycle.enqueue(state, target, run, own_attributes)
            count += stop - first
    return Moved(count, None)


def _runs(
    state: State, command: Move, source: Queue, target: Queue, start: int, end: int
) -> Iterator[tuple[int, Run]]:
    """Yield the runs that are still held, each with its first sequence.

    The messages come together if all of them fit in the target, and otherwise one by one.
    """
    backlog = source.backlog
    if state.version > 1 and source is not target and target.settings.last_value == "none":
        is_held = not any(backlog.held.outside(start, end))
        whole = Run(0, backlog.sizes(start, end).tolist() if is_held else [])
        adds_bytes = _adds_bytes(command, source, start, end)
        if whole.sizes and not target_refusal(state, target, whole, NO_ATTRIBUTES, adds_bytes):
            for run in backlog.runs(start, end):
                yield start, run
                start += len(run.sizes)
    for sequence in range(start, end):
        if sequence in backlog.held:
            yield sequence, backlog.runs(sequence, sequence + 1)[0]


def _adds_bytes(command: Move, source: Queue, start: int, end: int) -> bool:
    """Whether more would count towards the tenant's limit than does now."""
    return command.is_copy or any(source.exempt.within(start, end))


def target_refusal(
    state: State, target: Queue, run: Run, attributes: DeliveryAttributes, adds_bytes: bool
) -> Problem | None:
    tenant = state.tenants[target.tenant]
    if target.replaced_by(attributes, state.now_ms) is not None:
        message = f"Queue {quoted(target.name)} holds a last value that this one would replace."
        return Problem("queue-in-use", message, "The message stays. Delete that value first.")
    problem = tenant.refusal(Route((target,)), run.sizes, attributes, state.now_ms)
    if problem is None or (problem.code == problems.TENANT_FULL and not adds_bytes):
        return None
    return problems.left_in_place(problem)
