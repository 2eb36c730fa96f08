"""Applies one step of moving a whole backlog, from a queue or an outbox, to the end of a queue.

A message leaves its source and enters the target in one entry, and a step skips what has already
left. So a step that is repeated or lost can neither double a message nor lose one.
"""

from collections.abc import Iterator

from meshmq.errors import Problem, quoted
from meshmq_node.statemachine import problems, work
from meshmq_node.statemachine.apply import message_admin, message_lifecycle
from meshmq_node.statemachine.commands import MoveBacklog
from meshmq_node.statemachine.effects import Moved
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues import waiting_limits
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.delivery_attributes import DeliveryAttributes
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import Range
from meshmq_node.statemachine.sites.remote_queues import only_at_home
from meshmq_node.statemachine.sites.remote_sites import Outbox
from meshmq_node.statemachine.state import State

Source = Queue | Outbox

HOLD_MS = 10_000  # How long after a step an outbox sends nothing, in case another step follows.
HOLD_LAPSED = Problem("overtaken", "The outbox began to send again. The messages stay in it.")


def find_source(state: State, tenant: str, name: str) -> Source | None:
    if kind_of(name) is not QueueKind.OUTBOX:
        return state.find_queue(tenant, name)
    site = state.sites.get(QueueKind.OUTBOX.short_name(name))
    return site.outboxes.get(tenant) if site and tenant in state.tenants else None


def obstacle(source: Source, target: Queue) -> Problem | None:
    """Say why nothing can move between the two, however much room there is."""
    if source is target:
        message = "A backlog cannot be moved to its own queue. Nothing was changed."
        return Problem("invalid-setting", message, "Name another queue.")
    if isinstance(source, Queue) and (problem := only_at_home(source, "emptied by a move")):
        return problem
    if target.kind is QueueKind.MQTT_SESSION:
        return problems.kept_for_mqtt(target.name)
    if target.kind is QueueKind.TOPIC_ENDPOINT:
        return problems.not_for_endpoints("published to by name")
    if isinstance(source, Queue) and source.is_replaying:
        message = f"A replay is filling queue {quoted(source.name)}, so its order is not yet known."
        return Problem("queue-in-use", message, "Let the replay finish, or cancel it.")
    return None


def move(state: State, command: MoveBacklog) -> Moved:
    source = find_source(state, command.tenant, command.queue)
    if source is None or source.place[2] != command.queue_id:
        return Moved(0, problems.queue_not_found(command.queue))
    if (target := state.find_queue(command.tenant, command.target)) is None:
        return Moved(0, problems.queue_not_found(command.target))
    if (problem := obstacle(source, target)) is not None:
        return Moved(0, problem)
    if isinstance(source, Queue):
        return _move_messages(state, source, target, command)
    # A message that the leader is sending would end up both there and in the target.
    if command.messages and source.held_until_ms <= state.now_ms:
        return Moved(0, HOLD_LAPSED)
    moved = _move_messages(state, source, target, command)
    is_over = command.is_last or moved.problem is not None
    source.held_until_ms = 0 if is_over else state.now_ms + HOLD_MS
    return moved


def _move_messages(state: State, source: Source, target: Queue, command: MoveBacklog) -> Moved:
    """Stop at the first refusal, so that no message passes another."""
    count = 0
    for start, end, attributes in command.messages:
        for first, run in _runs(source, start, end):
            own = attributes.cut(first - start, first - start + len(run.sizes))
            moved = _move_run(state, source, target, first, run, own)
            count += moved.count
            if moved.problem is not None:
                return Moved(count, moved.problem)
    return Moved(count, None)


def _runs(source: Source, start: int, end: int) -> list[tuple[int, Run]]:
    """Return the runs that may move, each with its first sequence."""
    found: list[tuple[int, Run]] = []
    for held in source.backlog.held.within(start, end):
        for first, stop in _movable(source, *held):
            for run in source.backlog.runs(first, stop):
                found.append((first, run))
                first += len(run.sizes)
    return found


def _movable(source: Source, start: int, end: int) -> Iterator[Range]:
    """Leave out what a consumer may be working on, and an outbox's copies of retained values."""
    if isinstance(source, Queue):
        yield from source.in_flight.outside(start, end)
        return
    while start < end:
        flags, flags_end = source.flags.at(start)
        if not flags.is_copy:
            yield start, min(flags_end, end)
        start = flags_end


def _move_run(
    state: State,
    source: Source,
    target: Queue,
    first: int,
    run: Run,
    attributes: DeliveryAttributes,
) -> Moved:
    """Move the messages together if all of them fit, and otherwise one by one."""
    count = len(run.sizes)
    adds_bytes = isinstance(source, Queue) and any(source.exempt.within(first, first + count))
    problem = _refusal(state, target, run, attributes, adds_bytes)
    if count > 1 and (problem is not None or target.settings.last_value != "none"):
        for at in range(count):
            one = run.cut(at, at + 1), attributes.cut(at, at + 1)
            if (problem := _move_run(state, source, target, first + at, *one).problem) is not None:
                return Moved(at, problem)
        return Moved(count, None)
    if problem is not None:
        return Moved(0, problem)
    _take_out(state, source, first, first + count)
    message_lifecycle.enqueue(state, target, run, attributes)
    return Moved(count, None)


def _refusal(
    state: State, target: Queue, run: Run, attributes: DeliveryAttributes, adds_bytes: bool
) -> Problem | None:
    """A target that drops its excess refuses nothing, and would drop what has just been moved."""
    settings, backlog = target.settings, target.backlog
    waiting_bytes = waiting_limits.waiting_bytes(target)
    for name, limit, needed in (
        ("max_messages", settings.max_messages, backlog.count + len(run.sizes)),
        ("max_bytes", settings.max_bytes, backlog.bytes + run.size),
        (
            "max_waiting_messages",
            settings.max_waiting_messages,
            target.waiting_count + len(run.sizes),
        ),
        ("max_waiting_bytes", settings.max_waiting_bytes, waiting_bytes + run.size),
    ):
        if limit is not None and needed > limit:
            return problems.left_in_place(problems.queue_full(target.name, name, limit))
    return message_admin.target_refusal(state, target, run, attributes, adds_bytes)


def _take_out(state: State, source: Source, start: int, end: int) -> None:
    if isinstance(source, Queue):
        message_lifecycle.force_remove(state, source, start, end, Event.MOVED)
        return
    # Placeholders take the numbers, so the other site finds no gap and counts nothing as missed.
    state.work.add(work.RUN_NS)
    state.history.record(Event.MOVED, source.place, start, end)
    state.tenants[source.place[0]].outbox_bytes -= source.withhold(start, end)
