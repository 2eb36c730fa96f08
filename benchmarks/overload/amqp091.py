"""Loads that only AMQP 0-9-1 can bring: channels, unfinished messages, declarations, bindings."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from pamqp.base import Frame
from pamqp.commands import Basic, Channel, Confirm, Exchange, Queue
from pamqp.common import FieldTable

from benchmarks import site
from benchmarks.overload.amqp091_client import (
    PIECE_BYTES,
    Amqp091,
    Refused,
    announce,
    pieces,
    publish,
)
from benchmarks.overload.clients import WAIT_S_MAX, each_of
from benchmarks.overload.measurement import LoadRun
from benchmarks.results import BenchmarkFailed, Figure
from meshmq_node.tools.local import LocalNode, wait_for

_BODY = bytes(100)
_LARGE_BYTES = 9_900_000
_CONFIRM, _DELIVERY = Basic.Ack.index, Basic.Deliver.index
_DECLARE = Queue.Declare(queue=site.QUEUE, durable=True)


async def _publisher(node: LocalNode) -> Amqp091:
    """Connect a client that has confirms, and declare the queue."""
    client = await Amqp091.connect(node)
    await client.call(_DECLARE, Confirm.Select())
    return client


async def channels(run: LoadRun) -> None:
    """Each connection opens as many channels as it may, and publishes a message on each."""

    async def fill(_: int) -> Amqp091:
        client = await _publisher(run.nodes[-1])
        for channel in range(2, client.channel_max + 1):
            client.send(Channel.Open(), channel)
            client.send(Confirm.Select(), channel)
            client.writer.write(publish("", site.QUEUE, _BODY, channel))
        with contextlib.suppress(Refused):  # The node runs out of room for channels.
            await client.until(_CONFIRM, client.channel_max - 1)
        return client

    async with run.measuring():
        connections = await each_of(run.sized(50), fill)
        for client in connections:
            client.close()
    if not (used := sum(client.counts[_CONFIRM] for client in connections)):
        raise BenchmarkFailed("No channel carried its message.")
    run.figures.append(Figure("channels used", used))


async def unfinished(run: LoadRun) -> None:
    """Each connection sends most of a large message on ten channels, in turn, and finishes none.

    The node may refuse them, or stop reading. Once they have gone it must have room again.
    """
    node, numbers = run.nodes[-1], range(1, 11)
    piece_of_each = b"".join(pieces(bytes(PIECE_BYTES), channel) for channel in numbers)

    async def begin(_: int) -> Amqp091:
        client = await _publisher(node)
        for channel in numbers[1:]:
            await client.call(Channel.Open(), channel=channel)
        return client

    async def send(client: Amqp091) -> None:
        with contextlib.suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(run.seconds / 2):
                for channel in numbers:
                    client.writer.write(announce("", site.QUEUE, _LARGE_BYTES, channel))
                for _ in range(_LARGE_BYTES // PIECE_BYTES - 1):
                    client.writer.write(piece_of_each)
                    await client.writer.drain()

    async with run.measuring():
        connections = await each_of(run.sized(150), begin)
        await asyncio.gather(*map(send, connections))
        for client in connections:
            client.close()
        client = await _publisher(node)
        client.writer.write(publish("", site.QUEUE, bytes(_LARGE_BYTES)))
        await client.until(_CONFIRM, 1)
        client.close()
    await site.expect_depth(run.site, 1)


async def stalled(run: LoadRun) -> None:
    """Consumers with no prefetch limit stop reading, and one other must still get every message."""
    messages, message = 1000, publish("amq.fanout", "", bytes(10_000))

    async def consume(number: int) -> Amqp091:
        client, queue = await Amqp091.connect(run.nodes[-1]), f"q{number}"
        await client.call(
            Queue.Declare(queue=queue, durable=True),
            Queue.Bind(queue=queue, exchange="amq.fanout"),
            Basic.Consume(queue=queue, no_ack=number % 2 == 0),
        )
        return client

    async with run.measuring():
        healthy, *stalled_clients = await each_of(run.sized(200) + 1, consume)
        for client in stalled_clients:
            client.stop_reading()
        publisher = await _publisher(run.nodes[-1])
        for number in range(1, messages + 1):
            publisher.writer.write(message)
            await healthy.until(_DELIVERY, number - 100)
        await healthy.until(_DELIVERY, messages)
    for client in (*stalled_clients, healthy, publisher):
        client.close()


async def unacknowledged(run: LoadRun) -> None:
    """Consumers take a queue's messages, acknowledge none, and vanish at once. All must return."""
    consumers, prefetch = run.sized(200), 1000

    async def hold(number: int) -> Amqp091:
        client = await Amqp091.connect(run.node_for(number))
        await client.call(Basic.Qos(prefetch_count=prefetch), Basic.Consume(queue=site.QUEUE))
        await client.until(_DELIVERY, prefetch)
        return client

    async with run.measuring():
        client = await _publisher(run.nodes[0])
        client.writer.write(publish("", site.QUEUE, _BODY) * consumers * prefetch)
        await client.until(_CONFIRM, consumers * prefetch)
        for holder in await each_of(consumers, hold):
            holder.close()
        await client.call(Basic.Consume(queue=site.QUEUE, no_ack=True))
        await client.until(_DELIVERY, consumers * prefetch)
        client.close()


async def declarations(run: LoadRun) -> None:
    """Each connection makes 50 exchanges, each with a queue and a consumer, and then vanishes."""

    async def declare(number: int) -> Amqp091:
        client = await Amqp091.connect(run.node_for(number))
        methods: list[Frame] = []
        for name in (f"worker{number}-{at}" for at in range(50)):
            methods += (
                Exchange.Declare(exchange=name, exchange_type="topic", auto_delete=True),
                Queue.Declare(queue=name, exclusive=True),
                Queue.Bind(queue=name, exchange=name, routing_key="task.#"),
                Basic.Consume(queue=name),
            )
        await client.call(*methods)
        return client

    async def have_gone() -> bool:
        listed = [await site.ask(run.nodes[0], "GET", kind) for kind in ("queues", "exchanges")]
        return "worker" not in str(listed)

    async with run.measuring():
        started_at = time.monotonic()
        connections = await each_of(run.sized(100), declare)
        run.figures.append(Figure("declaring", time.monotonic() - started_at, "s"))
        for client in connections:
            client.close()
        await wait_for(have_gone, "the queues and exchanges to go", WAIT_S_MAX)


async def topic_bindings(run: LoadRun) -> None:
    """The keys are long and repeat a word, which is the hardest case for `#` inside a pattern."""
    await _route(
        run,
        "topic",
        lambda number: (f"#.hall.#.hall.#.line{number}.#.alarm", {}),
        lambda number: (f"{'hall.' * 20}line{number}.press.alarm", {}),
    )


async def headers_bindings(run: LoadRun) -> None:
    """All the bindings share a header's value, so that it tells none of them apart."""

    def headers(number: int) -> FieldTable:
        return {"kind": "order", "region": number % 100, "store": number // 100}

    await _route(
        run,
        "headers",
        lambda number: ("", {"x-match": "all"} | headers(number)),
        lambda number: ("", headers(number)),
    )


_Address = Callable[[int], tuple[str, FieldTable]]  # A key, with arguments or headers.


async def _route(run: LoadRun, kind: str, binding: _Address, message: _Address) -> None:
    """Make many bindings, and publish messages that each match the one of the same number."""
    per_connection, messages = 100, run.sized(1000) * 2
    connections = run.sized(99)  # This leaves room for `change` under the limit of 10,000.
    count = connections * per_connection

    async def bind(number: int) -> None:
        client = await _publisher(run.node_for(number))
        await client.call(Exchange.Declare(exchange="events", exchange_type=kind))
        addresses = map(binding, range(number * per_connection, (number + 1) * per_connection))
        await client.call(
            *(Queue.Bind(0, site.QUEUE, "events", key, False, table) for key, table in addresses)
        )
        client.close()

    async def send(number: int) -> None:
        client = await _publisher(run.nodes[number])
        # Every other message is past the last binding, and must match none.
        for at in range(messages):
            key, headers = message(at * 7919 % count + at % 2 * count)
            client.writer.write(publish("events", key, _BODY, headers=headers))
        await client.until(_CONFIRM, messages)
        client.close()

    async def change(number: int) -> None:
        """A change voids what the nodes had worked out, and a message makes them do it again."""
        client, spare = await _publisher(run.node_for(number)), 2 * count + number
        (key, table), (missed, headers) = binding(spare), message(count)
        for _ in range(5):
            await client.call(Queue.Bind(0, site.QUEUE, "events", key, False, table))
            client.writer.write(publish("events", missed, _BODY, headers=headers))
            await client.call(Queue.Unbind(0, site.QUEUE, "events", key, table))
        client.close()

    async with run.measuring():
        await each_of(connections, bind)
        started_at = time.monotonic()
        await each_of(len(run.nodes), send)
        run.figures.append(Figure("routing", time.monotonic() - started_at, "s"))
        await each_of(run.sized(20), change)
    await site.expect_depth(run.site, len(run.nodes) * messages // 2)
