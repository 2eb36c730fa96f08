"""The whole state in a snapshot: a structure, each backlog chunk's arrays, then the history.

`capture` takes references and copies only what may still change, so it is quick. The function that
it returns does the rest, and may run on another thread.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence

import msgspec

from meshmq.topics import level_count
from meshmq.wire import Outcome
from meshmq_consensus.disk import Bytes
from meshmq_consensus.records import NewerFormat
from meshmq_mesh.generations import Generation
from meshmq_mesh.policy import Policy
from meshmq_mesh.versions import NEWEST
from meshmq_node.statemachine import formats, work
from meshmq_node.statemachine.access.users import AuditEntry, Profile, User
from meshmq_node.statemachine.apply import dispatch, lifetimes, replay_commands
from meshmq_node.statemachine.commands import Interest, SiteInterest
from meshmq_node.statemachine.exchanges.snapshot import ExchangeTableSnapshot
from meshmq_node.statemachine.history.history_page import Page, Summary
from meshmq_node.statemachine.idempotency import AcceptedKeys
from meshmq_node.statemachine.mqtt.session_table import DueWill, SessionTable
from meshmq_node.statemachine.producers import Producer
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.replay import Cancellation, ReplayLog
from meshmq_node.statemachine.rules.rule_table import RuleTable
from meshmq_node.statemachine.salvage.ledger import SalvageLedger
from meshmq_node.statemachine.semp_notes import SempNotes
from meshmq_node.statemachine.settings import LinkSettings, ReplayLogSettings, TenantSettings
from meshmq_node.statemachine.sites.forwarding_flags import (
    OutboxFlags,
    OutboxFlagsSnapshot,
    Routing,
)
from meshmq_node.statemachine.sites.remote_sites import Outbox, RemoteSite, Review
from meshmq_node.statemachine.sites.retirement import Retirement
from meshmq_node.statemachine.sites.withdrawn_subscriptions import (
    WithdrawnSnapshot,
    WithdrawnSubscriptions,
)
from meshmq_node.statemachine.snapshot.backlog_snapshot import (
    BacklogCollector,
    BacklogSnapshot,
    Snapshot,
    restore_backlog,
)
from meshmq_node.statemachine.snapshot.mqtt_snapshot import (
    SessionTableSnapshot,
    capture_sessions,
    restore_sessions,
)
from meshmq_node.statemachine.snapshot.queue_snapshot import (
    QueueSnapshot,
    capture_queue,
    restore_queue,
)
from meshmq_node.statemachine.state import Boot, ObjectName, State
from meshmq_node.statemachine.value_writer import ValueWriter


class ReplayLogSnapshot(Snapshot):
    settings: ReplayLogSettings
    trimmed: int
    trimmed_ms: int
    backlog: BacklogSnapshot
    created_ms: int
    cancellations: dict[int, Cancellation] = msgspec.field(default_factory=dict)


class TenantSnapshot(Snapshot):
    name: str
    settings: TenantSettings
    last_queue_id: int
    retired_epoch: int
    queues: list[QueueSnapshot]
    replay_log: ReplayLogSnapshot | None
    mqtt: SessionTableSnapshot
    directory: tuple[dict[str, User], dict[str, Profile], bool]  # The last is `is_guarded`.
    rulebook: RuleTable
    semp_notes: SempNotes
    first_index: int
    withdrawn: WithdrawnSnapshot | None = None
    value_writers: dict[str, ValueWriter] = msgspec.field(default_factory=dict)
    missed: int = 0
    outboxes_missed: dict[str, int] = msgspec.field(default_factory=dict)
    exchanges: ExchangeTableSnapshot | None = None


class SiteSnapshot(Snapshot):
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
    outboxes: list[tuple[str, list[tuple[str, int]], BacklogSnapshot]]  # tenant, streams
    notes: dict[str, OutboxFlagsSnapshot]  # Forwarding flags, by tenant. `owed` is by tenant too.
    owed: dict[str, dict[str, str]]
    refused: dict[tuple[str, str], int] = msgspec.field(default_factory=dict)
    unselected: int = 0
    routings: dict[str, list[tuple[int, Routing]]] = msgspec.field(default_factory=dict)
    # An outbox's `withheld`, `forgotten_end` and `review`.
    removals: dict[str, tuple[int, int, Review | None]] = msgspec.field(default_factory=dict)
    holds: dict[str, int] = msgspec.field(default_factory=dict)  # An outbox's `held_until_ms`.
    terms: dict[str, int] = msgspec.field(default_factory=dict)


class BootSnapshot(Snapshot):
    node: str
    number: int
    next_batch: int
    parts: list[int]
    part_bytes: int


class Versioned(msgspec.Struct, array_like=True):
    """The start of a StateSnapshot of any version."""

    version: int


class StateSnapshot(Snapshot):
    version: int
    now_ms: int
    incarnations: list[tuple[int, str]]
    interest_version: int
    boots: list[BootSnapshot]
    sites: list[SiteSnapshot]
    tenants: list[TenantSnapshot]
    producers: list[tuple[tuple[str, bytes], int, int, int, list[Outcome]]]
    producer_clock_ms: int
    forgotten_ms: int
    policy: Policy
    links: dict[str, LinkSettings]
    history: list[Summary]  # The page of each summary is among the snapshot's last parts.
    accepted_keys: list[bytes]
    due_wills: list[tuple[tuple[str, str], DueWill]]
    audit: list[AuditEntry]
    retired: tuple[int, int]  # An epoch and a queue id.
    link_keys: dict[str, tuple[bytes, ...]]
    created: dict[ObjectName, int] = msgspec.field(default_factory=dict)
    changed: dict[ObjectName, int] = msgspec.field(default_factory=dict)
    deleted_tenants: dict[str, Routing] = msgspec.field(default_factory=dict)
    skipped: list[int] = msgspec.field(default_factory=list)
    is_isolated: bool = False
    retirement: Retirement | None = None
    out_of_reach: tuple[str, ...] | None = None
    generations: tuple[Generation, ...] = ()
    site_generations: dict[str, Generation] = msgspec.field(default_factory=dict)
    salvage: SalvageLedger = msgspec.field(default_factory=SalvageLedger)


def _capture_log(log: ReplayLog, collector: BacklogCollector) -> ReplayLogSnapshot:
    facts = log.settings, log.trimmed, log.trimmed_ms
    return ReplayLogSnapshot(
        *facts, collector.backlog(log.backlog), log.created_ms, dict(log.cancellations)
    )


def _capture_queue(state: State, queue: Queue, collector: BacklogCollector) -> QueueSnapshot:
    state.work.add(work.QUEUE_NS + queue.backlog.count * work.SAVED_MESSAGE_NS)
    return capture_queue(queue, collector)


def _capture_sessions(
    state: State, session_table: SessionTable, collector: BacklogCollector
) -> SessionTableSnapshot:
    snapshot = capture_sessions(session_table, collector)
    state.work.add(len(session_table.sessions) * work.COMMAND_NS)
    return snapshot


def _capture_site(site: RemoteSite, collector: BacklogCollector) -> SiteSnapshot:
    outboxes = [
        (tenant, box.streams[:], collector.backlog(box.backlog))
        for tenant, box in site.outboxes.items()
    ]
    return SiteSnapshot(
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
        {tenant: box.flags.capture() for tenant, box in site.outboxes.items()},
        {tenant: dict(patterns) for tenant, patterns in site.owed.items()},
        dict(site.refused),
        site.unselected,
        {tenant: box.routings[:] for tenant, box in site.outboxes.items() if box.routings},
        {
            tenant: removals
            for tenant, box in site.outboxes.items()
            if any(removals := (box.withheld, box.forgotten_end, box.review))
        },
        {tenant: box.held_until_ms for tenant, box in site.outboxes.items() if box.held_until_ms},
        dict(site.terms),
    )


def capture(state: State) -> Callable[[], tuple["array[int]", Sequence[Bytes]]]:
    collector = BacklogCollector()
    boots = []
    for node, each in state.boots.items():
        progress = each.next_batch, each.parts[:], each.part_bytes
        boots.append(BootSnapshot(node, each.number, *progress))
        collector.indexes += each.parts
    sites = [_capture_site(site, collector) for site in state.sites.values()]
    tenants = [
        TenantSnapshot(
            tenant.name,
            tenant.settings,
            tenant.last_queue_id,
            tenant.retired_epoch,
            [_capture_queue(state, queue, collector) for queue in tenant.queues.values()],
            _capture_log(tenant.replay_log, collector) if tenant.replay_log else None,
            _capture_sessions(state, tenant.mqtt, collector),
            (dict(tenant.users), dict(tenant.profiles), tenant.is_guarded),
            tenant.rule_table.capture(),
            tenant.semp_notes.capture(),
            tenant.first_index,
            tenant.withdrawn.capture(),
            dict(tenant.value_writers),
            tenant.missed,
            dict(tenant.outboxes_missed),
            tenant.exchanges.capture(),
        )
        for tenant in state.tenants.values()
    ]
    producers = [
        (key, each.next_sequence, each.doubt_ms, each.active_ms, each.unseen[:])
        for key, each in state.producers.by_id.items()
    ]
    pages, open_page = state.history.capture()
    snapshot = StateSnapshot(
        state.version,
        state.now_ms,
        state.incarnations[:],
        state.interest_version,
        boots,
        sites,
        tenants,
        producers,
        state.producers.clock_ms,
        state.producers.forgotten_ms,
        state.remote_sites.policy,
        dict(state.links),
        [*(page.summary for page in pages), open_page[0]],
        state.accepted_keys.capture(),
        list(state.due_wills.items()),
        state.audit.entries(),
        (state.retired_epoch, state.retired_queue_id),
        dict(state.link_keys),
        dict(state.created),
        dict(state.changed),
        dict(state.deleted_tenants),
        state.skipped[:],
        state.is_isolated,
        state.retirement,
        state.remote_sites.out_of_reach,
        state.generations,
        state.site_generations,
        state.salvage.capture(),
    )

    def finish() -> tuple["array[int]", Sequence[Bytes]]:
        arrays = [memoryview(each).cast("B") for each in collector.arrays]
        history = [page.packed for page in [*pages, Page.pack(*open_page)]]
        return collector.needs(), [formats.encode(snapshot, snapshot.version), *arrays, *history]

    return finish


def restore(parts: Sequence[Bytes]) -> State:
    """Rebuild the state. With no parts, returns that of a site that has just been founded.

    Raises NewerFormat.
    """
    state = State()
    if not parts:
        return state
    if (version := msgspec.msgpack.decode(parts[0], type=Versioned).version) > NEWEST:
        raise NewerFormat("The state in the snapshot", version, NEWEST)
    snapshot = msgspec.msgpack.decode(parts[0], type=StateSnapshot)
    arrays = iter(parts[1:])
    state.now_ms, state.incarnations = snapshot.now_ms, snapshot.incarnations
    state.version, state.interest_version = snapshot.version, snapshot.interest_version
    for each in snapshot.boots:
        boot = state.boots[each.node] = Boot(each.number, each.next_batch)
        boot.parts, boot.part_bytes = each.parts, each.part_bytes
    for site in snapshot.sites:
        _restore_site(state.site(site.name), site, arrays)
    for tenant in snapshot.tenants:
        _restore_tenant(state, tenant, arrays)
    for key, next_sequence, doubt_ms, active_ms, unseen in snapshot.producers:
        state.producers.by_id[key] = Producer(next_sequence, doubt_ms, active_ms, unseen)
    state.remote_sites.policy, state.links = snapshot.policy, snapshot.links
    pages = zip(snapshot.history, arrays, strict=True)
    state.history.restore([Page(summary, bytes(packed)) for summary, packed in pages])
    state.producers.clock_ms = snapshot.producer_clock_ms
    state.producers.forgotten_ms = snapshot.forgotten_ms
    state.link_keys, state.created, state.changed = (
        snapshot.link_keys,
        snapshot.created,
        snapshot.changed,
    )
    state.deleted_tenants, state.skipped = snapshot.deleted_tenants, snapshot.skipped
    state.is_isolated, state.retirement = snapshot.is_isolated, snapshot.retirement
    state.remote_sites.out_of_reach = snapshot.out_of_reach
    state.generations, state.site_generations = snapshot.generations, snapshot.site_generations
    state.salvage = snapshot.salvage
    state.due_wills = dict(snapshot.due_wills)
    state.audit.extend(snapshot.audit)
    state.retired_epoch, state.retired_queue_id = snapshot.retired
    state.accepted_keys = AcceptedKeys(snapshot.accepted_keys)
    return state


def _restore_site(site: RemoteSite, snapshot: SiteSnapshot, arrays: Iterator[Bytes]) -> None:
    site.incarnation, site.interest = snapshot.incarnation, dict.fromkeys(snapshot.interest)
    site.interest_version, site.interest_index = snapshot.interest_version, snapshot.interest_index
    site.pieces, site.holds_version = snapshot.pieces, snapshot.holds_version
    site.imported, site.missed = dict(snapshot.imported), snapshot.missed
    site.discarded, site.owed = snapshot.discarded, snapshot.owed
    site.refused, site.unselected = snapshot.refused, snapshot.unselected
    site.terms = snapshot.terms
    site.read_import_list()
    for tenant, streams, backlog in snapshot.outboxes:
        outbox = site.outboxes[tenant] = Outbox(site.name, tenant)
        outbox.streams, outbox.flags = streams, OutboxFlags(snapshot.notes[tenant])
        outbox.routings = snapshot.routings.get(tenant, [])
        removals = snapshot.removals.get(tenant, (0, 0, None))
        outbox.withheld, outbox.forgotten_end, outbox.review = removals
        outbox.held_until_ms = snapshot.holds.get(tenant, 0)
        restore_backlog(outbox.backlog, backlog, arrays)


def _restore_tenant(state: State, snapshot: TenantSnapshot, arrays: Iterator[Bytes]) -> None:
    tenant = state.add_tenant(snapshot.name, snapshot.settings, snapshot.first_index)
    tenant.withdrawn = WithdrawnSubscriptions(snapshot.withdrawn)
    tenant.value_writers = snapshot.value_writers
    tenant.missed, tenant.outboxes_missed = snapshot.missed, snapshot.outboxes_missed
    tenant.last_queue_id, tenant.retired_epoch = snapshot.last_queue_id, snapshot.retired_epoch
    for site in state.sites.values():
        if outbox := site.outboxes.get(tenant.name):
            tenant.outbox_bytes += outbox.backlog.bytes
    for stored in snapshot.queues:
        queue = tenant.queues.setdefault(stored.name, Queue(tenant.name, stored.name, stored.id))
        restore_queue(queue, stored, arrays)
        tenant.queued_bytes += queue.counted_bytes
        tenant.has_had_selectors |= bool(queue.settings.selector)
        tenant.has_had_last_values |= queue.settings.last_value != "none"
        tenant.subscription_count += len(queue.settings.subscriptions)
        tenant.subscription_levels += level_count(queue.settings.subscriptions)
        for subscription in queue.settings.subscriptions:
            tenant.subscribe(("", queue.name), subscription)
        for consumer in queue.consumers:
            state.boots[consumer.node].consumers[consumer.number] = consumer
        if queue.is_replaying:
            tenant.replaying[queue.id] = queue
        lifetimes.index(state, queue)
        dispatch.set_timer(state, queue)
    if snapshot.exchanges is not None:
        tenant.exchanges.restore(snapshot.exchanges)
    tenant.users, tenant.profiles, tenant.is_guarded = snapshot.directory
    tenant.semp_notes, tenant.rule_table = snapshot.semp_notes, snapshot.rulebook
    restore_sessions(state, tenant, snapshot.mqtt)
    if snapshot.replay_log is not None:
        log = tenant.replay_log = ReplayLog(
            tenant.name, snapshot.replay_log.settings, snapshot.replay_log.created_ms
        )
        log.trimmed, log.trimmed_ms = snapshot.replay_log.trimmed, snapshot.replay_log.trimmed_ms
        restore_backlog(log.backlog, snapshot.replay_log.backlog, arrays)
        for sequence, cancellation in snapshot.replay_log.cancellations.items():
            log.record_cancellation(sequence, cancellation)
        replay_commands.set_timer(state, log)
