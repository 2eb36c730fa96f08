"""Commands that bind consumers and settle their messages."""

from msgspec import UNSET

from meshmq.errors import Problem
from meshmq.wire import MessageDisposition
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.apply import (
    late_commands,
    message_lifecycle,
    queue_commands,
    replay_commands,
)
from meshmq_node.statemachine.commands import Bind, Grant, LiftFence, Matched, Retire, Settle
from meshmq_node.statemachine.declared import problems as declared_problems
from meshmq_node.statemachine.effects import Evicted
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.mqtt.commands import BINDING_OWNER
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.lease import Lease, LeaseHolder
from meshmq_node.statemachine.queues.queue import Consumer, Queue
from meshmq_node.statemachine.queues.timetable import NEVER
from meshmq_node.statemachine.rules import commands as rule_commands
from meshmq_node.statemachine.rules.problems import kept_for_rule
from meshmq_node.statemachine.settings import CONSUMERS_PER_QUEUE_MAX, QueueChanges
from meshmq_node.statemachine.sites import remote_queues
from meshmq_node.statemachine.state import Boot, State
from meshmq_node.statemachine.tenant import Tenant

# The node that holds the consumer knows its queue's name, and words the refusal for the client.
STALE = Problem("stale-consumer-epoch", "The consumer is no longer active in that epoch.")


def bind(state: State, node: str, command: Bind) -> Problem | None:
    if (tenant := state.tenants.get(command.tenant)) is None:
        return problems.queue_not_found(command.queue)
    queue = tenant.queues.get(command.queue)
    if problem := _refusal(tenant, queue, command, state.now_ms):
        return problem
    if problem := _create(state, tenant, queue, command):
        return problem
    queue = tenant.queues[command.queue]
    if queue.lease is not None:
        if problem := _claim(state, queue, queue.lease, node, command):
            return problem
        queue.lease.ends_ms = NEVER
        for old in list(queue.consumers):  # The owner's last connection may not have timed out yet.
            state.notify(old, Evicted(old.number, problems.taken_over(queue.name)))
            message_lifecycle.interrupt(state, old)
            message_lifecycle.leave(state, old)
    # An endpoint that is made with a selector stores only what matches.
    is_endpoint = queue.kind is QueueKind.TOPIC_ENDPOINT
    selector = "" if command.create and is_endpoint else command.selector
    consumer = Consumer(node, command.consumer, queue, command.credit, command.client_id, selector)
    consumer.ticket = command.ticket
    consumer.site, consumer.is_screened = command.site, command.is_screened
    consumer.is_sole, consumer.priority = _is_sole(queue, command), command.priority
    if queue.lifetime is not None and not command.ticket:
        queue.lifetime.unconsumed_ends_ms = NEVER
    consumer.limit = 0 if command.is_metered else None
    state.boots[node].consumers[consumer.number] = consumer
    queue.consumers.append(consumer)
    if consumer.is_selective:
        queue.selective.append(consumer)
    if command.replay is not None:
        replay_commands.begin(state, queue, command.replay, is_awaited=True)
    state.dirty_queues[queue] = None
    return None


def _claim(state: State, queue: Queue, lease: Lease, node: str, command: Bind) -> Problem | None:
    """Give a temporary queue's lease to the binding connection, if it is the owner's latest.

    An earlier connection of the owner may use the queue only while no other does.
    """
    if (claim := command.claim) is None:
        return None
    if late_commands.is_superseded_claim(lease, node, claim):
        return problems.taken_over(queue.name) if queue.consumers else None
    if lease.holder is None or (lease.holder.node, lease.holder.claim) != (node, claim):
        lease.holder = LeaseHolder(node, claim, state.history.index)
    return None


def _refusal(tenant: Tenant, queue: Queue | None, command: Bind, now_ms: int) -> Problem | None:
    """Find every reason to refuse a binding, before anything is changed."""
    name, kind = command.queue, kind_of(command.queue)
    if command.site and (problem := remote_queues.refusal(queue, name, command.site)):
        return problem
    if kind.is_mqtt and command.owner != BINDING_OWNER:
        return problems.kept_for_mqtt(name)
    if kind is QueueKind.RULE and command.owner != rule_commands.BINDING_OWNER:
        return kept_for_rule(name)
    if queue is None:
        if command.create is None or not kind.is_created_by_binding:
            return problems.queue_not_found(name)
    elif queue.settings.home is not None:
        if command.create is not None:
            return remote_queues.only_at_home(queue, "subscribed")
        if command.is_sole or command.priority:
            return remote_queues.only_at_home(queue, "consumed exclusively, or by priority")
        if command.replay is None:
            return remote_queues.IS_REMOTE
    elif queue.lease is not None:
        if queue.lease.owner != command.owner:
            return problems.not_the_owner(name)
    elif problem := _exclusion(queue, command):
        return problem
    elif len(queue.consumers) >= CONSUMERS_PER_QUEUE_MAX:
        return problems.too_many("consumers on a queue", CONSUMERS_PER_QUEUE_MAX)
    elif command.replay is not None and (queue.consumers or not queue.is_exclusive):
        return problems.replay_would_disturb(name)
    return (
        replay_commands.refusal(tenant, queue, command.replay, now_ms) if command.replay else None
    )


def _exclusion(queue: Queue, command: Bind) -> Problem | None:
    """Say why an exclusive queue, or an exclusive consumer, keeps this one out."""
    if queue.is_locked_against(command.owner):
        return declared_problems.queue_locked(queue.name)
    if not _is_sole(queue, command):
        is_taken = any(each.is_sole and not each.is_passive for each in queue.consumers)
        return declared_problems.in_sole_use(queue.name) if is_taken else None
    if queue.is_exclusive and queue.declaration is not None:
        code, action = "queue-in-sole-use", "an exclusive consumer"
        return declared_problems.single_active(code, queue.name, action)
    is_taken = any(not each.is_passive for each in queue.consumers)
    return declared_problems.in_sole_use(queue.name) if is_taken else None


def _is_sole(queue: Queue, command: Bind) -> bool:
    """RabbitMQ's quorum queues ignore the flag, so their applications expect to share them."""
    return command.is_sole and not (queue.declaration is not None and queue.declaration.is_quorum)


def _create(state: State, tenant: Tenant, queue: Queue | None, command: Bind) -> Problem | None:
    if (declaration := command.create) is None:
        return None
    name, subscriptions = command.queue, declaration.subscriptions
    kind = kind_of(name)
    if kind is QueueKind.TEMPORARY:
        changes = QueueChanges(subscriptions=subscriptions)
        lease = Lease(command.owner, declaration.grace_ms)
        return None if queue else queue_commands.define(state, tenant, name, changes, lease=lease)
    selector = command.selector or None
    if queue is not None:
        if (queue.settings.subscriptions, queue.settings.selector) == (subscriptions, selector):
            return None
        if queue.consumers:
            return problems.queue_in_use(name, "its subscription")
    if not kind.is_created_by_binding:
        return None
    changes = QueueChanges(UNSET, subscriptions, selector=selector)
    return queue_commands.define(state, tenant, name, changes)


def settle(state: State, boot: Boot, command: Settle) -> Problem | None:
    consumer = boot.consumers.get(command.consumer)
    if consumer is None or not is_current(consumer, command.epoch):
        return STALE  # A replaced consumer may still be running, but its messages have a new owner.
    queue, disposition = consumer.queue, command.verdict
    for named in command.ranges:
        for start, end in queue.take_back(consumer, *named):
            if disposition is MessageDisposition.ACK:
                queue.counters.acknowledged += end - start
                if end > queue.acknowledged_end and state.version > 1:
                    queue.acknowledged_end = end
                message_lifecycle.remove(state, queue, start, end, Event.ACKNOWLEDGED)
            elif disposition is MessageDisposition.REJECT:
                message_lifecycle.dead_letter(state, queue, start, end, "rejected")
            else:
                message_lifecycle.requeue(
                    state, queue, start, end, is_failure=disposition is MessageDisposition.NACK
                )
    if command.keeps_order and queue.backing_off.count:
        queue.is_held_up = True
    return None


def is_current(consumer: Consumer, epoch: int) -> bool:
    return epoch == consumer.epoch != 0


def grant(state: State, boot: Boot, command: Grant) -> None:
    if (consumer := boot.consumers.get(command.consumer)) is not None:
        consumer.limit = command.limit
        state.dirty_queues[consumer.queue] = None


def lift_fence(state: State, command: LiftFence) -> None:
    if (queue := state.find_queue(command.tenant, command.queue)) is None:
        return
    # Its client may have come back through another node before the first was found to be lost.
    for old in [each for each in queue.consumers if each.site and is_current(each, command.epoch)]:
        state.notify(old, Evicted(old.number, problems.taken_over(queue.name)))
        message_lifecycle.interrupt(state, old)
        message_lifecycle.leave(state, old)
    if command.epoch in queue.fences:
        queue.fences.remove(command.epoch)
        state.dirty_queues[queue] = None


def retire(state: State, command: Retire) -> Problem | None:
    queue = state.find_queue(command.tenant, command.name)
    if queue is None or queue.kind is not QueueKind.TOPIC_ENDPOINT:
        return problems.queue_not_found(command.name)
    if queue.consumers:
        return problems.endpoint_in_use(command.name)
    queue_commands.delete(state, queue)
    return None


def record_matches(state: State, boot: Boot, command: Matched) -> None:
    consumer = boot.consumers.get(command.consumer)
    if consumer is not None and consumer.is_selective:
        for matched in command.ranges:
            consumer.queue.select(consumer, *matched)
        state.dirty_queues[consumer.queue] = None
