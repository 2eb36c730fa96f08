"""Measures a node's memory when idle, and with a backlog."""

from benchmarks import site, traffic
from benchmarks.results import Figure, Options, progress


async def run(options: Options) -> list[Figure]:
    async with site.three_nodes() as nodes:
        await site.expect_depth(nodes, 0)
        idle = site.memory_mb(nodes)
        progress(f"queueing {options.backlog:,} messages")
        await traffic.fill(nodes.url, range(options.backlog))
        await site.expect_depth(nodes, options.backlog)
        added = _growth(idle, site.memory_mb(nodes))
        peak = _growth(idle, site.memory_mb(nodes, peak=True))
    return [
        Figure("idle, largest node", max(idle), "MB", ("<", 60), idle),
        Figure(f"added by {options.backlog:,} queued", max(added), "MB", ("<", 50), added),
        Figure("added at the peak", max(peak), "MB", samples=peak),
    ]


def _growth(before: tuple[float, ...], after: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(new - old for old, new in zip(before, after, strict=True))
