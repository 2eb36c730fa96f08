"""Measures the CPU time that a message costs each node, for sizing a larger mesh.

The load is `eventload`'s business events at full speed. Connecting and removing its clients are
left out. Under a light load, each message costs more.
"""

from collections.abc import Mapping
from functools import partial

from benchmarks import eventload, links, site
from benchmarks.eventload import LoadSpec
from benchmarks.results import BenchmarkFailed, Figure, Options, median_of, run_alternating
from meshmq_node.tools.local import LocalNode, LocalSite

Costs = dict[str, float]  # Microseconds a message, by the node's role.


async def run(options: Options) -> list[Figure]:
    async with site.running(3) as nodes:
        rounds = {
            "persistent, clients on the leader": partial(_on_leader, nodes, True),
            "persistent, clients on a follower": partial(_on_follower, nodes),
            "direct, clients on the leader": partial(_on_leader, nodes, False),
        }
        results = await run_alternating(rounds, options.with_fewer_rounds(), _describe)
    async with links.two_sites(3) as (near, far):
        rounds = {
            "persistent, to another site": partial(_forwarded, near, far, True),
            "direct, to another site": partial(_forwarded, near, far, False),
        }
        results |= await run_alternating(rounds, options.with_fewer_rounds(), _describe)
    return [
        median_of(f"{case}: {part}", [costs[part] for costs in samples], "µs")
        for case, samples in results.items()
        for part in samples[0]
    ]


def _describe(costs: Costs) -> str:
    return ", ".join(f"{part} {cost:.1f} µs" for part, cost in costs.items())


async def _on_leader(nodes: LocalSite, persistent: bool, seconds: int) -> Costs:
    leader, *followers = await site.leader_first(nodes)
    parts = {"leader": [leader], "each follower": followers}
    return await _measure(parts, leader, leader, persistent, seconds)


async def _on_follower(nodes: LocalSite, seconds: int) -> Costs:
    leader, busy, other = await site.leader_first(nodes)
    parts = {"leader": [leader], "that follower": [busy], "the other": [other]}
    return await _measure(parts, busy, busy, True, seconds)


async def _forwarded(near: LocalSite, far: LocalSite, persistent: bool, seconds: int) -> Costs:
    sender, *senders = await site.leader_first(near)
    receiver, *receivers = await site.leader_first(far)
    parts = {
        "sending leader": [sender],
        "each sending follower": senders,
        "receiving leader": [receiver],
        "each receiving follower": receivers,
    }
    return await _measure(parts, sender, receiver, persistent, seconds)


async def _measure(
    parts: Mapping[str, list[LocalNode]],
    publish_on: LocalNode,
    consume_on: LocalNode,
    persistent: bool,
    seconds: int,
) -> Costs:
    def used() -> dict[str, float]:
        return {part: sum(map(site.cpu_seconds, each)) / len(each) for part, each in parts.items()}

    ports = publish_on.mqtt_port, consume_on.mqtt_port
    async with eventload.started(LoadSpec(persistent), *ports, seconds, "--marks") as load:
        await load.next_mark()
        before = used()
        await load.next_mark()
        after = used()
        if not (sent := (await load.result())["sent"]):
            raise BenchmarkFailed("No message was sent.")
    return {part: (total - before[part]) * 1e6 / sent for part, total in after.items()}
