"""Dead-letters a whole backlog, however deep, in steps that each fit an entry."""

from meshmq_node.statemachine import work
from meshmq_node.statemachine.apply import message_lifecycle
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues.backlog import Backlog, Column, Run
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.departures import SESSION_OVER_QUOTA, PendingDeadLetters
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

_STEP_MESSAGES = 512
_RUN_EFFORT = 16  # A run costs as much as this many messages.
_EXEMPT_BYTES_MIN = 16 * 2**20
_REMEMBERED_MAX = 2**24
_PRUNE_BITS = 16


def schedule(state: State, pending: PendingDeadLetters) -> None:
    """Give the work to the tenant's built-in dead-letter queue, which cannot be deleted."""
    if pending.backlog.count:
        dead_queue = state.tenants[pending.origin[0]].dead_queue
        dead_queue.pending_dead_letters.append(pending)
        state.dirty_queues[dead_queue] = None


def schedule_session_queue(state: State, queue: Queue) -> int:
    """Dead-letter the messages of an MQTT queue that is about to end. Returns their number."""
    tenant = state.tenants[queue.tenant]
    pending = PendingDeadLetters(Backlog(), queue.place, SESSION_OVER_QUOTA, tenant.dead_queue.name)
    pending.backlog.absorb(queue.backlog)
    queue.forget_all()
    tenant.queued_bytes -= pending.backlog.bytes
    schedule(state, pending)
    return pending.backlog.count


def step(state: State, dead_queue: Queue) -> int:
    """Move some of what is pending. Returns the effort, in messages."""
    pending = dead_queue.pending_dead_letters[0]
    start, end = pending.backlog.held.first()
    effort = move(state, pending, start, min(end, start + _STEP_MESSAGES))
    if not pending.backlog.count:
        del dead_queue.pending_dead_letters[0]
    return effort


def move(state: State, pending: PendingDeadLetters, start: int, end: int) -> int:
    """Dead-letter a range, ignoring the target's limits. Returns the effort, in messages."""
    tenant, backlog = state.tenants[pending.origin[0]], pending.backlog
    runs = backlog.runs(start, end)
    effort = end - start + len(runs) * _RUN_EFFORT
    state.work.add(len(runs) * work.RUN_NS + (end - start) * work.COPY_NS)
    if pending.reason == SESSION_OVER_QUOTA:
        backlog.release(start, end)
        for run in runs:
            _keep_once(state, tenant, pending, start, run)
            start += len(run.sizes)
        return effort
    target = tenant.queues.get(pending.target or "", tenant.dead_queue)
    has_keys = pending.is_keyed and target.settings.order_by_key
    attributes = (
        DeliveryAttributes(backlog.values(Column.KEY, start, end).tolist())
        if has_keys
        else NO_ATTRIBUTES
    )
    tenant.queued_bytes -= backlog.release(start, end)
    event = Event.DROPPED if pending.target is None else Event.DEAD_LETTERED
    state.history.record(event, pending.origin, start, end)
    done = 0
    for run in runs if pending.target is not None else []:
        own = attributes.cut(done, done + len(run.sizes))
        message_lifecycle.enqueue(state, target, run, own, dead_letter=pending.dead_letter)
        done += len(run.sizes)
    return effort


def _keep_once(
    state: State, tenant: Tenant, pending: PendingDeadLetters, sequence: int, run: Run
) -> None:
    """Dead-letter an MQTT session's messages, except those that another session already has.

    Many sessions may have held a message, and they may end at different times. These dead letters
    are outside the tenant's limit, or an absent client could still block publishers. So that they
    cannot fill the disk either, they have a separate allowance, at least as large as that limit.
    """
    session_table, count, limit = tenant.mqtt, len(run.sizes), tenant.settings.max_bytes
    new = list(session_table.dead_positions.outside(run.position, run.position + count))
    is_full = limit is not None and tenant.dead_queue.exempt_bytes >= max(limit, _EXEMPT_BYTES_MIN)
    event = Event.DROPPED if new and is_full else Event.DEAD_LETTERED
    state.history.record(event, pending.origin, sequence, sequence + count)
    for first, end in new:
        if is_full:
            session_table.counters.discarded_messages += end - first
            continue
        session_table.counters.dead_lettered_messages += end - first
        own = run.cut(first - run.position, end - run.position)
        message_lifecycle.enqueue(state, tenant.dead_queue, own, dead_letter=pending.dead_letter)
        before = session_table.dead_positions.count
        session_table.dead_positions.add(first, end)
        if before >> _PRUNE_BITS != session_table.dead_positions.count >> _PRUNE_BITS:
            _prune(state, tenant, run.position)


def _prune(state: State, tenant: Tenant, floor: int) -> None:
    """Forget the positions before the oldest message of any session, or before `floor`."""
    backlogs = [tenant.queues[name].backlog for name in tenant.mqtt.members]
    backlogs += [each.backlog for each in tenant.dead_queue.pending_dead_letters]
    state.work.add(len(backlogs) * work.RUN_NS)
    oldest = [each.position(each.lowest) for each in backlogs if each.count]
    positions = tenant.mqtt.dead_positions
    positions.remove(0, min([floor, *oldest]))
    while positions.count > _REMEMBERED_MAX:
        positions.remove(*positions.first())
