"""Compares a consumer at another site, 80 ms away, with one at the queue's home."""

import meshmq
from benchmarks import links, site, traffic
from benchmarks.results import Figure, Options, median_of, progress, share_of
from meshmq_node.tools.local import LocalSite

_ROUND_TRIP_S = 0.08
_ROUNDS_MAX = 3
_SHARE_MIN = 0.5


async def run(options: Options) -> list[Figure]:
    async with site.empty_mesh() as mesh:
        home = mesh.add_site("home", options.site_nodes)
        far = mesh.add_site("far", options.site_nodes, link_to=home)
        links.set_round_trip(mesh, _ROUND_TRIP_S)
        await mesh.start()
        await links.wait_for_hops(home, far, 1)
        await site.put_queue(home)
        await site.ask(home.nodes[0], "PATCH", f"queues/{site.QUEUE}", {"remote_sites": [far.name]})
        await site.ask(far.nodes[0], "PUT", f"queues/{site.QUEUE}", {"home": home.name})
        progress("warming up")
        await _run_load(home, far, options.round_seconds / 5)
        rates: dict[str, list[float]] = {"local consumer": [], "remote consumer": []}
        for number in range(1, min(options.rounds, _ROUNDS_MAX) + 1):
            for (name, samples), place in zip(rates.items(), (home, far), strict=True):
                samples.append(await _run_load(home, place, options.round_seconds))
                progress(f"round {number}, {name}: {samples[-1]:,.0f} a second")
    local, remote = (median_of(name, samples, "msg/s") for name, samples in rates.items())
    return [
        Figure("window", traffic.WIDE_WINDOW, "messages"),
        local,
        remote,
        share_of(f"share at {_ROUND_TRIP_S * 1000:g} ms", remote, local, _SHARE_MIN),
    ]


async def _run_load(home: LocalSite, place: LocalSite, seconds: float) -> float:
    """Publish at the home, and consume at `place`."""
    async with (
        meshmq.connect((await home.leader()).url) as publisher,
        meshmq.connect((await place.leader()).url) as client,
        client.consume(site.QUEUE, credit=traffic.WIDE_WINDOW) as consumer,
    ):
        workload = traffic.Workload(publisher, consumer, window=traffic.WIDE_WINDOW)
        rate = await workload.run(seconds=seconds)
    await site.expect_depth(home, 0)
    return rate
