"""Measures memory and restart time with a backlog, and with ten times that backlog."""

import time
from statistics import median

import meshmq
from benchmarks import site, traffic
from benchmarks.results import Figure, Options, progress
from meshmq_node.tools.local import LocalSite

_FACTOR = 10
_RESTARTS = 3


async def run(options: Options) -> list[Figure]:
    small, large = options.backlog, options.backlog * _FACTOR
    async with site.three_nodes() as nodes:
        small_mb, small_s = await _grow_and_restart(nodes, range(small), options)
        large_mb, large_s = await _grow_and_restart(nodes, range(small, large), options)
    return [
        Figure(f"memory with {small:,}", max(small_mb), "MB", samples=small_mb),
        Figure(f"memory with {large:,}", max(large_mb), "MB", samples=large_mb),
        Figure("memory ratio", max(large_mb) / max(small_mb), "x", ("<=", _FACTOR)),
        Figure(f"restart with {small:,}", median(small_s), "s", ("<", 5), small_s),
        Figure(f"restart with {large:,}", median(large_s), "s", samples=large_s),
        Figure("restart ratio", median(large_s) / median(small_s), "x", ("<=", _FACTOR)),
    ]


async def _grow_and_restart(
    nodes: LocalSite, numbers: range, options: Options
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each node's peak memory, filling or restarting, and the time of each restart."""
    progress(f"queueing up to {numbers.stop:,} messages")
    await traffic.fill(nodes.url, numbers)
    await site.expect_depth(nodes, numbers.stop)
    memory, restarts = site.memory_mb(nodes, peak=True), []
    for _ in range(min(_RESTARTS, options.rounds)):
        await site.crash(nodes)
        started_at = time.monotonic()
        await site.restart(nodes)
        await site.expect_depth(nodes, numbers.stop)
        restarts.append(time.monotonic() - started_at)
        progress(f"all three nodes were back in {restarts[-1]:.2f} s")
        memory = tuple(map(max, memory, site.memory_mb(nodes, peak=True)))
    async with meshmq.connect(nodes.url) as client, client.consume(site.QUEUE) as consumer:
        await traffic.expect_next(consumer, 0)
    return memory, tuple(restarts)
