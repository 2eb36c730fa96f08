"""Building meshes of real nodes, and asking those nodes about links, routes and policies."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import meshmq
from meshmq_node.tools.local import LocalMesh, LocalNode, LocalSite
from tests.support.admin import call
from tests.support.load import PATIENT_S, take
from tests.support.waiting import eventually


async def start_mesh(mesh: LocalMesh, links: str, **sizes: int) -> list[LocalSite]:
    """In "a-b b-c", a dials b and b dials c. Returns the sites by name, once all know all."""
    pairs = [pair.split("-") for pair in links.split()]
    names = sorted({name for pair in pairs for name in pair})
    sites = {name: mesh.add_site(name, sizes.get(name, 1)) for name in names}
    for dialler, listener in pairs:
        sites[dialler].link_to(sites[listener])
    await mesh.start()
    await converged(mesh)
    return list(sites.values())


async def converged(mesh: LocalMesh) -> None:
    """Wait until every node reaches every site, and has each link up that it dials."""

    async def is_whole() -> bool:
        for node in mesh.nodes:
            view = await call(node, "GET", "mesh")
            assert sum(site["reachable"] for site in view["sites"]) == len(mesh.sites) - 1
            assert all(link["state"] == "up" for link in view["links"] if link["address"])
        return True

    await eventually(is_whole)


async def heal_mesh(mesh: LocalMesh) -> None:
    """Undo a test's faults and mesh policies."""
    for site in mesh.sites:
        site.heal_link()
        for relay in (relay for relays in site.relays.values() for relay in relays):
            relay.bytes_per_s = None
    for node in mesh.nodes:
        node.thaw()
    await mesh.start()
    for site in mesh.sites:
        await call(site, "PUT", "mesh/policy?confirm=true", {})
    await converged(mesh)


async def links_of(where: LocalSite | LocalNode) -> list[Any]:
    return (await call(where, "GET", "mesh"))["links"]


async def link_total(where: LocalSite | LocalMesh, counter: str) -> int:
    return sum([link["counters"][counter] for node in where.nodes for link in await links_of(node)])


async def forecast_reaches(where, topic: str, *wanted: tuple[str, str | None], kind="subscribers"):
    """Wait until these are the site and the barrier of each subscriber that a node knows of."""

    async def has_reached() -> bool:
        rows = (await call(where, "GET", f"routes/{topic}"))[kind]
        assert [(row["site"], row["barrier"]) for row in rows] == list(wanted)
        return True

    await eventually(has_reached)


async def put_policy(where, **policy: object) -> None:
    """Return once every site holds the import list. Write `import` as `imports`."""
    policy["import"] = policy.pop("imports", None)

    async def is_held() -> bool:
        return not (await call(where, "PUT", "mesh/policy?confirm=true", policy))["pending_sites"]

    await eventually(is_held)


def connect(where: LocalSite | LocalNode) -> meshmq.Client:
    return meshmq.connect(where.url, timeout=PATIENT_S)


@contextlib.asynccontextmanager
async def subscribed(where, *subscriptions: str) -> AsyncIterator[meshmq.Subscription]:
    async with connect(where) as client, client.subscribe(*subscriptions) as stream:
        yield stream


async def topics_before(stream, last: str) -> list[str]:
    found = []
    while (topic := (await take(stream, 1))[0].topic) != last:
        found.append(topic)
    return found


async def kill(*sites: LocalSite) -> None:
    await asyncio.gather(*(node.kill() for site in sites for node in site.nodes))
