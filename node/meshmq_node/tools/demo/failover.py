"""Kills the active consumer's node under load, and checks that every message arrives."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import meshmq
from meshmq_node.tools.demo import load, queues
from meshmq_node.tools.demo.load import DeliveryCounts, DeliveryTracker
from meshmq_node.tools.local import LocalSite

_QUEUE = "orders"
_TOPIC = "orders/load"
_MESSAGES_PER_CONSUMER = 10_000


@dataclass(frozen=True, slots=True)
class FailoverResult:
    killed: str
    successor: str
    takeover_seconds: float  # From the kill to the first message for the consumer that stood by.
    accepted: int
    sites: dict[str, DeliveryCounts]


async def run(home: LocalSite, *far: LocalSite) -> FailoverResult:
    """The node that is killed also leads the site and serves the publisher: the hardest case."""
    for site in (home, *far):
        await queues.create(site, _QUEUE, "orders/>")
    victim = await home.leader()
    others = [node for node in home.nodes if node is not victim]
    trackers = {site.name: DeliveryTracker() for site in (home, *far)}
    async with contextlib.AsyncExitStack() as stack:
        active = await load.start_reader(stack, victim, _QUEUE, trackers[home.name])
        standby = await load.start_reader(stack, others[0], _QUEUE, trackers[home.name])
        for site in far:
            await load.start_reader(stack, site.nodes[0], _QUEUE, trackers[site.name])
        hosts = ",".join(node.url.removeprefix("meshmq://") for node in (victim, *others))
        publisher = await stack.enter_async_context(meshmq.connect(hosts))
        enough = asyncio.Event()
        publishing = asyncio.create_task(load.publish(publisher, _TOPIC, enough))
        stack.callback(publishing.cancel)

        await active.reaches(_MESSAGES_PER_CONSUMER, "the active consumer to be under load")
        killed_at = time.monotonic()
        await victim.kill()
        await standby.reaches(_MESSAGES_PER_CONSUMER, "the second consumer to take over")
        enough.set()
        accepted = await publishing
        site_counts = await load.final_counts(trackers, accepted)
    takeover_seconds = round(standby.first_at - killed_at, 3)
    return FailoverResult(victim.name, others[0].name, takeover_seconds, len(accepted), site_counts)
