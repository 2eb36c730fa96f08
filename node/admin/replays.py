"""Management of the replay log, and of replays. Methods raise MeshMQError."""

from meshmq.errors import MeshMQError
from meshmq.wire import ReplayRequest
from node.admin import checks, views
from node.admin.messages import MessageManagement
from node.admin.queues import QueueManagement, refuse_outbox
from node.admin.service import Document, Management
from node.broker import commands, problems, replaying
from node.broker.replay import ReplayLog
from node.broker.settings import ReplayLogSettings
from node.gateway import Gateway, Login
from node.scanning import replays
from node.scanning.browsing import Query
from node.security import permissions


class ReplayManagement:
    def __init__(
        self,
        management: Management,
        queues: QueueManagement,
        messages: MessageManagement,
        gateway: Gateway,
    ) -> None:
        self._management = management
        self._queues = queues
        self._messages = messages
        self._core = gateway.core
        self._access = gateway.access

    async def log(self, tenant: str) -> Document:
        await self._management.catch_up()
        return views.replay_log(self._find_log(tenant))

    async def put_log(self, tenant: str, settings: ReplayLogSettings) -> Document:
        checks.replay_log(settings)
        await self._management.commit(commands.PutReplayLog(tenant, settings))
        return views.replay_log(self._find_log(tenant))

    async def delete_log(self, tenant: str) -> Document:
        deleted = await self._management.commit(commands.PutReplayLog(tenant, None))
        return {"deleted_messages": deleted}

    async def browse(self, login: Login, query: Query, body_bytes: int | None) -> Document:
        tenant = login.tenant
        query = query._replace(may_read=permissions.visible(self._access, login).may_read)
        await self._management.catch_up()
        return await self._messages.page(
            tenant, self._find_log(tenant).backlog, None, query, body_bytes
        )

    async def trim(self, tenant: str, before_ms: int | None, dry_run: bool) -> Document:
        if not dry_run:
            deleted = await self._management.commit(commands.TrimReplayLog(tenant, before_ms))
            return {"deleted_messages": deleted, "dry_run": False}
        await self._management.catch_up()
        log = self._find_log(tenant)
        end = log.backlog.end if before_ms is None else log.first_from(before_ms)
        return {"deleted_messages": end - log.backlog.lowest, "dry_run": True}

    async def start(
        self, tenant: str, name: str, request: ReplayRequest, dry_run: bool
    ) -> Document:
        refuse_outbox(name)
        replays.check_request(request)
        await self._management.catch_up()
        self._queues.find(tenant, name)
        core = self._core
        plan = await self._management.read(replays.plan(core.bodies, core.state, tenant, request))
        if not dry_run:
            deleted = await self._management.commit(commands.StartReplay(tenant, name, plan))
            described = self._queues.describe(self._queues.find(tenant, name))
            return described | {"deleted_messages": deleted}
        holder, queue = self._management.find_tenant(tenant), self._queues.find(tenant, name)
        if problem := replaying.refusal(holder, queue, plan, core.state.now_ms):
            raise MeshMQError(problem)
        count = await self._management.read(
            replays.count(core.bodies, self._find_log(tenant), queue, plan)
        )
        deleted = 0 if plan.keep_existing else queue.backlog.count
        return {"dry_run": True, "messages": count, "deleted_messages": deleted}

    async def cancel(self, tenant: str, name: str) -> Document:
        refuse_outbox(name)
        await self._management.commit(commands.CancelReplay(tenant, name))
        return self._queues.describe(self._queues.find(tenant, name))

    def _find_log(self, tenant: str) -> ReplayLog:
        if (log := self._management.find_tenant(tenant).replay_log) is None:
            raise MeshMQError(problems.replay_log_not_found(tenant))
        return log
