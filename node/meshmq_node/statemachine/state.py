"""The replicated state of a site, and the few changes to it that several commands share."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from meshmq.topics import DEFAULT_TENANT, NO_EXPORT_PREFIX
from meshmq_node.statemachine.access.users import AuditEntry, AuditTrail
from meshmq_node.statemachine.commands import Interest
from meshmq_node.statemachine.effects import ConsumerEffect, Effect, InterestChanged
from meshmq_node.statemachine.history.message_history import Event, History
from meshmq_node.statemachine.idempotency import AcceptedKeys
from meshmq_node.statemachine.mqtt import retained
from meshmq_node.statemachine.mqtt.session_table import DueWill, MqttSession
from meshmq_node.statemachine.producers import Producers
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.queue import Consumer, Queue
from meshmq_node.statemachine.queues.replay import ReplayLog
from meshmq_node.statemachine.queues.timers import Timers
from meshmq_node.statemachine.settings import LinkSettings, TenantSettings
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags, Routing
from meshmq_node.statemachine.sites.remote_sites import Outbox, RemoteSite, RemoteSites
from meshmq_node.statemachine.tenant import Tenant
from meshmq_node.statemachine.work import RUN_NS, Work

Item = TypeVar("Item")

ObjectName = tuple[str, str, str]  # A tenant, a kind such as "queue", and a name.

# Epochs in a new life start from the time, at this many for each millisecond. No queue changes
# hands so fast, and they stay below 2**53, which JavaScript can hold, until the year 2109.
_EPOCHS_PER_MS = 2048
_EPOCH_LEAP = 2**32


@dataclass(slots=True)
class Boot:
    """One boot of one node. Its consumers and connections end with it."""

    number: int
    next_batch: int = 0
    consumers: dict[int, Consumer] = field(default_factory=dict)
    parts: list[int] = field(default_factory=list)  # Entries of the large message on its way.
    part_bytes: int = 0
    clients: dict[int, MqttSession] = field(default_factory=dict)  # By connection.


class State:
    def __init__(self) -> None:
        self.version = 1  # What may be stored and sent: see formats.py.
        self.now_ms = 0
        self.incarnations: list[tuple[int, str]] = []  # The first log index of each, and its id.
        self.boots: dict[str, Boot] = {}  # The latest of each node.
        self.tenants: MutableMapping[str, Tenant] = {}  # In a rehearsal it is no dict.
        self.remote_sites = RemoteSites()
        self.sites = self.remote_sites.sites
        self.links: dict[str, LinkSettings] = {}
        self.link_keys: dict[str, tuple[bytes, ...]] = {}  # Apart, so that nothing exports them.
        self.history = History()
        self.producers = Producers()
        self.accepted_keys = AcceptedKeys()
        self.interest_version = 1  # Above 0, so that even an empty set introduces this site.
        # The highest of any deleted tenant, so that one which is made again repeats neither.
        self.retired_epoch = self.retired_queue_id = 0
        self.audit = AuditTrail()
        self.timers = Timers()
        self.session_timers = Timers()  # By client id.
        self.retained_timers = Timers()  # By topic.
        self.due_wills: dict[tuple[str, str], DueWill] = {}  # By tenant and client id.
        self.created: dict[ObjectName, int] = {}  # The entry that made each, since version 2.
        self.changed: dict[ObjectName, int] = {}  # The last that changed its settings, likewise.
        self.deleted_tenants: dict[str, Routing] = {}  # The first interest that lacked each.
        self.skipped: list[int] = []  # Entries with a command that the operator had skipped.
        self.is_isolated = False  # Since a restore: it links to nothing, and posts nothing.
        # Not replicated: what the entry being applied asks for.
        self.work = Work()
        self.asked: tuple[str, int] | None = None  # The node of the batch, and its `asked_ms`.
        self.newest_tenant_index = 0  # No tenant was made by a later entry.
        self.effects: list[Effect] = []
        self.dirty_queues: dict[Queue, None] = {}  # Queues that may now have something to hand out.
        self.users_version = 0  # It rises when anyone's rights may have changed.
        self.rule_changes = 0  # Likewise, when a rule or a part of one may have.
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
        """Start a life: at the founding, from a backup, or without a lost majority."""
        self.incarnations.append((first_index, incarnation))

    def advance_epochs(self, wall_ms: int) -> None:
        """Go past every epoch that another life may have given out, which this state never saw.

        Only the time can tell apart two lives that start from one backup.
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
        for site in self.sites.values():
            for outbox in site.outboxes.values():
                if not outbox.routings:  # Its messages were routed by no later version than this.
                    outbox.record_routing(outbox.lowest, site.routing)
            self.review_outboxes(site)  # Version 1 did not, when an export list changed.

    def review_outboxes(self, site: RemoteSite) -> None:
        """Have the leader look for messages that the export list no longer lets go there."""
        is_limited = (
            self.version > 1 and self.remote_sites.policy.export_list(site.name) is not None
        )
        for outbox in site.outboxes.values():
            outbox.review = None
            if is_limited:
                outbox.start_review(self.history.index)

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
        """Whether an id with these parts is this site's own."""
        return [name for first, name in self.incarnations if first <= index][-1:] == [incarnation]

    def add_tenant(self, name: str, settings: TenantSettings, first_index: int = 0) -> Tenant:
        tenant = self.tenants[name] = Tenant(name, settings, self.remote_sites)
        tenant.first_index = first_index
        self.newest_tenant_index = max(self.newest_tenant_index, first_index)
        tenant.retired_epoch, tenant.last_queue_id = self.retired_epoch, self.retired_queue_id
        if self.version > 1:
            tenant.dead_queue.epoch = self.retired_epoch
        for site in self.sites.values():  # Other sites may have had this tenant for long.
            for tenant_name, queue, subscription in site.interest:
                if tenant_name == name:
                    tenant.subscribe((site.name, queue), subscription)
        return tenant

    def has_tenant_since(self, name: str, index: int) -> bool:
        """Whether the tenant that was there at this entry still is, and not a later namesake."""
        return name in self.tenants and self.tenants[name].first_index <= index

    def record_audit(self, entries: list[AuditEntry]) -> None:
        """A missing tenant's entries are the operator's, so that no later namesake reads them."""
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
        self.work.add(RUN_NS)
        outbox = self.outbox(site, tenant.name)
        number = outbox.backlog.end
        outbox.backlog.append(run, self.now_ms)
        outbox.flags.add(number, outbox.backlog.end, flags)
        if self.version > 1:
            outbox.record_routing(number, self.sites[site].routing)
        self.history.record(Event.ARRIVED, outbox.place, number, outbox.backlog.end, run.position)
        tenant.outbox_bytes += sum(run.sizes)

    def find_queue(self, tenant: str, name: str, queue_id: int | None = None) -> Queue | None:
        queue = self.tenants[tenant].queues.get(name) if tenant in self.tenants else None
        return queue if queue is not None and queue_id in (None, queue.id) else None

    def mark_dirty(self, tenant: str, name: str) -> None:
        """Have a queue tended or, with no name, the replay log."""
        if (queue := self.find_queue(tenant, name)) is not None:
            self.dirty_queues[queue] = None
        elif not name and (log := self.tenants[tenant].replay_log) is not None:
            self.dirty_logs[log] = None

    def notify(self, consumer: Consumer, effect: ConsumerEffect) -> None:
        if consumer.node == self.local_node:
            self.effects.append(effect)

    def queues(self) -> list[Queue]:
        return [queue for tenant in self.tenants.values() for queue in tenant.queues.values()]

    def interest(self) -> list[Interest]:
        """All that this site asks of others."""
        subscriptions = [item for queue in self.queues() for item in exported(queue)]
        for name, tenant in self.tenants.items():
            subscriptions += (
                (name, retained.INTEREST, each) for each in tenant.mqtt.retained_interest
            )
        return self.remote_sites.import_interest() + subscriptions

    def change_interest(self, old: list[Interest], new: list[Interest]) -> None:
        if (added := lacking(new, old)) + (removed := lacking(old, new)):
            self.interest_version += 1
            self.effects.append(InterestChanged(self.interest_version, added, removed))

    def clear_backlogs(self) -> None:
        """Call before replacing it. A request that still reads it must find no body to ask for."""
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
    return [
        (queue.tenant, queue.name, subscription)
        for subscription in (queue.settings.subscriptions if only is None else only)
        if not subscription.startswith(NO_EXPORT_PREFIX)
    ]


def lacking(items: Sequence[Item], others: Sequence[Item]) -> list[Item]:
    if not (items and others):
        return list(items)
    present = set(others)
    return [item for item in items if item not in present]
