"""Loads in which many connections publish as fast as the node will read."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial

from pamqp.commands import Basic, Confirm

import meshmq
from benchmarks import amqp, site
from benchmarks.overload import amqp091_client, clients
from benchmarks.overload.amqp091_client import Amqp091
from benchmarks.overload.clients import WAIT_S_MAX, Mqtt, each_of
from benchmarks.overload.measurement import LoadRun
from benchmarks.results import BenchmarkFailed, Figure
from meshmq_node.protocols.amqp import frames, sections
from meshmq_node.protocols.amqp import performatives as performative
from meshmq_node.protocols.mqtt.packets import Kind
from meshmq_node.tools.local import LocalNode

_BODY = bytes(100)
_BURST = 500
_DIRECT_TOPIC = "direct/data"
_AMQP_PIECE_BYTES = 60_000


class FloodCounts:
    def __init__(self) -> None:
        self.accepted = 0
        self.expects_answers = True  # If not, only the queue shows what was carried.
        self.connected = 0
        self.started = asyncio.Event()

    async def start(self) -> None:
        self.connected += 1
        await self.started.wait()


# A sender publishes the list of bodies the given number of times, and then waits for the answers.
Sender = Callable[[LocalNode, FloodCounts, list[bytes], int], Awaitable[None]]


async def mqtt(
    node: LocalNode,
    counts: FloodCounts,
    bodies: list[bytes],
    bursts: int,
    qos: int = 1,
    is_websocket: bool = False,
) -> None:
    client = await Mqtt.connect(node, "", is_websocket=is_websocket)
    answer = Kind.PUBCOMP if qos == 2 else Kind.PUBACK
    topic = site.TOPIC if qos else _DIRECT_TOPIC
    burst = b"".join(clients.publish(topic, body, qos, at) for at, body in enumerate(bodies, 1))
    try:
        await counts.start()
        for count in range(1, bursts + 1):
            client.send(burst)
            await client.writer.drain()
            await asyncio.sleep(0)
            client.check()
            # At QoS 2, a packet id cannot be reused until its exchange is complete.
            if qos == 2 or (qos and count == bursts):
                await client.until(answer, count * len(bodies))
    finally:
        counts.accepted += client.counts[answer]
        client.close()


async def native(node: LocalNode, counts: FloodCounts, bodies: list[bytes], bursts: int) -> None:
    async with meshmq.connect(node.url, timeout=WAIT_S_MAX) as client:
        await counts.start()
        for _ in range(bursts):
            await asyncio.gather(*(client.publish(site.TOPIC, body) for body in bodies))
            counts.accepted += len(bodies)


async def over_amqp(node: LocalNode, counts: FloodCounts, bodies: list[bytes], bursts: int) -> None:
    target = performative.Target(f"topic://{site.TOPIC}")
    attach = performative.Attach("out", 0, False, target=target, initial_delivery_count=0)
    async with amqp.attached(node, attach) as link:
        await link.expect(performative.Flow)
        message, answered = sections.encode(sections.DATA, bodies[0]), 0
        for end in range(len(bodies), (bursts + 1) * len(bodies), len(bodies)):
            burst = b"".join(_transfers(at, message) for at in range(end - len(bodies), end))
            if not answered:
                await counts.start()
            link.write(burst)
            while answered < end:
                count = sum(map(amqp.count_accepted, await link.read()))
                answered, counts.accepted = answered + count, counts.accepted + count


def _transfers(number: int, message: bytes) -> bytes:
    framed: list[bytes] = []
    for start in range(0, len(message), _AMQP_PIECE_BYTES):
        piece = message[start : start + _AMQP_PIECE_BYTES]
        has_more = start + len(piece) < len(message)
        framed += frames.transfer_head(0, 0, number, False, has_more, len(piece)), piece
    return b"".join(framed)


async def over_amqp091(
    node: LocalNode, counts: FloodCounts, bodies: list[bytes], bursts: int, confirms: bool = True
) -> None:
    """Wait for no confirm before the end, so that only the socket sets the pace."""
    client = await Amqp091.connect(node)
    key = site.TOPIC.replace("/", ".")
    burst = b"".join(amqp091_client.publish("amq.topic", key, body) for body in bodies)
    try:
        counts.expects_answers = confirms
        if confirms:
            await client.call(Confirm.Select())
        await counts.start()
        for _ in range(bursts):
            client.writer.write(burst)
            await client.writer.drain()
            await asyncio.sleep(0)
            client.check()
        await client.until(Basic.Ack.index, confirms * bursts * len(bodies))
    finally:
        counts.accepted += client.counts[Basic.Ack.index]
        client.close()


async def rest(node: LocalNode, counts: FloodCounts, bodies: list[bytes], bursts: int) -> None:
    """Pipeline each burst. A refusal as `overloaded` is correct behaviour, and not a failure."""
    head = f"POST /TOPIC/{site.TOPIC} HTTP/1.1\r\nHost: {node.host}\r\nContent-Length: %d\r\n\r\n"
    burst = b"".join(head.encode() % len(body) + body for body in bodies)
    reader, writer = await clients.dial(node, node.http_port)
    with contextlib.closing(writer):
        await counts.start()
        for _ in range(bursts):
            writer.write(burst)
            for _ in bodies:
                answer = await reader.readuntil(b"}\n")
                if answer.startswith(b"HTTP/1.1 200"):
                    counts.accepted += 1
                elif b'"overloaded"' not in answer:
                    raise BenchmarkFailed(f"The node answered {answer!r}.")


async def flood(run: LoadRun, sender: Sender, connections: int, is_linked: bool = False) -> None:
    """Flood the site for a time, and then disconnect, even if the nodes have input still unread."""
    listeners = run.nodes
    if is_linked:
        listeners = run.mesh.add_site("far", 1, link_to=run.site).nodes
        await run.mesh.start()
        await site.put_queue(run.mesh.sites[-1])
    await site.put_queue(run.site)
    subscribers = [await Mqtt.connect(node, "") for node in listeners]
    for subscriber in subscribers:
        await subscriber.subscribe([_DIRECT_TOPIC], 0)
    async with run.measuring():
        send = partial(_send, run, sender, connections, [_BODY] * _BURST)
        counts = await send(bursts=10**6, seconds=run.seconds)
        stored = await _expect_stored(run, counts.accepted)
    carried = counts.accepted if counts.expects_answers else stored
    carried += sum(each.counts[Kind.PUBLISH] for each in subscribers)
    for subscriber in subscribers:
        subscriber.close()
    if not carried:
        raise BenchmarkFailed("No message of the flood was carried.")


async def large(run: LoadRun, sender: Sender) -> None:
    """Send many large messages to one node, which must accept them all."""
    await site.put_queue(run.site)
    async with run.measuring():
        started_at = time.monotonic()
        counts = await _send(run, sender, 150, [bytes(9_900_000)], 1, None, run.nodes[-1])
        run.figures.append(Figure("until all are stored", time.monotonic() - started_at, "s"))
    await _expect_stored(run, run.sized(150))
    if counts.accepted != run.sized(150):
        raise BenchmarkFailed(f"Only {counts.accepted} large messages were accepted.")


async def _send(
    run: LoadRun,
    sender: Sender,
    connections: int,
    bodies: list[bytes],
    bursts: int,
    seconds: float | None,
    node: LocalNode | None = None,
) -> FloodCounts:
    counts, tasks = FloodCounts(), []

    async def connect(number: int) -> None:
        sending = sender(node or run.node_for(number), counts, bodies, bursts)
        tasks.append(task := asyncio.ensure_future(sending))
        while counts.connected <= number and not any(each.done() for each in (task, *tasks[-200:])):
            await asyncio.sleep(0.05)

    try:
        await each_of(run.sized(connections), connect)
        counts.started.set()
        done, _ = await asyncio.wait(tasks, timeout=seconds or WAIT_S_MAX)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return counts


async def _expect_stored(run: LoadRun, accepted: int) -> int:
    if (depth := (await site.ask(run.nodes[0], "GET", f"queues/{site.QUEUE}"))["depth"]) < accepted:
        raise BenchmarkFailed(f"{accepted:,} messages were accepted, and {depth:,} are stored.")
    return int(depth)
