"""The limits on a queue's waiting messages, which are RabbitMQ's limits on a queue's length.

Unlike `max_messages` and `max_bytes`, they leave out what consumers hold, and count only bodies.
"""

from meshmq.errors import Problem
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.queues.backlog import Column
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import Range


def refusal(queue: Queue, count: int, body_bytes: int, *, is_alone: bool = False) -> Problem | None:
    """Say why so many more messages may not wait. `is_alone` if they go nowhere else."""
    settings = queue.settings
    count_max, bytes_max = settings.max_waiting_messages, settings.max_waiting_bytes
    if (count_max is None and bytes_max is None) or settings.waiting_overflow != "refuse":
        return None
    # Messages are handed out at the end of their entry. Those that a consumer has room for will
    # not wait, though each must fit by itself.
    total = queue.waiting_count + count
    staying = max(total - _room(queue), 1)
    if count_max is not None and staying > count_max:
        return problems.too_much_waits(queue.name, "max_waiting_messages", count_max, is_alone)
    if bytes_max is not None and (waiting_bytes(queue) + body_bytes) * staying > bytes_max * total:
        return problems.too_much_waits(queue.name, "max_waiting_bytes", bytes_max, is_alone)
    return None


def _room(queue: Queue) -> int:
    settings = queue.settings
    is_held_back = settings.delivery_paused or settings.order_by_key or queue.fences
    if is_held_back or queue.ready.count < queue.waiting_count:
        return 0
    return sum([max(each.room, 0) for each in queue.candidates if not each.is_selective])


def waiting_bytes(queue: Queue) -> int:
    held = sum([each.in_flight_bytes for each in queue.consumers]) - queue.in_flight_framing_bytes
    return queue.backlog.bytes - queue.framing_bytes - held


def share_of(queue: Queue, sequence: int) -> tuple[int, int]:
    """Return what a message adds to the count and the bytes that wait."""
    if sequence in queue.in_flight:
        return 0, 0
    return 1, _body_bytes(queue, sequence)


def _body_bytes(queue: Queue, sequence: int) -> int:
    backlog = queue.backlog
    return backlog.sizes(sequence, sequence + 1)[0] - backlog.value(Column.FRAMING, sequence)


def excess(queue: Queue, count_max: int) -> Range | None:
    """Return the next messages that must go, at most `count_max`: those at the queue's head.

    A replay fills a queue on purpose, so nothing goes until its messages have been consumed.
    """
    settings = queue.settings
    if not queue.waiting_count or queue.is_replaying or (queue.replay and queue.replay.held):
        return None
    extra = extra_bytes = 0
    if settings.max_waiting_messages is not None:
        extra = queue.waiting_count - settings.max_waiting_messages
    if settings.max_waiting_bytes is not None:
        extra_bytes = waiting_bytes(queue) - settings.max_waiting_bytes
    if extra <= 0 and extra_bytes <= 0:
        return None
    start, end = queue.ready.first() if queue.ready.count else queue.first_waiting() or (0, 0)
    if extra > 0:
        return start, min(end, start + min(extra, count_max))
    stop, end = start, min(end, start + count_max)
    while stop < end and extra_bytes > 0:
        extra_bytes -= _body_bytes(queue, stop)
        stop += 1
    return start, stop
