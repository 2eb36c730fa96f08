"""A session's subscriptions, and the queues that those of QoS 1 and 2 need."""

from collections.abc import Iterable

from msgspec.structs import replace

from meshmq.errors import Problem
from meshmq_node.statemachine import problems, settings, work
from meshmq_node.statemachine.apply import queue_commands
from meshmq_node.statemachine.commands import Interest
from meshmq_node.statemachine.effects import Subscribed
from meshmq_node.statemachine.mqtt import filters, retained
from meshmq_node.statemachine.mqtt.commands import Subscription
from meshmq_node.statemachine.mqtt.session_table import (
    MqttSession,
    filters_per_session_max,
    group_of,
)
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.statemachine.sites import mqtt_groups
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant


def subscribe(state: State, session: MqttSession, wanted: list[Subscription]) -> Subscribed:
    tenant = state.tenants[session.tenant]
    before = {each.filter: session.subscriptions.get(each.filter) for each in wanted}
    drops_queued = session.queues_any([each.filter for each in wanted if not each.qos])
    refusals = []
    for each in wanted:
        refusals.append(_refusal(state, session, each) or _join(state, tenant, session, each))
        if refusals[-1] is None:
            _replace(state, tenant, session, each.filter, each)
    made = [each for each, refusal in zip(wanted, refusals, strict=True) if refusal is None]
    queue = tenant.queues.get(session.queue)
    # A packet may name a filter twice, and then only the last counts.
    added = _queued_patterns([session.subscriptions[each.filter] for each in made])
    problem = None
    if drops_queued or state.version < 2 or (queue is None and added):
        problem = _update_queue(state, tenant, session)
    elif queue is not None and added:
        problem = queue_commands.add_subscriptions(state, queue, added)
    if problem is not None:
        for at, each in enumerate(wanted):
            if not refusals[at] and not filters.parse(each.filter).queue:
                refusals[at] = problem
                _replace(state, tenant, session, each.filter, before[each.filter])
    return Subscribed(refusals, tenant.mqtt.retained.serial)


def unsubscribe(state: State, session: MqttSession, texts: list[str]) -> None:
    tenant, drops_queued = state.tenants[session.tenant], session.queues_any(texts)
    for text in texts:
        _replace(state, tenant, session, text, None)
    if drops_queued or state.version < 2:
        _update_queue(state, tenant, session)


def unsubscribe_all(state: State, session: MqttSession) -> int:
    """Undo all of a session's subscriptions. Returns how many messages went with them."""
    tenant = state.tenants[session.tenant]
    count = sum(
        _replace(state, tenant, session, text, None) for text in list(session.subscriptions)
    )
    return count + _remove_member(state, tenant, session, session.queue)


def _refusal(state: State, session: MqttSession, wanted: Subscription) -> Problem | None:
    tenant = state.tenants[session.tenant]
    session_table, parsed = tenant.mqtt, filters.parse(wanted.filter)
    if parsed.names_queue and parsed.queue not in tenant.queues:
        return problems.queue_not_found(parsed.queue)
    if wanted.filter in session.subscriptions:
        return None
    if len(session.subscriptions) >= (most := filters_per_session_max(state.version)):
        return problems.too_many("filters in a session", most)
    if session_table.filter_count >= settings.SUBSCRIPTIONS_PER_TENANT_MAX:
        return problems.too_many("filters in a tenant", settings.SUBSCRIPTIONS_PER_TENANT_MAX)
    if session_table.filter_levels >= settings.SUBSCRIPTION_LEVELS_MAX:
        return problems.too_many("levels in a tenant's filters", settings.SUBSCRIPTION_LEVELS_MAX)
    return None


def _join(
    state: State, tenant: Tenant, session: MqttSession, wanted: Subscription
) -> Problem | None:
    if not (name := group_of(wanted)):
        return None
    members = tenant.mqtt.members.get(name, {})
    if len(members) >= settings.CONSUMERS_PER_QUEUE_MAX and session.client_id not in members:
        return problems.too_many("sessions in a group", settings.CONSUMERS_PER_QUEUE_MAX)
    changes = QueueChanges("non-exclusive", filters.parse(wanted.filter).patterns)
    if not members and (problem := queue_commands.define(state, tenant, name, changes)):
        return problem
    _add_member(state, tenant, session, name)
    return None


def _queued_patterns(subscriptions: Iterable[Subscription]) -> list[str]:
    parsed = [filters.parse(each.filter) for each in subscriptions if each.qos]
    return [pattern for each in parsed if not each.queue for pattern in each.patterns]


def _update_queue(state: State, tenant: Tenant, session: MqttSession) -> Problem | None:
    patterns = tuple(_queued_patterns(session.subscriptions.values()))
    name = session.queue
    if not patterns and name not in tenant.queues:
        return None
    changes = QueueChanges(subscriptions=patterns, dead_letter_queue=None)
    if problem := queue_commands.define(state, tenant, name, changes):
        return problem
    _add_member(state, tenant, session, name)
    return None


def _replace(
    state: State, tenant: Tenant, session: MqttSession, text: str, new: Subscription | None
) -> int:
    """Returns how many messages went with a group that this ended."""
    state.work.add(work.SUBSCRIPTION_NS)
    old = session.subscriptions.pop(text, None)
    if new is not None:
        session.subscriptions[text] = new
    added = tenant.mqtt.count(new, 1) if new else []
    removed = tenant.mqtt.count(old, -1) if old else []
    if added or removed:
        state.change_interest(_interest(tenant, removed), _interest(tenant, added))
    if old and (group := group_of(old)) and not (new and new.qos):
        return _remove_member(state, tenant, session, group)
    return 0


def _interest(tenant: Tenant, patterns: list[str]) -> list[Interest]:
    return [(tenant.name, retained.INTEREST, pattern) for pattern in patterns]


def _add_member(state: State, tenant: Tenant, session: MqttSession, name: str) -> None:
    tenant.mqtt.members.setdefault(name, {})[session.client_id] = session
    review(state, tenant, name)


def _remove_member(state: State, tenant: Tenant, session: MqttSession, name: str) -> int:
    session_table = tenant.mqtt
    if name not in session_table.members:
        return 0
    del session_table.members[name][session.client_id]
    if session_table.members[name]:
        review(state, tenant, name)
        return 0
    del session_table.members[name]
    _set_abandoned_size(state, tenant, name, None)
    return queue_commands.delete(state, tenant.queues[name])


def review(state: State, tenant: Tenant, name: str) -> None:
    """Update an MQTT queue's limit after its sessions have connected or left.

    A full queue refuses publishers only while it has a client. Otherwise its sessions end.
    """
    if (members := tenant.mqtt.members.get(name)) is None:
        return
    queue, is_attended = tenant.queues[name], any(each.node for each in members.values())
    quota = tenant.settings.mqtt_session_max_bytes if is_attended else None
    queue.settings = replace(queue.settings, max_bytes=quota)
    _set_abandoned_size(state, tenant, name, None if is_attended else queue.backlog.bytes)
    state.dirty_queues[queue] = None


def _set_abandoned_size(state: State, tenant: Tenant, name: str, size: int | None) -> None:
    """Every site routes a group's messages by whether it has a member connected here."""
    was_away, is_away = name in tenant.mqtt.abandoned, size is not None
    tenant.mqtt.set_abandoned_size(name, size)
    is_heeded = state.remote_sites.out_of_reach is not None
    if was_away != is_away and is_heeded and mqtt_groups.is_group(name):
        mark = mqtt_groups.away_mark(tenant.name, name)
        state.change_interest([mark] if was_away else [], [mark] if is_away else [])
        tenant.forget_routes()
