"""Links a benchmark's sites, sets the links' latency, and waits for the routes over them."""

import contextlib
from collections.abc import AsyncIterator

from benchmarks import site
from meshmq_node.tools.local import LocalMesh, LocalSite, wait_for

ROUND_TRIP_S = 0.1


@contextlib.asynccontextmanager
async def two_sites(nodes: int) -> AsyncIterator[tuple[LocalSite, LocalSite]]:
    """Run two sites whose link has no relay, since one would compete with them for the cores."""
    async with site.empty_mesh() as mesh:
        near, far = mesh.add_site("near", nodes), mesh.add_site("far", nodes)
        for node in far.nodes:
            node.links.append(",".join(str(each.peer_address) for each in near.nodes))
        await mesh.start()
        await wait_for_hops(near, far, 1)
        yield near, far


def set_round_trip(mesh: LocalMesh, seconds: float) -> None:
    for each in mesh.sites:
        for relays in each.relays.values():
            for relay in relays:
                relay.delay_s = seconds / 2


async def wait_for_hops(one: LocalSite, other: LocalSite, hops: int) -> None:
    """Wait until every node of each site reaches the other site in `hops` hops."""

    async def all_agree() -> bool:
        for near, far in ((one, other), (other, one)):
            for node in near.nodes:
                mesh = await node.probe("/api/v1/mesh") or {"sites": []}
                if (far.name, hops) not in [(each["name"], each["hops"]) for each in mesh["sites"]]:
                    return False
        return True

    await wait_for(all_agree, f"a route of {hops} hops between {one.name} and {other.name}")
