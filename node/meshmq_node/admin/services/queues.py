"""Management of queues and topic endpoints. Methods raise MeshMQError."""

from functools import partial

from meshmq import topics
from meshmq.errors import MeshMQError
from meshmq.topics import OUTBOX_PREFIX
from meshmq_node.admin.services import checks, restrictions, views
from meshmq_node.admin.services.paging import WHOLE, Page
from meshmq_node.admin.services.service import Document, Management
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.statemachine.sites.remote_sites import Outbox
from meshmq_node.statemachine.state import exported


class QueueManagement:
    def __init__(self, management: Management, gateway: Gateway) -> None:
        self._management = management
        self._status = management.status

    async def queues(self, tenant: str, page: Page = WHOLE) -> Document:
        await self._management.catch_up()
        queues, sites = self._management.find_tenant(tenant).queues, self._status.state.sites
        names = [name for name, queue in queues.items() if not queue.is_endpoint]
        names += (
            OUTBOX_PREFIX + name
            for name, site in sites.items()
            if site.is_known and tenant in site.outboxes
        )
        return page.cut("queues", names, partial(self._describe_named, tenant))

    async def endpoints(self, tenant: str, page: Page = WHOLE) -> Document:
        await self._management.catch_up()
        queues = self._management.find_tenant(tenant).queues
        names = (
            name
            for name, queue in queues.items()
            if queue.is_endpoint and page.search in name[len(topics.ENDPOINT_PREFIX) :].casefold()
        )
        return page.cut("topic_endpoints", names, partial(self._describe_named, tenant))

    async def queue(self, tenant: str, name: str) -> Document:
        await self._management.catch_up()
        return self._describe_named(tenant, name)

    def _describe_named(self, tenant: str, name: str) -> Document:
        if outbox := self.find_outbox(tenant, name):
            return self._describe_outbox(outbox)
        return self.describe(self.find(tenant, name))

    async def put(
        self, tenant: str, name: str, changes: QueueChanges, *, replace: bool
    ) -> Document:
        """Answers once this site routes by the change, and says which others do not yet."""
        refuse_outbox(name)
        checks.queue(changes)
        await self._management.commit(commands.PutQueue(tenant, name, changes, replace))
        queue = self.find(tenant, name)
        version = self._status.state.interest_version if exported(queue) else 0
        pending = await self._management.spread_to_sites(version)
        return self.describe(queue) | {"pending_sites": pending}

    async def delete(self, tenant: str, name: str) -> Document:
        refuse_outbox(name)
        deleted = await self._management.commit(commands.DeleteQueue(tenant, name))
        return {"name": name.removeprefix(topics.ENDPOINT_PREFIX), "deleted_messages": deleted}

    async def purge(self, tenant: str, name: str) -> Document:
        refuse_outbox(name)
        deleted = await self._management.commit(commands.Purge(tenant, name))
        return {"name": name.removeprefix(topics.ENDPOINT_PREFIX), "deleted_messages": deleted}

    def find(self, tenant: str, name: str) -> Queue:
        if (queue := self._management.find_tenant(tenant).queues.get(name)) is None:
            raise MeshMQError(problems.queue_not_found(name))
        return queue

    def find_outbox(self, tenant: str, name: str) -> Outbox | None:
        site = self._status.state.sites.get(name.removeprefix(OUTBOX_PREFIX))
        return site.outboxes.get(tenant) if site and name.startswith(OUTBOX_PREFIX) else None

    def describe(self, queue: Queue) -> Document:
        state = self._status.state
        document = views.queue(queue, self._status.membership, state.now_ms)
        notes = self._management.find_tenant(queue.tenant).semp_notes
        return document | {"restrictions": restrictions.describe_queue(notes, queue)}

    def _describe_outbox(self, outbox: Outbox) -> Document:
        state = self._status.state
        policy = state.remote_sites.policy
        limits, (tenant, name, _) = (
            (policy.outbox_max_bytes, policy.outbox_max_messages),
            outbox.place,
        )
        missed = state.tenants[tenant].outboxes_missed.get(name.removeprefix(OUTBOX_PREFIX), 0)
        return views.outbox(outbox, *limits, state.now_ms) | {"missed": missed}


def refuse_outbox(name: str) -> None:
    if name.startswith(OUTBOX_PREFIX):
        raise MeshMQError(problems.queue_protected(name, "changed or consumed"))
