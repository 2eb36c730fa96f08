"""Decides which consumer of a queue gets which of its ready messages."""

from collections.abc import Iterator

from meshmq_node.statemachine.queues.queue import Consumer, Queue
from meshmq_node.statemachine.queues.ranges import Range

# Up to this many ready messages of a declared queue go to its consumers one by one, as RabbitMQ's
# do. More go in runs, which is much quicker.
_DEALT_SINGLY_MAX = 32


def check_out(queue: Queue, version: int) -> Iterator[tuple[Consumer, Range]]:
    """Hand out the messages that are ready, and yield which consumer gets which.

    On a queue with one order, no message passes one that is in the default back-off, unless the
    consumer has already acknowledged a later one. The waiting message then only reserves its
    share of the credit, which it would use if it were redelivered at once.
    """
    if _is_held_back(queue, version):
        return
    reserved = queue.backing_off.count if queue.backing_off.count and queue.has_total_order else 0
    while queue.ready.count:
        eligible = [
            each for each in queue.candidates if each.room > reserved and each.offered.count
        ]
        if not eligible:
            return
        shares = [max(eligible[0].offered.count, 1)]
        if len(eligible) > 1:
            eligible, shares = _share_out(queue, eligible)
        for consumer, share in zip(eligible, shares, strict=True):
            if consumer.offered.count:
                yield from _check_out_to(queue, consumer, min(share, consumer.room - reserved))
                if not queue.is_exclusive:
                    queue.consumers.remove(consumer)
                    queue.consumers.append(consumer)


def _is_held_back(queue: Queue, version: int) -> bool:
    settings = queue.settings
    if settings.delivery_paused or not (queue.backing_off.count and queue.has_total_order):
        return settings.delivery_paused
    is_strict = bool(settings.redelivery_delay_ms) or queue.is_held_up or version == 1
    return is_strict or queue.acknowledged_end <= queue.backing_off.first()[0]


def _share_out(queue: Queue, eligible: list[Consumer]) -> tuple[list[Consumer], list[int]]:
    """Return the consumers of the highest priority, and how many messages each may take."""
    highest = max([each.priority for each in eligible])
    first = [each for each in eligible if each.priority == highest]
    if queue.declaration is not None and queue.ready.count <= _DEALT_SINGLY_MAX:
        return first, [1] * len(first)
    return first, [max(each.offered.count // len(first), 1) for each in first]


def has_message_for_get(queue: Queue, getter: Consumer | None, version: int) -> bool:
    """`getter` is None if the client that asks holds none of the queue's messages."""
    if not queue.ready.count or queue.fences or _is_held_back(queue, version):
        return False
    is_shared = not queue.is_exclusive or queue.declaration is not None
    return is_shared or all(each is getter for each in queue.candidates)


def _check_out_to(queue: Queue, consumer: Consumer, count: int) -> Iterator[tuple[Consumer, Range]]:
    while count := min(count, consumer.room, consumer.offered.count):
        start, end = consumer.offered.first()
        end, size = queue.backlog.fit(start, min(end, start + count), consumer.room_bytes)
        queue.hand_over(consumer, start, end, size)
        count -= end - start
        yield consumer, (start, end)
