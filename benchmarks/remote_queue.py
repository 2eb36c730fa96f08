"""Compares a consumer at another site, 80 ms away, with one at the queue's home."""

from functools import partial

from benchmarks import links, site
from benchmarks.results import Figure, Options

_ROUND_TRIP_S = 0.08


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
        rounds = {
            "local consumer": partial(links.rate_between, home, home, home),
            "remote consumer": partial(links.rate_between, home, far, home),
        }
        return await links.compare_rates(rounds, options, f"share at {_ROUND_TRIP_S * 1000:g} ms")
