"""Loads of few messages, each of which goes to very many sessions or queues."""

import asyncio
import time
from functools import partial
from statistics import median

import meshmq
from benchmarks import site
from benchmarks.overload import clients
from benchmarks.overload.clients import WAIT_S_MAX, Mqtt, each_of
from benchmarks.overload.measurement import Trial
from benchmarks.results import BenchmarkFailed, Figure
from meshmq_node.protocols.mqtt.packets import Kind
from meshmq_node.tools.local import LocalSite, wait_for

_BODY = bytes(100)
_RESTARTS = 3


async def absent_sessions(trial: Trial) -> None:
    async def leave(number: int) -> None:
        (await _subscribed(trial, 1, number)).close()

    async def publish(number: int) -> None:
        client = await Mqtt.connect(trial.node_for(number), f"publisher{number}")
        client.send(clients.publish("news", _BODY, 1))
        await client.until(Kind.PUBACK, 1)
        client.close()

    async with trial.watched():
        await each_of(trial.sized(5000), leave)
        await each_of(200, publish)
    client = await Mqtt.connect(trial.nodes[0], "device0", lasting=True)
    await client.until(Kind.PUBLISH, 200)
    client.close()


async def broadcast(trial: Trial, qos: int) -> None:
    """Every node has a publisher, so that their broadcasts meet in the log."""
    async with trial.watched():
        devices = await each_of(trial.sized(10_000), partial(_subscribed, trial, qos))
        publishers = [await Mqtt.connect(node, node.name) for node in trial.nodes]
        for publisher in publishers:
            for number in range(1, 6):
                publisher.send(clients.publish("news", bytes(100 + number), qos, number))
                await asyncio.sleep(0.01)
        for device in devices:
            await device.until(Kind.PUBLISH, 5 * len(publishers))
        for client in (*devices, *publishers):
            client.close()
        await wait_for(partial(_has_no_client, trial), "the sessions to close", WAIT_S_MAX)


async def _subscribed(trial: Trial, qos: int, number: int) -> Mqtt:
    """Connect a subscriber. All use the same follower, which is the hardest case for that node."""
    client = await Mqtt.connect(trial.nodes[-1], f"device{number}", lasting=True)
    await client.subscribe(["news"], qos)
    return client


async def _has_no_client(trial: Trial) -> bool:
    return not (await site.ask(trial.nodes[0], "GET", "tenants/default"))["mqtt"]["connected"]


async def alternating(trial: Trial, queues: int, messages: int, is_imported: bool = False) -> None:
    """One more queue takes every other message, so consecutive messages never share a route."""
    origin = trial.site
    if is_imported:
        origin = trial.mesh.add_site("far", 1, link_to=trial.site)
        await trial.mesh.start()
    async with trial.watched():
        await _put_queues(trial.site, trial.sized(queues), subscriptions=["a/>"])
        while await site.put_queue(trial.site, "one", ["a/1"]):
            pass
        async with meshmq.connect(origin.nodes[-1].url, timeout=WAIT_S_MAX) as client:
            topics = (f"a/{1 + number % 2}" for number in range(messages))
            await asyncio.gather(*(client.publish(topic, _BODY) for topic in topics))
        await wait_for(partial(_holds, trial, messages), "every message", WAIT_S_MAX)


async def _holds(trial: Trial, depth: int) -> bool:
    return bool((await site.ask(trial.nodes[0], "GET", "queues/q0"))["depth"] == depth)


async def _put_queues(nodes: LocalSite, count: int, **settings: object) -> None:
    await each_of(count, lambda at: site.ask(nodes.nodes[0], "PUT", f"queues/q{at}", settings))


async def restart(trial: Trial) -> None:
    """Time a follower's restart after each third of the traffic. The size scales the traffic."""
    node, times = trial.nodes[-1], []
    limits = {"overflow": "drop-oldest", "max_messages": 10}
    await _put_queues(trial.site, min(1000, trial.sized(10_000)), subscriptions=["a"], **limits)
    async with meshmq.connect(trial.nodes[0].url) as client:
        for _ in range(_RESTARTS):
            async with trial.watched():
                for _ in range(trial.sized(3000 // _RESTARTS)):
                    await client.publish("a", _BODY)
            await node.kill()
            started_at = time.monotonic()
            await node.start()
            times.append(time.monotonic() - started_at)
    if not await _holds(trial, min(10, trial.sized(1000) * _RESTARTS)):
        raise BenchmarkFailed("A queue lacks messages after the restart.")
    trial.figures.append(Figure("restart", median(times), "s", samples=tuple(times)))
