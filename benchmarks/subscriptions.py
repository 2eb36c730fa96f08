"""Measures what many subscriptions cost: link traffic for one more, and publishing speed."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from statistics import mean, median

import meshmq
from benchmarks import site, traffic
from benchmarks.results import Figure, Options, median_of, progress
from meshmq import wire
from meshmq_node.tools.bench.workload import Stream
from meshmq_node.tools.local import LocalSite, wait_for

_FEW = 10
_ROUNDS_MAX = 3
_WINDOW = 5000
_ADDITIONS_PER_ROUND = 5
_ADDITION_S = 0.1  # Bytes are counted for this long after the subscription is made.
_PER_STREAM = wire.PATTERNS_PER_FRAME_MAX
_PER_QUEUE = 4000
_SHAPES = "bench/{}/{}/{}", "bench/*/{1}/{2}", "bench/{}/{}/{}*", "bench/{}/{}/{}/>"
_TOPICS = [f"bench/{number % 100}/{number}/made" for number in range(32_768)]


@dataclass(slots=True)
class _Pair:
    """Two linked sites, of which `home` has the subscriptions."""

    home: LocalSite
    away: LocalSite
    client: meshmq.Client
    publishers: dict[str, meshmq.Client]
    is_direct: bool

    async def hold(self, name: str, subscriptions: Sequence[str]) -> Stream:
        """Add subscriptions, and return their stream. The caller must enter a queue's stream."""
        if self.is_direct:
            return await self.client.subscribe(*subscriptions).__aenter__()
        await site.put_queue(self.home, name, subscriptions)
        return self.client.consume(name, credit=_WINDOW)

    async def prove(self, stream: Stream, topic: str) -> None:
        """Wait until a message from the other site arrives by a subscription."""
        async with contextlib.AsyncExitStack() as stack:
            if not self.is_direct:
                await stack.enter_async_context(stream)

            async def arrives() -> bool:
                await self.publishers["away"].publish(topic, persistent=not self.is_direct)
                with contextlib.suppress(TimeoutError):
                    return await stream.receive(_ADDITION_S) is not None
                return False

            await wait_for(arrives, f"the subscription to {topic} to reach the other site")

    @property
    def link_bytes(self) -> int:
        return sum(relay.bytes_carried for relay in self.home.relays[self.away])


async def run(options: Options) -> list[Figure]:
    figures = []
    for kind in ("queues", "direct"):
        progress(f"{kind}: making {options.subscriptions:,} subscriptions")
        async with (
            _subscribed(_FEW, kind == "direct", options) as few,
            _subscribed(options.subscriptions, kind == "direct", options) as many,
        ):
            figures += await _additions(kind, many[0], options)
            for place, topics in itertools.product(("home", "away"), (_TOPICS[:1], _TOPICS)):
                name = f"{kind}, from {place}, {len(topics):,} topic{'s' * (len(topics) > 1)}"
                workloads = [(pair.publishers[place], stream) for pair, stream in (few, many)]
                figures += await _compare(name, workloads, topics, options)
    return figures


def _subscription(number: int) -> str:
    """Return a pattern that matches a topic up to its last level, so the trie is searched in depth.

    Only the first few, which share a queue or a stream, match the last level too. A message is
    therefore delivered once, and the rates differ only by the cost of matching.
    """
    if number == 0:
        return "bench/>"
    last = "made" if number < _PER_STREAM else "sold"
    return _SHAPES[number % len(_SHAPES)].format(number % 100, number, last)


@contextlib.asynccontextmanager
async def _subscribed(
    count: int, is_direct: bool, options: Options
) -> AsyncIterator[tuple[_Pair, Stream]]:
    """Yield the sites, and the stream that takes every message."""
    async with site.empty_mesh() as mesh:
        home = mesh.add_site("home", options.site_nodes)
        away = mesh.add_site("away", options.site_nodes, link_to=home)
        await mesh.start()
        async with (
            meshmq.connect((await home.leader()).url) as client,
            meshmq.connect((await home.leader()).url) as at_home,
            meshmq.connect((await away.leader()).url) as from_away,
        ):
            pair = _Pair(home, away, client, {"home": at_home, "away": from_away}, is_direct)
            streams, step = [], _PER_STREAM if is_direct else _PER_QUEUE
            for start in range(0, count, step):
                numbers = range(start, min(start + step, count))
                streams.append(await pair.hold(f"holder{start}", [*map(_subscription, numbers)]))
            # Changes spread in order, so the other site has them all once it has a later one.
            await pair.prove(await pair.hold("last", ["last"]), "last")
            if not is_direct:
                await streams[0].__aenter__()
            yield pair, streams[0]


async def _additions(kind: str, pair: _Pair, options: Options) -> list[Figure]:
    """Measure the link traffic of one more subscription, in both directions and with heartbeats."""
    added, idle = [], []
    for number in range(min(options.rounds, _ROUNDS_MAX) * _ADDITIONS_PER_ROUND):
        before = pair.link_bytes
        await asyncio.sleep(_ADDITION_S)
        idle.append(pair.link_bytes - before)
        before = pair.link_bytes
        stream = await pair.hold(f"extra{number}", [f"extra/{number}/*/made"])
        await asyncio.sleep(_ADDITION_S)
        added.append(pair.link_bytes - before)
        await pair.prove(stream, f"extra/{number}/any/made")
    progress(f"{kind}: one more subscription took {median(added):,.0f} bytes")
    return [
        median_of(f"{kind}: link bytes for one more, gross", added, "B", ("<", 1000)),
        Figure(f"{kind}: the most for one more", max(added), "B"),
        Figure(f"{kind}: link bytes in {_ADDITION_S:g} s of rest", mean(idle), "B", None, (*idle,)),
    ]


async def _compare(
    name: str, workloads: list[tuple[meshmq.Client, Stream]], topics: list[str], options: Options
) -> list[Figure]:
    few: list[float] = []
    many: list[float] = []
    for _ in range(min(options.rounds, _ROUNDS_MAX)):
        for (publisher, stream), rates in zip(workloads, (few, many), strict=True):
            workload = traffic.Workload(publisher, stream, window=_WINDOW, topics=topics)
            rates.append(await workload.run(seconds=options.round_seconds / 10))
    progress(f"{name}: {median(few):,.0f} a second with few, {median(many):,.0f} with many")
    return [
        median_of(f"{name}: with {_FEW}", few, "msg/s"),
        median_of(f"{name}: with {options.subscriptions:,}", many, "msg/s"),
        Figure(f"{name}: ratio", median(many) / median(few), "x", (">=", 0.5)),
    ]
