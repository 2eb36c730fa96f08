"""GET /mesh/traffic: asks each site for a tenant's traffic, and answers when another site asks."""

import contextlib
from itertools import count
from math import inf

import msgspec
from msgspec import Struct

from meshmq import wire
from meshmq.errors import InvalidInput
from meshmq_mesh.connection_manager import ConnectionManager
from meshmq_mesh.frames import Name, SiteToSite, Subject
from meshmq_mesh.router import Router
from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.overview_routes import rates_of
from meshmq_node.admin.services.management import Document
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.transport import waiting

_ANSWER_S_MAX = 1.5
# A report is cached this long, because it reads every queue and many consoles may be polling.
_REUSE_S = 0.5


class OutboxTraffic(Struct):
    site: Name
    path: tuple[Name, ...] | None
    depth: int
    forwarded: int


class SiteTraffic(Struct):
    time_ms: int  # By that site's clock. With `forwarded`, two reports give a rate.
    depth: int
    rates: dict[str, float]
    outboxes: list[OutboxTraffic]
    round_trips_ms: dict[Name, float]  # By the site at the other end of each link.


class Question(Struct, array_like=True, tag=1):
    token: tuple[int, int]
    node: str
    tenant: str


class Answer(Struct, array_like=True, tag=2):
    token: tuple[int, int]
    traffic: SiteTraffic


_decoder: msgspec.msgpack.Decoder[Question | Answer] = msgspec.msgpack.Decoder(Question | Answer)
_Traffic = schemas.shape("MeshTraffic", sites=dict[str, SiteTraffic], unanswered_sites=list[str])


class TrafficSurvey:
    """The wiring passes the traffic frames that arrive from other sites to `receive`."""

    def __init__(
        self,
        gateway: Gateway,
        status: NodeStatus,
        router: Router,
        connection_manager: ConnectionManager,
    ) -> None:
        self._gateway = gateway
        self._connection_manager = connection_manager
        self._status = status
        self._router = router
        self._numbers = count(1)
        self._asked: dict[tuple[int, int], dict[str, SiteTraffic | None]] = {}
        self._reports: dict[str | None, SiteTraffic] = {}  # By tenant, or None for an unknown one.
        self._reports_end_at = -inf

    async def take(self, call: Call) -> Document:
        own = self._router.link_state.own
        # The token includes this node's boot number, because an answer may arrive after a restart.
        token = own.version[0], next(self._numbers)
        question = msgspec.msgpack.encode(Question(token, own.node, call.tenant))
        found = self._asked[token] = dict.fromkeys(self._status.routes.sites)
        try:
            self._gateway.wake()
            for site in found:
                self._router.send_to_site(site, Subject.TRAFFIC, question, urgent=True)
            await waiting.until(lambda: None not in found.values(), _ANSWER_S_MAX)
        finally:
            del self._asked[token]
        found[own.site] = self._report(call.tenant)
        sites = {site: found[site] for site in sorted(found) if found[site] is not None}
        return {
            "sites": msgspec.to_builtins(sites),
            "unanswered_sites": sorted({own.site, *self._status.known_sites()} - sites.keys()),
        }

    def receive(self, frame: SiteToSite) -> None:
        # A bad frame is ignored, and the link stays up, because the neighbour only relayed it.
        with contextlib.suppress(InvalidInput):
            site, content = frame.origin.site, wire.decode(_decoder, frame.payload)
            if isinstance(content, Answer):
                if site in (found := self._asked.get(content.token, {})):
                    found[site] = content.traffic
            elif (report := self._report(content.tenant)) is not None:
                answer = msgspec.msgpack.encode(Answer(content.token, report))
                self._router.send_to_site(
                    site, Subject.TRAFFIC, answer, urgent=True, node=content.node
                )

    def _report(self, tenant: str) -> SiteTraffic | None:
        """Return None without a quorum, because stale figures would be taken for live ones."""
        if not self._status.is_ready:
            return None
        if self._status.clock.now >= self._reports_end_at:
            self._reports, self._reports_end_at = {}, self._status.clock.now + _REUSE_S
        key = tenant if tenant in self._status.state.tenants else None
        if key not in self._reports:
            self._reports[key] = self._measure(tenant)
        return self._reports[key]

    def _measure(self, name: str) -> SiteTraffic:
        state, ways = self._status.state, self._status.routes.sites
        queues = tenant.queues.values() if (tenant := state.tenants.get(name)) else ()
        outboxes = [
            OutboxTraffic(
                site, ways[site].path if site in ways else None, box.backlog.count, box.lowest
            )
            for site, remote in state.sites.items()
            if (box := remote.outboxes.get(name)) is not None
        ]
        trips: dict[str, float] = {}
        for link in self._connection_manager.describe_links():
            if (trip := link["round_trip_ms"]) is not None:
                trips[link["site"]] = min(trip, trips.get(link["site"], inf))
        depth = sum(queue.backlog.count for queue in queues)
        # The log's clock stops at an idle site, so by that clock the rates would never fall to
        # zero.
        now_ms = max(state.now_ms, self._status.clock.wall_ms)
        return SiteTraffic(now_ms, depth, rates_of(queues, now_ms), outboxes, trips)


def routes(survey: TrafficSurvey) -> list[Route]:
    summary = "Show the tenant's traffic at every site"
    return [Route("GET", "mesh/traffic", survey.take, summary, returns=_Traffic)]
