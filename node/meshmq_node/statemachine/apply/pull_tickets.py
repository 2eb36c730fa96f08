"""Consumers with no connection of their own, such as a pull over HTTP.

Such a consumer has a ticket. It is served once, and leaves when it holds no more messages. Whoever
shows the ticket can settle its messages through any node.
"""

from meshmq.errors import Problem
from meshmq_node.statemachine.apply import consumer_commands, message_lifecycle
from meshmq_node.statemachine.commands import Redeem, Settle
from meshmq_node.statemachine.effects import Evicted, Withdrawn
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import NO_END
from meshmq_node.statemachine.state import State

SPENT = Problem("pull-ended", "All that the pull was given has been settled or taken back.")
_STALE = Problem(
    "stale-receipt",
    "Nothing is held under this receipt, so nothing was settled. Either its message was settled "
    "before, or it has gone back to its queue, to be delivered again.",
    "Settle within the pull's hold, at the same site and in the same tenant.",
)


def redeem(state: State, command: Redeem) -> Problem | int:
    """Returns how many messages were settled."""
    boot = state.boots.get(command.node)
    if boot is None or (consumer := boot.consumers.get(command.consumer)) is None:
        return _STALE
    if (consumer.queue.tenant, consumer.ticket) != (command.tenant, command.ticket):
        return _STALE
    if consumer.site != command.site:  # Only the site that checked the pull's user may settle it.
        return _STALE
    span = (0, NO_END) if command.sequence is None else (command.sequence, command.sequence + 1)
    held = consumer.in_flight.count
    consumer_commands.settle(
        state, boot, Settle(consumer.number, consumer.epoch, command.verdict, [span])
    )
    # The consumer's node may not have read the messages' bodies yet.
    state.notify(consumer, Withdrawn(consumer.number, *span))
    return held - consumer.in_flight.count or _STALE


def dismiss_spent(state: State, queue: Queue) -> None:
    """Unbind the pulls that have been served and hold nothing.

    This runs before consumers are activated, so that an exclusive queue moves on in the same entry.
    """
    while spent := [each for each in queue.candidates if each.is_served and not each.in_flight]:
        for consumer in spent:
            state.notify(consumer, Evicted(consumer.number, SPENT))
            message_lifecycle.leave(state, consumer)


def mark_served(queue: Queue) -> None:
    for consumer in queue.candidates:
        if consumer.ticket and consumer.in_flight:
            consumer.is_served = True
