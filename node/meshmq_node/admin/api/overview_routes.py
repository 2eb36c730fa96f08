"""The part of /api/v1 that sums up a tenant's queues and maps the mesh. It needs no quorum."""

from collections.abc import Iterable
from typing import Any

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_mesh.frames import Advert
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.statemachine.queues.queue import Queue

_BEST_FIRST = "up", "quiet", "down", "unknown"
_Overview = schemas.shape(
    "Overview",
    **dict.fromkeys(("queues", "depth", "bytes", "consumers", "dead_letters"), int),
    rates=dict[str, float],
    has_replay_log=bool,
    stale=bool,
)
_Map = schemas.shape("MeshMap", nodes=list[schemas.JsonObject], links=list[schemas.JsonObject])


def routes(management: Management, link_state: LinkStateDatabase) -> list[Route]:
    status = management.status

    async def overview(call: Call) -> Document:
        is_stale = not await management.try_catch_up()
        # The tenant may exist although this node has not applied its creation yet.
        if is_stale and call.tenant not in status.state.tenants:
            await management.catch_up()
        tenant = management.find_tenant(call.tenant)
        queues = tenant.queues.values()
        return {
            "queues": len(queues),
            "depth": sum(queue.backlog.count for queue in queues),
            "bytes": tenant.queued_bytes,
            "consumers": sum(len(queue.consumers) for queue in queues),
            "dead_letters": tenant.queues[DEAD_MESSAGE_QUEUE].backlog.count,
            "rates": rates_of(queues, status.state.now_ms),
            "has_replay_log": tenant.replay_log is not None,
            "stale": is_stale,
        }

    async def whole_map(call: Call) -> Document:
        return _map(link_state)

    return [
        Route("GET", "overview", overview, "Sum up the tenant's queues", returns=_Overview),
        Route("GET", "mesh/map", whole_map, "Show every site's nodes and links", returns=_Map),
    ]


def rates_of(queues: Iterable[Queue], now_ms: int) -> dict[str, float]:
    rates = [queue.meter.rates(now_ms) for queue in queues]
    return {
        "received": round(sum(each[0] for each in rates), 1),
        "acknowledged": round(sum(each[1] for each in rates), 1),
    }


def _map(link_state: LinkStateDatabase) -> Document:
    reachable = {link_state.own.node, *link_state.routes.reachable}
    leaders = {head.node for head in link_state.routes.representatives.values() if head.leads}
    nodes: dict[tuple[str, str], dict[str, Any]] = {}
    # Reachable nodes come last, so that a wiped node replaces its earlier entry of the same name.
    for advert in sorted(link_state.adverts.values(), key=lambda each: each.node in reachable):
        nodes[advert.site, advert.name] = {
            "site": advert.site,
            "name": advert.name,
            "reachable": advert.node in reachable,
            "leader": advert.node in leaders,
        }
    links: dict[tuple[str, str], set[str]] = {}
    for near in link_state.adverts.values():
        for far in filter(None, map(link_state.adverts.get, near.neighbours)):
            if near.site != far.site and (state := _state(near, far, reachable)):
                links.setdefault(_pair(near.site, far.site), set()).add(state)
        for site in near.dials or ():
            is_known = near.node in reachable or site in link_state.routes.representatives
            links.setdefault(_pair(near.site, site), set()).add("down" if is_known else "unknown")
    return {
        "nodes": [nodes[key] for key in sorted(nodes)],
        "links": [
            {"sites": pair, "state": min(links[pair], key=_BEST_FIRST.index)}
            for pair in sorted(links)
        ],
    }


def _pair(one: str, other: str) -> tuple[str, str]:
    return min(one, other), max(one, other)


def _state(near: Advert, far: Advert, reachable: set[str]) -> str | None:
    """Return the state of the connection between two nodes.

    Return None for one that has ended if both nodes advertise the sites that they dial, because
    those lists then say whether a link is down or was removed.
    """
    if near.node not in reachable and far.node not in reachable:
        return "unknown"
    if near.node not in far.neighbours:
        return "down" if near.dials is None or far.dials is None else None
    return "quiet" if near.node in far.suspects or far.node in near.suspects else "up"
