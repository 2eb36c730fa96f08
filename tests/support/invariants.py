"""A queue's invariant: each message that it holds is at exactly one stage of delivery."""

from collections import Counter

from meshmq_node.statemachine.queues.backlog import Column


def members(ranges) -> list[int]:
    return [number for start, end in ranges for number in range(start, end)]


def miscounted_framing(queue) -> bool:
    """Whether the running totals that `max_waiting_bytes` relies on differ from a fresh count."""
    held, in_flight = (
        sum(queue.backlog.value(Column.FRAMING, each) for each in members(ranges))
        for ranges in (queue.backlog.held, queue.in_flight)
    )
    return (queue.framing_bytes, queue.in_flight_framing_bytes) != (held, in_flight)


def unaccounted(queue) -> Counter:
    """The messages that are at no stage or at several, or are at one and not held."""
    held = members(queue.backlog.held)
    stages = [queue.scheduled, queue.parked, queue.backing_off, *queue.ready.by_priority.values()]
    stages += [consumer.in_flight for consumer in queue.consumers]
    found = Counter(sequence for stage in stages for sequence in members(stage))
    if queue.keys.newest:
        found.update(each for each in held if queue.backlog.value(Column.BEFORE, each))
    return (found - Counter(held)) + (Counter(held) - found)
