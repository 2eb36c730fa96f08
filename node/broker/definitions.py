"""Commands that define tenants and queues."""

from meshmq.errors import Problem
from meshmq.topics import level_count
from node.broker import problems, settings
from node.broker.commands import DeleteQueue, PutQueue, PutTenant
from node.broker.effects import Evicted
from node.broker.history import Event
from node.broker.queue import Queue
from node.broker.settings import QueueSettings
from node.broker.state import State, exported, lacking
from node.broker.tenant import Tenant


def put_tenant(state: State, command: PutTenant) -> Problem | None:
    if command.name in state.tenants:
        state.tenants[command.name].settings = command.settings
    elif len(state.tenants) >= settings.TENANTS_MAX:
        return problems.too_many("tenants", settings.TENANTS_MAX)
    else:
        state.add_tenant(command.name, command.settings)
    return None


def put_queue(state: State, command: PutQueue) -> Problem | None:
    tenant = state.tenants.get(command.tenant)
    if tenant is None:
        return problems.tenant_not_found(command.tenant)
    queue = tenant.queues.get(command.name)
    if queue is None:
        if not command.replace:
            return problems.queue_not_found(command.name)
        if len(tenant.queues) > settings.QUEUES_PER_TENANT_MAX:
            return problems.too_many("queues in a tenant", settings.QUEUES_PER_TENANT_MAX)
        queue = Queue(tenant.name, command.name, tenant.last_queue_id + 1, tenant.retired_epoch)
    old = queue.settings
    new = command.changes.applied_to(QueueSettings() if command.replace else old)
    growth = len(new.subscriptions) - len(old.subscriptions)
    if queue is tenant.dead_queue and new.subscriptions:
        return problems.queue_protected(queue.name)
    if new.access != old.access and queue.consumers:
        return problems.queue_in_use(queue.name)
    if tenant.subscription_count + growth > settings.SUBSCRIPTIONS_PER_TENANT_MAX:
        return problems.too_many("subscriptions in a tenant", settings.SUBSCRIPTIONS_PER_TENANT_MAX)
    levels = level_count(new.subscriptions) - level_count(old.subscriptions)
    if tenant.subscription_levels + levels > settings.SUBSCRIPTION_LEVELS_MAX:
        return problems.too_many(
            "levels in a tenant's subscriptions", settings.SUBSCRIPTION_LEVELS_MAX
        )
    tenant.queues[queue.name] = queue
    tenant.last_queue_id = max(tenant.last_queue_id, queue.id)
    _resettle(state, tenant, queue, new)
    return None


def delete_queue(state: State, command: DeleteQueue, local_node: str | None) -> Problem | int:
    """Returns how many messages went with it."""
    tenant = state.tenants.get(command.tenant)
    if tenant is None or (queue := tenant.queues.get(command.name)) is None:
        return problems.queue_not_found(command.name)
    if queue is tenant.dead_queue:
        return problems.queue_protected(queue.name)
    for consumer in queue.consumers:
        del state.sessions[consumer.node].consumers[consumer.number]
        if consumer.node == local_node:
            state.effects.append(Evicted(consumer.number, problems.queue_deleted(queue.name)))
    del tenant.queues[queue.name]
    if queue.backlog.count:
        state.history.record(Event.REMOVED, queue.place, 0, queue.backlog.end)
    state.stirred.pop(queue, None)
    tenant.queued_bytes -= queue.backlog.bytes
    tenant.retired_epoch = max(tenant.retired_epoch, queue.epoch)
    _resettle(state, tenant, queue, QueueSettings())
    return queue.backlog.count


def _resettle(state: State, tenant: Tenant, queue: Queue, new: QueueSettings) -> None:
    """Give a queue new settings, and bring routes and exported interest into line."""
    old, old_interest = queue.settings, exported(queue)
    queue.settings = new
    for subscription in lacking(old.subscriptions, new.subscriptions):
        tenant.unsubscribe(("", queue.name), subscription)
    for subscription in lacking(new.subscriptions, old.subscriptions):
        tenant.subscribe(("", queue.name), subscription)
    tenant.subscription_count += len(new.subscriptions) - len(old.subscriptions)
    tenant.subscription_levels += level_count(new.subscriptions) - level_count(old.subscriptions)
    tenant.routes.clear()
    state.change_interest(old_interest, exported(queue))
