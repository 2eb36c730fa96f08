"""Measures high-latency links: throughput, the propagation of subscriptions, and rerouting."""

import asyncio
import time
from functools import partial

import meshmq
from benchmarks import links, rerouting, site, traffic
from benchmarks.results import BenchmarkFailed, Figure, Options, median_of, progress
from meshmq_node.tools.local import LocalSite

_ROUNDS_MAX = 3
_SUBSCRIPTIONS_PER_ROUND = 2
_HOPS = 2
_PROBE_INTERVAL_S = 0.002
_EFFECT_S_MAX = 30.0


async def run(options: Options) -> list[Figure]:
    return [
        *await _throughput(options),
        *await _propagation(options),
        *await rerouting.run(options),
    ]


async def _throughput(options: Options) -> list[Figure]:
    async with site.empty_mesh() as mesh:
        near = mesh.add_site("near", options.site_nodes)
        far = mesh.add_site("far", options.site_nodes, link_to=near)
        await mesh.start()
        await _put_queue_everywhere(far, site.QUEUE, site.TOPIC)

        async def one_round(round_trip_s: float, seconds: int) -> float:
            links.set_round_trip(mesh, round_trip_s)
            return await links.rate_between(near, far, far, seconds)

        rounds = {
            "no delay": partial(one_round, 0.0),
            f"{links.ROUND_TRIP_S * 1000:g} ms round trip": partial(one_round, links.ROUND_TRIP_S),
        }
        return await links.compare_rates(rounds, options, "ratio")


async def _propagation(options: Options) -> list[Figure]:
    direct, queued = [], []
    async with site.empty_mesh() as mesh:
        near = mesh.add_site("near", options.site_nodes)
        middle = mesh.add_site("middle", options.site_nodes, link_to=near)
        far = mesh.add_site("far", options.site_nodes, link_to=middle)
        links.set_round_trip(mesh, links.ROUND_TRIP_S)
        await mesh.start()
        await links.wait_for_hops(near, far, _HOPS)
        # This returns only once the sites are in contact.
        await _put_queue_everywhere(near, site.QUEUE, site.TOPIC)
        async with meshmq.connect(near.url) as client, meshmq.connect(far.url) as publisher:
            for number in range(min(options.rounds, _ROUNDS_MAX) * _SUBSCRIPTIONS_PER_ROUND):
                direct.append(await _time_direct(client, publisher, f"direct{number}") * 1000)
                queued.append(await _time_queue(near, client, publisher, f"queue{number}") * 1000)
                progress(f"two hops away: direct {direct[-1]:.0f} ms, queue {queued[-1]:.0f} ms")
    limit_ms = round(3 * _HOPS * links.ROUND_TRIP_S * 1000)
    return [
        median_of("two hops: direct subscription", direct, "ms", ("<=", limit_ms)),
        median_of("two hops: queue's subscription", queued, "ms", ("<=", limit_ms)),
    ]


async def _time_direct(client: meshmq.Client, publisher: meshmq.Client, topic: str) -> float:
    """Return the seconds from subscribing to the first message, including its time in transit."""

    async def probe() -> None:
        while True:
            await publisher.publish(topic, persistent=False)
            await asyncio.sleep(_PROBE_INTERVAL_S)

    probing, started_at = asyncio.create_task(probe()), time.monotonic()
    try:
        async with client.subscribe(topic) as subscription:
            await subscription.receive(_EFFECT_S_MAX)
            return time.monotonic() - started_at
    finally:
        probing.cancel()


async def _time_queue(
    near: LocalSite, client: meshmq.Client, publisher: meshmq.Client, name: str
) -> float:
    """Return the seconds that creating a queue takes.

    The time counts only if the next message published at the far site then reaches the queue.
    """
    started_at = time.monotonic()
    await _put_queue_everywhere(near, name, name)
    seconds = time.monotonic() - started_at
    await publisher.publish(name, traffic.body(0), mandatory=True)
    async with client.consume(name) as consumer:
        await (await traffic.expect_next(consumer, 0)).ack()
    return seconds


async def _put_queue_everywhere(owner: LocalSite, name: str, topic: str) -> None:
    if pending := await site.put_queue(owner, name, [topic]):
        raise BenchmarkFailed(f"The subscription of queue {name} did not reach {pending[0]}.")
