"""Dispatch: after each entry's commands, runs the timers that are due and hands out messages.

Dispatch runs once for each entry, so that a batch's messages and credit meet in as few runs as
possible.
"""

from itertools import islice

from meshmq_node.statemachine import problems, work
from meshmq_node.statemachine.apply import (
    bulk_dead_letters,
    displacement,
    lifetimes,
    message_lifecycle,
    pull_tickets,
    queue_commands,
    replay_commands,
    unbinding,
)
from meshmq_node.statemachine.commands import Unbind
from meshmq_node.statemachine.effects import (
    Activated,
    CheckedOut,
    DeliveryHistory,
    Evicted,
    Unexamined,
)
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues import checkout, waiting_limits
from meshmq_node.statemachine.queues.backlog import Backlog, Column
from meshmq_node.statemachine.queues.queue import Consumer, Queue
from meshmq_node.statemachine.queues.ranges import equal_runs
from meshmq_node.statemachine.state import State

# However much is due at once, one entry does about 10 ms of the work. Later ticks do the rest.
_EFFORT_MAX = 8192  # In messages.
_RUN_EFFORT = 16  # The fixed effort of one run, also in messages.
_TIMERS_MAX = 256
_RUNS_MAX = 2048

_FIRST_DELIVERY = DeliveryHistory()


def run(state: State) -> None:
    """Visit every queue and replay log that this entry marked dirty, or whose timer is due."""
    for tenant, name in state.timers.take_due(state.now_ms, _TIMERS_MAX):
        state.mark_dirty(tenant, name)
    while state.dirty_queues or state.dirty_logs:
        while state.dirty_logs:
            replay_commands.retain(state, state.dirty_logs.popitem()[0])
        for queue in list(state.dirty_queues):  # Dead-lettering may mark more queues dirty.
            _visit(state, queue)
    state.effort_spent = 0


def _visit(state: State, queue: Queue) -> None:
    state.work.add(work.DISPATCH_NS)
    if _next_work_ms(queue) <= state.now_ms:
        _do_due_work(state, queue)
    if lifetimes.ends_ms(queue) <= state.now_ms and not lifetimes.is_reprieved(state, queue):
        queue_commands.delete(state, queue)
        return
    _dispatch_queue(state, queue)
    set_timer(state, queue)
    queue.meter.sample(state.now_ms, queue.counters)
    state.dirty_queues.pop(queue, None)


def bring_up_to_date(state: State, tenant: str, name: str) -> Queue | None:
    """Dispatch one queue in the middle of an entry, and return it unless that has ended it.

    A command that counts or takes messages then sees the same, however the commands before it
    were batched.
    """
    if (queue := state.find_queue(tenant, name)) is None:
        return None
    _visit(state, queue)
    return state.find_queue(tenant, name)


def prepare_for_consumer(state: State, tenant: str, name: str) -> None:
    """Keep a new consumer from saving what had overflowed before it came, or a queue that ended."""
    queue = state.find_queue(tenant, name)
    if queue is not None and (queue.declaration is not None or queue.lifetime is not None):
        _visit(state, queue)


def _dispatch_queue(state: State, queue: Queue) -> None:
    """Hand out a queue's messages, and only then drop its overflow.

    Dropping and pruning may remove what blocked other messages, so those are then handed out too.
    """
    _report_failed_replay(state, queue)
    if (replay := queue.replay) and replay.is_counted:
        displacement.audit(state, queue, replay)
    if queue.is_held_up and not queue.backing_off.count:
        queue.is_held_up = False
    before = queue.counters.dropped, queue.expiry_times.next_ms
    queue.has_leftovers = _hand_out(state, queue)
    if queue.settings.overflow == "drop-oldest" and not queue.has_leftovers:
        queue.has_leftovers = message_lifecycle.drop_overflow(state, queue, _EFFORT_MAX)
    if queue.settings.waiting_overflow == "drop-head" and not queue.has_leftovers:
        queue.has_leftovers = _drop_head(state, queue)
    _prune(queue)
    if queue.ready.count and before != (queue.counters.dropped, queue.expiry_times.next_ms):
        queue.has_leftovers |= _hand_out(state, queue)


def _drop_head(state: State, queue: Queue) -> bool:
    """Returns whether more must go. Queues may feed each other, so all share the entry's effort."""
    while (effort := _EFFORT_MAX - state.effort_spent) > 0:
        if not (count := message_lifecycle.drop_head(state, queue, effort)):
            return False
        state.effort_spent += count + _RUN_EFFORT
    return waiting_limits.excess(queue, 1) is not None


def _report_failed_replay(state: State, queue: Queue) -> None:
    """Unbind a consumer whose replay failed, so it cannot mistake a part for the whole replay."""
    if (replay := queue.replay) and replay.is_awaited and replay.failure and queue.consumers:
        replay.is_awaited, first = False, queue.consumers[0]
        state.notify(
            first, Evicted(first.number, problems.replay_failed(queue.name, replay.failure))
        )
        unbinding.unbind(state, state.boots[first.node], Unbind(first.number))


def set_timer(state: State, queue: Queue) -> None:
    time_ms = min(_next_work_ms(queue), lifetimes.ends_ms(queue))
    time_ms = 0 if queue.has_leftovers else time_ms
    state.timers.set((queue.tenant, queue.name), time_ms)
    if queue.fences:  # The log's time may jump, so a node times these by its own steady clock.
        state.fenced[queue] = None


def _next_work_ms(queue: Queue) -> int:
    """Return when the queue next has timed work: 0 for at once, or NEVER."""
    if (queue.parked.count and not queue.is_replaying) or _is_withdrawing(queue):
        return 0
    if queue.pending_dead_letters:
        return 0
    time_ms = min(
        min(queue.due_times.next_ms, queue.backoff_times.next_ms), queue.expiry_times.next_ms
    )
    if timeout_ms := queue.settings.ack_timeout_ms:
        for consumer in queue.consumers:
            if consumer.timed_sequence is not None:
                time_ms = min(time_ms, consumer.timed_since_ms + timeout_ms)
    return time_ms


def _is_withdrawing(queue: Queue) -> bool:
    return queue.replay is not None and queue.replay.is_withdrawing


def _prune(queue: Queue) -> None:
    if queue.due_times.blocks or queue.backoff_times.blocks or queue.expiry_times.blocks:
        queue.due_times.prune(queue.scheduled)
        queue.backoff_times.prune(queue.backing_off)
        queue.expiry_times.prune(queue.backlog.held)


def _do_due_work(state: State, queue: Queue) -> None:
    _time_out(state, queue)
    while (effort := _EFFORT_MAX - state.effort_spent) > 0:
        if (count := _do_one_run(state, queue, effort)) is None:
            return
        state.effort_spent += count + _RUN_EFFORT


def _do_one_run(state: State, queue: Queue, count_max: int) -> int | None:
    """Do one run of due work. Returns how many messages that was, or None if none is due."""
    if (replay := queue.replay) and replay.is_withdrawing:
        start, end = queue.first_waiting(replay.start, replay.next) or (0, 0)
        end, replay.is_withdrawing = min(end, start + count_max), start < end
        if start < end:
            displacement.withdraw(state, queue, replay, start, end)
    elif queue.expiry_times.next_ms <= state.now_ms:
        start, end = queue.expiry_times.take(count_max)
        for held in queue.in_flight.within(start, end):
            queue.expired.add(*held)
        while waiting := queue.first_waiting(start, end):
            message_lifecycle.expire(state, queue, *waiting)
    elif queue.parked.count and not queue.is_replaying:
        start, end = queue.parked.first()
        end = min(end, start + count_max)
        queue.parked.remove(start, end)
        message_lifecycle.admit(state, queue, start, end)
    elif queue.backoff_times.next_ms <= state.now_ms:
        start, end = queue.backoff_times.take(count_max)
        for waited in queue.backing_off.remove(start, end):
            queue.offer(*waited)
    elif queue.due_times.next_ms <= state.now_ms:
        start, end = queue.due_times.take(count_max)
        for due in queue.scheduled.remove(start, end):
            message_lifecycle.admit_live(state, queue, *due)
    elif queue.pending_dead_letters:
        return bulk_dead_letters.step(state, queue)
    else:
        return None
    return end - start


def _time_out(state: State, queue: Queue) -> None:
    """Fail each message whose acknowledgement is overdue.

    The consumer loses its epoch, so that its late answer cannot settle another consumer's message.
    """
    timeout_ms = queue.settings.ack_timeout_ms
    for consumer in list(queue.consumers) if timeout_ms else ():
        overdue = consumer.timed_sequence
        if overdue is not None and consumer.timed_since_ms + (timeout_ms or 0) <= state.now_ms:
            queue.counters.timed_out += 1
            queue.take_back(consumer, overdue, overdue + 1)
            message_lifecycle.requeue(
                state, queue, overdue, overdue + 1, is_failure=True, is_late=True
            )
            message_lifecycle.interrupt(state, consumer)
            message_lifecycle.deactivate(state, consumer)
            queue.consumers.remove(consumer)
            # The consumer stays bound, so that some consumer is always active.
            queue.consumers.append(consumer)


def _hand_out(state: State, queue: Queue) -> bool:
    """Give ready messages to consumers. Returns whether it stopped to keep the entry short."""
    for consumer in [each for each in queue.consumers if each.is_passive and not each.in_flight]:
        message_lifecycle.leave(state, consumer)
    if not queue.consumers or queue.fences:
        return False
    runs = 0
    pull_tickets.dismiss_spent(state, queue)
    for consumer in queue.activate():
        state.notify(consumer, Activated(consumer.number, consumer.epoch))
    if may_hand_out(state, queue):
        for consumer, span in islice(checkout.check_out(queue, state.version), _RUNS_MAX):
            runs += 1
            _report(state, consumer, *span)
        pull_tickets.mark_served(queue)
    for consumer in queue.consumers if queue.selective else ():
        if consumer.is_selective and consumer.epoch:
            state.notify(consumer, Unexamined(consumer.number))
    for consumer in queue.consumers if queue.settings.ack_timeout_ms else ():
        if consumer.timed_sequence is None and consumer.in_flight:
            consumer.timed_sequence, consumer.timed_since_ms = (
                consumer.first_delivered(),
                state.now_ms,
            )
    return runs == _RUNS_MAX


def may_hand_out(state: State, queue: Queue) -> bool:
    """False while messages that must not be delivered have yet to be removed."""
    return queue.expiry_times.next_ms > state.now_ms and not _is_withdrawing(queue)


def hand_one(state: State, consumer: Consumer) -> None:
    """Give a consumer its queue's next ready message, whatever its credit."""
    queue = consumer.queue
    start = queue.ready.first()[0]
    queue.hand_over(consumer, start, start + 1, queue.backlog.sizes(start, start + 1)[0])
    _report(state, consumer, start, start + 1)
    state.dirty_queues[queue] = None


def _report(state: State, consumer: Consumer, start: int, end: int) -> None:
    queue = consumer.queue
    state.history.record(Event.DELIVERED, queue.place, start, end)
    for history, first, stop in _runs_by_history(queue.backlog, start, end):
        _deliver(state, consumer, history, first, stop)


def _deliver(
    state: State, consumer: Consumer, history: DeliveryHistory, start: int, end: int
) -> None:
    backlog, counters = consumer.queue.backlog, consumer.queue.counters
    state.work.add(work.RUN_NS)
    counters.delivered += end - start
    counters.redelivered += (end - start) * history.redelivered
    if consumer.node == state.local_node:
        positions, parts = backlog.positions(start, end), backlog.parts_in(start, end)
        state.effects.append(CheckedOut(consumer.number, start, history, positions, parts))


def _runs_by_history(
    backlog: Backlog, start: int, end: int
) -> list[tuple[DeliveryHistory, int, int]]:
    if not (
        backlog.has(Column.ATTEMPTS, start, end) or backlog.has(Column.DEAD_LETTER, start, end)
    ):
        return [(_FIRST_DELIVERY, start, end)]
    return list(
        equal_runs((history_of(backlog, sequence) for sequence in range(start, end)), start)
    )


def history_of(backlog: Backlog, sequence: int) -> DeliveryHistory:
    attempts = backlog.value(Column.ATTEMPTS, sequence)
    interruptions = backlog.value(Column.INTERRUPTIONS, sequence)
    return DeliveryHistory(
        attempts > 0, max(attempts - 1, 0), backlog.dead_letter(sequence), interruptions
    )
