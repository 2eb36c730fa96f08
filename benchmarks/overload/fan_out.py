"""Loads of few messages, each of which goes to very many sessions or queues."""

import asyncio
import time
from functools import partial
from statistics import median

import meshmq
from benchmarks import site
from benchmarks.overload import clients
from benchmarks.overload.clients import WAIT_S_MAX, Mqtt, each_of
from benchmarks.overload.measurement import LoadRun
from benchmarks.results import BenchmarkFailed, Figure
from meshmq_node.protocols.mqtt.packets import Kind
from meshmq_node.tools.local import LocalSite, wait_for

_BODY = bytes(100)
_RESTARTS = 3


async def absent_sessions(run: LoadRun) -> None:
    async def leave(number: int) -> None:
        (await _subscribed(run, 1, number)).close()

    async def publish(number: int) -> None:
        client = await Mqtt.connect(run.node_for(number), f"publisher{number}")
        client.send(clients.publish("news", _BODY, 1))
        await client.until(Kind.PUBACK, 1)
        client.close()

    async with run.measuring():
        await each_of(run.sized(5000), leave)
        await each_of(200, publish)
    client = await Mqtt.connect(run.nodes[0], "device0", persistent=True)
    await client.until(Kind.PUBLISH, 200)
    client.close()


async def broadcast(run: LoadRun, qos: int) -> None:
    """Every node has a publisher, so that their broadcasts meet in the log."""
    async with run.measuring():
        devices = await each_of(run.sized(10_000), partial(_subscribed, run, qos))
        publishers = [await Mqtt.connect(node, node.name) for node in run.nodes]
        for publisher in publishers:
            for number in range(1, 6):
                publisher.send(clients.publish("news", bytes(100 + number), qos, number))
                await asyncio.sleep(0.01)
        for device in devices:
            await device.until(Kind.PUBLISH, 5 * len(publishers))
        for client in (*devices, *publishers):
            client.close()
        await wait_for(partial(_has_no_client, run), "the sessions to close", WAIT_S_MAX)


async def _subscribed(run: LoadRun, qos: int, number: int) -> Mqtt:
    """Connect a subscriber. All use the same follower, which is the hardest case for that node."""
    client = await Mqtt.connect(run.nodes[-1], f"device{number}", persistent=True)
    await client.subscribe(["news"], qos)
    return client


async def _has_no_client(run: LoadRun) -> bool:
    return not (await site.ask(run.nodes[0], "GET", "tenants/default"))["mqtt"]["connected"]


async def alternating(run: LoadRun, queues: int, messages: int, is_imported: bool = False) -> None:
    """One more queue takes every other message, so consecutive messages never share a route."""
    origin = run.site
    if is_imported:
        origin = run.mesh.add_site("far", 1, link_to=run.site)
        await run.mesh.start()
    async with run.measuring():
        await _put_queues(run.site, run.sized(queues), subscriptions=["a/>"])
        while await site.put_queue(run.site, "one", ["a/1"]):
            pass
        async with meshmq.connect(origin.nodes[-1].url, timeout=WAIT_S_MAX) as client:
            topics = (f"a/{1 + number % 2}" for number in range(messages))
            await asyncio.gather(*(client.publish(topic, _BODY) for topic in topics))
        await wait_for(partial(_holds, run, messages), "every message", WAIT_S_MAX)


async def _holds(run: LoadRun, depth: int) -> bool:
    return bool((await site.ask(run.nodes[0], "GET", "queues/q0"))["depth"] == depth)


async def _put_queues(nodes: LocalSite, count: int, **settings: object) -> None:
    await each_of(count, lambda at: site.ask(nodes.nodes[0], "PUT", f"queues/q{at}", settings))


async def restart(run: LoadRun) -> None:
    """Time a follower's restart after each third of the traffic. The size scales the traffic."""
    node, times = run.nodes[-1], []
    limits = {"overflow": "drop-oldest", "max_messages": 10}
    await _put_queues(run.site, min(1000, run.sized(10_000)), subscriptions=["a"], **limits)
    async with meshmq.connect(run.nodes[0].url) as client:
        for _ in range(_RESTARTS):
            async with run.measuring():
                for _ in range(run.sized(3000 // _RESTARTS)):
                    await client.publish("a", _BODY)
            await node.kill()
            started_at = time.monotonic()
            await node.start()
            times.append(time.monotonic() - started_at)
    if not await _holds(run, min(10, run.sized(1000) * _RESTARTS)):
        raise BenchmarkFailed("A queue lacks messages after the restart.")
    run.figures.append(Figure("restart", median(times), "s", samples=tuple(times)))
