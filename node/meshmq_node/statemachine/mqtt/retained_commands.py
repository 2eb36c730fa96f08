"""How retained messages are kept, given to new subscriptions, and copied to other sites."""

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq_node.statemachine import work
from meshmq_node.statemachine.apply import message_lifecycle
from meshmq_node.statemachine.effects import CopiesArrived
from meshmq_node.statemachine.mqtt.commands import Recall, SendCopies
from meshmq_node.statemachine.mqtt.retained import Record
from meshmq_node.statemachine.mqtt.session_table import MqttSession
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.timetable import NEVER
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

_CLEARED_MS = 30 * 86_400_000
_EXPIRIES_MAX = 256  # This limit and the next are for each entry.
_SEARCH_EFFORT_MAX = 1000  # In topics.
_PATTERN_EFFORT = 4
_COPY = ForwardingFlags(is_retained=True, is_copy=True, is_optional=True)


def keep(
    state: State,
    tenant: Tenant,
    stamp: Stamp,
    envelopes: list[bytes],
    run: Run,
    flags: ForwardingFlags | None,
    *,
    is_checked: bool = False,
) -> None:
    """Retain messages. The latest stamp wins, whichever site gave it.

    Only an imported run has `flags`. A run that `is_checked` has already been found to fit.
    """
    store, copied = tenant.mqtt.retained, []
    is_copy = flags is not None and flags.is_copy
    for at, (packed, size) in enumerate(zip(envelopes, run.sizes, strict=True)):
        state.work.add(work.RETAIN_NS)
        topic = envelope.topic_of(packed).decode()
        order = stamp.time_ms, stamp.incarnation, stamp.index, stamp.ordinal + at
        if (old := store.records.get(topic)) is not None and old.order >= order:
            continue
        if flags is not None and not state.remote_sites.policy.may_import(topic):
            continue
        is_cleared = size == envelope.body_start(packed)
        if is_cleared and not state.sites:
            _forget(state, tenant, topic)
            continue
        if not is_checked and store.refusal(tenant.settings, [packed], [size]):
            # Nobody can be told of the refusal, and queues already have the message. The older
            # value is removed, so that it is not taken for the latest.
            tenant.mqtt.counters.retained_refused += 1
            if old is not None and not old.is_cleared:
                _forget(state, tenant, topic)
            continue
        expiry_ms = envelope.expiry_ms(envelope.header_of(packed), stamp.time_ms)
        expiry_ms = min(state.now_ms + _CLEARED_MS if is_cleared else expiry_ms, NEVER)
        store.serial += 1
        place, serial = (run.position + at, size, run.parts), 0 if is_copy else store.serial
        store.put(topic, Record(order, *place, expiry_ms, is_cleared, flags is not None, serial))
        state.retained_timers.set((tenant.name, topic), expiry_ms or NEVER)
        copied += [topic] if is_copy and not is_cleared else []
        if (surplus := store.surplus) is not None:
            _forget(state, tenant, surplus)
    if copied:
        state.effects.append(CopiesArrived(tenant.name, copied))


def run_timers(state: State) -> None:
    for name, topic in state.retained_timers.take_due(state.now_ms, _EXPIRIES_MAX):
        state.tenants[name].mqtt.retained.remove(topic)


def _forget(state: State, tenant: Tenant, topic: str) -> None:
    tenant.mqtt.retained.remove(topic)
    state.retained_timers.set((tenant.name, topic), NEVER)


def recall(state: State, session: MqttSession, command: Recall) -> None:
    """Put retained messages in a session's queue.

    Each topic's value is read now, so that an old value never follows a newer one.
    """
    tenant = state.tenants[session.tenant]
    if (queue := tenant.queues.get(session.queue)) is None:
        return
    held = queue.backlog.held
    session.recalled = {at: text for at, text in session.recalled.items() if at in held}
    for topic in command.topics:
        record = tenant.mqtt.retained.current(topic, state.now_ms)
        if record is not None and record.serial <= command.serial:
            session.recalled[queue.backlog.end] = command.filter
            message_lifecycle.enqueue(state, queue, record.run)


def send_copies(state: State, command: SendCopies) -> None:
    """Put retained messages that another site is owed in its outbox.

    Only those published here are sent: as with any message, an import is never exported again.
    """
    site = state.sites.get(command.site)
    if site is None or (owed := site.owed.get(command.tenant)) is None:
        return
    tenant, effort = state.tenants[command.tenant], _SEARCH_EFFORT_MAX
    store = tenant.mqtt.retained
    while owed and effort > 0:
        pattern, after = next(iter(owed.items()))
        found, cursor, looked = store.scan([pattern], after, effort, is_indexed=state.version > 1)
        for topic in found:
            record = store.records[topic]
            if not record.is_foreign and tenant.barrier(site.name, topic) is None:
                state.export(tenant, site.name, record.run, _COPY)
        if cursor is not None:
            owed[pattern] = cursor
            return
        del owed[pattern]
        effort -= (looked if state.version > 1 else len(found)) + _PATTERN_EFFORT
    if not owed:
        del site.owed[command.tenant]
