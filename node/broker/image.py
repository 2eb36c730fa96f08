"""The state as a snapshot holds it: an image, each backlog chunk's two arrays, then the history.

Capturing takes references and copies only what may still change, so it is quick. The function that
it returns does the rest, and may run on another thread.
"""

import heapq
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import msgspec
from msgspec import Struct

from consensus.disk import Bytes
from consensus.records import NewerFormat
from mesh.policy import Policy
from meshmq.topics import level_count
from meshmq.wire import Outcome
from node.broker.backlog import CHUNK_MESSAGES, ORDINAL_BITS, Backlog, Chunk
from node.broker.commands import Interest, SiteInterest
from node.broker.history import Page, Summary
from node.broker.producers import Producer
from node.broker.queue import Consumer, Queue
from node.broker.ranges import Range, Ranges
from node.broker.settings import LinkSettings, QueueSettings, TenantSettings
from node.broker.sites import Outbox, RemoteSite
from node.broker.state import Session, State

VERSION = 1


class Image(Struct, array_like=True):
    """The order of fields is stored. New fields go last, with defaults."""


class BacklogImage(Image):
    end: int
    count: int
    bytes: int
    chunks: list[tuple[int, int]]  # first, held
    parts: dict[int, tuple[int, ...]]


class ConsumerImage(Image):
    node: str
    number: int
    credit: int
    client_id: str
    epoch: int
    in_flight: list[Range]
    in_flight_bytes: int


class QueueImage(Image):
    name: str
    id: int
    settings: QueueSettings
    epoch: int
    cursor: int
    returned: list[Range]
    consumers: list[ConsumerImage]
    backlog: BacklogImage


class TenantImage(Image):
    name: str
    settings: TenantSettings
    last_queue_id: int
    retired_epoch: int
    queues: list[QueueImage]


class SiteImage(Image):
    name: str
    incarnation: str
    interest: list[Interest]
    interest_version: int
    interest_index: int
    pieces: list[SiteInterest]
    holds_version: int
    imported: list[tuple[tuple[str, str], int]]
    missed: int
    discarded: int
    outboxes: list[tuple[str, list[tuple[str, int]], BacklogImage]]  # tenant, streams


class SessionImage(Image):
    node: str
    boot: int
    next_number: int
    parts: list[int]
    part_bytes: int


class Versioned(Image):
    version: int


class StateImage(Versioned):
    now_ms: int
    incarnations: list[tuple[int, str]]
    interest_version: int
    sessions: list[SessionImage]
    sites: list[SiteImage]
    tenants: list[TenantImage]
    producers: list[tuple[tuple[str, bytes], int, int, int, list[Outcome]]]
    producer_clock_ms: int
    forgotten_ms: int
    policy: Policy
    links: dict[str, LinkSettings]
    history: list[Summary]  # Each has its page among the last parts.


class _Capture:
    def __init__(self) -> None:
        self.arrays: list[array[int]] = []
        self.held: list[tuple[array[int], slice]] = []
        self.part_indexes: list[int] = []

    def backlog(self, backlog: Backlog, held: Iterable[Range]) -> BacklogImage:
        positions = {}
        for chunk in backlog.chunks.values():
            is_full = (chunk.first + len(chunk.sizes)) % CHUNK_MESSAGES == 0
            positions[chunk] = chunk.positions if is_full else chunk.positions[:]
            self.arrays += positions[chunk], chunk.sizes if is_full else chunk.sizes[:]
        for start, end in held:
            self.held += ((positions[chunk], part) for chunk, part in backlog.slices(start, end))
        self.part_indexes += (index for parts in backlog.parts.values() for index in parts)
        chunks = [(chunk.first, chunk.held) for chunk in backlog.chunks.values()]
        return BacklogImage(backlog.end, backlog.count, backlog.bytes, chunks, dict(backlog.parts))

    def queue(self, queue: Queue) -> QueueImage:
        consumers = [
            ConsumerImage(
                each.node,
                each.number,
                each.credit,
                each.client_id,
                each.epoch,
                list(each.in_flight),
                each.in_flight_bytes,
            )
            for each in queue.consumers
        ]
        return QueueImage(
            queue.name,
            queue.id,
            queue.settings,
            queue.epoch,
            queue.cursor,
            list(queue.returned),
            consumers,
            self.backlog(queue.backlog, queue.held()),
        )

    def site(self, site: RemoteSite) -> SiteImage:
        outboxes = [
            (tenant, box.streams[:], self.backlog(box.backlog, [(box.lowest, box.backlog.end)]))
            for tenant, box in site.outboxes.items()
        ]
        return SiteImage(
            site.name,
            site.incarnation,
            list(site.interest),
            site.interest_version,
            site.interest_index,
            site.pieces[:],
            site.holds_version,
            list(site.imported.items()),
            site.missed,
            site.discarded,
            outboxes,
        )

    def needs(self) -> "array[int]":
        """The log entries that hold a message of any queue or outbox, each once and in order."""
        runs = [
            array("Q", sorted({position >> ORDINAL_BITS for position in positions[part]}))
            for positions, part in self.held
        ]
        merged = heapq.merge(sorted(self.part_indexes), *runs)
        return array("Q", (index for index, _ in groupby(merged)))


def capture(state: State) -> Callable[[], tuple["array[int]", Sequence[Bytes]]]:
    taken = _Capture()
    sessions = []
    for node, each in state.sessions.items():
        sessions.append(
            SessionImage(node, each.boot, each.next_number, each.parts[:], each.part_bytes)
        )
        taken.part_indexes += each.parts
    sites = [taken.site(site) for site in state.sites.values()]
    tenants = [
        TenantImage(
            tenant.name,
            tenant.settings,
            tenant.last_queue_id,
            tenant.retired_epoch,
            [taken.queue(queue) for queue in tenant.queues.values()],
        )
        for tenant in state.tenants.values()
    ]
    producers = [
        (key, each.next_sequence, each.doubt_ms, each.active_ms, each.unseen[:])
        for key, each in state.producers.by_id.items()
    ]
    pages, open_page = state.history.capture()
    image = StateImage(
        VERSION,
        state.now_ms,
        state.incarnations[:],
        state.interest_version,
        sessions,
        sites,
        tenants,
        producers,
        state.producers.clock_ms,
        state.producers.forgotten_ms,
        state.border.policy,
        dict(state.links),
        [*(page.summary for page in pages), open_page[0]],
    )

    def finish() -> tuple["array[int]", Sequence[Bytes]]:
        arrays = [memoryview(each).cast("B") for each in taken.arrays]
        history = [page.packed for page in [*pages, Page.pack(*open_page)]]
        return taken.needs(), [msgspec.msgpack.encode(image), *arrays, *history]

    return finish


def restore(parts: Sequence[Bytes]) -> State:
    """Raises NewerFormat. With no parts, returns the state of a site that has just been founded."""
    state = State()
    if not parts:
        return state
    if (version := msgspec.msgpack.decode(parts[0], type=Versioned).version) > VERSION:
        raise NewerFormat("The state in the snapshot", version, VERSION)
    image = msgspec.msgpack.decode(parts[0], type=StateImage)
    arrays = iter(parts[1:])
    state.now_ms, state.incarnations = image.now_ms, image.incarnations
    state.interest_version = image.interest_version
    for each in image.sessions:
        state.sessions[each.node] = Session(
            each.boot, each.next_number, {}, each.parts, each.part_bytes
        )
    for site in image.sites:
        _restore_site(state.site(site.name), site, arrays)
    for tenant in image.tenants:
        _restore_tenant(state, tenant, arrays)
    for key, next_sequence, doubt_ms, active_ms, unseen in image.producers:
        state.producers.by_id[key] = Producer(next_sequence, doubt_ms, active_ms, unseen)
    state.border.policy, state.links = image.policy, image.links
    pages = zip(image.history, arrays, strict=True)
    state.history.restore([Page(summary, bytes(packed)) for summary, packed in pages])
    state.producers.clock_ms = image.producer_clock_ms
    state.producers.forgotten_ms = image.forgotten_ms
    return state


def _restore_backlog(backlog: Backlog, image: BacklogImage, arrays: Iterator[Bytes]) -> None:
    backlog.end, backlog.count, backlog.bytes = image.end, image.count, image.bytes
    backlog.parts = image.parts
    for first, held in image.chunks:
        chunk = backlog.chunks[first // CHUNK_MESSAGES] = Chunk(first)
        chunk.held = held
        chunk.positions.frombytes(next(arrays))
        chunk.sizes.frombytes(next(arrays))


def _restore_site(site: RemoteSite, image: SiteImage, arrays: Iterator[Bytes]) -> None:
    site.incarnation, site.interest = image.incarnation, dict.fromkeys(image.interest)
    site.interest_version, site.interest_index = image.interest_version, image.interest_index
    site.pieces, site.holds_version = image.pieces, image.holds_version
    site.imported, site.missed = dict(image.imported), image.missed
    site.discarded = image.discarded
    site.read_import_list()
    for tenant, streams, backlog in image.outboxes:
        outbox = site.outboxes[tenant] = Outbox(site.name, tenant)
        outbox.streams = streams
        _restore_backlog(outbox.backlog, backlog, arrays)


def _restore_tenant(state: State, image: TenantImage, arrays: Iterator[Bytes]) -> None:
    tenant = state.add_tenant(image.name, image.settings)
    tenant.last_queue_id, tenant.retired_epoch = image.last_queue_id, image.retired_epoch
    for site in state.sites.values():
        if outbox := site.outboxes.get(tenant.name):
            tenant.outbox_bytes += outbox.backlog.bytes
    for stored in image.queues:
        queue = tenant.queues.setdefault(stored.name, Queue(tenant.name, stored.name, stored.id))
        queue.settings, queue.epoch = stored.settings, stored.epoch
        queue.cursor, queue.returned = stored.cursor, Ranges(stored.returned)
        _restore_backlog(queue.backlog, stored.backlog, arrays)
        tenant.queued_bytes += queue.backlog.bytes
        tenant.subscription_count += len(queue.settings.subscriptions)
        tenant.subscription_levels += level_count(queue.settings.subscriptions)
        for subscription in queue.settings.subscriptions:
            tenant.subscribe(("", queue.name), subscription)
        for each in stored.consumers:
            consumer = Consumer(each.node, each.number, queue, each.credit, each.client_id)
            consumer.epoch, consumer.in_flight = each.epoch, Ranges(each.in_flight)
            consumer.in_flight_bytes = each.in_flight_bytes
            queue.consumers.append(consumer)
            state.sessions[each.node].consumers[each.number] = consumer
