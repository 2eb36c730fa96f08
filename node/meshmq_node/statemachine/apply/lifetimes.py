"""Queues that end by themselves: with their connection, with their last consumer, or when unused.

Each cause sets a deadline, and dispatch deletes a queue whose deadline has come.
"""

from meshmq_node.statemachine.declared.commands import DeclareQueue
from meshmq_node.statemachine.queues.declaration import Lifetime
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.timetable import NEVER
from meshmq_node.statemachine.settings import LOST_CLIENT_GRACE_MS, QueueSettings
from meshmq_node.statemachine.state import Boot, State


def ends_ms(queue: Queue) -> int:
    if (lifetime := queue.lifetime) is None:
        return NEVER if queue.lease is None else queue.lease.ends_ms
    time_ms = min(lifetime.unowned_ends_ms, lifetime.unconsumed_ends_ms)
    unused_ms = queue.settings.max_unused_ms
    if unused_ms is not None and not any(not each.is_passive for each in queue.consumers):
        time_ms = min(time_ms, lifetime.used_ms + unused_ms)
    return time_ms


def use(state: State, queue: Queue) -> None:
    if queue.lifetime is not None:
        queue.lifetime.used_ms = state.now_ms
        state.dirty_queues[queue] = None


def follow_settings(state: State, queue: Queue, new: QueueSettings) -> None:
    """Call before a queue gets new settings. A change of them counts as a use."""
    if queue.lifetime is None and (new.auto_delete or new.max_unused_ms is not None):
        queue.lifetime = Lifetime(state.now_ms)
    if queue.lifetime is not None and new != queue.settings:
        use(state, queue)
        if not new.auto_delete:
            queue.lifetime.unconsumed_ends_ms = NEVER


def declared(state: State, queue: Queue, node: str, command: DeclareQueue) -> None:
    """A declaration starts a queue's life afresh, even if it was waiting for a lost client."""
    if command.declaration.is_exclusive:
        forget(state, queue)
        queue.lifetime = Lifetime(state.now_ms, NEVER, command.connection, command.user, node)
        index(state, queue)
    elif queue.lifetime is not None:
        queue.lifetime.unconsumed_ends_ms = NEVER


def index(state: State, queue: Queue) -> None:
    if (lifetime := queue.lifetime) is not None and lifetime.connection:
        state.owned_queues.setdefault(lifetime.connection, {})[queue] = lifetime
        if lifetime.node:
            state.boots[lifetime.node].owners.add(lifetime.connection)


def forget(state: State, queue: Queue) -> None:
    """Undo `index`."""
    if (lifetime := queue.lifetime) is not None and lifetime.connection:
        owned = state.owned_queues[lifetime.connection]
        del owned[queue]
        if not owned:
            del state.owned_queues[lifetime.connection]
        if lifetime.node and not any(each.node for each in owned.values()):
            state.boots[lifetime.node].owners.discard(lifetime.connection)


def lose(state: State, boot: Boot) -> None:
    """A node's clients may come back, so their queues wait for a while."""
    for connection in sorted(boot.owners):
        for queue in disown(state, connection, grace_ms=LOST_CLIENT_GRACE_MS):
            state.dirty_queues[queue] = None
    boot.owners = set()  # A node that finds another set here knows that it was presumed lost.


def disown(state: State, connection: bytes, *, grace_ms: int) -> list[Queue]:
    """Returns the connection's queues, whose timers the caller must see to."""
    owned = _owned_by(state, connection)
    for _, lifetime in owned:
        if lifetime.node:
            state.boots[lifetime.node].owners.discard(connection)
        lifetime.node = ""
        lifetime.unowned_ends_ms = min(lifetime.unowned_ends_ms, state.now_ms + grace_ms)
    return [queue for queue, _ in owned]


def keep(state: State, node: str, connection: bytes) -> None:
    for queue, lifetime in _owned_by(state, connection):
        lifetime.node, lifetime.unowned_ends_ms = node, NEVER
        state.boots[node].owners.add(connection)
        state.dirty_queues[queue] = None


def _owned_by(state: State, connection: bytes) -> list[tuple[Queue, Lifetime]]:
    """Sorted, because an index that was rebuilt from a snapshot has another order."""
    return sorted(state.owned_queues.get(connection, {}).items(), key=lambda each: each[0].place)


def is_reprieved(state: State, queue: Queue) -> bool:
    """Keep a queue whose deadline has come if a rule consumes it, and so needs it."""
    rule_table = state.tenants[queue.tenant].rule_table
    if queue.lifetime is None or not rule_table.rules_consuming(queue.name):
        return False
    forget(state, queue)
    queue.lifetime = Lifetime(state.now_ms)
    return True


def postpone(queue: Queue, now_ms: int, later_ms: int) -> None:
    if (lifetime := queue.lifetime) is not None and ends_ms(queue) <= now_ms:
        lifetime.used_ms = later_ms
        lifetime.unowned_ends_ms = max(lifetime.unowned_ends_ms, later_ms)
        lifetime.unconsumed_ends_ms = max(lifetime.unconsumed_ends_ms, later_ms)
