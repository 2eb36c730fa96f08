"""Management of queues and topic endpoints. Methods raise MeshMQError."""

from functools import partial

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from meshmq.errors import MeshMQError
from meshmq_node.admin.services import checks, remote_queues, restrictions, views
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.paging import WHOLE_LIST, Page
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.statemachine.sites.remote_queues import only_at_home
from meshmq_node.statemachine.sites.remote_sites import Outbox
from meshmq_node.statemachine.state import exported


class EndpointChanges(QueueChanges, frozen=True):
    subscription: str | UnsetType = UNSET

    def for_queue(self) -> QueueChanges:
        given = asdict(self)
        if (subscription := given.pop("subscription")) is not UNSET:
            given["subscriptions"] = (subscription,)
        return QueueChanges(**given)


class QueueManagement:
    def __init__(self, management: Management) -> None:
        self._management = management
        self._status = management.status

    async def queues(self, tenant: str, page: Page = WHOLE_LIST) -> Document:
        await self._management.catch_up()
        queues, sites = self._management.find_tenant(tenant).queues, self._status.state.sites
        names = [
            name for name, queue in queues.items() if queue.kind is not QueueKind.TOPIC_ENDPOINT
        ]
        names += (
            QueueKind.OUTBOX.queue_name(name)
            for name, site in sites.items()
            if site.is_known and tenant in site.outboxes
        )
        return page.render("queues", names, partial(self._describe_named, tenant))

    async def endpoints(self, tenant: str, page: Page = WHOLE_LIST) -> Document:
        await self._management.catch_up()
        queues = self._management.find_tenant(tenant).queues
        names = (
            name
            for name, queue in queues.items()
            if queue.kind is QueueKind.TOPIC_ENDPOINT
            and page.search in queue.kind.short_name(name).casefold()
        )
        return page.render("topic_endpoints", names, partial(self._describe_named, tenant))

    async def queue(self, tenant: str, name: str) -> Document:
        await self._management.catch_up()
        document = self._describe_named(tenant, name)
        if (queue := self._status.state.find_queue(tenant, name)) is None:
            return document
        return document | await remote_queues.describe_home(self._management, queue)

    def _describe_named(self, tenant: str, name: str) -> Document:
        if outbox := self.find_outbox(tenant, name):
            return self._describe_outbox(outbox)
        return self.describe(self.find(tenant, name))

    async def put(
        self, tenant: str, name: str, changes: QueueChanges, *, replace: bool
    ) -> Document:
        """Return once this site routes by the change, and list the sites that do not yet."""
        refuse_read_only(name)
        checks.queue(changes)
        command = commands.PutQueue(tenant, name, changes, replace)
        if remote_queues.mentions_sites(command):
            await self._management.catch_up()
            if refused := await remote_queues.first_refusal(self._management, [command]):
                raise MeshMQError(refused.problem)
        await self._management.commit(command)
        queue = self.find(tenant, name)
        version = self._status.state.interest_version if exported(queue) else 0
        pending = await self._management.wait_for_sites(version)
        return self.describe(queue) | {"pending_sites": pending}

    async def delete(self, tenant: str, name: str) -> Document:
        refuse_read_only(name)
        deleted = await self._management.commit(commands.DeleteQueue(tenant, name))
        return {"name": QueueKind.TOPIC_ENDPOINT.short_name(name), "deleted_messages": deleted}

    async def purge(self, tenant: str, name: str) -> Document:
        refuse_read_only(name)
        queue = self._status.state.find_queue(tenant, name)
        if problem := queue and only_at_home(queue, "purged"):
            raise MeshMQError(problem)
        deleted = await self._management.commit(commands.Purge(tenant, name))
        return {"name": QueueKind.TOPIC_ENDPOINT.short_name(name), "deleted_messages": deleted}

    def find(self, tenant: str, name: str) -> Queue:
        if (queue := self._management.find_tenant(tenant).queues.get(name)) is None:
            raise MeshMQError(problems.queue_not_found(name))
        return queue

    def find_outbox(self, tenant: str, name: str) -> Outbox | None:
        if kind_of(name) is not QueueKind.OUTBOX:
            return None
        site = self._status.state.sites.get(QueueKind.OUTBOX.short_name(name))
        return site.outboxes.get(tenant) if site else None

    def describe(self, queue: Queue) -> Document:
        state = self._status.state
        document = views.queue(queue, self._status.membership, state.now_ms)
        notes = self._management.find_tenant(queue.tenant).semp_notes
        return document | {"restrictions": restrictions.describe_queue(notes, queue)}

    def _describe_outbox(self, outbox: Outbox) -> Document:
        state = self._status.state
        policy = state.remote_sites.policy
        limits = policy.outbox_max_bytes, policy.outbox_max_messages
        tenant, name, _ = outbox.place
        missed = state.tenants[tenant].outboxes_missed.get(QueueKind.OUTBOX.short_name(name), 0)
        return views.outbox(outbox, *limits, state.now_ms) | {"missed": missed}


def refuse_read_only(name: str) -> None:
    if kind_of(name).is_read_only:
        raise MeshMQError(problems.queue_protected(name, "changed or consumed"))
