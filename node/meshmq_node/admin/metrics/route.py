"""`GET /metrics`. It needs no quorum, since it is wanted most when there is none."""

import asyncio

from aiohttp import web

from consensus.disk import FileDisk
from mesh.switchboard import Switchboard
from node.gateway import Gateway
from node.metrics.tallies import Durations
from node.security import permissions
from node.security.login import METRICS_TOKEN
from node.throttles import Throttles
from node.web import login_of, route

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def install(
    app: web.Application,
    gateway: Gateway,
    switchboard: Switchboard,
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
        from node.metrics import of_node, of_tenants
        from node.metrics.sheet import Sheet

        async with turn:  # One at a time, so that many scrapers hold the samples only once.
            gateway.wake()
            state, sheet = core.state, Sheet(site=core.me.site, node=core.me.name)
            tenants = [
                each for each in state.tenants.values() if is_whole or each.name == login.tenant
            ]
            sheet.gauge("stale", "Whether the site's figures may be old.", not core.is_ready)
            of_tenants.add(sheet, state, tenants, max(core.clock.wall_ms, state.now_ms))
            if is_whole:
                of_node.add_traffic(sheet, gateway)
                of_node.add_load(sheet, gateway, throttles)
                of_node.add_site(sheet, core)
                of_node.add_disk(sheet, core, disk)
                of_node.add_mesh(sheet, core, switchboard.describe_links())
                sheet.histogram("sync_seconds", "Writing and syncing the log.", syncs)
                sheet.add_process()
            text = await asyncio.to_thread(sheet.text)
        return web.Response(body=text, headers={"Content-Type": _CONTENT_TYPE})

    app.add_routes([route("GET", "/metrics", scrape)])
