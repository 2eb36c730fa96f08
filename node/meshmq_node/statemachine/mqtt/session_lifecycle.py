"""The life of a session: its connections, its will, and its end."""

from meshmq.errors import Problem, quoted
from meshmq_node.statemachine import problems, work
from meshmq_node.statemachine.access.users import ADMIN
from meshmq_node.statemachine.apply import bulk_dead_letters, unbinding
from meshmq_node.statemachine.commands import DeleteQueue, Unbind
from meshmq_node.statemachine.effects import Evicted, SessionEnded, SessionLost
from meshmq_node.statemachine.mqtt import subscription_commands
from meshmq_node.statemachine.mqtt.commands import Close, Open, Will
from meshmq_node.statemachine.mqtt.session_table import (
    SESSIONS_MAX,
    WILL_BYTES_MAX,
    DueWill,
    MqttSession,
)
from meshmq_node.statemachine.queues.timetable import NEVER
from meshmq_node.statemachine.state import Boot, State
from meshmq_node.statemachine.tenant import Tenant

OPEN_MS_MAX = 3000
_ENDINGS_MAX = 64  # Sessions that may end in one entry. Later ticks end the rest.
_ENDING_FILTERS_MAX = 1000  # The filters of those sessions together. Version 1 had no such limit.

TAKEN_OVER = Problem(
    "session-taken-over",
    "Another connection has this client id now.",
    "Give each client an id of its own.",
)
CUT_OFF = Problem(
    "no-quorum", "This node lost touch with its site.", "Connect again, to any node of the site."
)
OVERTAKEN = Problem(TAKEN_OVER.code, "Another connection took this client id meanwhile.")


def open_session(state: State, node: str, command: Open) -> Problem | int:
    """Returns whether the session was there already."""
    if (tenant := state.tenants.get(command.tenant)) is None:
        return problems.tenant_not_found(command.tenant)
    session_table = tenant.mqtt
    session = session_table.sessions.get(command.client_id)
    if problem := _refusal(state, tenant, session, command):
        return problem
    if session is not None:
        disconnect(state, session, TAKEN_OVER)
        _run_due_timers(state, session)
        if command.clean_start and command.client_id in session_table.sessions:
            _end(state, session)
    is_present = command.client_id in session_table.sessions
    if not (session and is_present):
        session = session_table.sessions[command.client_id] = MqttSession(
            tenant.name, command.client_id
        )
    session_table.generation += 1
    session.generation, session.user = session_table.generation, command.user
    session.node, session.client = node, command.client
    session.expiry_ms = min(command.expiry_ms, tenant.settings.mqtt_session_expiry_ms)
    _set_will(tenant, session, command.will)
    state.boots[node].clients[command.client] = session
    _review(state, session)
    return is_present


def _refusal(
    state: State, tenant: Tenant, session: MqttSession | None, command: Open
) -> Problem | None:
    if problem := refuse_other_user(tenant, command.client_id, command.user):
        return problem
    is_late = state.now_ms - command.asked_ms > OPEN_MS_MAX
    if session is not None and _ends_ms(session) > state.now_ms:
        if is_late or session.generation != command.generation:
            return OVERTAKEN
    elif is_late and command.expiry_ms:
        return OVERTAKEN  # The client was turned away, and must not find a session next time.
    elif session is None and len(tenant.mqtt.sessions) >= SESSIONS_MAX:
        return problems.too_many("MQTT sessions in a tenant", SESSIONS_MAX)
    growth = _size(command.will) - _size(session.will if session else None)
    if tenant.mqtt.will_bytes + growth > WILL_BYTES_MAX:
        return problems.too_many("bytes in a tenant's wills", WILL_BYTES_MAX)
    return None


def refuse_other_user(tenant: Tenant, client_id: str, user: str) -> Problem | None:
    """Refuse a client id whose session belongs to another user, who can still log in."""
    session, oauth = tenant.mqtt.sessions.get(client_id), tenant.settings.oauth
    if session is None or session.user in ("", user):
        return None
    if session.user in tenant.users or session.user == ADMIN or (oauth and oauth.default_user):
        message = f"The client id {quoted(client_id)} has a session of another user."
        return Problem("not-authorized", message, "Choose another client id.")
    return None


def close(state: State, session: MqttSession, command: Close) -> None:
    tenant = state.tenants[session.tenant]
    if command.expiry_ms is not None:
        session.expiry_ms = min(command.expiry_ms, tenant.settings.mqtt_session_expiry_ms)
    if command.drops_will:
        _set_will(tenant, session, None)
    disconnect(state, session, TAKEN_OVER)


def lose(state: State, lost: Boot) -> None:
    for client in sorted(lost.clients):
        disconnect(state, lost.clients[client], CUT_OFF)


def disconnect(state: State, session: MqttSession, problem: Problem) -> None:
    """Detach a session from its connection. Its timer then sees to its will and its expiry."""
    if not session.node:
        return
    state.work.add(work.COMMAND_NS)
    if session.node == state.local_node:
        state.effects.append(SessionLost(session.client, problem))
    del state.boots[session.node].clients[session.client]
    session.node, session.client, session.left_ms, session.is_halted = "", 0, state.now_ms, False
    queue = state.find_queue(session.tenant, session.queue)
    for consumer in list(queue.consumers) if queue else ():
        state.notify(consumer, Evicted(consumer.number, problem))
        unbinding.unbind(state, state.boots[consumer.node], Unbind(consumer.number))
    _review(state, session)


def delete(state: State, command: DeleteQueue) -> Problem | int:
    """Delete an MQTT queue by ending its session or, for a group's queue, all its sessions."""
    if (queue := state.find_queue(command.tenant, command.name)) is None:
        return problems.queue_not_found(command.name)
    count = ending_with(state.tenants[queue.tenant], queue.name)
    _end_members(state, state.tenants[queue.tenant], queue.name, "deleted")
    return count


def ending_with(tenant: Tenant, name: str) -> int:
    """How many messages go if a queue's sessions end: theirs, and those of groups left empty."""
    members = tenant.mqtt.members
    ending = members.get(name, {})
    names = {name, *(each for s in ending.values() for each in (s.queue, *s.groups()))}
    emptied = (each for each in names if members.get(each, {}).keys() <= ending.keys())
    return sum(tenant.queues[each].backlog.count for each in emptied if each in tenant.queues)


def end_all(state: State, tenant: Tenant) -> None:
    """End the sessions of a tenant that is being deleted. Wills are dropped, as nobody is left."""
    for _, session in sorted(tenant.mqtt.sessions.items()):
        disconnect(state, session, problems.tenant_not_found(tenant.name))
        _end(state, session)
    for key in [key for key in state.due_wills if key[0] == tenant.name]:
        del state.due_wills[key]


def run_timers(state: State) -> None:
    """Release due wills, and end sessions that have expired or are over their quota.

    Call this after an entry's commands, before its messages are handed out.
    """
    filters = 0
    for name, client_id in state.session_timers.take_due(state.now_ms, _ENDINGS_MAX):
        session = state.tenants[name].mqtt.sessions[client_id]
        if filters >= _ENDING_FILTERS_MAX and state.version > 1:
            set_timer(state, session)
        else:
            filters += len(session.subscriptions)
            _run_due_timers(state, session)
    grown: dict[Tenant, None] = {}
    for queue in [each for each in state.dirty_queues if each.kind.is_mqtt]:
        tenant = state.tenants[queue.tenant]
        if queue.name in tenant.mqtt.abandoned and queue in state.dirty_queues:
            tenant.mqtt.set_abandoned_size(queue.name, queue.backlog.bytes)
            grown[tenant] = None
            if queue.backlog.bytes > tenant.settings.mqtt_session_max_bytes:
                _end_members(state, tenant, queue.name, "over_quota")
    for tenant in grown:
        _leave_room(state, tenant)


def _leave_room(state: State, tenant: Tenant) -> None:
    """Together, abandoned sessions may have half of their tenant's room. The largest go first."""
    session_table, limit = tenant.mqtt, tenant.settings.max_bytes
    if limit is None or session_table.abandoned_bytes <= limit // 2:
        return
    # Messages may have expired since each size was recorded.
    for name in list(session_table.abandoned):
        session_table.set_abandoned_size(name, tenant.queues[name].backlog.bytes)
    if session_table.abandoned_bytes <= limit // 2:
        return
    for name in sorted(
        session_table.abandoned, key=lambda name: (-session_table.abandoned[name], name)
    ):
        # Leave room to spare, so that this is rarely needed.
        if session_table.abandoned_bytes <= limit * 9 // 20:
            return
        _end_members(state, tenant, name, "over_quota")


def set_timer(state: State, session: MqttSession) -> None:
    time_ms = min(_will_ms(session), _ends_ms(session))
    state.session_timers.set((session.tenant, session.client_id), time_ms)


def _ends_ms(session: MqttSession) -> int:
    return NEVER if session.node else min(session.left_ms + session.expiry_ms, NEVER)


def _will_ms(session: MqttSession) -> int:
    return NEVER if session.node or not session.will else session.left_ms + session.will.delay_ms


def _review(state: State, session: MqttSession) -> None:
    set_timer(state, session)
    for name in (session.queue, *session.groups()):
        subscription_commands.review(state, state.tenants[session.tenant], name)


def _run_due_timers(state: State, session: MqttSession) -> None:
    if _ends_ms(session) <= state.now_ms:
        _end(state, session, "expired" if session.expiry_ms else "")
        return
    if _will_ms(session) <= state.now_ms:
        _release_will(state, session)
    set_timer(state, session)


def _end_members(state: State, tenant: Tenant, name: str, cause: str) -> None:
    problem = Problem("session-deleted", f"Queue {quoted(name)} was deleted, with its sessions.")
    for _, session in sorted(tenant.mqtt.members.get(name, {}).items()):
        disconnect(state, session, problem)
        _end(state, session, cause)


def _end(state: State, session: MqttSession, cause: str = "") -> None:
    """`cause` names a counter. It is empty if the client asked for the end."""
    session_table = state.tenants[session.tenant].mqtt
    _release_will(state, session)
    dead_lettered = (
        _dead_letter_queues(state, session) if cause == "over_quota" and state.version > 1 else 0
    )
    count = subscription_commands.unsubscribe_all(state, session)
    del session_table.sessions[session.client_id]
    state.session_timers.set((session.tenant, session.client_id), NEVER)
    if cause:
        setattr(session_table.counters, cause, getattr(session_table.counters, cause) + 1)
        session_table.counters.discarded_messages += count
        state.effects.append(
            SessionEnded(session.tenant, session.client_id, cause, count, dead_lettered)
        )


def _dead_letter_queues(state: State, session: MqttSession) -> int:
    """Dead-letter the session's own queue, and the groups of which it is the only member."""
    tenant, count = state.tenants[session.tenant], 0
    for name in (session.queue, *session.groups()):
        if len(tenant.mqtt.members.get(name, {})) == 1:
            count += bulk_dead_letters.schedule_session_queue(state, tenant.queues[name])
    return count


def _release_will(state: State, session: MqttSession) -> None:
    if (will := session.will) is not None:
        _set_will(state.tenants[session.tenant], session, None)
        due = DueWill(session.generation, session.user, will)
        state.due_wills[session.tenant, session.client_id] = due


def _set_will(tenant: Tenant, session: MqttSession, will: Will | None) -> None:
    tenant.mqtt.will_bytes += _size(will) - _size(session.will)
    session.will = will


def _size(will: Will | None) -> int:
    return len(will.envelope) if will else 0
