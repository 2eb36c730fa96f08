"""Measures how long deliveries stop when their link breaks, in a triangle of sites."""

import asyncio
import random
import time
from collections.abc import Callable

import meshmq
from benchmarks import links, site, traffic
from benchmarks.results import BenchmarkFailed, Figure, Options, median_of, progress
from meshmq_node.tools.local import LocalSite, Relay, wait_for

_DIRECT_TOPIC = "bench/direct"
_FAULTS: dict[str, Callable[[Relay], None]] = {"reset": Relay.cut, "stalled": Relay.stall}
_FAULTS_MAX = 3
_INTERVAL_S = 0.005
_QUIET_S = 0.4, 0.65  # Random, so that the fault falls anywhere between two heartbeats.
_WATCH_S = 0.5
_GAP_MS_MAX = 2000


class _SteadyLoad:
    """Sends numbered messages at a steady pace, so that any gap is caused by the mesh."""

    def __init__(
        self, publisher: meshmq.Client, stream: meshmq.Consumer | meshmq.Subscription
    ) -> None:
        self.sent = 0
        self.reached = 0  # One more than the highest number delivered.
        self.longest_gap_s = 0.0
        self._publisher = publisher
        self._stream = stream
        self._is_persistent = isinstance(stream, meshmq.Consumer)
        self._tasks = asyncio.create_task(self._send()), asyncio.create_task(self._receive())

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def catch_up(self) -> None:
        """Wait until a message that is published after this call has been delivered."""
        wanted = self.sent

        async def has_arrived() -> bool:
            for task in self._tasks:
                if task.done():
                    task.result()
            return self.reached > wanted

        await wait_for(has_arrived, f"message {wanted:,} to be delivered")

    async def _send(self) -> None:
        topic = site.TOPIC if self._is_persistent else _DIRECT_TOPIC
        while True:
            body = traffic.body(self.sent)
            self.sent += 1
            await self._publisher.publish(topic, body, persistent=self._is_persistent)
            await asyncio.sleep(_INTERVAL_S)

    async def _receive(self) -> None:
        delivered_at = time.monotonic()
        while True:
            if self._is_persistent:
                message = await traffic.expect_next(self._stream, self.reached)
                await message.ack()
            else:
                message = await anext(self._stream)
            if (number := traffic.number_of(message)) >= self.reached:
                now, self.reached = time.monotonic(), number + 1
                self.longest_gap_s = max(self.longest_gap_s, now - delivered_at)
                delivered_at = now


async def run(options: Options) -> list[Figure]:
    async with site.empty_mesh() as mesh:
        near = mesh.add_site("near", options.site_nodes)
        aside = mesh.add_site("aside", options.site_nodes, link_to=near)
        far = mesh.add_site("far", options.site_nodes, link_to=[near, aside])
        links.set_round_trip(mesh, links.ROUND_TRIP_S)
        await mesh.start()
        if pending := await site.put_queue(far):
            raise BenchmarkFailed(f"The queue's subscription did not reach {pending[0]}.")
        async with (
            meshmq.connect(near.url) as publisher,
            meshmq.connect(far.url) as client,
            client.consume(site.QUEUE) as consumer,
            client.subscribe(_DIRECT_TOPIC) as subscription,
        ):
            loads = {
                "persistent": _SteadyLoad(publisher, consumer),
                "direct": _SteadyLoad(publisher, subscription),
            }
            try:
                return await _break_repeatedly(near, far, loads, options)
            finally:
                for load in loads.values():
                    load.stop()


async def _break_repeatedly(
    near: LocalSite, far: LocalSite, loads: dict[str, _SteadyLoad], options: Options
) -> list[Figure]:
    gaps: dict[str, list[float]] = {}
    for fault, inject in _FAULTS.items():
        for number in range(min(options.failovers, _FAULTS_MAX)):
            await _settle(near, far, loads)
            for relay in near.relays[far]:
                inject(relay)
            await _catch_up(loads)
            # The first fault is watched for longer, because a stalled link is closed well after
            # traffic has been routed around it.
            await asyncio.sleep(_WATCH_S if number else options.round_seconds)
            await _catch_up(loads)
            for kind, load in loads.items():
                gap_ms = load.longest_gap_s * 1000
                gaps.setdefault(f"link {fault}: {kind}", []).append(gap_ms)
                progress(f"link {fault}: {kind} deliveries stopped for {gap_ms:,.0f} ms")
            near.heal_link(far)
    # Check that what a healed link releases is not delivered a second time.
    await _settle(near, far, loads)
    figures = [median_of(f"{name} gap", each, "ms") for name, each in gaps.items()]
    longest_ms = max(map(max, gaps.values()))
    return [*figures, Figure("longest gap of all", longest_ms, "ms", ("<", _GAP_MS_MAX))]


async def _settle(near: LocalSite, far: LocalSite, loads: dict[str, _SteadyLoad]) -> None:
    """Wait until the messages take the link that is to be broken."""
    await links.wait_for_hops(near, far, 1)
    await asyncio.sleep(random.uniform(*_QUIET_S))
    await _catch_up(loads)
    for load in loads.values():
        load.longest_gap_s = 0.0


async def _catch_up(loads: dict[str, _SteadyLoad]) -> None:
    for load in loads.values():
        await load.catch_up()
