"""A queue and its consumers as a snapshot holds them."""

from array import array
from collections.abc import Iterator
from copy import copy

from msgspec.structs import replace

from meshmq_consensus.disk import Bytes
from meshmq_node.statemachine.queues.backlog import Backlog, Place
from meshmq_node.statemachine.queues.counters import Counters
from meshmq_node.statemachine.queues.declaration import ClientDeclaration, Lifetime
from meshmq_node.statemachine.queues.departures import DisplacedMessages, PendingDeadLetters
from meshmq_node.statemachine.queues.lease import Lease
from meshmq_node.statemachine.queues.queue import Consumer, Queue
from meshmq_node.statemachine.queues.ranges import Ranges
from meshmq_node.statemachine.queues.rates import RateMeter
from meshmq_node.statemachine.queues.ready_set import ReadySet
from meshmq_node.statemachine.queues.replay import Replay
from meshmq_node.statemachine.queues.timetable import Timetable
from meshmq_node.statemachine.settings import QueueSettings
from meshmq_node.statemachine.snapshot.backlog_snapshot import (
    BacklogCollector,
    BacklogSnapshot,
    Snapshot,
    restore_backlog,
)

ReadySetSnapshot = list[tuple[int, bytes]]
TimetableSnapshot = tuple[int, list[tuple[bytes, bytes]]]

_NO_TIMES: TimetableSnapshot = 0, []


class ConsumerSnapshot(Snapshot):
    node: str
    number: int
    credit: int
    client_id: str
    selector: str
    epoch: int
    in_flight: bytes
    in_flight_bytes: int
    timed: int | None
    timed_since_ms: int
    selected: bytes
    ready: ReadySetSnapshot
    ticket: bytes
    is_served: bool
    handed: int
    limit: int | None
    site: str = ""
    is_screened: bool = False
    is_passive: bool = False
    is_sole: bool = False
    priority: int = 0


class StagesSnapshot(Snapshot):
    ready: ReadySetSnapshot
    ranges: list[bytes]  # In flight, scheduled, parked, backing off, expired, outdated.
    timetables: list[TimetableSnapshot]  # Due times, back-off times, expiry times.
    keys: bytes  # The keys' digests. `newest` holds the newest sequence of each.
    newest: bytes


class DisplacedSnapshot(Snapshot):
    backlog: BacklogSnapshot
    returning: TimetableSnapshot


class PendingDeadLettersSnapshot(Snapshot):
    backlog: BacklogSnapshot
    origin: Place
    reason: str
    target: str | None
    is_keyed: bool


class QueueSnapshot(Snapshot):
    name: str
    id: int
    settings: QueueSettings
    epoch: int
    counters: Counters
    lease: Lease | None
    replay: Replay | None
    consumers: list[ConsumerSnapshot]
    backlog: BacklogSnapshot
    # None if the queue is empty, as most are in a site with very many.
    stages: StagesSnapshot | None
    has_leftovers: bool
    displaced: DisplacedSnapshot | None = None
    pending: tuple[PendingDeadLettersSnapshot, ...] = ()
    restored: bytes = b""
    failing: bytes = b""
    exempt: bytes = b""
    exempt_bytes: int = 0
    is_held_up: bool = False
    acknowledged_end: int = 0
    fences: tuple[int, ...] = ()
    declaration: ClientDeclaration | None = None
    lifetime: Lifetime | None = None
    framing_bytes: int = 0
    in_flight_framing_bytes: int = 0


def capture_queue(queue: Queue, collector: BacklogCollector) -> QueueSnapshot:
    return QueueSnapshot(
        queue.name,
        queue.id,
        queue.settings,
        queue.epoch,
        replace(queue.counters),
        queue.lease and copy(queue.lease),
        queue.replay and copy(queue.replay),
        [_capture_consumer(each) for each in queue.consumers],
        collector.backlog(queue.backlog),
        _capture_stages(queue) if queue.backlog.count else None,
        queue.has_leftovers,
        _capture_displaced(queue.displaced, collector) if queue.displaced else None,
        tuple(_capture_pending(each, collector) for each in queue.pending_dead_letters)
        if queue.pending_dead_letters
        else (),
        queue.restored.pack(),
        queue.failing.pack(),
        queue.exempt.pack(),
        queue.exempt_bytes,
        queue.is_held_up,
        queue.acknowledged_end,
        tuple(queue.fences),
        queue.declaration,
        queue.lifetime and copy(queue.lifetime),
        queue.framing_bytes,
        queue.in_flight_framing_bytes,
    )


def _capture_displaced(
    displaced: DisplacedMessages, collector: BacklogCollector
) -> DisplacedSnapshot:
    return DisplacedSnapshot(
        collector.backlog(displaced.backlog), _capture_timetable(displaced.returning)
    )


def _capture_pending(
    pending: PendingDeadLetters, collector: BacklogCollector
) -> PendingDeadLettersSnapshot:
    facts = pending.origin, pending.reason, pending.target, pending.is_keyed
    return PendingDeadLettersSnapshot(collector.backlog(pending.backlog), *facts)


def _capture_consumer(consumer: Consumer) -> ConsumerSnapshot:
    return ConsumerSnapshot(
        consumer.node,
        consumer.number,
        consumer.credit,
        consumer.client_id,
        consumer.selector,
        consumer.epoch,
        consumer.in_flight.pack(),
        consumer.in_flight_bytes,
        consumer.timed_sequence,
        consumer.timed_since_ms,
        consumer.selected.pack(),
        _capture_ready_set(consumer.ready),
        consumer.ticket,
        consumer.is_served,
        consumer.handed,
        consumer.limit,
        consumer.site,
        consumer.is_screened,
        consumer.is_passive,
        consumer.is_sole,
        consumer.priority,
    )


def _capture_stages(queue: Queue) -> StagesSnapshot:
    ranges = (
        queue.in_flight,
        queue.scheduled,
        queue.parked,
        queue.backing_off,
        queue.expired,
        queue.outdated,
    )
    newest = queue.keys.newest
    return StagesSnapshot(
        _capture_ready_set(queue.ready),
        [each.pack() if each.count else b"" for each in ranges],
        [_capture_timetable(each) for each in _timetables(queue)],
        array("Q", list(newest)).tobytes() if newest else b"",
        array("Q", list(newest.values())).tobytes() if newest else b"",
    )


def _capture_timetable(table: Timetable) -> TimetableSnapshot:
    if not (table.blocks or table.swept):
        return _NO_TIMES
    return table.swept, [(times.tobytes(), runs.tobytes()) for times, runs in table.blocks]


def _capture_ready_set(ready_set: ReadySet) -> ReadySetSnapshot:
    return sorted([(priority, ranges.pack()) for priority, ranges in ready_set.by_priority.items()])


def _timetables(queue: Queue) -> tuple[Timetable, ...]:
    return queue.due_times, queue.backoff_times, queue.expiry_times


def restore_queue(queue: Queue, snapshot: QueueSnapshot, arrays: Iterator[Bytes]) -> None:
    queue.settings, queue.epoch = snapshot.settings, snapshot.epoch
    queue.counters, queue.meter = snapshot.counters, RateMeter(snapshot.counters)
    queue.lease, queue.replay, queue.has_leftovers = (
        snapshot.lease,
        snapshot.replay,
        snapshot.has_leftovers,
    )
    queue.consumers = [_restore_consumer(queue, each) for each in snapshot.consumers]
    queue.selective = [each for each in queue.consumers if each.is_selective]
    queue.fences = list(snapshot.fences)
    queue.declaration, queue.lifetime = snapshot.declaration, snapshot.lifetime
    queue.framing_bytes = snapshot.framing_bytes
    queue.in_flight_framing_bytes = snapshot.in_flight_framing_bytes
    restore_backlog(queue.backlog, snapshot.backlog, arrays)
    _restore_departing(queue, snapshot, arrays)
    queue.is_held_up, queue.acknowledged_end = snapshot.is_held_up, snapshot.acknowledged_end
    if (stages := snapshot.stages) is None:
        return
    marks = snapshot.restored, snapshot.failing, snapshot.exempt
    queue.restored, queue.failing, queue.exempt = map(Ranges.unpack, marks)
    queue.exempt_bytes = snapshot.exempt_bytes
    queue.ready = _restore_ready_set(stages.ready)
    (
        queue.in_flight,
        queue.scheduled,
        queue.parked,
        queue.backing_off,
        queue.expired,
        queue.outdated,
    ) = map(Ranges.unpack, stages.ranges)
    for table, stored in zip(_timetables(queue), stages.timetables, strict=True):
        _restore_timetable(table, stored)
    queue.keys.newest = dict(zip(array("Q", stages.keys), array("Q", stages.newest), strict=True))


def _restore_departing(queue: Queue, snapshot: QueueSnapshot, arrays: Iterator[Bytes]) -> None:
    if snapshot.displaced is not None:
        queue.displaced = DisplacedMessages()
        restore_backlog(queue.displaced.backlog, snapshot.displaced.backlog, arrays)
        _restore_timetable(queue.displaced.returning, snapshot.displaced.returning)
    for each in snapshot.pending:
        pending = PendingDeadLetters(
            Backlog(), each.origin, each.reason, each.target, each.is_keyed
        )
        restore_backlog(pending.backlog, each.backlog, arrays)
        queue.pending_dead_letters.append(pending)


def _restore_timetable(table: Timetable, snapshot: TimetableSnapshot) -> None:
    table.swept, blocks = snapshot
    table.blocks = [(array("Q", times), array("Q", runs)) for times, runs in blocks]


def _restore_consumer(queue: Queue, snapshot: ConsumerSnapshot) -> Consumer:
    return Consumer(
        snapshot.node,
        snapshot.number,
        queue,
        snapshot.credit,
        snapshot.client_id,
        snapshot.selector,
        snapshot.epoch,
        Ranges.unpack(snapshot.in_flight),
        snapshot.in_flight_bytes,
        snapshot.timed,
        snapshot.timed_since_ms,
        Ranges.unpack(snapshot.selected),
        _restore_ready_set(snapshot.ready),
        snapshot.ticket,
        snapshot.is_served,
        snapshot.handed,
        snapshot.limit,
        snapshot.site,
        snapshot.is_screened,
        snapshot.is_passive,
        snapshot.is_sole,
        snapshot.priority,
    )


def _restore_ready_set(snapshot: ReadySetSnapshot) -> ReadySet:
    ready_set = ReadySet()
    ready_set.by_priority = {priority: Ranges.unpack(packed) for priority, packed in snapshot}
    ready_set.count = sum(ranges.count for ranges in ready_set.by_priority.values())
    return ready_set
