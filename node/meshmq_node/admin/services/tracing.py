"""Asks the mesh where a message went, or where one would go. Methods raise MeshMQError."""

from collections.abc import Callable

from meshmq import envelope, topics
from meshmq_mesh.router import Router
from meshmq_node.admin.services import exchange_steps, forecast, trace_report
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.federation.tracing.tracer import SiteTrace, TraceQuery, Tracer
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.gateway.security import permissions
from meshmq_node.statemachine.history import search
from meshmq_node.transport import waiting

_ASKS = 3
_ASK_INTERVAL_S = 1.0


class TraceManagement:
    def __init__(
        self, management: Management, gateway: Gateway, tracer: Tracer, router: Router
    ) -> None:
        self._management = management
        self._gateway = gateway
        self._status = management.status
        self._tracer = tracer
        self._router = router

    async def trace(self, login: Login, message_id: str) -> Document:
        wanted, status, tenant = search.parse_id(message_id), self._status, login.tenant
        visible = permissions.visible(self._gateway.access, login)
        is_stale = not await self._management.try_catch_up()
        self._management.find_tenant(tenant)
        found = await self._inquire(self._tracer.open(tenant, wanted))
        sites = {status.me.site, *status.known_sites()}
        told = trace_report.describe(found, sites, status.routes, visible.may_use)
        passed = self._exchanges_passed(tenant, found.get(status.me.site), visible.may_use)
        return {"id": message_id.strip().lower(), "stale": is_stale, "exchanges": passed, **told}

    def _exchanges_passed(
        self, tenant: str, here: SiteTrace | None, may_see: Callable[[str], bool]
    ) -> list[Document]:
        """The history holds no topics, so the message is read, and followed by today's bindings."""
        table = self._management.find_tenant(tenant).exchanges
        fate = next((each for each in here.fates if may_see(each.queue)), None) if here else None
        if fate is None or not table.binding_count:
            return []
        try:
            _, (packed,) = self._management.reader.run_at([fate.position], 0, None)
        except LookupError:  # Nothing holds the message any more, and its segment has gone.
            return []
        topic, header = envelope.topic_of(packed).decode(), envelope.header_of(packed)
        return exchange_steps.describe(table.follow(topic, header.properties), may_see)

    async def forecast(self, tenant: str, topic: str) -> Document:
        topics.encode_topic(topic)
        find_tenant = self._management.find_tenant
        is_stale = not await self._management.try_catch_up()
        remote_queues = forecast.remote_queues(find_tenant(tenant), topic)
        found = await self._inquire(self._tracer.open_about_queues(tenant, remote_queues))
        told = forecast.forecast(self._status, self._router, find_tenant(tenant), topic, found)
        return told | {"stale": is_stale}

    async def _inquire(self, inquiry: TraceQuery) -> dict[str, SiteTrace]:
        tracer = self._tracer
        try:
            for _ in range(_ASKS):
                self._gateway.wake()
                tracer.ask(inquiry)
                if await waiting.until(lambda: not tracer.awaited(inquiry), _ASK_INTERVAL_S):
                    break
        finally:
            tracer.close(inquiry)
        return inquiry.findings
