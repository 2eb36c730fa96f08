"""Management of queues and topic endpoints. Methods raise MeshMQError."""

from meshmq import topics
from meshmq.errors import MeshMQError
from meshmq.topics import OUTBOX_PREFIX
from node.admin import views
from node.admin.service import Document, Management
from node.broker import commands, problems
from node.broker.queue import Queue
from node.broker.settings import QueueChanges
from node.broker.sites import Outbox
from node.broker.state import exported
from node.gateway import Gateway
from node.selectors import compile_selector


class QueueManagement:
    def __init__(self, management: Management, gateway: Gateway) -> None:
        self._management = management
        self._core = gateway.core

    async def queues(self, tenant: str) -> Document:
        await self._management.catch_up()
        queues = self._management.find_tenant(tenant).queues.values()
        boxes = (
            site.outboxes.get(tenant) for site in self._core.state.sites.values() if site.is_known
        )
        found = [self.describe(each) for each in queues if not each.is_endpoint]
        found += (self._describe_outbox(each) for each in boxes if each is not None)
        return {"queues": sorted(found, key=lambda each: each["name"])}

    async def endpoints(self, tenant: str) -> Document:
        await self._management.catch_up()
        queues = self._management.find_tenant(tenant).queues
        found = [self.describe(queues[name]) for name in sorted(queues) if queues[name].is_endpoint]
        return {"topic_endpoints": found}

    async def queue(self, tenant: str, name: str) -> Document:
        await self._management.catch_up()
        if outbox := self.find_outbox(tenant, name):
            return self._describe_outbox(outbox)
        return self.describe(self.find(tenant, name))

    async def put(
        self, tenant: str, name: str, changes: QueueChanges, *, replace: bool
    ) -> Document:
        """Answers once this site routes by the change, and says which others do not yet."""
        refuse_outbox(name)
        changed = changes.add_subscriptions + changes.remove_subscriptions
        for subscription in (*(changes.subscriptions or ()), *changed):
            topics.check_subscription(subscription, on_queue=True)
        if changes.selector:
            compile_selector(changes.selector)
        if isinstance(changes.dead_letter_queue, str):
            topics.check_queue_name(changes.dead_letter_queue)
        await self._management.commit(commands.PutQueue(tenant, name, changes, replace))
        queue = self.find(tenant, name)
        version = self._core.state.interest_version if exported(queue) else 0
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
        site = self._core.state.sites.get(name.removeprefix(OUTBOX_PREFIX))
        return site.outboxes.get(tenant) if site and name.startswith(OUTBOX_PREFIX) else None

    def describe(self, queue: Queue) -> Document:
        return views.queue(queue, self._core.replica.log.membership, self._core.state.now_ms)

    def _describe_outbox(self, outbox: Outbox) -> Document:
        state = self._core.state
        policy = state.border.policy
        return views.outbox(
            outbox, policy.outbox_max_bytes, policy.outbox_max_messages, state.now_ms
        )


def refuse_outbox(name: str) -> None:
    if name.startswith(OUTBOX_PREFIX):
        raise MeshMQError(problems.queue_protected(name, "changed or consumed"))
