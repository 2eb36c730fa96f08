"""`GET /metrics`. It needs no quorum, since it is wanted most when there is none."""

import asyncio

from aiohttp import web

from meshmq_consensus.disk import FileDisk
from meshmq_mesh.connection_manager import ConnectionManager
from meshmq_node.base.counters import Durations
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security import permissions
from meshmq_node.gateway.security.login import METRICS_TOKEN
from meshmq_node.transport.http.web import login_of, route
from meshmq_node.transport.throttles import Throttles

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def install(
    app: web.Application,
    gateway: Gateway,
    connection_manager: ConnectionManager,
    throttles: Throttles,
    disk: FileDisk,
    syncs: Durations,
) -> None:
    core, turn = gateway.core, asyncio.Lock()

    async def scrape(request: web.Request) -> web.Response:
        login = login_of(request)
        is_whole = login.is_operator or login.method == METRICS_TOKEN
        if not is_whole:
            permissions.check(gateway.access, login, "GET", ["metrics"])
        # A node that is never scraped does without the library's memory and its time to load.
        from meshmq_node.admin.metrics import node_metrics, tenant_metrics
        from meshmq_node.admin.metrics.scrape import Sheet

        async with turn:  # One at a time, so that many scrapers hold the samples only once.
            gateway.wake()
            state, sheet = core.state, Sheet(site=core.me.site, node=core.me.name)
            tenants = [
                each for each in state.tenants.values() if is_whole or each.name == login.tenant
            ]
            sheet.gauge("stale", "Whether the site's figures may be old.", not core.is_ready)
            tenant_metrics.add(sheet, state, tenants, max(core.clock.wall_ms, state.now_ms))
            if is_whole:
                node_metrics.add_traffic(sheet, gateway)
                node_metrics.add_load(sheet, gateway, throttles)
                node_metrics.add_site(sheet, core)
                node_metrics.add_disk(sheet, core, disk)
                node_metrics.add_mesh(sheet, core, connection_manager.describe_links())
                sheet.histogram("sync_seconds", "Writing and syncing the log.", syncs)
                sheet.add_process()
            text = await asyncio.to_thread(sheet.text)
        return web.Response(body=text, headers={"Content-Type": _CONTENT_TYPE})

    app.add_routes([route("GET", "/metrics", scrape)])
