"""Measures a standby 80 ms away: joining, what each mode costs, and both kinds of promotion.

Only the traffic between the regions is delayed. Clients are near every node.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from functools import partial

import meshmq
from benchmarks import brokers, delayline, eventload, failover, site, subprocesses, traffic
from benchmarks.eventload import LoadSpec, Result
from benchmarks.regions import ROUND_TRIP_S
from benchmarks.results import (
    BenchmarkFailed,
    Figure,
    Options,
    median_of,
    progress,
    run_alternating,
    share_of,
)
from meshmq_node.tools.drill.load import RATE, Load, SiteClients
from meshmq_node.tools.local import LocalNode, LocalSite, wait_for
from meshmq_node.tools.local.process import url_of

_STANDBY_HOST = "127.0.0.2"
_STANDBY_NODES_MAX = 3
_EVENTS = LoadSpec(persistent=True, window=traffic.WIDE_WINDOW)
_ALONE = "no standby"
_SHARES_MIN = {"sync": 0.6, "async": 0.8}
_PLANNED_MS_MAX = 2000
_FORCED_MS_MAX = 5000
_PROMOTIONS_MAX = 3
_CATCH_UP_S_MAX = 600
_BACKLOG = "backlog"  # A queue.
_STEADY_TOPIC = "steady"


class _Regions:
    """A site whose primary nodes are running, and whose standby is not yet started."""

    def __init__(self, nodes: LocalSite, standby: list[LocalNode]) -> None:
        self.site = nodes
        self.primary = [node for node in nodes.nodes if node not in standby]
        self.standby = standby

    async def start_standby(self) -> None:
        for node in self.standby:
            await node.start(wait=False)
        for node in self.standby:
            await node.ready(_CATCH_UP_S_MAX)

    async def is_following(self) -> bool:
        views = [await site.ask(node, "GET", "standby") for node in self.site.nodes]
        return all(each["state"] == "following" for each in views)

    async def has_no_lag(self) -> bool:
        return bool((await site.ask(self.primary[0], "GET", "standby"))["lag_entries"] == 0)

    def steady_load(self) -> Load:
        """Return one publisher and one consumer, which list both regions."""
        urls = [url_of(self.primary + self.standby)]
        return Load([SiteClients(self.site.name, site.QUEUE, _STEADY_TOPIC, urls, urls)])


async def run(options: Options) -> list[Figure]:
    if options.standby_nodes > _STANDBY_NODES_MAX:
        raise BenchmarkFailed(f"A standby has at most {_STANDBY_NODES_MAX} nodes.")
    figures = await _rates(options)
    planned, forced = [], []
    for number in range(min(options.failovers, _PROMOTIONS_MAX)):
        async with _two_regions(options) as regions:
            if number == 0:
                figures += await _join_backlog(regions, options.backlog)
            else:
                await regions.start_standby()
            planned += [await _promote_as_planned(regions) for _ in ("there", "back")]
            forced.append(await _promote_by_force(regions))
        progress(
            f"planned promotions paused {planned[-2]:,.0f} and {planned[-1]:,.0f} ms, "
            f"and a forced one took {forced[-1]:,.0f} ms"
        )
    return [
        *figures,
        median_of("planned promotion: publish pause", planned, "ms", ("<", _PLANNED_MS_MAX)),
        median_of("forced promotion: first receipt", forced, "ms", ("<", _FORCED_MS_MAX)),
    ]


@contextlib.asynccontextmanager
async def _two_regions(options: Options, *, has_standby: bool = True) -> AsyncIterator[_Regions]:
    async with site.empty_mesh() as mesh:
        nodes = mesh.add_site("bench", options.site_nodes)
        count = options.standby_nodes if has_standby else 0
        regions = _Regions(nodes, nodes.add_standby(count, host=_STANDBY_HOST))
        async with delayline.between_hosts(mesh, ROUND_TRIP_S):
            await asyncio.gather(*(node.start() for node in regions.primary))
            await site.put_queue(nodes, subscriptions=[_STEADY_TOPIC])
            yield regions


async def _rates(options: Options) -> list[Figure]:
    """The site with no standby has the same relays between its nodes, which delay nothing."""
    async with _two_regions(options, has_standby=False) as alone, _two_regions(options) as regions:
        await regions.start_standby()
        await _expect_distance(regions)
        rounds = {_ALONE: partial(_run_events, alone, None)}
        rounds |= {mode: partial(_run_events, regions, mode) for mode in _SHARES_MIN}
        results = await run_alternating(rounds, options, "{0[msgs_per_s]:,.0f} a second".format)
    rates = {
        name: median_of(name, [each["msgs_per_s"] for each in samples], "msg/s")
        for name, samples in results.items()
    }
    catching_up = [each["catch_up_ms"] for each in results["async"]]
    return [
        Figure("window", _EVENTS.window, "messages"),
        *rates.values(),
        *(
            share_of(f"{mode}: share of the rate", rates[mode], rates[_ALONE], least)
            for mode, least in _SHARES_MIN.items()
        ),
        median_of("async: catching up after a round", catching_up, "ms"),
    ]


async def _expect_distance(regions: _Regions) -> None:
    await wait_for(regions.is_following, "the standby to follow")
    async with meshmq.connect((await regions.site.leader()).url) as client:
        started_at = time.monotonic()
        await client.publish(_STEADY_TOPIC, traffic.body(0), mandatory=True)
        seconds = time.monotonic() - started_at
        async with client.consume(site.QUEUE) as consumer:
            await (await traffic.expect_next(consumer, 0)).ack()
    if seconds < ROUND_TRIP_S:
        raise BenchmarkFailed(f"A receipt came in {seconds * 1000:.0f} ms, from no other region.")


async def _run_events(regions: _Regions, mode: str | None, seconds: int) -> Result:
    """Subscribers are on the leader, and publishers on another primary node."""
    leader = await regions.site.leader()
    follower = next((node for node in regions.primary if node is not leader), leader)
    if mode:
        await site.ask(leader, "POST", "standby/mode", {"mode": mode})
    result = await eventload.run(_EVENTS, follower.mqtt_port, leader.mqtt_port, seconds)
    ended_at = time.monotonic()
    if mode:  # A standby that is still catching up would slow the next round.
        await wait_for(regions.has_no_lag, "the standby to catch up", _CATCH_UP_S_MAX)
    return result | {"catch_up_ms": (time.monotonic() - ended_at) * 1000}


async def _join_backlog(regions: _Regions, backlog: int) -> list[Figure]:
    await site.put_queue(regions.site, _BACKLOG)
    await traffic.fill(url_of(regions.primary), range(backlog))
    async with regions.steady_load() as load:
        started_at = time.monotonic()
        await regions.start_standby()
        seconds = time.monotonic() - started_at
        pause_ms = await _longest_pause_ms(regions, load)
        await failover.verify(regions.site, load)
    progress(f"the standby joined in {seconds:,.1f} s")
    for node in regions.standby:
        if (depth := (await site.ask(node, "GET", f"queues/{_BACKLOG}"))["depth"]) != backlog:
            raise BenchmarkFailed(f"{node.name} has {depth:,} messages queued, not {backlog:,}.")
    return [
        Figure(f"joining {backlog:,} messages, at {RATE:,} more a second", seconds, "s"),
        Figure("joining: publish pause", pause_ms, "ms"),
    ]


async def _promote_as_planned(regions: _Regions) -> float:
    """Return the publisher's longest pause."""
    await wait_for(regions.is_following, "the standby to follow")
    async with regions.steady_load() as load:
        await brokers.settle()
        load.pause_timer.take_pauses()
        await _promote(regions.standby[0])
        regions.primary, regions.standby = regions.standby, regions.primary
        pause_ms = await _longest_pause_ms(regions, load)
        await failover.verify(regions.site, load)
    return pause_ms


async def _promote_by_force(regions: _Regions) -> float:
    """Return the time from starting the command until a running publisher has a receipt."""
    await wait_for(regions.is_following, "the standby to follow")
    async with regions.steady_load() as load:
        await brokers.settle()
        await asyncio.gather(*(node.kill() for node in regions.primary))
        regions.site.nodes = regions.standby
        await asyncio.sleep(ROUND_TRIP_S * 2)  # Receipts that were on their way must not count.
        accepted, started_at = load.ledger.counts().accepted, time.monotonic()

        async def first_receipt_ms() -> float | None:
            has_come = load.ledger.counts().accepted > accepted
            return (time.monotonic() - started_at) * 1000 if has_come else None

        taken_ms, _ = await asyncio.gather(
            wait_for(first_receipt_ms, "a message to be accepted"),
            _promote(regions.standby[0], "--force", "--yes"),
        )
        await failover.verify(regions.site, load)
    return taken_ms


async def _promote(node: LocalNode, *flags: str) -> None:
    await subprocesses.output_of(
        *node.command, "standby", "promote", "--url", node.http_url, *flags
    )


async def _longest_pause_ms(regions: _Regions, load: Load) -> float:
    """Wait until the load flows again, and return the publisher's longest pause so far."""
    now = asyncio.get_running_loop().time()

    async def is_flowing() -> bool:
        load.check()
        return load.pause_timer.all_moved_since(now)

    await wait_for(is_flowing, "publishing and delivery to go on")
    return load.pause_timer.take_pauses().publish[regions.site.name] * 1000
