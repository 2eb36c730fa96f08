"""Finds the logged messages that a replay will deliver, to count them or to propose them."""

from meshmq.envelope import header_of, topic_of
from meshmq.envelope_bytes import by_topic
from meshmq.errors import Problem, invalid
from meshmq.spans import joined
from meshmq.topics import QUEUE_PREFIX, TEMPORARY_PREFIX
from meshmq.wire import ReplayRequest
from meshmq_mesh.topic_list import TopicList
from meshmq_node.base.selectors import compile_selector
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.message_reader import NS_PER_WORK, WORK_PER_STEP, MessageReader
from meshmq_node.delivery.scanning import browsing
from meshmq_node.delivery.scanning.jobs import Job
from meshmq_node.delivery.scanning.walk import Found, selected, walk
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.apply import replay_commands
from meshmq_node.statemachine.commands import Replayed, ReplayScanned
from meshmq_node.statemachine.exchanges.candidates import Properties
from meshmq_node.statemachine.exchanges.table import ExchangeTable
from meshmq_node.statemachine.history.search import parse_id
from meshmq_node.statemachine.queues import attribute_reading
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.delivery_attributes import DeliveryAttributes
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import NO_END, Range, equal_runs
from meshmq_node.statemachine.queues.replay import Replay, ReplayLog, ReplayPlan
from meshmq_node.statemachine.semp_notes import REPLAY_LOG_SHUT
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

_MESSAGES_PER_ENTRY = 8192
_RUN_COST = 16  # Each run costs as much to apply as this many extra messages.
_LOOK_UP_WORK = 8192  # To find a position in the replay log.


class ReplayFilter:
    """Selects the logged messages that a queue would have taken by its settings and bindings."""

    def __init__(
        self,
        reader: MessageReader,
        exchanges: ExchangeTable,
        name: str,
        subscriptions: tuple[str, ...],
        selector: str | None,
        plan: ReplayPlan,
    ) -> None:
        self._reader = reader
        self._exchanges = exchanges
        self._name = name
        self._own_topic = QUEUE_PREFIX + name
        self._subscriptions = TopicList(subscriptions)
        self._selector = compile_selector(selector) if selector else None
        self._times = range(
            plan.from_ms or 0, NO_END if plan.until_ms is None else plan.until_ms + 1
        )

    def _takes(self, topic: str) -> bool | None:
        """Returns None if the message's headers decide."""
        if topic.startswith((TEMPORARY_PREFIX, QUEUE_PREFIX + TEMPORARY_PREFIX)):
            return False  # The message was for whichever client had that name at the time.
        if topic.startswith(QUEUE_PREFIX):
            return topic == self._own_topic
        return self._subscriptions.attracts(topic) or self._is_bound(topic, None)

    def _is_bound(self, topic: str, properties: Properties | None) -> bool | None:
        exchanges = self._exchanges
        if not exchanges.binding_count or (entrance := exchanges.entrance(topic)) is None:
            return False
        reach = exchanges.reach(entrance, topic, properties)
        self._reader.work += reach.cost_ns // NS_PER_WORK
        return self._name in reach.queues and (None if reach.needs_headers else True)

    def _takes_by_headers(self, envelope: bytes) -> bool | None:
        return self._is_bound(topic_of(envelope).decode(), header_of(envelope).properties)

    def select(self, found: Found) -> list[int]:
        if found.stamp.time_ms not in self._times:
            return []
        taken = [
            found.sequence + at
            for is_taken, start, end in by_topic(found.envelopes, self._takes)
            for at in (() if is_taken is False else range(start, end))
            if is_taken or self._takes_by_headers(found.envelopes[at])
        ]
        if self._selector is None or not taken:
            return taken
        chosen, by_name = (
            set(selected(self._reader, found, self._selector)),
            self._own_topic.encode(),
        )
        return [
            each
            for each in taken
            if each in chosen or topic_of(found.envelopes[each - found.sequence]) == by_name
        ]


def check_request(request: ReplayRequest) -> None:
    """Raises InvalidInput."""
    if request.after_id is not None:
        parse_id(request.after_id)
        if request.from_ms is not None:
            message = "A replay starts at a time or after an id, not both. Nothing was deleted."
            raise invalid("setting", message)
    if request.until_ms is not None and request.until_ms < (request.from_ms or 0):
        raise invalid("setting", "The replay's end is before its start. Nothing was deleted.")


def plan(
    reader: MessageReader, state: State, tenant: str, request: ReplayRequest
) -> Job[ReplayPlan]:
    """Work out where a replay starts. The request must have passed `check_request`."""
    if tenant not in state.tenants or (log := state.tenants[tenant].replay_log) is None:
        return problems.replay_log_not_found(tenant)
    if state.tenants[tenant].semp_notes.is_replay_log_shut:
        return REPLAY_LOG_SHUT
    after = None
    if request.after_id is not None:
        found = yield from browsing.find(reader, state, log.backlog, parse_id(request.after_id))
        if isinstance(found, Problem) or found < 0:
            return problems.not_logged(request.after_id)
        after = found
    return ReplayPlan(request.from_ms, after, request.until_ms, request.keep_existing)


def returning(
    reader: MessageReader,
    log: ReplayLog,
    span: Range,
    queue: Queue,
    held: Backlog,
    taken: list[int],
) -> list[tuple[int, int, int]]:
    """Find which of the `taken` messages are in a span of the replay log, and not cancelled there.

    Returns their ranges, each with its first sequence in the replay log.
    """
    found = []
    # The messages share an entry, so their positions are consecutive.
    for start, end in joined(taken):
        reader.work += _LOOK_UP_WORK
        position = held.position(start)
        low = max(log.first_at(position), span[0])
        for first, stop in log.uncancelled(queue.id, low, min(low + end - start, span[1])):
            shifts = [
                each - at for at, each in enumerate(log.backlog.positions(first, stop), first)
            ]
            for shift, logged, logged_end in equal_runs(shifts, first):
                sequence = start + logged + shift - position
                if sequence < end:
                    found.append((sequence, min(sequence + logged_end - logged, end), logged))
    return found


def count_left_out(
    reader: MessageReader, tenant: Tenant, log: ReplayLog, queue: Queue, plan: ReplayPlan
) -> Job[int]:
    """How many of the queue's messages a replay would take out, and not bring back."""
    settings, total = queue.settings, 0
    replay_filter = ReplayFilter(
        reader, tenant.exchanges, queue.name, settings.subscriptions, settings.selector, plan
    )
    first = replay_commands.first_of(log, plan)
    for held in [queue.backlog, *([queue.displaced.backlog] if queue.displaced else [])]:
        for found in walk(reader, held, 0, held.end):
            span = first, log.backlog.end
            back = returning(reader, log, span, queue, held, replay_filter.select(found))
            total += len(found.envelopes) - sum(end - start for start, end, _ in back)
            yield
    return total


def count(
    reader: MessageReader, tenant: Tenant, log: ReplayLog, queue: Queue, plan: ReplayPlan
) -> Job[int]:
    settings = queue.settings
    replay_filter, total = (
        ReplayFilter(
            reader, tenant.exchanges, queue.name, settings.subscriptions, settings.selector, plan
        ),
        0,
    )
    for found in walk(reader, log.backlog, replay_commands.first_of(log, plan), log.backlog.end):
        for span in joined(replay_filter.select(found)):
            total += sum(end - start for start, end in log.uncancelled(queue.id, *span))
        yield
    return total


class ReplayFeeder:
    """The leader's task that proposes each running replay's next messages.

    It works from the current state, so a new leader carries on where the last one stopped.
    """

    def __init__(self, batcher: Batcher, reader: MessageReader) -> None:
        self._batcher = batcher
        self._reader = reader
        self._filters: dict[tuple[Queue, int], ReplayFilter] = {}
        self._proposed: set[Queue] = set()

    def step(self, state: State) -> bool:
        """Returns whether more could be done at once."""
        work_max, old_filters, self._filters = self._reader.work + WORK_PER_STEP, self._filters, {}
        has_more = False
        for tenant in state.tenants.values():
            for queue in tenant.replaying.values():
                if (replay := queue.replay) is None or tenant.replay_log is None:
                    continue
                key = queue, replay.start
                replay_filter = self._filters[key] = old_filters.get(key) or ReplayFilter(
                    self._reader,
                    tenant.exchanges,
                    queue.name,
                    replay.subscriptions,
                    replay.selector,
                    replay.plan,
                )
                if queue in self._proposed:
                    continue
                if self._reader.work >= work_max:
                    has_more = True
                elif replay.scan_next is not None:
                    log, start = tenant.replay_log, replay.scan_next
                    self._propose(
                        queue,
                        self._check_displaced(log, queue, replay, start, replay_filter, work_max),
                    )
                elif command := self._read(
                    tenant, tenant.replay_log, queue, replay, replay_filter, work_max
                ):
                    self._propose(queue, command)
        return has_more

    def _propose(self, queue: Queue, command: Replayed | ReplayScanned) -> None:
        self._proposed.add(queue)
        self._batcher.submit_as_leader(command, lambda _: self._proposed.discard(queue))

    def _check_displaced(
        self,
        log: ReplayLog,
        queue: Queue,
        replay: Replay,
        start: int,
        replay_filter: ReplayFilter,
        work_max: int,
    ) -> ReplayScanned:
        """Check more of the messages that the replay displaced, for those that will return."""
        held = queue.displaced.backlog if queue.displaced else Backlog()
        span, end, cost = (replay.log_start, replay.log_end), start, 0
        back: list[tuple[int, int, int]] = []
        for found in walk(self._reader, held, start, NO_END):
            runs = returning(self._reader, log, span, queue, held, replay_filter.select(found))
            back, end = back + runs, found.end
            cost += len(found.envelopes) + (2 * len(runs) + 1) * _RUN_COST
            if cost >= _MESSAGES_PER_ENTRY or self._reader.work >= work_max:
                break
        return ReplayScanned(queue.tenant, queue.name, queue.id, replay.start, start, end, back)

    def _read(
        self,
        tenant: Tenant,
        log: ReplayLog,
        queue: Queue,
        replay: Replay,
        replay_filter: ReplayFilter,
        work_max: int,
    ) -> Replayed | None:
        room, room_bytes = replay_commands.room(tenant, queue, replay)
        matches: list[tuple[int, int, DeliveryAttributes]] = []
        end, cost, is_full = replay.log_next, 0, False
        for found in walk(
            self._reader, log.backlog, end, replay.log_end if min(room, room_bytes) > 0 else end
        ):
            end = found.end
            for first, stop in joined(replay_filter.select(found)):
                last, size = log.backlog.fit(first, min(stop, first + room), room_bytes)
                envelopes = found.envelopes[first - found.sequence : last - found.sequence]
                attributes = attribute_reading.read(
                    envelopes, found.since_ms, keys=queue.settings.is_keyed, expiry=False
                )
                attributes = attribute_reading.completed(attributes, envelopes, (queue,))
                matches.append((first, last, attributes))
                room, room_bytes = room - len(envelopes), room_bytes - size
                cost += len(envelopes) + _RUN_COST
                if is_full := min(room, room_bytes) <= 0 or cost >= _MESSAGES_PER_ENTRY:
                    end = last
                    break
            if is_full or self._reader.work >= work_max:
                break
        if end == replay.log_next:
            return None
        return Replayed(
            tenant.name, queue.name, queue.id, replay.start, replay.log_next, end, matches
        )
