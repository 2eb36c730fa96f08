"""Measures the replay of a long log, against delivering the same messages live."""

import asyncio
import time

import meshmq
from benchmarks import site, traffic
from benchmarks.results import BenchmarkFailed, Figure, Options, progress
from meshmq_node.tools.local import LocalSite

_SAMPLE_S = 0.1


async def run(options: Options) -> list[Figure]:
    count = options.backlog
    async with site.three_nodes() as nodes:
        await site.ask(nodes.nodes[0], "PUT", "replay-log", {"max_bytes": "100GB"})
        async with meshmq.connect(nodes.url) as client:
            progress(f"delivering {count:,} messages live")
            async with client.consume(site.QUEUE) as consumer:
                live = await traffic.Workload(client, consumer).run(count=count)
            before = site.memory_mb(nodes)
            progress("replaying them")
            replaying, peak = asyncio.create_task(_replay(nodes, client, count)), before
            while not (await asyncio.wait([replaying], timeout=_SAMPLE_S))[0]:
                peak = tuple(map(max, peak, site.memory_mb(nodes)))
            replayed = replaying.result()
    added = tuple(new - old for old, new in zip(before, peak, strict=True))
    return [
        Figure("live", live, "/s"),
        Figure(f"replay of {count:,}", replayed, "/s"),
        Figure("replay to live", replayed / live, "x", (">=", 1)),
        Figure("added by the replay, at the peak", max(added), "MB", ("<", 50), added),
    ]


async def _replay(nodes: LocalSite, client: meshmq.Client, count: int) -> float:
    """Return the messages a second, from the request until the replay is complete."""
    started_at, number = time.monotonic(), 0
    await site.ask(nodes.nodes[0], "POST", f"queues/{site.QUEUE}/replay", {})
    async with client.consume(site.QUEUE) as consumer:
        async for message in consumer:
            if message.body != traffic.body(number):
                raise BenchmarkFailed(f"The replay gave {message!r} in place of number {number:,}.")
            number += 1
            await message.ack()
            if number == count:
                break
    state = (await site.ask(nodes.nodes[0], "GET", f"queues/{site.QUEUE}"))["replay_state"]
    if state != "complete":
        raise BenchmarkFailed(f"The replay is {state} after its last message.")
    return count / (time.monotonic() - started_at)
