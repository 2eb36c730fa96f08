"""Loads that make a node hold much state: unsent output, filters, retained and dead messages."""

import asyncio
import time
from statistics import median

import meshmq
from benchmarks import site, traffic
from benchmarks.overload import clients
from benchmarks.overload.clients import WAIT_S_MAX, Mqtt, each_of
from benchmarks.overload.measurement import LoadRun
from benchmarks.results import BenchmarkFailed, Figure
from meshmq_node.protocols.mqtt.packets import Kind
from meshmq_node.tools.local import wait_for

_FILTERS_EACH = 1000
_BURST = 1000


async def stalled(run: LoadRun, qos: int, messages: int, size: int) -> None:
    """All subscribers but one stop reading, and that one must still get every message."""
    node = run.nodes[-1]

    async def subscribe(number: int) -> Mqtt:
        client = await Mqtt.connect(node, f"subscriber{number}")
        await client.subscribe(["news"], qos)
        return client

    async with run.measuring():
        *stalled_clients, healthy = await each_of(run.sized(200) + 1, subscribe)
        for client in stalled_clients:
            client.stop_reading()
        publisher = await Mqtt.connect(node, "publisher")
        for number in range(1, messages + 1):
            publisher.send(clients.publish("news", bytes(size), qos, number))
            await healthy.until(Kind.PUBLISH, number - 100)
        await healthy.until(Kind.PUBLISH, messages)
    for client in (*stalled_clients, healthy, publisher):
        client.close()


async def filters(run: LoadRun, qos: int) -> None:
    async def subscribe(number: int) -> Mqtt:
        client = await Mqtt.connect(run.nodes[-1], f"client{number}")
        for start in range(0, _FILTERS_EACH, 100):
            lines = range(start, start + 100)
            await client.subscribe((f"plant/{number}-{at}/+/state/#" for at in lines), qos)
        return client

    async with run.measuring():
        before, started_at = site.memory_mb(run.site)[0], time.monotonic()
        subscribers = await each_of(run.sized(100), subscribe)
        run.figures.append(Figure("subscribing", time.monotonic() - started_at, "s"))
        run.figures.append(Figure("added", max(site.memory_mb(run.site)) - before, "MB"))
        publisher = await Mqtt.connect(run.nodes[0], "publisher")
        publisher.send(clients.publish("plant/0-7/press/state/oil", b"low", qos))
        await subscribers[0].until(Kind.PUBLISH, 1)
        for client in (*subscribers, publisher):
            client.close()

        async def have_ended() -> bool:
            tenant = await site.ask(run.nodes[-1], "GET", "tenants/default")
            return not tenant["mqtt"]["sessions"]

        await wait_for(have_ended, "the sessions to end", WAIT_S_MAX)


async def retained(run: LoadRun) -> None:
    """Time a subscription that matches one of many retained topics.

    The filter's wildcard comes before the level that singles that topic out.
    """
    count, times = run.sized(100_000), []
    topics = [*(f"devices/{number}/state" for number in range(count - 1)), "devices/last/alarm"]
    async with run.measuring():
        client = await Mqtt.connect(run.nodes[0], "client")
        for start in range(0, count, _BURST):
            some = enumerate(topics[start : start + _BURST], 1)
            client.send(b"".join(clients.publish(topic, b"on", 1, at, True) for at, topic in some))
            await client.until(Kind.PUBACK, min(start + _BURST, count))
        for number in range(1, 22):
            started_at = time.monotonic()
            await client.subscribe(["devices/+/alarm"], 0)
            await client.until(Kind.PUBLISH, number)
            times.append((time.monotonic() - started_at) * 1000)
        client.close()
    run.figures.append(Figure("subscribing", median(times), "ms", samples=tuple(times)))


async def dead_letters(run: LoadRun) -> None:
    count, node = run.sized(2_000_000), run.nodes[0]
    settings = {"subscriptions": [site.TOPIC], "ttl_ms": 1}
    await site.ask(node, "PUT", f"queues/{site.QUEUE}", settings)
    await traffic.fill(run.site.url, range(count))

    async def have_expired() -> bool:
        return not (await site.ask(node, "GET", f"queues/{site.QUEUE}"))["depth"]

    await wait_for(have_expired, "the messages to expire", WAIT_S_MAX)
    await site.put_queue(run.site)
    async with run.measuring(), meshmq.connect(node.url, timeout=WAIT_S_MAX) as client:
        started_at = time.monotonic()
        async with asyncio.timeout(WAIT_S_MAX):
            answer = await client.queue("#DEAD_MSG_QUEUE").send_back_all()
        run.figures.append(Figure("sending back", time.monotonic() - started_at, "s"))
    if answer["sent_back"] != count:
        raise BenchmarkFailed(f"{answer['sent_back']:,} of {count:,} dead letters went back.")
    await site.expect_depth(run.site, count)
