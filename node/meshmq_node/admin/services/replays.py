"""Management of the replay log, and of replays. Methods raise MeshMQError."""

from meshmq.errors import MeshMQError
from meshmq.wire import ReplayRequest
from meshmq_node.admin.services import checks, views
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.messages import MessageManagement
from meshmq_node.admin.services.queues import QueueManagement, refuse_read_only
from meshmq_node.delivery.scanning import replays
from meshmq_node.delivery.scanning.browsing import Query
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.gateway.security import permissions
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.apply import replay_commands
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.replay import ReplayLog
from meshmq_node.statemachine.settings import ReplayLogSettings
from meshmq_node.transport import waiting

_COUNTING_S_MAX = 8.0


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
        self._status = management.status
        self._reader = management.reader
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
        refuse_read_only(name)
        replays.check_request(request)
        await self._management.catch_up()
        self._queues.find(tenant, name)
        status = self._status
        plan = await self._management.read(
            replays.plan(self._reader, status.state, tenant, request)
        )
        if not dry_run:
            deleted = await self._management.commit(commands.StartReplay(tenant, name, plan))
            return await self._describe_with_counts(tenant, name) | {"deleted_messages": deleted}
        holder, queue = self._management.find_tenant(tenant), self._queues.find(tenant, name)
        if problem := replay_commands.refusal(holder, queue, plan, status.state.now_ms):
            raise MeshMQError(problem)
        read, facts = (
            self._management.read,
            (self._reader, holder, self._find_log(tenant), queue, plan),
        )
        count = await read(replays.count(*facts))
        left_out = 0 if plan.keep_existing else await read(replays.count_left_out(*facts))
        is_kept = queue.settings.dead_letter_queue is not None and status.state.version > 1
        return {
            "dry_run": True,
            "messages": count,
            "deleted_messages": 0 if plan.keep_existing else queue.backlog.count,
            "dead_lettered_messages": left_out if is_kept else 0,
            "discarded_messages": 0 if is_kept else left_out,
        }

    async def cancel(self, tenant: str, name: str) -> Document:
        refuse_read_only(name)
        await self._management.commit(commands.CancelReplay(tenant, name))
        return await self._describe_with_counts(tenant, name)

    async def _describe_with_counts(self, tenant: str, name: str) -> Document:
        """Describe the queue, with counts of the messages that its replay does not bring back.

        Counting takes time on a deep queue, so the counts are null if they are not ready soon.
        """

        def is_counted(queue: Queue | None) -> bool:
            return queue is None or queue.replay is None or queue.replay.is_counted

        status = self._status
        await waiting.until(
            lambda: is_counted(status.state.find_queue(tenant, name)) or status.full_disk,
            _COUNTING_S_MAX,
        )
        queue = self._queues.find(tenant, name)
        replay = queue.replay if is_counted(queue) and status.state.version > 1 else None
        return self._queues.describe(queue) | {
            "dead_lettered_messages": replay and replay.dead_lettered,
            "discarded_messages": replay and replay.discarded,
        }

    def _find_log(self, tenant: str) -> ReplayLog:
        if (log := self._management.find_tenant(tenant).replay_log) is None:
            raise MeshMQError(problems.replay_log_not_found(tenant))
        return log
