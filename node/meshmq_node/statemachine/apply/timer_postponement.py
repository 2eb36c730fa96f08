"""Postpones the timers that are due, for an entry that cannot be applied because one raises.

Nothing is removed, so the operator has a day in which to move the messages, or to mend the bug.
"""

from msgspec.structs import replace

from meshmq.errors import quoted
from meshmq_node.statemachine.apply import lifetimes
from meshmq_node.statemachine.mqtt import session_lifecycle
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import NO_END
from meshmq_node.statemachine.state import State

_POSTPONEMENT_MS = 86_400_000


def postpone_timers(state: State) -> list[str]:
    """Returns the names of the queues, sessions and retained topics whose timers were due."""
    now_ms, names = state.now_ms, []
    for tenant, name in state.timers.take_due(now_ms, NO_END):
        state.mark_dirty(tenant, name)  # Dispatch then sets the timer again.
        if (queue := state.find_queue(tenant, name)) is not None:
            _postpone_queue(queue, now_ms)
            names.append(f"queue {quoted(name)} of tenant {quoted(tenant)}")
    for tenant, client_id in state.session_timers.take_due(now_ms, NO_END):
        session = state.tenants[tenant].mqtt.sessions[client_id]
        session.left_ms += _POSTPONEMENT_MS
        session_lifecycle.set_timer(state, session)
        names.append(f"session {quoted(client_id)} of tenant {quoted(tenant)}")
    for tenant, topic in state.retained_timers.take_due(now_ms, NO_END):
        records = state.tenants[tenant].mqtt.retained.records
        records[topic] = replace(records[topic], expiry_ms=now_ms + _POSTPONEMENT_MS)
        state.retained_timers.set((tenant, topic), records[topic].expiry_ms)
        names.append(f"retained topic {quoted(topic)} of tenant {quoted(tenant)}")
    return names


def _postpone_queue(queue: Queue, now_ms: int) -> None:
    later_ms = now_ms + _POSTPONEMENT_MS
    for table, live in (
        (queue.expiry_times, queue.backlog.held),
        (queue.due_times, queue.scheduled),
        (queue.backoff_times, queue.backing_off),
    ):
        while table.next_ms <= now_ms:
            table.add(later_ms, *table.take(NO_END), live)
    for consumer in queue.consumers:
        consumer.timed_since_ms = later_ms
    if queue.lease is not None and queue.lease.ends_ms <= now_ms:
        queue.lease.ends_ms = later_ms
    lifetimes.postpone(queue, now_ms, later_ms)
