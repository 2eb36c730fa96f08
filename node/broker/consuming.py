"""Commands that bind consumers and settle their messages."""

from meshmq.errors import Problem
from meshmq.wire import Verdict
from node.broker import problems
from node.broker.commands import Bind, Settle
from node.broker.effects import Activated, CheckedOut
from node.broker.history import Event
from node.broker.queue import Consumer, Queue
from node.broker.settings import CONSUMERS_PER_QUEUE_MAX
from node.broker.state import Session, State

# The node that holds the consumer knows its queue's name, and words the refusal for the client.
STALE = Problem("stale-consumer-epoch", "The consumer is no longer active in that epoch.")

_EVENTS = {
    Verdict.ACK: Event.ACKNOWLEDGED,
    Verdict.NACK: Event.RETURNED,
    Verdict.REJECT: Event.DEAD_LETTERED,
}


def bind(state: State, node: str, command: Bind) -> Problem | None:
    tenant = state.tenants.get(command.tenant)
    if tenant is None or (queue := tenant.queues.get(command.queue)) is None:
        return problems.queue_not_found(command.queue)
    if len(queue.consumers) >= CONSUMERS_PER_QUEUE_MAX:
        return problems.too_many("consumers on a queue", CONSUMERS_PER_QUEUE_MAX)
    consumer = Consumer(node, command.consumer, queue, command.credit, command.client_id)
    state.sessions[node].consumers[consumer.number] = consumer
    queue.consumers.append(consumer)
    state.stirred[queue] = None
    return None


def unbind(state: State, session: Session, number: int) -> None:
    if (consumer := session.consumers.pop(number, None)) is not None:
        for returned in consumer.in_flight:
            state.history.record(Event.RETURNED, consumer.queue.place, *returned)
        consumer.queue.unbind(consumer)
        state.stirred[consumer.queue] = None


def settle(state: State, session: Session, command: Settle) -> Problem | None:
    consumer = session.consumers.get(command.consumer)
    if consumer is None or not _is_current(consumer, command.epoch):
        return STALE  # A replaced consumer may still be running, but its messages have a new owner.
    queue = consumer.queue
    for named in command.ranges:
        for start, end in queue.take_back(consumer, *named):
            state.history.record(_EVENTS[command.verdict], queue.place, start, end)
            if command.verdict is Verdict.NACK:
                queue.returned.add(start, end)
                continue
            if command.verdict is Verdict.REJECT:
                _dead_letter(state, queue, start, end)
            state.tenants[queue.tenant].queued_bytes -= queue.backlog.release(start, end)
    state.stirred[queue] = None
    return None


def _is_current(consumer: Consumer, epoch: int) -> bool:
    return epoch == consumer.epoch != 0


def _dead_letter(state: State, queue: Queue, start: int, end: int) -> None:
    """No limit applies: the tenant holds no more than before, and refusing would lose them."""
    backlog, dead_queue = queue.backlog, state.tenants[queue.tenant].dead_queue
    messages = zip(backlog.positions(start, end), backlog.sizes(start, end), strict=True)
    for sequence, (position, size) in enumerate(messages, start):
        state.enqueue(dead_queue, position, [size], backlog.parts.get(sequence, ()))


def hand_out(state: State, local_node: str | None) -> None:
    """Once for each entry, so that a batch's messages and credit meet in as few runs as can be."""
    for queue in state.stirred:
        for consumer in queue.activate():
            if consumer.node == local_node:
                state.effects.append(Activated(consumer.number, consumer.epoch))
        for consumer, run, redelivered in queue.check_out():
            state.history.record(Event.DELIVERED, queue.place, *run)
            if consumer.node == local_node:
                positions, parts = queue.backlog.positions(*run), queue.backlog.parts_in(*run)
                state.effects.append(
                    CheckedOut(consumer.number, run[0], redelivered, positions, parts)
                )
    state.stirred.clear()
