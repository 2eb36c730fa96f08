"""Commands that keep the replay log, and replay it into queues."""

from meshmq.errors import Problem
from meshmq.units import format_time
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.apply import displacement, message_lifecycle
from meshmq_node.statemachine.commands import (
    Bind,
    CancelReplay,
    Command,
    PutReplayLog,
    Replayed,
    ReplayScanned,
    StartReplay,
    TrimReplayLog,
)
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import NO_END
from meshmq_node.statemachine.queues.replay import Replay, ReplayLog, ReplayPlan
from meshmq_node.statemachine.queues.timetable import NEVER
from meshmq_node.statemachine.sites import remote_queues
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

_LEEWAY_BYTES_MIN = 16 * 2**20

CANCELLED = "It was cancelled."
PURGED = "The queue was purged."
_LOG_DELETED = "The replay log was deleted."
_OVERTAKEN = "The replay log was trimmed past it, so some messages were not replayed."


def put_log(state: State, command: PutReplayLog) -> Problem | int:
    """Returns how many messages were deleted."""
    if (tenant := state.tenants.get(command.tenant)) is None:
        return problems.tenant_not_found(command.tenant)
    tenant.forget_routes()
    log = tenant.replay_log
    if command.settings is not None:
        limit = tenant.settings.replay_max_bytes
        if limit is not None and command.settings.max_bytes > limit:
            return problems.too_many("bytes in a log, by this tenant's replay_max_bytes", limit)
        if log is None:
            state.record_created(tenant.name, "replay-log", "")
        elif log.settings != command.settings:
            state.record_changed(tenant.name, "replay-log", "")
        log = tenant.replay_log = log or ReplayLog(tenant.name, command.settings, state.now_ms)
        log.configure(command.settings)
        state.dirty_logs[log] = None
        return 0
    if log is None:
        return problems.replay_log_not_found(tenant.name)
    for _, queue in sorted(tenant.replaying.items()):
        fail(state, queue, _LOG_DELETED)
    tenant.replay_log = None
    state.record_deleted(tenant.name, "replay-log", "")
    tenant.semp_notes.forget("replay-log", "")
    state.dirty_logs.pop(log, None)
    state.timers.set((tenant.name, ""), NEVER)
    return log.trim(log.backlog.end)


def trim_log(state: State, command: TrimReplayLog) -> Problem | int:
    tenant = state.tenants.get(command.tenant)
    if tenant is None or (log := tenant.replay_log) is None:
        return problems.replay_log_not_found(command.tenant)
    state.dirty_logs[log] = None
    return log.trim(log.first_from(NO_END if command.before_ms is None else command.before_ms))


def retain(state: State, log: ReplayLog) -> None:
    """Keep the replay log within its size and age.

    A log is usually full, so trimming would at once overtake any replay from its start. Trimming
    therefore waits for a replay, until the log has grown to twice its size.
    """
    tenant, backlog, settings = state.tenants[log.tenant], log.backlog, log.settings
    end = _within(log, settings.max_bytes)
    if settings.max_age_ms is not None and _aged_ms(log) <= state.now_ms:
        end = max(end, log.first_from(state.now_ms - settings.max_age_ms + 1))
    if tenant.replaying:
        needed = min(each.replay.log_next for each in tenant.replaying.values() if each.replay)
        leeway = max(settings.max_bytes, _LEEWAY_BYTES_MIN)
        end = max(min(end, needed), _within(log, settings.max_bytes + leeway))
    log.trim(end)
    for _, queue in sorted(tenant.replaying.items()):
        if queue.replay and queue.replay.log_next < backlog.lowest:
            fail(state, queue, _OVERTAKEN)
    set_timer(state, log)


def set_timer(state: State, log: ReplayLog) -> None:
    replays = [each.replay for each in state.tenants[log.tenant].replaying.values()]
    is_held = any(each and each.log_next == log.backlog.lowest for each in replays)
    state.timers.set((log.tenant, ""), NEVER if is_held else _aged_ms(log))


def _aged_ms(log: ReplayLog) -> int:
    if log.settings.max_age_ms is None or not log.backlog.count:
        return NEVER
    aged_ms = log.backlog.arrival_ms(log.backlog.lowest) + log.settings.max_age_ms
    return -(-aged_ms // 1000) * 1000  # Rounded up, or each message would need a tick of its own.


def _within(log: ReplayLog, bytes_max: int) -> int:
    """The sequence from which the log's messages fit in so many bytes."""
    backlog = log.backlog
    if backlog.bytes <= bytes_max:
        return backlog.lowest
    return backlog.fit(backlog.lowest, backlog.end, backlog.bytes - bytes_max)[0]


def refusal(tenant: Tenant, queue: Queue | None, plan: ReplayPlan, now_ms: int) -> Problem | None:
    if queue is not None and (problem := remote_queues.only_at_home(queue, "replayed into")):
        return problem
    if (log := tenant.replay_log) is None:
        return problems.replay_log_not_found(tenant.name)
    if queue is not None and queue.name in tenant.mqtt.members:
        return problems.kept_for_mqtt(queue.name)
    if queue is tenant.dead_queue:
        return problems.queue_protected(tenant.dead_queue.name, "replayed into")
    if (
        plan.keep_existing
        and queue
        and queue.replay
        and (queue.is_replaying or queue.replay.is_withdrawing)
    ):
        return problems.replay_unavailable("Another replay is under way", "Wait, or cancel it.")
    is_id_gone = (
        plan.after is not None and not log.backlog.lowest - 1 <= plan.after < log.backlog.end
    )
    if is_id_gone or (plan.from_ms is not None and log.trimmed and plan.from_ms <= log.trimmed_ms):
        cause = f"The log has been trimmed up to {format_time(log.trimmed_ms)}, past that start"
        return problems.replay_unavailable(cause, "Start later, or from the oldest logged message.")
    return _needless_loss(log, queue, plan, now_ms) if queue and queue.backlog.count else None


def _needless_loss(log: ReplayLog, queue: Queue, plan: ReplayPlan, now_ms: int) -> Problem | None:
    """Refuse what would delete messages that the request plainly expects to see again."""
    if plan.keep_existing:
        if queue.settings.last_value == "none":
            return None
        cause = "Replayed values would replace the newer ones that the queue is to keep"
        return problems.replay_unavailable(cause, "Replay without keep_existing.")
    if plan.from_ms is not None and plan.from_ms > now_ms:
        return problems.replay_unavailable(
            f"The start, {format_time(plan.from_ms)}, is in the future",
            "Check the date and the zone.",
        )
    oldest_ms = queue.backlog.arrival_ms(queue.backlog.lowest)
    if plan.from_ms is not None and max(plan.from_ms, oldest_ms) < log.created_ms:
        cause = (
            f"The log began at {format_time(log.created_ms)}, and the queue holds older messages"
        )
        return problems.replay_unavailable(cause, "Start later, or with keep_existing.")
    return None


def room(tenant: Tenant, queue: Queue, replay: Replay) -> tuple[int, int]:
    """Return how many more messages, and bytes, a replay may bring now.

    A replay fills half of a limit at a time, which leaves the rest to live publishers.
    """
    scheduled = sum(end - start for start, end in queue.scheduled.within(replay.start, replay.next))
    count = max((queue.settings.max_messages or NO_END) // 2, 1) - replay.held + scheduled
    limit, displaced = tenant.settings.max_bytes or NO_END, queue.displaced
    size = min(
        (queue.settings.max_bytes or NO_END) // 2 - replay.held_bytes,
        limit // 2 - tenant.queued_bytes + (displaced.backlog.bytes if displaced else 0),
    )
    # Displaced messages may fill most of the tenant, and go only as the replay reaches them.
    if displaced is not None:
        size = min(size, (limit - tenant.queued_bytes - replay.held_bytes) // 2)
    # Live messages wait for the replay, so it must be able to go on even if they fill the tenant.
    return count, size if replay.held > scheduled else max(size, 1)


def first_of(log: ReplayLog, plan: ReplayPlan) -> int:
    return log.first_from(plan.from_ms or 0) if plan.after is None else plan.after + 1


def start(state: State, command: StartReplay) -> Problem | int:
    queue = state.find_queue(command.tenant, command.queue)
    if queue is None:
        return problems.queue_not_found(command.queue)
    problem = refusal(state.tenants[queue.tenant], queue, command.plan, state.now_ms)
    return problem or begin(state, queue, command.plan)


def begin(state: State, queue: Queue, plan: ReplayPlan, *, is_awaited: bool = False) -> int:
    """Start a replay that has no `refusal`. Returns how many messages left the queue."""
    tenant, settings = state.tenants[queue.tenant], queue.settings
    if (log := tenant.replay_log) is None:
        return 0
    if queue.replay is not None:
        displacement.audit(state, queue, queue.replay)
    empty = displacement.displace if state.version > 1 else message_lifecycle.purge
    deleted = 0 if plan.keep_existing else empty(state, queue)
    first, end = first_of(log, plan), log.backlog.end
    sequence = queue.backlog.reserve(end - first)
    facts = plan, settings.subscriptions, settings.selector, state.now_ms
    queue.replay = Replay(*facts, first, first, end, sequence, sequence, is_awaited=is_awaited)
    queue.replay.scan_next = None if queue.displaced is None else 0
    state.record_created(tenant.name, "replay", queue.name)
    _review(state, queue)
    return deleted


def set_audit_entry(state: State, command: Command, entry: AuditEntry | None) -> None:
    """Call after an audited command, so that a replay's count is audited under the same user."""
    if isinstance(command, StartReplay | CancelReplay | Bind):
        queue = state.find_queue(command.tenant, command.queue)
        is_plain_bind = isinstance(command, Bind) and command.replay is None
        if queue is not None and queue.replay is not None and not is_plain_bind:
            queue.replay.audit = entry


def record_scan(state: State, command: ReplayScanned) -> None:
    """Apply ReplayScanned, unless it is late or a repeat."""
    queue = state.find_queue(command.tenant, command.queue, command.queue_id)
    if queue is None or (replay := queue.replay) is None:
        return
    if (replay.start, replay.scan_next) == (command.replay, command.start):
        displacement.record_scan(state, queue, replay, command)
        _review(state, queue)


def feed(state: State, command: Replayed) -> None:
    """Apply Replayed, unless it is late or a repeat, as a former leader's command may be."""
    queue = state.find_queue(command.tenant, command.queue, command.queue_id)
    if queue is None or (replay := queue.replay) is None or not replay.is_active:
        return
    log = state.tenants[queue.tenant].replay_log
    if log is None or (replay.start, replay.log_next) != (command.replay, command.start):
        return
    if command.start < log.backlog.lowest:
        return  # The log was trimmed earlier in this entry, and `retain` will fail the replay.
    for start, stop, attributes in command.matches:
        for first, end in log.uncancelled(queue.id, start, stop):
            done, copy = first - start, replay.next
            for run in log.backlog.runs(first, end):
                state.history.count(count := len(run.sizes))
                message_lifecycle.enqueue(
                    state, queue, run, attributes.cut(done, done + count), is_replayed=True
                )
                done += count
            displacement.release(state, queue, first, end, copy)
    replay.log_next = command.end
    _review(state, queue)


def cancel(state: State, command: CancelReplay) -> Problem | None:
    if (queue := state.find_queue(command.tenant, command.queue)) is None:
        return problems.queue_not_found(command.queue)
    if queue.replay is None or queue.replay.state not in ("active", "pending"):
        return problems.no_replay(queue.name)
    queue.replay.is_withdrawing = True
    fail(state, queue, CANCELLED)
    return None


def fail(state: State, queue: Queue, reason: str) -> None:
    if queue.replay is not None and queue.replay.state in ("active", "pending"):
        queue.replay.failure = reason
        _review(state, queue)
        # The queue may be about to be deleted, and dispatch would then not visit it.
        if queue.replay.is_counted:
            displacement.audit(state, queue, queue.replay)


def _review(state: State, queue: Queue) -> None:
    """Bring the tenant's list of active replays up to date, and clean up if this one has ended."""
    tenant = state.tenants[queue.tenant]
    if queue.is_replaying:
        tenant.replaying[queue.id] = queue
    else:
        tenant.replaying.pop(queue.id, None)
        if queue.replay is not None:
            displacement.give_up(state, queue, queue.replay)
    if tenant.replay_log is not None:
        state.dirty_logs[tenant.replay_log] = None
    state.dirty_queues[queue] = None
