"""Measures throughput with many scheduled messages, keys or idle queues, against a plain queue."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from statistics import median

import meshmq
from benchmarks import site, traffic
from benchmarks.results import BenchmarkFailed, Figure, Options, median_of, progress
from meshmq_node.tools.local import LocalSite

_ROUNDS_MAX = 3
_DAY_MS = 86_400_000
_QUEUES_AT_ONCE = 50


async def run(options: Options) -> list[Figure]:
    """Each case runs on a site of its own, in rounds that alternate with those of a plain site."""
    scheduled, keys, queues = options.backlog, options.backlog // 10, options.backlog // 100
    cases: dict[str, tuple[Callable[[LocalSite], Awaitable[None]], int]] = {
        f"{scheduled:,} scheduled": (lambda nodes: _schedule(nodes, scheduled), 0),
        f"{keys:,} keys": (_order_by_key, keys),
        f"{queues:,} idle queues": (lambda nodes: _add_queues(nodes, queues), 0),
    }
    figures = []
    async with site.three_nodes() as plain:
        for name, (prepare, key_count) in cases.items():
            progress(f"preparing {name}")
            async with site.three_nodes() as nodes:
                await prepare(nodes)
                rates, ratios = [], []
                for _ in range(min(options.rounds, _ROUNDS_MAX)):
                    base = await _rate(plain, options.round_seconds, 0)
                    rates.append(await _rate(nodes, options.round_seconds, key_count))
                    ratios.append(rates[-1] / base)
                    progress(f"{rates[-1]:,.0f} a second, against {base:,.0f}")
                memory = max(site.memory_mb(nodes))
            figures += [
                median_of(name, rates, "/s"),
                Figure(f"{name}, to plain", median(ratios), "x", (">=", 0.5), tuple(ratios)),
                Figure(f"{name}, memory", memory, "MB"),
            ]
    return figures


async def _schedule(nodes: LocalSite, count: int) -> None:
    """Fill the measured queue with messages that are due at random times tomorrow."""
    generator = random.Random(0)
    async with meshmq.connect(nodes.url) as client:
        for start in range(0, count, 5000):
            delays = [
                _DAY_MS + generator.randrange(_DAY_MS) for _ in range(min(5000, count - start))
            ]
            body = traffic.body(0)
            await asyncio.gather(
                *(client.publish_nowait(site.TOPIC, body, delay_ms=each) for each in delays)
            )
    await site.expect_depth(nodes, count)


async def _order_by_key(nodes: LocalSite) -> None:
    settings = {"access": "non-exclusive", "order_by_key": True}
    await site.ask(nodes.nodes[0], "PATCH", f"queues/{site.QUEUE}", settings)


async def _add_queues(nodes: LocalSite, count: int) -> None:
    async with meshmq.connect(nodes.url) as client:
        for start in range(0, count, _QUEUES_AT_ONCE):
            numbers = range(start, min(start + _QUEUES_AT_ONCE, count))
            await asyncio.gather(
                *(client.queue(f"idle-{n}").create(subscriptions=[f"idle/{n}/>"]) for n in numbers)
            )


async def _rate(nodes: LocalSite, seconds: float, key_count: int) -> float:
    """Return the messages a second. Keys are used in rotation, and each key's order is checked."""
    stride = key_count or 1
    keys: list[str | None] = [f"customer-{n}" for n in range(key_count)] if key_count else [None]
    expected = list(range(stride))
    async with meshmq.connect(nodes.url) as client, client.consume(site.QUEUE) as consumer:
        started_at, publish, sent = time.monotonic(), client.publish_nowait, traffic.WINDOW
        receipts = deque(
            publish(site.TOPIC, traffic.body(n), key=keys[n % stride]) for n in range(sent)
        )
        async for message in consumer:
            number = traffic.number_of(message)
            if expected[number % stride] != number:
                raise BenchmarkFailed(f"Message {number:,} came out of its key's order.")
            expected[number % stride] += stride
            await receipts.popleft()
            if time.monotonic() - started_at < seconds:
                receipts.append(publish(site.TOPIC, traffic.body(sent), key=keys[sent % stride]))
                sent += 1
            await message.ack(confirm=not receipts)
            if not receipts:
                break
        return sent / (time.monotonic() - started_at)
