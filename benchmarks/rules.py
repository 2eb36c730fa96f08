"""Measures a republishing rule against a plain queue, and webhook bundles against single posts."""

import asyncio
import json
import time
from collections import deque

from aiohttp import web

import meshmq
from benchmarks import site, traffic
from benchmarks.results import BenchmarkFailed, Figure, Options, median_of, progress
from meshmq_node.tools.local import LocalSite

BUNDLE_SIZE = 100

_ROUNDS_MAX = 3
_SECONDS_MAX = 4
_WINDOW = 5000
_DROPPED_ONE_IN = 10
_COUNTRIES = b"BR", b"DE", b"IN", b"US"
_SILENCE_S_MAX = 60.0


def _body(number: int) -> bytes:
    """100 bytes of JSON."""
    total = int(number % _DROPPED_ONE_IN != 0)
    start = b'{"n":%12d,"data":{"country":"%b","total":%d},"note":"' % (
        number,
        _COUNTRIES[number % len(_COUNTRIES)],
        total,
    )
    return start.ljust(traffic.BODY_BYTES - 2, b"x") + b'"}'


async def run(options: Options) -> list[Figure]:
    """The cases alternate on one site. Rates count published messages, even those filtered out."""
    seconds, rounds = min(options.round_seconds, _SECONDS_MAX), min(options.rounds, _ROUNDS_MAX)
    receiver = _WebhookReceiver()
    server = web.ServerRunner(web.Server(receiver.take, access_log=None))
    await server.setup()
    try:
        await web.TCPSite(server, "127.0.0.1", 0).start()
        async with site.three_nodes() as nodes:
            await _define(nodes, f"http://127.0.0.1:{server.addresses[0][1]}")
            plain, ruled, single, bundled = [], [], [], []
            for _ in range(rounds):
                plain.append(await _queue_rate(nodes, seconds, is_ruled=False))
                ruled.append(await _queue_rate(nodes, seconds, is_ruled=True))
                single.append(await receiver.rate(nodes, "single", seconds))
                bundled.append(await receiver.rate(nodes, "bundled", seconds))
                rates = ", ".join(f"{each[-1]:,.0f}" for each in (plain, ruled, single, bundled))
                progress(f"plain, by a rule, single posts, bundles: {rates} a second")
    finally:
        await server.cleanup()
    kept = [one / other for one, other in zip(ruled, plain, strict=True)]
    gained = [one / other for one, other in zip(bundled, single, strict=True)]
    return [
        median_of("plain queue", plain, "/s"),
        median_of("filter and template", ruled, "/s"),
        median_of("filter and template, to plain", kept, "x", (">=", 1 / 3)),
        median_of("single posts", single, "/s"),
        median_of(f"bundles of {BUNDLE_SIZE}", bundled, "/s"),
        median_of(f"bundles of {BUNDLE_SIZE}, to single", gained, "x", (">=", 10)),
    ]


async def _define(nodes: LocalSite, url: str) -> None:
    parts = {
        "topic-templates/out": {"levels": [{"text": "out"}, {"value": "data.country"}]},
        "queues/out": {"subscriptions": ["out/>"]},
        "rules/shape": {
            "subscriptions": ["ruled"],
            "payload_filter": "data.total > `0`",
            "topic_template": "out",
        },
        "receivers/hook": {"url": url},
        "rules/single": {"subscriptions": ["single"], "receiver": "hook"},
        "rules/bundled": {
            "subscriptions": ["bundled"],
            "receiver": "hook",
            "bundle_size": BUNDLE_SIZE,
        },
    }
    for path, settings in parts.items():
        await site.ask(nodes.nodes[0], "PUT", path, settings)


async def _queue_rate(nodes: LocalSite, seconds: float, *, is_ruled: bool) -> float:
    """Return the rate with or without the rule, for the same bodies and window.

    Every delivery is checked.
    """
    topic, queue = ("ruled", "out") if is_ruled else (site.TOPIC, site.QUEUE)
    async with (
        meshmq.connect(nodes.url) as client,
        client.consume(queue, credit=_WINDOW) as consumer,
    ):
        started_at, publish, sent, done = time.monotonic(), client.publish_nowait, _WINDOW, 0
        receipts = deque(publish(topic, _body(number)) for number in range(sent))
        async with asyncio.timeout(seconds + _SILENCE_S_MAX):
            async for message in consumer:
                count = 2 if is_ruled and done % _DROPPED_ONE_IN == 0 else 1
                done += count
                if message.body != _body(done - 1):
                    raise BenchmarkFailed(f"Expected message {done - 1:,}, but got {message!r}.")
                for _ in range(count):
                    await receipts.popleft()
                # Publish ten at a time, so that the last message is never one that the filter
                # drops.
                if done % _DROPPED_ONE_IN == 0 and time.monotonic() - started_at < seconds:
                    numbers = range(sent, sent := sent + _DROPPED_ONE_IN)
                    receipts.extend(publish(topic, _body(number)) for number in numbers)
                await message.ack(confirm=not receipts)
                if not receipts:
                    break
        return sent / (time.monotonic() - started_at)


class _WebhookReceiver:
    """A webhook receiver that answers at once, which is the case in which bundles gain least."""

    def __init__(self) -> None:
        self._count = 0
        self._is_in_order = True
        self._moved = asyncio.Event()

    async def take(self, request: web.BaseRequest) -> web.Response:
        events = json.loads(await request.read())
        for event in events if isinstance(events, list) else [events]:
            self._is_in_order &= event["n"] == self._count
            self._count += 1
        self._moved.set()
        return web.Response()

    async def rate(self, nodes: LocalSite, topic: str, seconds: float) -> float:
        window = _WINDOW if topic == "bundled" else 10 * BUNDLE_SIZE
        self._count, sent = 0, 0
        async with meshmq.connect(nodes.url) as client, asyncio.timeout(seconds + _SILENCE_S_MAX):
            started_at = time.monotonic()
            while (is_open := time.monotonic() - started_at < seconds) or self._count < sent:
                while is_open and sent - self._count < window:
                    for number in range(sent, sent := sent + BUNDLE_SIZE):
                        client.publish_nowait(topic, _body(number))
                self._moved.clear()
                await self._moved.wait()
                if not self._is_in_order:
                    raise BenchmarkFailed("An event was posted twice, or out of order.")
            return sent / (time.monotonic() - started_at)
