"""How many messages a management command would destroy, counted before it is applied."""

from meshmq.errors import Problem
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply import tenant_deletion
from meshmq_node.statemachine.commands import Command
from meshmq_node.statemachine.mqtt import session_lifecycle
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import NO_END
from meshmq_node.statemachine.queues.replay import ReplayLog
from meshmq_node.statemachine.rules.commands import DeletePart
from meshmq_node.statemachine.settings import QueueSettings, ReplayLogSettings
from meshmq_node.statemachine.state import State


def refusal(state: State, command: Command, discard_max: int) -> Problem | None:
    count = count_of(state, command)
    return tenant_deletion.would_lose("This", count, discard_max) if count > discard_max else None


def count_of(state: State, command: Command) -> int:
    match command:
        case commands.DeleteTenant() if command.name in state.tenants:
            return sum(tenant_deletion.messages_of(state, state.tenants[command.name]).values())
        case commands.PutReplayLog() if log := _log_of(state, command.tenant):
            return _trimmed(log, command.settings, state.now_ms)
        case commands.TrimReplayLog() if log := _log_of(state, command.tenant):
            before_ms = NO_END if command.before_ms is None else command.before_ms
            return log.first_from(before_ms) - log.backlog.lowest
        case commands.PutQueue() if queue := state.find_queue(command.tenant, command.name):
            new = settings_after(queue, command)
            return max(_dropped(queue, new), _dropped_from_head(queue, new))
        case commands.DeleteQueue() if kind_of(command.name).is_mqtt:
            tenant = state.tenants.get(command.tenant)
            return session_lifecycle.ending_with(tenant, command.name) if tenant else 0
        case commands.DeleteQueue():
            return _depth(state, command.tenant, command.name)
        case commands.Purge():
            return _depth(state, command.tenant, command.queue)
        case commands.StartReplay() if not command.plan.keep_existing:
            return _depth(state, command.tenant, command.queue)
        case DeletePart(kind="rule"):
            return _depth(state, command.tenant, QueueKind.RULE.queue_name(command.name))
    return 0


def settings_after(queue: Queue, change: commands.PutQueue) -> QueueSettings:
    return change.changes.applied_to(QueueSettings() if change.replace else queue.settings)


def _log_of(state: State, tenant: str) -> ReplayLog | None:
    return state.tenants[tenant].replay_log if tenant in state.tenants else None


def _depth(state: State, tenant: str, name: str) -> int:
    queue = state.find_queue(tenant, name)
    return queue.backlog.count if queue else 0


def _trimmed(log: ReplayLog, new: ReplayLogSettings | None, now_ms: int) -> int:
    """Count what new settings would trim. Only a tighter limit counts, as a log always trims."""
    if new is None:
        return log.backlog.count
    count = _over(log.backlog, new.max_bytes) if new.max_bytes < log.settings.max_bytes else 0
    if new.max_age_ms is not None and new.max_age_ms < (log.settings.max_age_ms or NO_END):
        count = max(count, log.first_from(now_ms - new.max_age_ms + 1) - log.backlog.lowest)
    return count


def _dropped(queue: Queue, new: QueueSettings) -> int:
    """Return the most that new limits could drop. Messages that consumers hold are in fact kept."""
    old = queue.settings
    limits = (old.max_messages, new.max_messages), (old.max_bytes, new.max_bytes)
    is_tighter = any((after or NO_END) < (before or NO_END) for before, after in limits)
    if new.overflow != "drop-oldest" or not (is_tighter or old.overflow != new.overflow):
        return 0
    backlog = queue.backlog
    extra = backlog.count - (new.max_messages or NO_END), _over(backlog, new.max_bytes or NO_END)
    return max(min(max(extra), backlog.count - 1), 0)


def _dropped_from_head(queue: Queue, new: QueueSettings) -> int:
    """Like `_dropped`, for the limits on waiting messages. It counts whole messages' bytes."""
    old = queue.settings
    limits = new.max_waiting_messages, new.max_waiting_bytes, new.waiting_overflow
    is_same = limits == (old.max_waiting_messages, old.max_waiting_bytes, old.waiting_overflow)
    if is_same or new.waiting_overflow != "drop-head" or new.keeps_dropped_heads:
        return 0
    count = 0
    if new.max_waiting_messages is not None:
        count = queue.waiting_count - new.max_waiting_messages
    if new.max_waiting_bytes is not None:
        count = max(count, _over(queue.backlog, new.max_waiting_bytes))
    return max(min(count, queue.waiting_count), 0)


def _over(backlog: Backlog, bytes_max: int) -> int:
    """How many of the oldest messages must go for the rest to fit."""
    count, excess = 0, backlog.bytes - bytes_max
    for start, end in backlog.held.within(0, NO_END):
        if excess <= 0:
            break
        stop, size = backlog.fit(start, end, excess)
        count, excess = count + stop - start, excess - size
    return count
