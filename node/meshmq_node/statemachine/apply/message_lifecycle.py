"""How messages enter a queue, come back to it and leave it, with every count kept in step."""

from meshmq.wire import DeadLetter
from meshmq_node.statemachine import work
from meshmq_node.statemachine.effects import Activated, Withdrawn
from meshmq_node.statemachine.exchanges import dead_letters
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues import arrivals, backoff, waiting_limits
from meshmq_node.statemachine.queues.backlog import Column, Run
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.departures import SESSION_OVER_QUOTA
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Consumer, Queue
from meshmq_node.statemachine.queues.ranges import NO_END, Ranges, equal_runs
from meshmq_node.statemachine.settings import LOST_CLIENT_GRACE_MS, REDELIVERIES_MAX
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant, flags_for_home


def enqueue(
    state: State,
    queue: Queue,
    run: Run,
    attributes: DeliveryAttributes = NO_ATTRIBUTES,
    *,
    dead_letter: DeadLetter | None = None,
    is_replayed: bool = False,
) -> None:
    """Store a run of messages in a queue. The caller has already checked the limits."""
    if (home := queue.settings.home) is not None:
        _send_home(state, queue, home, run)
        return
    backlog, count, size = queue.backlog, len(run.sizes), run.size
    state.work.add(work.RUN_NS + count * work.COPY_NS)
    if is_replayed and (replay := queue.replay):
        start = replay.next
        backlog.put(start, run, state.now_ms)
        replay.next, replay.held = start + count, replay.held + count
        replay.held_bytes += size
    else:
        start = backlog.end
        backlog.append(run, state.now_ms)
    if dead_letter is not None:
        backlog.set_dead_letter(start, start + count, dead_letter)
        if dead_letter.reason == SESSION_OVER_QUOTA:
            queue.exempt.add(start, start + count)
            queue.exempt_bytes, size = queue.exempt_bytes + size, 0
    state.history.record(Event.ARRIVED, queue.place, start, start + count, run.position)
    state.tenants[queue.tenant].queued_bytes += size
    queue.counters.received += count
    for first, end in arrivals.record(queue, start, run, attributes, state.now_ms):
        if is_replayed:
            admit(state, queue, first, end)
        else:
            admit_live(state, queue, first, end)
    state.dirty_queues[queue] = None


def _send_home(state: State, queue: Queue, home: str, run: Run) -> None:
    """Forward messages that were moved to a remote queue, which must hold none itself.

    No route has checked their topics, so the leader reviews them against the export list.
    """
    state.export(state.tenants[queue.tenant], state.site(home).name, run, flags_for_home(queue))
    state.review_newest(home, queue.tenant, len(run.sizes))


def admit_live(state: State, queue: Queue, start: int, end: int) -> None:
    if queue.parked.count or queue.is_replaying:
        queue.parked.add(start, end)
    else:
        admit(state, queue, start, end)


def admit(state: State, queue: Queue, start: int, end: int) -> None:
    for outdated in queue.admit(start, end):
        for held in queue.in_flight.within(*outdated):
            queue.outdated.add(*held)
        for waiting in list(queue.in_flight.outside(*outdated)):
            _supersede(state, queue, *waiting)


def remove(state: State, queue: Queue, start: int, end: int, event: Event) -> None:
    """Remove messages that no consumer holds."""
    state.work.add(work.RUN_NS)
    state.history.record(event, queue.place, start, end)
    state.tenants[queue.tenant].queued_bytes -= queue.forget(start, end)
    state.dirty_queues[queue] = None


def force_remove(state: State, queue: Queue, start: int, end: int, event: Event) -> None:
    """Remove messages for an operator, even if a consumer holds them."""
    for consumer in queue.consumers if any(queue.in_flight.within(start, end)) else ():
        if queue.take_back(consumer, start, end):
            state.notify(consumer, Withdrawn(consumer.number, start, end))
    queue.counters.removed += end - start
    remove(state, queue, start, end, event)


def purge(state: State, queue: Queue) -> int:
    """Empty a queue, and return how many messages went.

    Its consumers get new epochs, which makes their clients drop what they had fetched.
    """
    count = remove_all(state, queue)
    for consumer in queue.consumers:
        deactivate(state, consumer)
    return count


def remove_all(state: State, queue: Queue) -> int:
    count = queue.backlog.count
    if count:
        state.history.record(Event.REMOVED, queue.place, 0, queue.backlog.end)
    state.tenants[queue.tenant].queued_bytes -= queue.backlog.bytes - queue.exempt_bytes
    queue.counters.removed += count
    queue.forget_all()
    state.dirty_queues[queue] = None
    return count


def deactivate(state: State, consumer: Consumer) -> None:
    """End a consumer's epoch. Its messages are requeued, and none counts as failed."""
    for held in consumer.queue.take_back(consumer, 0, NO_END):
        requeue(state, consumer.queue, *held, is_failure=False)
    if consumer.epoch:
        consumer.queue.fence(consumer)
        consumer.epoch = 0
        state.notify(consumer, Activated(consumer.number, 0))


def leave(state: State, consumer: Consumer, *, grace_ms: int = LOST_CLIENT_GRACE_MS) -> None:
    """Take a consumer off its queue. An auto-delete queue waits `grace_ms` for it to come back."""
    queue = consumer.queue
    del state.boots[consumer.node].consumers[consumer.number]
    queue.consumers.remove(consumer)
    if consumer.is_selective:
        queue.selective.remove(consumer)
    consumer.epoch = 0  # Cleared first, so that `deactivate` does not notify the node.
    deactivate(state, consumer)
    if not (consumer.is_passive or consumer.ticket):
        note_departure(state, queue, grace_ms=grace_ms)
    elif consumer.ticket and queue.lifetime is not None:
        queue.lifetime.used_ms = state.now_ms
    state.dirty_queues[queue] = None


def note_departure(state: State, queue: Queue, *, grace_ms: int) -> None:
    """Start the clocks of a queue that ends when it has no consumer: see lifetimes.py."""
    if (lifetime := queue.lifetime) is not None:
        lifetime.used_ms = state.now_ms
        if queue.settings.auto_delete and not queue.subscriber_count:
            lifetime.unconsumed_ends_ms = state.now_ms + grace_ms


def interrupt(state: State, consumer: Consumer) -> None:
    """Count an interruption for each message that a consumer holds.

    Call this before the broker deactivates a consumer that may be working on its messages.
    """
    backlog = consumer.queue.backlog
    for start, end in consumer.in_flight if state.version > 1 else Ranges():
        counts = backlog.values(Column.INTERRUPTIONS, start, end)
        raised = [min(each + 1, REDELIVERIES_MAX) for each in counts]
        backlog.set_values(Column.INTERRUPTIONS, start, raised)


def dead_letter(state: State, queue: Queue, start: int, end: int, reason: str) -> None:
    """Move messages to the queue's dead-letter queue, or on their way to its exchange.

    No limit applies: the tenant holds no more than before, and a refusal would lose them.
    """
    tenant, name = state.tenants[queue.tenant], queue.settings.dead_letter_queue
    if dead_letters.configured_address(queue.kind, queue.settings) is not None:
        name = _pending_queue(tenant).name
    target = tenant.queues.get(name or "", tenant.dead_queue)
    if name is not None and target is queue and reason == "rejected":
        _to_own_end(state, queue, start, end)
        return
    if target is queue:
        # The built-in dead-letter queue has a setting, such as a TTL, and has no queue beyond it.
        name = None
    runs, attributes = queue.backlog.runs(start, end), _kept_attributes(queue, target, start, end)
    event = Event.DROPPED if name is None else Event.DEAD_LETTERED
    remove(state, queue, start, end, Event.EXPIRED if reason == "expired" else event)
    if name is None:
        queue.counters.discarded += end - start
        return
    queue.counters.dead_lettered += end - start
    mark, done = DeadLetter(reason, queue.name), 0
    for run in runs:
        enqueue(state, target, run, attributes.cut(done, done + len(run.sizes)), dead_letter=mark)
        done += len(run.sizes)


def _pending_queue(tenant: Tenant) -> Queue:
    name = dead_letters.PENDING_QUEUE
    if name not in tenant.queues:
        tenant.last_queue_id += 1
        tenant.queues[name] = Queue(tenant.name, name, tenant.last_queue_id, tenant.retired_epoch)
    return tenant.queues[name]


def _kept_attributes(queue: Queue, target: Queue, start: int, end: int) -> DeliveryAttributes:
    """Return the keys that dead letters keep. A queue knows keys only if it uses them itself."""
    # Those that no exchange takes go on from the pending queue to one that may order by key.
    needs_keys = target.settings.order_by_key or target.kind is QueueKind.PENDING_DEAD_LETTERS
    if not (needs_keys and queue.settings.is_keyed):
        return NO_ATTRIBUTES
    return DeliveryAttributes(queue.backlog.values(Column.KEY, start, end).tolist())


def _to_own_end(state: State, queue: Queue, start: int, end: int) -> None:
    """Move messages that were rejected in the built-in dead-letter queue to its end.

    They keep their first reason and origin.
    """
    for mark, first, stop in list(
        equal_runs(map(queue.backlog.dead_letter, range(start, end)), start)
    ):
        runs = queue.backlog.runs(first, stop)
        remove(state, queue, first, stop, Event.DEAD_LETTERED)
        for run in runs:
            enqueue(state, queue, run, dead_letter=mark or DeadLetter("rejected", queue.name))


def expire(state: State, queue: Queue, start: int, end: int) -> None:
    queue.counters.expired += end - start
    dead_letter(state, queue, start, end, "expired")


def requeue(
    state: State,
    queue: Queue,
    start: int,
    end: int,
    *,
    is_failure: bool,
    has_left: bool = False,
    is_late: bool = False,
    is_unsent: bool = False,
) -> None:
    """Retry or dead-letter messages that have been taken back from a consumer.

    A failure is a nack, unless the consumer `has_left`, or `is_late` with its answer. Messages that
    are `is_unsent` never reached the client, and so will not be marked as redelivered.
    """
    state.work.add(work.RUN_NS)
    state.history.record(Event.RETURNED, queue.place, start, end)
    state.dirty_queues[queue] = None
    left = Ranges([(start, end)])
    for marked, dispose in ((queue.outdated, _supersede), (queue.expired, expire)):
        for marked_span in marked.remove(start, end):
            left.remove(*marked_span)
            dispose(state, queue, *marked_span)
    for span in left:
        if is_unsent:
            queue.offer(*span)
            continue
        for attempts, first, stop in equal_runs(
            queue.backlog.values(Column.ATTEMPTS, *span), span[0]
        ):
            failures = min(max(attempts - 1, 0) + is_failure, REDELIVERIES_MAX + 1)
            limit = queue.settings.max_redeliveries
            if is_failure and limit is not None and failures > limit:
                dead_letter(state, queue, first, stop, "max-redeliveries")
            else:
                queue.backlog.set_values(Column.ATTEMPTS, first, [failures + 1] * (stop - first))
                if failures >= backoff.FAILING_FROM and state.version > 1:
                    for new in list(queue.failing.outside(first, stop)):
                        queue.failing.add(*new)
                delay_ms = backoff.delay_ms(
                    queue.settings, failures * is_failure, has_left=has_left, version=state.version
                )
                _retry(state, queue, first, stop, delay_ms)
                if delay_ms and (has_left or is_late) and state.version > 1:
                    queue.is_held_up = True


def _retry(state: State, queue: Queue, start: int, end: int, delay_ms: int) -> None:
    if not delay_ms:
        queue.offer(start, end)
        return
    queue.backing_off.add(start, end)
    queue.backoff_times.add(state.now_ms + delay_ms, start, end, queue.backing_off)


def end_back_off(state: State, queue: Queue) -> None:
    """End the default back-off, so a consumer that takes over starts with the oldest message."""
    if state.version > 1 and queue.has_total_order and not queue.settings.redelivery_delay_ms:
        for start, end in queue.backing_off.remove(0, NO_END):
            state.work.add(work.RUN_NS)
            queue.offer(start, end)


def _supersede(state: State, queue: Queue, start: int, end: int) -> None:
    queue.counters.superseded += end - start
    remove(state, queue, start, end, Event.DROPPED)


def drop_head(state: State, queue: Queue, count_max: int) -> int:
    """Drop a run of the messages that are over the waiting limits. Returns how many that was."""
    if (span := waiting_limits.excess(queue, count_max)) is None:
        return 0
    start, end = span
    queue.counters.dropped += end - start
    if queue.settings.keeps_dropped_heads:
        dead_letter(state, queue, start, end, "maxlen")
    else:
        remove(state, queue, start, end, Event.DROPPED)
    return end - start


def drop_overflow(state: State, queue: Queue, count_max: int) -> bool:
    """Drop the oldest messages over the limits. Returns whether it stopped at `count_max`.

    The newest message stays, and so do all that consumers hold. Replayed messages do not count
    against the limits here.
    """
    settings, backlog, replay = queue.settings, queue.backlog, queue.replay
    apart = (replay.held, replay.held_bytes) if replay else (0, 0)
    spans = (
        [(0, replay.start), (replay.next, backlog.end - 1)]
        if replay and replay.held
        else [(0, backlog.end - 1)]
    )
    while count_max > 0:
        extra = backlog.count - apart[0] - (settings.max_messages or NO_END)
        extra_bytes = backlog.bytes - apart[1] - (settings.max_bytes or NO_END)
        waiting = filter(None, (queue.first_waiting(*span) for span in spans))
        if max(extra, extra_bytes) <= 0 or not (oldest := next(waiting, None)):
            return False
        start, end = oldest[0], min(oldest[1], oldest[0] + count_max)
        end = min(start + extra, end) if extra > 0 else backlog.fit(start, end, extra_bytes)[0]
        queue.counters.dropped += end - start
        count_max -= end - start
        remove(state, queue, start, end, Event.DROPPED)
    return True
