"""What becomes of the messages that a queue held when a replay emptied it.

Such a message is removed only when its copy from the replay log enters the queue. All others become
dead letters: once the leader has found that they will not come back, or else when the replay ends.
"""

from msgspec.structs import replace

from meshmq_node.statemachine import work
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.apply import bulk_dead_letters, message_lifecycle
from meshmq_node.statemachine.commands import ReplayScanned
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues.departures import (
    NOT_REPLAYED,
    DisplacedMessages,
    PendingDeadLetters,
)
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import NO_END, Ranges
from meshmq_node.statemachine.queues.replay import Replay
from meshmq_node.statemachine.queues.timetable import Timetable
from meshmq_node.statemachine.state import State


def displace(state: State, queue: Queue) -> int:
    """Set a queue's messages aside for a replay, and return how many left the queue.

    Messages that an unfinished replay had set aside are examined again for the new one.
    """
    count = queue.backlog.count
    if count or queue.displaced is not None:
        displaced = queue.displaced = queue.displaced or DisplacedMessages()
        displaced.backlog.absorb(queue.backlog)
        displaced.returning = Timetable()
    message_lifecycle.purge(state, queue)
    return count


def record_scan(state: State, queue: Queue, replay: Replay, command: ReplayScanned) -> None:
    """Record which displaced messages the replay will bring back, and dead-letter the others."""
    if (displaced := queue.displaced) is None:
        return
    held = displaced.backlog.held
    left_out = Ranges(held.within(command.start, command.end))
    for start, end, logged in command.returning:
        state.work.add(work.RUN_NS)
        left_out.remove(start, end)
        displaced.returning.add(logged, start, end, held)
    pending = _as_pending(queue, displaced)
    for start, end in left_out:
        bulk_dead_letters.move(state, pending, start, end)
    _count(queue, replay, left_out.count)
    replay.scan_next = command.end if any(held.within(command.end, NO_END)) else None


def release(state: State, queue: Queue, first: int, end: int, copy: int) -> None:
    """Remove the displaced messages whose copies have arrived.

    The replay log's sequences from `first` to `end` have just entered the queue, at `copy`.
    """
    if (displaced := queue.displaced) is None:
        return
    backlog, returning = displaced.backlog, displaced.returning
    while (logged := returning.next_ms) < end:
        state.work.add(work.RUN_NS)
        start, stop = returning.take(NO_END)
        if (cut := start + end - logged) < stop:
            returning.add(end, cut, stop, backlog.held)
        low, high = start + max(first - logged, 0), min(stop, cut)
        if low >= high:
            continue  # The replay skipped these after all, so they stay until it ends.
        state.history.record(Event.REMOVED, queue.place, low, high)
        state.tenants[queue.tenant].queued_bytes -= backlog.release(low, high)
        queue.counters.removed += high - low
        shift = copy - first + logged - start
        for span in queue.backlog.held.within(low + shift, high + shift):
            for new in list(queue.restored.outside(*span)):
                queue.restored.add(*new)


def give_up(state: State, queue: Queue, replay: Replay) -> None:
    """Dead-letter all remaining displaced messages, since the replay will bring nothing more."""
    if (displaced := queue.displaced) is not None:
        _count(queue, replay, displaced.backlog.count)
        bulk_dead_letters.schedule(state, _as_pending(queue, displaced))
    queue.displaced, replay.scan_next = None, None


def withdraw(state: State, queue: Queue, replay: Replay, start: int, end: int) -> None:
    """Remove what a cancelled replay brought.

    A copy that replaced a displaced message was never consumed, so it becomes a dead letter.
    """
    others = list(queue.restored.outside(start, end))
    for first, stop in list(queue.restored.within(start, end)):
        _count_in_replay(queue, replay, stop - first)
        message_lifecycle.dead_letter(state, queue, first, stop, NOT_REPLAYED)
    for first, stop in others:
        message_lifecycle.force_remove(state, queue, first, stop, Event.REMOVED)


def audit(state: State, queue: Queue, replay: Replay) -> None:
    """Audit how many messages were not replayed, in the name of the request.

    The request's own audit entry was written before the count could be known.
    """
    if not replay.unaudited:
        return
    action = f"replay into {queue.name}"
    entry = replay.audit or AuditEntry(0, "", "change", queue.tenant, "", "", action, "")
    fate = "discarded" if queue.settings.dead_letter_queue is None else "dead-lettered"
    count, replay.unaudited = replay.unaudited, 0
    outcome = f"{fate} {count} message{'s' * (count != 1)}"
    state.record_audit([replace(entry, time_ms=state.now_ms, outcome=outcome)])


def _as_pending(queue: Queue, displaced: DisplacedMessages) -> PendingDeadLetters:
    settings = queue.settings
    return PendingDeadLetters(
        displaced.backlog, queue.place, NOT_REPLAYED, settings.dead_letter_queue, settings.is_keyed
    )


def _count(queue: Queue, replay: Replay, count: int) -> None:
    _count_in_replay(queue, replay, count)
    if queue.settings.dead_letter_queue is None:
        queue.counters.discarded += count
    else:
        queue.counters.dead_lettered += count


def _count_in_replay(queue: Queue, replay: Replay, count: int) -> None:
    replay.unaudited += count
    if queue.settings.dead_letter_queue is None:
        replay.discarded += count
    else:
        replay.dead_lettered += count
