"""Commands that define tenants and queues."""

from collections.abc import Sequence

from msgspec import structs

from meshmq.errors import Problem
from meshmq.topics import level_count
from meshmq_node.statemachine import problems, settings, work
from meshmq_node.statemachine.apply import lifetimes, message_lifecycle, replay_commands
from meshmq_node.statemachine.commands import DeleteQueue, PutQueue, PutTenant
from meshmq_node.statemachine.effects import Evicted
from meshmq_node.statemachine.exchanges import apply_commands as exchange_commands
from meshmq_node.statemachine.exchanges import problems as exchange_problems
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.lease import Lease
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.timetable import NEVER
from meshmq_node.statemachine.rules import problems as rule_problems
from meshmq_node.statemachine.settings import QueueChanges, QueueSettings
from meshmq_node.statemachine.sites import remote_queues
from meshmq_node.statemachine.state import State, exported, lacking
from meshmq_node.statemachine.tenant import Tenant


def put_tenant(state: State, command: PutTenant) -> Problem | None:
    if command.name in state.tenants:
        tenant, new = state.tenants[command.name], command.settings
        if command.only is not None:
            given = {field: getattr(new, field) for field in command.only}
            new = structs.replace(tenant.settings, **given)
        if new.mqtt_session_max_bytes != tenant.settings.mqtt_session_max_bytes:
            _set_session_quota(tenant, new.mqtt_session_max_bytes)
        if new != tenant.settings:
            state.record_changed(tenant.name, "tenant", "")
        tenant.settings = new
        state.users_version += 1
    elif command.only is not None:
        return problems.tenant_not_found(command.name)
    elif len(state.tenants) >= settings.TENANTS_MAX:
        return problems.too_many("tenants", settings.TENANTS_MAX)
    else:
        state.add_tenant(command.name, command.settings, state.history.index)
    return None


def _set_session_quota(tenant: Tenant, quota: int) -> None:
    """Apply a new quota. Only an MQTT queue with a connected client has it as its own limit."""
    for name in tenant.mqtt.members.keys() - tenant.mqtt.abandoned.keys():
        queue = tenant.queues[name]
        queue.settings = structs.replace(queue.settings, max_bytes=quota)


def put_queue(state: State, command: PutQueue) -> Problem | None:
    tenant, name = state.tenants.get(command.tenant), command.name
    if tenant is None:
        return problems.tenant_not_found(command.tenant)
    kind = kind_of(name)
    if kind.is_mqtt:
        return problems.kept_for_mqtt(name)
    if kind is QueueKind.PENDING_DEAD_LETTERS:
        return problems.queue_protected(name, "changed")
    if name not in tenant.queues:
        if not command.replace:
            return problems.queue_not_found(name)
        if not kind.is_created_by_admin:
            return problems.queue_protected(name, "made by hand")
    elif command.replace and tenant.queues[name].lease is not None:
        return problems.queue_protected(name, "replaced while its client has it")
    if kind is QueueKind.RULE:
        old = tenant.queues[name].settings
        new = command.changes.applied_to(QueueSettings() if command.replace else old)
        if (new.subscriptions, new.access) != (old.subscriptions, old.access):
            return rule_problems.kept_for_rule(name)
    return define(state, tenant, name, command.changes, replace=command.replace)


def define(
    state: State,
    tenant: Tenant,
    name: str,
    changes: QueueChanges,
    *,
    replace: bool = False,
    lease: Lease | None = None,
) -> Problem | None:
    """Change a queue's settings, or create the queue."""
    queue = tenant.queues.get(name)
    if queue is None:
        if len(tenant.queues) > settings.QUEUES_PER_TENANT_MAX:
            return problems.too_many("queues in a tenant", settings.QUEUES_PER_TENANT_MAX)
        queue = Queue(tenant.name, name, tenant.last_queue_id + 1, tenant.retired_epoch)
        queue.lease = lease
    defaults = settings.DEAD_QUEUE_SETTINGS if queue is tenant.dead_queue else QueueSettings()
    new = changes.applied_to(defaults if replace else queue.settings)
    if problem := _conflict(tenant, queue, new) or _excess(
        tenant, new.subscriptions, queue.settings.subscriptions
    ):
        return problem
    if new.home is not None and queue.settings.home is None:
        state.work.add(len(tenant.queues) * work.VISIT_NS)
        for other in tenant.queues.values():
            if other.settings.dead_letter_queue == name:
                return remote_queues.takes_dead_letters(name, other.name)
    if name not in tenant.queues:
        state.record_created(tenant.name, "queue", name)
    elif new != queue.settings:
        state.record_changed(tenant.name, "queue", name)
    tenant.queues[name] = queue
    tenant.last_queue_id = max(tenant.last_queue_id, queue.id)
    if new.ack_timeout_ms != queue.settings.ack_timeout_ms:
        for consumer in queue.consumers:
            consumer.timed_sequence = None
    lifetimes.follow_settings(state, queue, new)
    _resettle(state, tenant, queue, new)
    _evict_unlisted(state, queue)
    state.dirty_queues[queue] = None
    return None


def _evict_unlisted(state: State, queue: Queue) -> None:
    for consumer in [each for each in queue.consumers if each.site]:
        if problem := remote_queues.refusal(queue, queue.name, consumer.site):
            state.notify(consumer, Evicted(consumer.number, problem))
            message_lifecycle.interrupt(state, consumer)
            queue.fence(consumer)
            message_lifecycle.leave(state, consumer)


def add_subscriptions(state: State, queue: Queue, subscriptions: list[str]) -> Problem | None:
    """Like `define`, at a cost that hardly grows with the subscriptions that the queue has."""
    tenant, old = state.tenants[queue.tenant], queue.settings.subscriptions
    state.work.add(len(old) * work.VISIT_NS)
    added = lacking(list(dict.fromkeys(subscriptions)), old)
    if problem := _excess(tenant, added):
        return problem
    if added:
        state.record_changed(tenant.name, "queue", queue.name)
    queue.settings = structs.replace(queue.settings, subscriptions=(*old, *added))
    for subscription in added:
        tenant.subscribe(("", queue.name), subscription)
    tenant.subscription_count += len(added)
    tenant.subscription_levels += level_count(added)
    state.change_interest([], exported(queue, added))
    return None


def _conflict(tenant: Tenant, queue: Queue, new: QueueSettings) -> Problem | None:
    old = queue.settings
    if problem := remote_queues.conflict(queue, new):
        return problem
    if new.home is not None and tenant.rule_table.rules_consuming(queue.name):
        return remote_queues.not_unused(queue.name)
    if new.home is not None and tenant.exchanges.bindings_to(queue.name):
        return exchange_problems.has_bindings(queue.name)
    if queue is tenant.dead_queue and (new.subscriptions or new.last_value != "none"):
        return problems.queue_protected(queue.name, "subscribed, or made to keep last values")
    if queue.kind is QueueKind.TOPIC_ENDPOINT and len(new.subscriptions) != 1:
        return problems.bad_settings("A topic endpoint has exactly one subscription")
    if new.order_by_key and new.last_value != "none":
        return problems.bad_settings("A queue cannot have both order_by_key and last_value")
    if new.dead_letter_queue != old.dead_letter_queue and new.dead_letter_queue is not None:
        if new.dead_letter_queue == queue.name:
            return problems.bad_settings("A queue cannot be its own dead_letter_queue")
        target_kind = kind_of(new.dead_letter_queue)
        if target_kind.is_mqtt:
            return problems.kept_for_mqtt(new.dead_letter_queue)
        if not target_kind.is_dead_letter_target:
            return problems.bad_settings("The dead_letter_queue must be an ordinary queue")
        if new.dead_letter_queue not in tenant.queues:
            return problems.dead_letter_queue_missing(new.dead_letter_queue)
        if tenant.queues[new.dead_letter_queue].settings.home is not None:
            return problems.bad_settings("The dead_letter_queue cannot be a remote queue")
    return _misfit(queue, new) or busy(queue, new)


def _misfit(queue: Queue, new: QueueSettings) -> Problem | None:
    """Check the settings that stand for AMQP 0-9-1's arguments."""
    ends = new.auto_delete or new.max_unused_ms is not None
    if (ends or new.dead_letter_exchange is not None) and queue.kind is not QueueKind.ORDINARY:
        return problems.bad_settings(
            "Only an ordinary queue can have auto_delete, max_unused_ms or a dead_letter_exchange"
        )
    if new.dead_letter_routing_key is not None and new.dead_letter_exchange is None:
        return problems.bad_settings("A dead_letter_routing_key needs a dead_letter_exchange")
    return None


def busy(queue: Queue, new: QueueSettings) -> Problem | None:
    """Return why a queue's consumers or messages forbid these settings, if they do."""
    old = queue.settings
    is_used = queue.consumers or queue.backlog.count or queue.departing or queue.is_replaying
    if new.home is not None and is_used:
        return remote_queues.not_unused(queue.name)
    if new.access != old.access and queue.consumers:
        return problems.queue_in_use(queue.name, "its access")
    # Keys are read when a message arrives, and only if the queue needs them then.
    is_rekeyed = (new.order_by_key, new.last_value) != (old.order_by_key, old.last_value)
    if is_rekeyed and (queue.backlog.count or queue.is_replaying):
        return problems.queue_not_empty(queue.name)
    if new.max_priority != old.max_priority and (queue.backlog.count or queue.is_replaying):
        return problems.queue_not_empty(queue.name, "max_priority")
    return None


def _excess(tenant: Tenant, new: Sequence[str], old: Sequence[str] = ()) -> Problem | None:
    growth = len(new) - len(old)
    limit = tenant.settings.max_subscriptions
    held = tenant.subscription_count + tenant.exchanges.binding_count
    if limit is not None and growth > 0 and held + growth > limit:
        return problems.too_many("subscriptions by this tenant's max_subscriptions", limit)
    if tenant.subscription_count + growth > settings.SUBSCRIPTIONS_PER_TENANT_MAX:
        return problems.too_many("subscriptions in a tenant", settings.SUBSCRIPTIONS_PER_TENANT_MAX)
    levels = level_count(new) - level_count(old)
    if tenant.subscription_levels + levels > settings.SUBSCRIPTION_LEVELS_MAX:
        return problems.too_many(
            "levels in a tenant's subscriptions", settings.SUBSCRIPTION_LEVELS_MAX
        )
    return None


def delete_queue(state: State, command: DeleteQueue) -> Problem | int:
    if (queue := state.find_queue(command.tenant, command.name)) is None:
        return problems.queue_not_found(command.name)
    if not queue.kind.is_deletable:
        return problems.queue_protected(queue.name, "deleted")
    if rules := state.tenants[queue.tenant].rule_table.rules_consuming(queue.name):
        return rule_problems.in_use("queue", queue.name, rules)
    return delete(state, queue)


def delete(state: State, queue: Queue) -> int:
    """Delete a queue, and return how many messages it held."""
    tenant = state.tenants[queue.tenant]
    for consumer in queue.consumers:
        del state.boots[consumer.node].consumers[consumer.number]
        state.notify(consumer, Evicted(consumer.number, problems.queue_deleted(queue.name)))
    queue.consumers, queue.selective = [], []
    replay_commands.fail(state, queue, replay_commands.PURGED)
    count = message_lifecycle.purge(state, queue)
    exchange_commands.unbind_queue(state, tenant, queue.name)
    del tenant.queues[queue.name], state.dirty_queues[queue]
    lifetimes.forget(state, queue)
    tenant.semp_notes.forget("queue", queue.name)
    for kind in ("queue", "replay"):
        state.record_deleted(tenant.name, kind, queue.name)
    state.timers.set((tenant.name, queue.name), NEVER)
    tenant.retired_epoch = max(tenant.retired_epoch, queue.epoch)
    _resettle(state, tenant, queue, QueueSettings())
    return count


def _resettle(state: State, tenant: Tenant, queue: Queue, new: QueueSettings) -> None:
    """Give a queue new settings, and bring routes and exported interest into line."""
    old, old_interest = queue.settings, exported(queue)
    queue.settings = new
    tenant.exchanges.former_addresses.note_change(tenant.queues, queue, old)
    count = len(old.subscriptions) + len(new.subscriptions)
    state.work.add(work.QUEUE_NS + count * work.SUBSCRIPTION_NS // 2)
    tenant.has_had_selectors |= bool(new.selector)
    tenant.has_had_last_values |= new.last_value != "none"
    is_rehomed = (old.home, old.home_queue) != (new.home, new.home_queue)
    if is_rehomed or (old.owner, old.open_to_all) != (new.owner, new.open_to_all):
        state.users_version += 1
    subscriber = "", queue.name
    for subscription in lacking(old.subscriptions, new.subscriptions):
        tenant.unsubscribe(subscriber, subscription)
    for subscription in lacking(new.subscriptions, old.subscriptions):
        tenant.subscribe(subscriber, subscription)
    tenant.subscription_count += len(new.subscriptions) - len(old.subscriptions)
    tenant.subscription_levels += level_count(new.subscriptions) - level_count(old.subscriptions)
    tenant.forget_routes()
    state.change_interest(old_interest, new_interest := exported(queue))
    # A message that was sent only for MQTT sessions never becomes a dead letter, so their removed
    # subscriptions need no record.
    if state.version > 1 and state.sites and not queue.kind.is_optional_destination:
        for _, _, subscription in lacking(old_interest, new_interest):
            if not subscription.startswith("!"):
                tenant.withdrawn.add(subscription, state.interest_version, state.now_ms)
