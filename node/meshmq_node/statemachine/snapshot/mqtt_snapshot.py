"""A tenant's sessions and retained messages, as a snapshot holds them."""

from msgspec.structs import replace

from meshmq_node.statemachine.mqtt import session_lifecycle
from meshmq_node.statemachine.mqtt.commands import Subscription, Will
from meshmq_node.statemachine.mqtt.retained import Record
from meshmq_node.statemachine.mqtt.session_table import MqttSession, SessionCounters, SessionTable
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from meshmq_node.statemachine.queues.ranges import Ranges
from meshmq_node.statemachine.queues.timetable import NEVER
from meshmq_node.statemachine.snapshot.backlog_snapshot import BacklogCollector, Snapshot
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant


class MqttSessionSnapshot(Snapshot):
    client_id: str
    user: str
    generation: int
    expiry_ms: int
    node: str
    client: int
    left_ms: int
    will: Will | None
    is_halted: bool
    subscriptions: list[Subscription]
    incoming: bytes
    outgoing: dict[int, int]
    recalled: dict[int, str]


class SessionTableSnapshot(Snapshot):
    generation: int
    counters: SessionCounters
    sessions: list[MqttSessionSnapshot]
    retained: dict[str, Record]
    serial: int
    dead_positions: bytes = b""


def capture_sessions(
    session_table: SessionTable, collector: BacklogCollector
) -> SessionTableSnapshot:
    snapshots = [
        MqttSessionSnapshot(
            each.client_id,
            each.user,
            each.generation,
            each.expiry_ms,
            each.node,
            each.client,
            each.left_ms,
            each.will,
            each.is_halted,
            list(each.subscriptions.values()),
            each.incoming.pack(),
            dict(each.outgoing),
            dict(each.recalled),
        )
        for each in session_table.sessions.values()
    ]
    records = dict(session_table.retained.records)
    collector.indexes += [record.position >> ORDINAL_BITS for record in records.values()]
    collector.indexes += [index for record in records.values() for index in record.parts]
    serial, dead = session_table.retained.serial, session_table.dead_positions.pack()
    return SessionTableSnapshot(
        session_table.generation, replace(session_table.counters), snapshots, records, serial, dead
    )


def restore_sessions(state: State, tenant: Tenant, snapshot: SessionTableSnapshot) -> None:
    """Restore a tenant's sessions and retained messages. Its queues must be restored first."""
    session_table = tenant.mqtt
    session_table.generation, session_table.counters = snapshot.generation, snapshot.counters
    session_table.dead_positions = Ranges.unpack(snapshot.dead_positions)
    session_table.retained.restore(snapshot.retained, snapshot.serial)
    for topic, record in snapshot.retained.items():
        state.retained_timers.set((tenant.name, topic), record.expiry_ms or NEVER)
    for stored in snapshot.sessions:
        session = session_table.sessions[stored.client_id] = _session(tenant.name, stored)
        if session.node:
            state.boots[session.node].clients[session.client] = session
        session_table.will_bytes += len(session.will.envelope) if session.will else 0
        for subscription in stored.subscriptions:
            session_table.count(subscription, 1)
        for name in (session.queue, *session.groups()):
            if name in tenant.queues:
                session_table.members.setdefault(name, {})[session.client_id] = session
        session_lifecycle.set_timer(state, session)
    for name, members in session_table.members.items():
        if not any(each.node for each in members.values()):
            session_table.set_abandoned_size(name, tenant.queues[name].backlog.bytes)


def _session(tenant: str, stored: MqttSessionSnapshot) -> MqttSession:
    return MqttSession(
        tenant,
        stored.client_id,
        stored.user,
        stored.generation,
        stored.expiry_ms,
        stored.node,
        stored.client,
        stored.left_ms,
        stored.will,
        stored.is_halted,
        {each.filter: each for each in stored.subscriptions},
        Ranges.unpack(stored.incoming),
        stored.outgoing,
        stored.recalled,
    )
