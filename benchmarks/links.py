"""Sets the latency of a benchmark's links, and waits for the routes over them."""

from meshmq_node.tools.local import LocalMesh, LocalSite, wait_for

ROUND_TRIP_S = 0.1


def set_round_trip(mesh: LocalMesh, seconds: float) -> None:
    for site in mesh.sites:
        for relays in site.relays.values():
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
