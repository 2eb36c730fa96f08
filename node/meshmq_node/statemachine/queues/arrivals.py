"""Records what newly stored messages ask of their queue: keys, priorities, delays and expiry."""

from itertools import repeat

from meshmq.envelope import PRIORITY_DEFAULT
from meshmq_node.statemachine.queues.backlog import Column, Run
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import SINGLE_VALUE_KEY, Queue
from meshmq_node.statemachine.queues.ranges import Range, equal_runs
from meshmq_node.statemachine.queues.timetable import NEVER


def record(
    queue: Queue, start: int, run: Run, attributes: DeliveryAttributes, now_ms: int
) -> list[Range]:
    """Record the attributes of messages just added to the backlog. Returns those due now."""
    backlog, settings, count = queue.backlog, queue.settings, len(run.sizes)
    if attributes is not NO_ATTRIBUTES:
        _record_priorities(queue, start, attributes)
        if attributes.framing_bytes and settings.max_waiting_bytes is not None:
            backlog.set_values(Column.FRAMING, start, attributes.framing_bytes)
            queue.framing_bytes += sum(attributes.framing_bytes)
    if settings.last_value == "one":
        backlog.set_values(Column.KEY, start, [SINGLE_VALUE_KEY] * count)
    elif attributes.keys and (settings.is_keyed or queue.kind is QueueKind.PENDING_DEAD_LETTERS):
        backlog.set_values(Column.KEY, start, attributes.keys)
    if not (attributes.due_ms or attributes.expiry_ms or settings.ttl_ms):
        return [(start, start + count)]
    due_now = []
    times = zip(
        attributes.due_ms or repeat(0, count),
        attributes.expiry_ms or repeat(0, count),
        strict=True,
    )
    for (due_ms, expiry_ms), first, end in equal_runs(times, start):
        if settings.ttl_ms:
            expiry_ms = min(expiry_ms or NEVER, max(due_ms, now_ms) + settings.ttl_ms)
        if expiry_ms:
            queue.expiry_times.add(expiry_ms, first, end, backlog.held)
        if due_ms > now_ms:
            queue.scheduled.add(first, end)
            queue.due_times.add(due_ms, first, end, queue.scheduled)
        else:
            due_now.append((first, end))
    return due_now


def _record_priorities(queue: Queue, start: int, attributes: DeliveryAttributes) -> None:
    priorities, highest = attributes.priorities, queue.settings.max_priority
    if highest is None and priorities:
        queue.backlog.set_values(Column.PRIORITY, start, priorities)
    elif highest and (attributes.ranks or priorities):
        # A message that an operator moves has no rank, so its priority is the nearest guess.
        ranks = attributes.ranks or [each and each + PRIORITY_DEFAULT for each in priorities]
        queue.backlog.set_values(Column.RANK, start, [min(each, highest) for each in ranks])
