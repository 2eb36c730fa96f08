"""Applies the commands of AMQP 0-9-1's queues and consumers."""

from meshmq.errors import Problem
from meshmq_node.statemachine import problems, work
from meshmq_node.statemachine.apply import (
    consumer_commands,
    dispatch,
    lifetimes,
    message_lifecycle,
    queue_commands,
    replay_commands,
)
from meshmq_node.statemachine.commands import DeleteQueue
from meshmq_node.statemachine.declared import commands, equivalence
from meshmq_node.statemachine.declared import problems as refusals
from meshmq_node.statemachine.effects import Activated, Counted, Result
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues import checkout
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.queue import Consumer, Queue
from meshmq_node.statemachine.settings import CONSUMERS_PER_QUEUE_MAX
from meshmq_node.statemachine.sites.remote_queues import only_at_home
from meshmq_node.statemachine.state import Boot, State

_PURGE_STEP = 2**16  # Work is counted between steps, so a node sends heartbeats in a long purge.


def run(state: State, node: str, boot: Boot, command: commands.Base) -> Result:
    match command:
        case commands.OnQueue():
            return _on_queue(state, node, boot, command)
        case commands.Cancel() if consumer := boot.consumers.get(command.consumer):
            _cancel(state, consumer, command)
        case commands.SetCredit() if consumer := boot.consumers.get(command.consumer):
            consumer.credit = command.credit
            state.dirty_queues[consumer.queue] = None
        case commands.ReleaseQueues():
            # Timers end the queues, so that an entry deletes only a bounded number of them.
            for queue in lifetimes.disown(state, command.connection, grace_ms=0):
                state.work.add(work.DISPATCH_NS)
                dispatch.set_timer(state, queue)
        case commands.KeepQueues():
            lifetimes.keep(state, node, command.connection)
    return None


def _on_queue(state: State, node: str, boot: Boot, command: commands.OnQueue) -> Result:
    if command.tenant not in state.tenants:
        return problems.tenant_not_found(command.tenant)
    if (queue := dispatch.bring_up_to_date(state, command.tenant, command.queue)) is None:
        if isinstance(command, commands.DeclareQueue):
            return _create(state, node, command)
        if isinstance(command, commands.DeleteDeclared):
            return Counted(0, 0)
        return problems.queue_not_found(command.queue)
    if queue.kind not in (QueueKind.ORDINARY, QueueKind.DEAD_LETTER):
        return problems.queue_protected(queue.name, "used in this way")
    if queue.is_locked_against(command.connection) and not _may_take_over(queue, command):
        return refusals.queue_locked(queue.name)
    match command:
        case commands.Get():
            return _get(state, node, boot, queue, command)
        case commands.PurgeWaiting():
            return only_at_home(queue, "purged") or _purge(state, queue)
        case commands.DeleteDeclared():
            return _delete(state, queue, command)
        case commands.DeclareQueue():
            if problem := equivalence.refusal(queue, command):
                return problem
            lifetimes.declared(state, queue, node, command)
    lifetimes.use(state, queue)
    return Counted(queue.waiting_count, queue.subscriber_count)


def _may_take_over(queue: Queue, command: commands.OnQueue) -> bool:
    """A client whose node was lost declares its exclusive queue again through another."""
    lifetime = queue.lifetime
    return (
        isinstance(command, commands.DeclareQueue)
        and lifetime is not None
        and (lifetime.node, lifetime.user) == ("", command.user)
    )


def _create(state: State, node: str, command: commands.DeclareQueue) -> Counted | Problem:
    tenant, name = state.tenants[command.tenant], command.queue
    if kind_of(name) is not QueueKind.ORDINARY:
        return problems.queue_protected(name, "declared")
    if problem := queue_commands.define(state, tenant, name, command.changes):
        return problem
    queue = tenant.queues[name]
    queue.declaration = command.declaration
    lifetimes.declared(state, queue, node, command)
    return Counted(0, 0, is_change=True)


def _purge(state: State, queue: Queue) -> Counted:
    count = queue.waiting_count
    replay_commands.fail(state, queue, replay_commands.PURGED)
    if not queue.in_flight.count:
        message_lifecycle.remove_all(state, queue)
    start = 0
    while waiting := queue.first_waiting(start):
        first, start = waiting[0], min(waiting[1], waiting[0] + _PURGE_STEP)
        state.work.add((start - first) * work.COPY_NS)
        message_lifecycle.force_remove(state, queue, first, start, Event.REMOVED)
    return Counted(count, queue.subscriber_count, is_change=count > 0)


def _delete(state: State, queue: Queue, command: commands.DeleteDeclared) -> Counted | Problem:
    count = queue.waiting_count
    if command.if_unused and queue.subscriber_count:
        return refusals.has_consumers(queue.name)
    if command.if_empty and count:
        return refusals.has_messages(queue.name)
    result = queue_commands.delete_queue(state, DeleteQueue(queue.tenant, queue.name))
    return result if isinstance(result, Problem) else Counted(count, 0, is_change=True)


def _get(
    state: State, node: str, boot: Boot, queue: Queue, command: commands.Get
) -> Problem | int | None:
    """Returns None if there is no message to give, or else how many are left.

    With a count but no message, the queue had too much to expire in one entry: ask again.
    """
    if problem := only_at_home(queue, "read with basic.get"):
        return problem
    if queue.is_exclusive and queue.declaration is not None and queue.declaration.is_quorum:
        return refusals.single_active("queue-locked", queue.name, "basic.get on a quorum queue")
    lifetimes.use(state, queue)
    if not dispatch.may_hand_out(state, queue):
        return queue.waiting_count
    consumer = boot.consumers.get(command.consumer)
    if not checkout.has_message_for_get(queue, consumer, state.version):
        return None
    if consumer is None:
        if len(queue.consumers) >= CONSUMERS_PER_QUEUE_MAX:
            return problems.too_many("consumers on a queue", CONSUMERS_PER_QUEUE_MAX)
        consumer = Consumer(node, command.consumer, queue, 0, command.client_id, is_passive=True)
        boot.consumers[consumer.number] = consumer
        queue.consumers.append(consumer)
    if not consumer.epoch:
        consumer.epoch = queue.epoch = queue.epoch + 1
        state.notify(consumer, Activated(consumer.number, consumer.epoch))
    dispatch.hand_one(state, consumer)
    return queue.waiting_count


def _cancel(state: State, consumer: Consumer, command: commands.Cancel) -> None:
    queue = consumer.queue
    if not consumer.is_passive:
        consumer.is_passive = True
        message_lifecycle.note_departure(state, queue, grace_ms=0)
    for named in command.unsent if consumer_commands.is_current(consumer, command.epoch) else ():
        for unsent in queue.take_back(consumer, *named):
            message_lifecycle.requeue(state, queue, *unsent, is_failure=False, is_unsent=True)
    state.dirty_queues[queue] = None
