"""Measures one site over three regions: its speed, its leader's stability, and losing a region."""

import asyncio
import time

import meshmq
from benchmarks import failover, regions, site, traffic
from benchmarks.results import BenchmarkFailed, Figure, Options, median_of, progress
from meshmq_node.tools.local import LocalSite

_PROBES = "probes"  # A queue, and its topic.
_IDLE_PROBES = 5
_LOSSES_MAX = 3
_PAUSE_MS_MAX = 5000  # The same target as for a frozen leader within one region.
_PROGRESS_S = 10


async def run(options: Options) -> list[Figure]:
    async with site.empty_mesh() as mesh, regions.stretched_site(mesh) as nodes:
        await site.put_queue(nodes, _PROBES, [_PROBES])
        return [
            *await _at_rest(nodes),
            *await _under_load(nodes, options.load_seconds),
            *await _losing_regions(nodes, min(options.failovers, _LOSSES_MAX)),
        ]


async def _latency_ms(client: meshmq.Client) -> float:
    started_at = time.monotonic()
    await client.publish(_PROBES, traffic.body(0), mandatory=True)
    seconds = time.monotonic() - started_at
    if seconds < regions.ROUND_TRIP_S:
        raise BenchmarkFailed(f"A receipt came in {seconds * 1000:.0f} ms, from no other region.")
    return seconds * 1000


async def _at_rest(nodes: LocalSite) -> list[Figure]:
    leader, follower, _ = await site.leader_first(nodes)
    figures = []
    for role, node in (("leader", leader), ("follower", follower)):
        async with meshmq.connect(node.url) as client:
            latencies = [await _latency_ms(client) for _ in range(_IDLE_PROBES)]
        figures.append(median_of(f"publish latency at rest, on the {role}", latencies, "ms"))
    return figures


async def _under_load(nodes: LocalSite, seconds: int) -> list[Figure]:
    """The consumer is on the leader and the publisher on a follower."""
    leader, follower, _ = await site.leader_first(nodes)
    term, latencies = await site.highest_term(nodes), []
    async with (
        meshmq.connect(follower.url) as publisher,
        meshmq.connect(follower.url) as prober,
        meshmq.connect(leader.url) as client,
        client.consume(site.QUEUE, credit=traffic.WIDE_WINDOW) as consumer,
    ):
        workload = traffic.Workload(publisher, consumer, window=traffic.WIDE_WINDOW)
        load_task, report_at = asyncio.create_task(workload.run(seconds=seconds)), 0.0
        try:
            while not load_task.done():
                latencies.append(await _latency_ms(prober))
                if time.monotonic() >= report_at:
                    report_at = time.monotonic() + _PROGRESS_S
                    progress(f"under full load: {workload.delivered:,} delivered")
        finally:
            load_task.cancel()
    rate = load_task.result()
    await site.expect_depth(nodes, 0)
    elections = await site.highest_term(nodes) - term
    return [
        Figure(f"rate with a window of {traffic.WIDE_WINDOW:,}", rate, "msg/s"),
        median_of("publish latency under load, on a follower", latencies, "ms"),
        Figure(f"new terms in {seconds} s of load", elections, "", ("==", 0)),
    ]


async def _losing_regions(nodes: LocalSite, rounds: int) -> list[Figure]:
    """A frozen node stands for a region that goes silent: it answers nobody and closes nothing."""
    figures = []
    for fault in ("killed", "silent"):
        pauses, takeovers = [], []
        for number in range(1, rounds + 1):
            pause_ms, takeover_ms = await failover.lose_leader(nodes, freeze=fault == "silent")
            pauses.append(pause_ms)
            takeovers.append(takeover_ms)
            progress(f"leader's region {fault}, {number} of {rounds}: paused {pause_ms:,.0f} ms")
        figures += [
            median_of(f"{fault}: publish pause", pauses, "ms", ("<", _PAUSE_MS_MAX)),
            median_of(f"{fault}: standby's first message", takeovers, "ms"),
        ]
    return figures
