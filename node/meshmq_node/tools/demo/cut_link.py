"""Cuts a link under load and heals it, and checks that every message arrives."""

import asyncio
import contextlib
from dataclasses import dataclass

import meshmq
from meshmq_node.tools.demo import load, queues
from meshmq_node.tools.demo.load import DeliveryCounts, DeliveryTracker, Reader
from meshmq_node.tools.local import LocalSite, wait_for

_QUEUE = "shipments"
_TOPIC = "shipments/load"
_MESSAGES_PER_ROUTE = 5000


@dataclass(frozen=True, slots=True)
class Stage:
    link: str  # The link's state: "whole", "cut" or "healed".
    route: list[str]
    pause_seconds: float  # The longest time without a delivery at the far site.


@dataclass(frozen=True, slots=True)
class CutLinkResult:
    stages: list[Stage]
    accepted: int
    sites: dict[str, DeliveryCounts]
    detoured_id: str | None  # The id of a message that arrived while the link was cut.


async def run(home: LocalSite, relay: LocalSite, far: LocalSite) -> CutLinkResult:
    """Each of the three sites must be linked to the other two."""
    sites = home, relay, far
    for site in sites:
        await queues.create(site, _QUEUE, "shipments/>")
    trackers = {site.name: DeliveryTracker() for site in sites}
    async with contextlib.AsyncExitStack() as stack:
        *_, reader = [
            await load.start_reader(stack, site.nodes[0], _QUEUE, trackers[site.name])
            for site in sites
        ]
        publisher = await stack.enter_async_context(meshmq.connect(home.url))
        enough = asyncio.Event()
        publishing = asyncio.create_task(load.publish(publisher, _TOPIC, enough))
        stack.callback(publishing.cancel)

        stages = [await _stage("whole", home, [far.name], reader)]
        home.cut_link(far)
        stages.append(await _stage("cut", home, [relay.name, far.name], reader))
        detoured_id = reader.last.id if reader.last else None
        home.heal_link(far)
        stages.append(await _stage("healed", home, [far.name], reader))
        enough.set()
        accepted = await publishing
        site_counts = await load.final_counts(trackers, accepted)
    return CutLinkResult(stages, len(accepted), site_counts, detoured_id)


async def _stage(link: str, home: LocalSite, path: list[str], reader: Reader) -> Stage:
    """Wait until the home site takes this path, and messages flow along it."""
    reader.longest_pause_s = 0.0

    async def takes_path() -> bool:
        mesh = await home.nodes[0].probe("/api/v1/mesh") or {"sites": []}
        return any(site["path"] == path for site in mesh["sites"])

    await wait_for(takes_path, f"the route from {home.name} by {', '.join(path)}")
    await reader.reaches(reader.count + _MESSAGES_PER_ROUTE, f"messages while the link is {link}")
    return Stage(link, [home.name, *path], round(reader.longest_pause_s, 3))
