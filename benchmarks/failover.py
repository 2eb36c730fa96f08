"""Measures how long clients wait when the leader, which also serves them, is lost."""

import asyncio
import random
from statistics import median

from benchmarks import site
from benchmarks.results import BenchmarkFailed, Figure, Options, progress
from meshmq_node.tools.drill.load import Load, SiteClients
from meshmq_node.tools.local import LocalSite, wait_for
from meshmq_node.tools.local.process import url_of

# The time is random, so that the fault falls anywhere between two heartbeats. It is over a second,
# because a client reconnects at once only if its connection had lasted that long.
_LOAD_BEFORE_S = 1.1, 1.6


async def run(options: Options) -> list[Figure]:
    figures = []
    async with site.three_nodes() as nodes:
        for fault, pause_max, takeover_max in (("killed", 500, 1000), ("frozen", 5000, 5000)):
            rounds = []
            for number in range(1, options.failovers + 1):
                rounds.append(await lose_leader(nodes, freeze=fault == "frozen"))
                progress(
                    f"leader {fault}, {number} of {options.failovers}: publishing paused "
                    f"{rounds[-1][0]:,.0f} ms, the standby waited {rounds[-1][1]:,.0f} ms"
                )
            pauses, takeovers = zip(*rounds, strict=True)
            figures += [
                Figure(f"{fault}: publish pause", median(pauses), "ms", ("<", pause_max), pauses),
                Figure(
                    f"{fault}: standby's first message",
                    median(takeovers),
                    "ms",
                    ("<", takeover_max),
                    takeovers,
                ),
            ]
    return figures


async def lose_leader(nodes: LocalSite, *, freeze: bool) -> tuple[float, float]:
    """Return the publisher's pause, and the time from the fault to the standby's first message."""
    leader, *followers = await site.leader_first(nodes)
    on_leader, on_follower = url_of([leader, *followers]), url_of([*followers, leader])
    site_clients = SiteClients(
        nodes.name, site.QUEUE, site.TOPIC, [on_leader], [on_leader, on_follower]
    )
    clock = asyncio.get_running_loop().time
    async with Load([site_clients]) as load:
        pause_timer = load.pause_timer
        await asyncio.sleep(random.uniform(*_LOAD_BEFORE_S))
        if await nodes.leader() is not leader or pause_timer.take_pauses().takeover:
            raise BenchmarkFailed("The leader or the consumer changed with no fault.")
        struck_at = clock()
        if freeze:
            leader.freeze()
        else:
            await leader.kill()

        async def has_recovered() -> bool:
            load.check()
            taken_over_at = pause_timer.pauses.taken_over_at
            return taken_over_at is not None and pause_timer.all_moved_since(taken_over_at)

        await wait_for(has_recovered, "the standby to take over, and publishing to resume")
        pauses = pause_timer.take_pauses()
        if freeze:
            leader.thaw()
        else:
            await leader.start(wait=False)
        await verify(nodes, load)
    takeover_s = (pauses.taken_over_at or struck_at) - struck_at
    return pauses.publish[nodes.name] * 1000, takeover_s * 1000


async def verify(nodes: LocalSite, load: Load) -> None:
    """Fail the benchmark if the failover lost, duplicated or reordered a message."""
    load.stop_publishing()
    for node in nodes.nodes:
        await node.ready()

    async def has_drained() -> bool:
        if load.unanswered:
            return False
        queue = await nodes.nodes[0].probe(f"/api/v1/queues/{site.QUEUE}")
        return queue is not None and queue["depth"] == 0

    await wait_for(has_drained, "the queue to drain")
    if load.ledger.counts().violations:
        raise BenchmarkFailed(load.ledger.findings()[0])
