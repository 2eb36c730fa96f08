"""The replicated state of a site, and the few changes to it that several commands share."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from meshmq.topics import DEFAULT_TENANT, NO_EXPORT_PREFIX
from meshmq_mesh.generations import Generation
from meshmq_node.statemachine.access.users import AuditEntry, AuditTrail
from meshmq_node.statemachine.commands import Interest
from meshmq_node.statemachine.effects import ConsumerEffect, Effect, InterestChanged
from meshmq_node.statemachine.exchanges.table import interest_of
from meshmq_node.statemachine.history.message_history import Event, History
from meshmq_node.statemachine.idempotency import AcceptedKeys
from meshmq_node.statemachine.mqtt import retained
from meshmq_node.statemachine.mqtt.session_table import DueWill, MqttSession
from meshmq_node.statemachine.producers import Producers
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.declaration import Lifetime
from meshmq_node.statemachine.queues.queue import Consumer, Queue
from meshmq_node.statemachine.queues.replay import ReplayLog
from meshmq_node.statemachine.queues.timers import Timers
from meshmq_node.statemachine.salvage.ledger import SalvageLedger
from meshmq_node.statemachine.settings import LinkSettings, TenantSettings
from meshmq_node.statemachine.sites import mqtt_groups, retirement
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags, Routing
from meshmq_node.statemachine.sites.remote_sites import Outbox, RemoteSite, RemoteSites, Review
from meshmq_node.statemachine.tenant import Tenant
from meshmq_node.statemachine.work import RUN_NS, Work

Item = TypeVar("Item")

ObjectName = tuple[str, str, str]  # A tenant, a kind such as "queue", and a name.

# Epochs in a new incarnation start from the wall time, at this many for each millisecond. No queue
# changes its active consumer so often, and the epochs stay below 2**53, which JavaScript can hold,
# until the year 2109.
_EPOCHS_PER_MS = 2048
_EPOCH_LEAP = 2**32


@dataclass(slots=True)
class Boot:
    """One run of one node's process. The node's consumers and connections end with it."""

    number: int
    next_batch: int = 0
    consumers: dict[int, Consumer] = field(default_factory=dict)
    parts: list[int] = field(default_factory=list)  # The entries of an unfinished large message.
    part_bytes: int = 0
    clients: dict[int, MqttSession] = field(default_factory=dict)  # By connection.
    owners: set[bytes] = field(default_factory=set)  # The connections that have exclusive queues.


class State:
    def __init__(self) -> None:
        self.version = 1  # What may be stored and sent: see formats.py.
        self.now_ms = 0
        self.incarnations: list[tuple[int, str]] = []  # The first log index of each, and its id.
        # The latest of this site, oldest first, and of each other one. Both are replaced whole.
        self.generations: tuple[Generation, ...] = ()
        self.site_generations: dict[str, Generation] = {}
        self.boots: dict[str, Boot] = {}  # The latest boot of each node.
        self.tenants: MutableMapping[str, Tenant] = {}  # A dry run substitutes its own mapping.
        self.remote_sites = RemoteSites()
        self.sites = self.remote_sites.sites
        self.links: dict[str, LinkSettings] = {}
        # Kept apart from `links`, so that no export of definitions includes a secret.
        self.link_keys: dict[str, tuple[bytes, ...]] = {}
        self.history = History()
        self.producers = Producers()
        self.accepted_keys = AcceptedKeys()
        self.salvage = SalvageLedger()
        self.interest_version = 1  # Above 0, so that even an empty set introduces this site.
        # The highest epoch and queue id of any deleted tenant, so that a new tenant of the same
        # name repeats neither.
        self.retired_epoch = self.retired_queue_id = 0
        self.audit = AuditTrail()
        self.timers = Timers()
        self.session_timers = Timers()  # By client id.
        self.retained_timers = Timers()  # By topic.
        self.due_wills: dict[tuple[str, str], DueWill] = {}  # By tenant and client id.
        # The entry that created each object, recorded since version 2.
        self.created: dict[ObjectName, int] = {}
        # The entry that last changed each object's settings, recorded since version 2.
        self.changed: dict[ObjectName, int] = {}
        # For each deleted tenant, the first version of this site's interest that lacked it.
        self.deleted_tenants: dict[str, Routing] = {}
        self.skipped: list[int] = []  # Entries with a command that the operator had skipped.
        # A restored site links to no other site and posts no webhook until it is resumed.
        self.is_isolated = False
        self.retirement: retirement.Retirement | None = None
        # The remaining fields are not replicated. Most describe the entry that is being applied.
        self.work = Work()
        self.effort_spent = 0  # On timed work: see apply/dispatch.py.
        self.owned_queues: dict[bytes, dict[Queue, Lifetime]] = {}  # By connection.
        self.asked: tuple[str, int] | None = None  # The node of the batch, and its `asked_ms`.
        self.newest_tenant_index = 0  # No tenant was made by a later entry.
        self.effects: list[Effect] = []
        self.dirty_queues: dict[Queue, None] = {}  # Queues that may now have something to hand out.
        # Rises whenever any user's rights, or the home of any remote queue, may have changed.
        self.users_version = 0
        self.fenced: dict[Queue, None] = {}  # Queues that have had fences, until the node checks.
        self.rule_changes = 0  # Rises whenever a rule or one of its parts may have changed.
        self.dirty_logs: dict[ReplayLog, None] = {}
        self.local_node: str | None = None  # The node whose consumers' effects are wanted.
        self.add_tenant(DEFAULT_TENANT, TenantSettings())

    @property
    def incarnation(self) -> str:
        return self.incarnations[-1][1]

    @property
    def next_timer_ms(self) -> int:
        return min(self.timers.next_ms, self.session_timers.next_ms, self.retained_timers.next_ms)

    def begin(self, incarnation: str, first_index: int) -> None:
        """Start an incarnation: at the founding, from a backup, or after the loss of a majority."""
        self.incarnations.append((first_index, incarnation))

    def advance_epochs(self, wall_ms: int) -> None:
        """Move past every epoch that another incarnation, unknown to this state, may have used.

        Only the wall time can tell apart two incarnations that start from the same backup.
        """
        highest = max(
            self.retired_epoch,
            *(tenant.retired_epoch for tenant in self.tenants.values()),
            *(queue.epoch for queue in self.queues()),
        )
        floor = wall_ms * _EPOCHS_PER_MS
        self.retired_epoch = floor if floor > highest else highest + _EPOCH_LEAP
        for tenant in self.tenants.values():
            tenant.retired_epoch = self.retired_epoch
            for queue in tenant.queues.values():
                queue.epoch = self.retired_epoch

    def raise_version(self, version: int) -> None:
        if version <= self.version:
            return
        self.version = version
        for tenant in self.tenants.values():
            tenant.has_exchanges = True
        for site in self.sites.values():
            for outbox in site.outboxes.values():
                # Version 1 recorded no routing, but no message was routed by a later interest.
                if not outbox.routings:
                    outbox.record_routing(outbox.lowest, site.routing)
            self.review_outboxes(site)  # Version 1 did no review when an export list changed.

    def review_outboxes(self, site: RemoteSite) -> None:
        """Have the leader look for messages that the export list no longer lets go there."""
        is_limited = (
            self.version > 1 and self.remote_sites.policy.export_list(site.name) is not None
        )
        for outbox in site.outboxes.values():
            outbox.review = None
            if is_limited:
                outbox.start_review(self.history.index)

    def review_newest(self, site: str, tenant: str, count: int) -> None:
        """Like `review_outboxes`, for the messages that an operator has just moved into one."""
        if count and self.remote_sites.policy.export_list(site) is not None:
            outbox = self.sites[site].outboxes[tenant]
            end = outbox.backlog.end
            review = outbox.review or Review(self.history.index, end - count, end)
            outbox.review = Review(review.index, review.start, end)

    def record_created(self, tenant: str, kind: str, name: str) -> None:
        if self.version > 1:
            self.created[tenant, kind, name] = self.history.index

    def record_changed(self, tenant: str, kind: str, name: str) -> None:
        """Call whenever an object gets other settings, so that its entity tag changes."""
        if self.version > 1:
            self.changed[tenant, kind, name] = self.history.index

    def record_deleted(self, tenant: str, kind: str, name: str) -> None:
        self.created.pop((tenant, kind, name), None)
        self.changed.pop((tenant, kind, name), None)

    def incarnation_at(self, index: int) -> str:
        return next(name for first, name in reversed(self.incarnations) if first <= index)

    def gave_id(self, incarnation: str, index: int) -> bool:
        """Return whether this site issued the message id that has this incarnation and index."""
        return [name for first, name in self.incarnations if first <= index][-1:] == [incarnation]

    def is_past_fork(self, incarnation: str, index: int) -> bool:
        """Return whether salvage may bring a message with such an id, to another log position."""
        return any(
            each.incarnations[-2:-1] == (incarnation,) and index > each.fork.committed
            for each in self.generations
        )

    def add_tenant(self, name: str, settings: TenantSettings, first_index: int = 0) -> Tenant:
        tenant = self.tenants[name] = Tenant(name, settings, self.remote_sites)
        tenant.first_index = first_index
        self.newest_tenant_index = max(self.newest_tenant_index, first_index)
        tenant.retired_epoch, tenant.last_queue_id = self.retired_epoch, self.retired_queue_id
        if self.version > 1:
            tenant.dead_queue.epoch = self.retired_epoch
            tenant.has_exchanges = True
        # Other sites may already subscribe in a tenant of this name.
        for site in self.sites.values():
            for tenant_name, queue, subscription in site.interest:
                if tenant_name == name:
                    tenant.subscribe((site.name, queue), subscription)
        return tenant

    def has_tenant_since(self, name: str, index: int) -> bool:
        """Return whether the tenant has existed since this entry, and was not created again."""
        return name in self.tenants and self.tenants[name].first_index <= index

    def record_audit(self, entries: list[AuditEntry]) -> None:
        """Add audit entries.

        Those of a tenant that does not exist go to the operator, so that a later tenant of the same
        name cannot read them.
        """
        if self.version > 1:
            entries = [
                each.for_operator() if each.tenant and each.tenant not in self.tenants else each
                for each in entries
            ]
        self.audit.extend(entries)

    def site(self, name: str) -> RemoteSite:
        if name not in self.sites:
            self.sites[name] = RemoteSite(name)
        return self.sites[name]

    def outbox(self, site: str, tenant: str) -> Outbox:
        outboxes = self.sites[site].outboxes
        if tenant not in outboxes:
            outboxes[tenant] = Outbox(site, tenant)
        outboxes[tenant].open_stream(self.incarnation)
        return outboxes[tenant]

    def export(self, tenant: Tenant, site: str, run: Run, flags: ForwardingFlags) -> None:
        """Add messages to a tenant's outbox for another site."""
        self.work.add(RUN_NS)
        outbox = self.outbox(site, tenant.name)
        number = outbox.backlog.end
        outbox.backlog.append(run, self.now_ms)
        outbox.flags.add(number, outbox.backlog.end, flags)
        if self.version > 1:
            outbox.record_routing(number, self.sites[site].routing)
        self.history.record(Event.ARRIVED, outbox.place, number, outbox.backlog.end, run.position)
        tenant.outbox_bytes += run.size

    def find_queue(self, tenant: str, name: str, queue_id: int | None = None) -> Queue | None:
        queue = self.tenants[tenant].queues.get(name) if tenant in self.tenants else None
        return queue if queue is not None and queue_id in (None, queue.id) else None

    def mark_dirty(self, tenant: str, name: str) -> None:
        """Have dispatch visit a queue in this entry or, if the name is empty, the replay log."""
        if (queue := self.find_queue(tenant, name)) is not None:
            self.dirty_queues[queue] = None
        elif not name and (log := self.tenants[tenant].replay_log) is not None:
            self.dirty_logs[log] = None

    def notify(self, consumer: Consumer, effect: ConsumerEffect) -> None:
        """Pass an effect to a consumer, if the consumer is on this node."""
        if consumer.node == self.local_node:
            self.effects.append(effect)

    def queues(self) -> list[Queue]:
        return [queue for tenant in self.tenants.values() for queue in tenant.queues.values()]

    def interest(self) -> list[Interest]:
        """Return all that this site asks other sites to send: subscriptions and its import list."""
        if self.retirement is not None:
            return [*self.remote_sites.import_interest(), self.retirement.announcement]
        subscriptions = [item for queue in self.queues() for item in exported(queue)]
        for name, tenant in self.tenants.items():
            subscriptions += (
                (name, retained.INTEREST, each) for each in sorted(tenant.mqtt.retained_interest)
            )
            for exchange in tenant.exchanges.by_name.values():
                subscriptions += interest_of(name, exchange)
        return self.remote_sites.import_interest() + subscriptions + self.away_marks()

    def away_marks(self) -> list[Interest]:
        """Return the interest that tells which MQTT groups have no member connected here."""
        if self.remote_sites.out_of_reach is None:
            return []
        return [
            mqtt_groups.away_mark(name, queue)
            for name, tenant in self.tenants.items()
            for queue in sorted(filter(mqtt_groups.is_group, tenant.mqtt.abandoned))
        ]

    def change_interest(self, old: list[Interest], new: list[Interest]) -> None:
        """A retiring site keeps its subscriptions to itself, and tells only of its import list."""
        if self.retirement is not None:
            old, new = [item for item in old if not item[0]], [item for item in new if not item[0]]
        self.announce_interest(old, new)

    def announce_interest(self, old: list[Interest], new: list[Interest]) -> None:
        if (added := lacking(new, old)) + (removed := lacking(old, new)):
            self.interest_version += 1
            self.effects.append(InterestChanged(self.interest_version, added, removed))

    def clear_backlogs(self) -> None:
        """Empty every backlog, before this state is replaced by a snapshot's.

        A request that still reads the old state must not ask for a body that has left the log.
        """
        for tenant in self.tenants.values():
            for queue in tenant.queues.values():
                queue.forget_all()
                for backlog in queue.departing:
                    backlog.clear()
            if tenant.replay_log is not None:
                tenant.replay_log.backlog.clear()
        for site in self.sites.values():
            for outbox in site.outboxes.values():
                outbox.backlog.clear()

    def forget_routes(self) -> None:
        for tenant in self.tenants.values():
            tenant.forget_routes()


def exported(queue: Queue, only: list[str] | None = None) -> list[Interest]:
    """Return the subscriptions of a queue that other sites are told of."""
    return [
        (queue.tenant, queue.name, subscription)
        for subscription in (queue.settings.subscriptions if only is None else only)
        if not subscription.startswith(NO_EXPORT_PREFIX)
    ]


def lacking(items: Sequence[Item], others: Sequence[Item]) -> list[Item]:
    """Return the items that are not among the others, in their order."""
    if not (items and others):
        return list(items)
    present = set(others)
    return [item for item in items if item not in present]
