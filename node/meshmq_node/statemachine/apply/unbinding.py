"""Takes a consumer off its queue, for an Unbind command or because the broker has ended it."""

from meshmq_node.statemachine.apply import message_lifecycle, queue_commands
from meshmq_node.statemachine.commands import Unbind
from meshmq_node.statemachine.queues.timetable import NEVER
from meshmq_node.statemachine.settings import LOST_CLIENT_GRACE_MS
from meshmq_node.statemachine.state import Boot, State


def unbind(state: State, boot: Boot, command: Unbind) -> None:
    if (consumer := boot.consumers.get(command.consumer)) is None:
        return
    queue = consumer.queue
    if command.is_final and queue.lease is not None:
        queue_commands.delete(state, queue)
        return
    if consumer.epoch and len(queue.consumers) > 1 and not (consumer.ticket or queue.is_held_up):
        message_lifecycle.end_back_off(state, queue)
    for named in command.seen if command.epoch == consumer.epoch else ():
        for seen in queue.take_back(consumer, *named):
            message_lifecycle.requeue(state, queue, *seen, is_failure=True, has_left=True)
    if command.is_interrupted:
        message_lifecycle.interrupt(state, consumer)
    if not command.has_let_go:
        queue.fence(consumer)
    # An interrupted consumer's client has not left, and is likely to bind again.
    grace_ms = LOST_CLIENT_GRACE_MS if command.is_interrupted else 0
    message_lifecycle.leave(state, consumer, grace_ms=grace_ms)
    if queue.lease is not None:
        queue.lease.ends_ms = min(state.now_ms + queue.lease.grace_ms, NEVER)
