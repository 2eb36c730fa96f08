"""Links a benchmark's sites, sets the links' latency, and measures the rate over them."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import meshmq
from benchmarks import site, traffic
from benchmarks.results import Figure, Options, median_of, run_alternating, share_of
from meshmq_node.tools.local import LocalMesh, LocalSite, wait_for

ROUND_TRIP_S = 0.1

_SHARE_MIN = 0.5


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


async def rate_between(
    publishing: LocalSite, consuming: LocalSite, home: LocalSite, seconds: int
) -> float:
    """Return the messages a second through the queue at `home`, with a window for a long link."""
    async with (
        meshmq.connect((await publishing.leader()).url) as publisher,
        meshmq.connect((await consuming.leader()).url) as client,
        client.consume(site.QUEUE, credit=traffic.WIDE_WINDOW) as consumer,
    ):
        workload = traffic.Workload(publisher, consumer, window=traffic.WIDE_WINDOW)
        rate = await workload.run(seconds=seconds)
    await site.expect_depth(home, 0)
    return rate


async def compare_rates(
    rounds: Mapping[str, Callable[[int], Awaitable[float]]], options: Options, name: str
) -> list[Figure]:
    """Alternate a near case and a distant one, which must keep half of the near one's rate."""
    rates = await run_alternating(rounds, options.with_fewer_rounds())
    near, far = (median_of(case, samples, "msg/s") for case, samples in rates.items())
    window = Figure("window", traffic.WIDE_WINDOW, "messages")
    return [window, near, far, share_of(name, far, near, _SHARE_MIN)]
