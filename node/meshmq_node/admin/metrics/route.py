"""Serves `GET /metrics`. It needs no quorum, because metrics matter most when there is none."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiohttp import web

from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security import permissions
from meshmq_node.gateway.security.login import METRICS_TOKEN
from meshmq_node.transport.http.web import login_of, route

if TYPE_CHECKING:
    from meshmq_node.admin.metrics.collector import MetricsCollector

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def install(
    app: web.Application,
    gateway: Gateway,
    status: NodeStatus,
    add_node_metrics: Callable[["MetricsCollector"], None],
) -> None:
    """`add_node_metrics` adds the figures that cover all tenants, for a caller who may see them."""
    turn = asyncio.Lock()

    async def serve(request: web.Request) -> web.Response:
        login = login_of(request)
        is_whole = login.is_operator or login.method == METRICS_TOKEN
        if not is_whole:
            permissions.check(gateway.access, login, "GET", ["metrics"])
        # Imported here, so that a node that is never scraped does not load prometheus-client.
        from meshmq_node.admin.metrics import tenant_metrics
        from meshmq_node.admin.metrics.collector import MetricsCollector

        async with turn:  # One at a time, so that many scrapers hold the samples only once.
            gateway.wake()
            state, collector = (
                status.state,
                MetricsCollector(site=status.me.site, node=status.me.name),
            )
            tenants = [
                each for each in state.tenants.values() if is_whole or each.name == login.tenant
            ]
            collector.gauge("stale", "Whether the site's figures may be old.", not status.is_ready)
            tenant_metrics.add(collector, state, tenants, max(status.clock.wall_ms, state.now_ms))
            if is_whole:
                add_node_metrics(collector)
            text = await asyncio.to_thread(collector.text)
        return web.Response(body=text, headers={"Content-Type": _CONTENT_TYPE})

    app.add_routes([route("GET", "/metrics", serve)])
