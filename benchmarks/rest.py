"""A REST load generator: many connections post sales orders, and ten queues are pulled meanwhile.

Each order has a topic of its own, and each queue takes one sales organisation by a wildcard. An
order's topic, body and queue follow from its publisher and number, so each delivery is checked for
loss, repetition, order, topic and content.
"""

import asyncio
import os
import time
from collections import deque
from typing import cast

import aiohttp
import msgspec

from benchmarks import site
from benchmarks.results import BenchmarkFailed
from benchmarks.subprocesses import WAIT_S_MAX
from meshmq_node.tools.local import LocalNode

CONNECTIONS = 100
QUEUES = 10

_BODY_BYTES = range(200, 1201)
_ACTIONS = "Created", "Updated", "Blocked", "Released"
_FILLER = "0123456789abcdef" * (_BODY_BYTES.stop // 16)
_BATCH_MESSAGES = 1000
_PULL_GAP_S = 0.2  # A pull takes two requests whatever its size, so consumers let a batch gather.
_SILENCE_S_MAX = 10.0
_READ_BYTES = 4096
# These are the headers that Python's `requests` sends with a JSON document.
_POST = (
    "POST /TOPIC/%s HTTP/1.1\r\nHost: %s\r\nUser-Agent: meshmq-benchmark/1\r\n"
    "Accept-Encoding: gzip, deflate\r\nAccept: */*\r\nConnection: keep-alive\r\n"
    "Content-Length: %d\r\nContent-Type: application/json\r\n\r\n%s"
)


class _Message(msgspec.Struct):
    topic: str
    body: str


class _Batch(msgspec.Struct):
    receipt: str
    messages: list[_Message]


class _Orders:
    """Makes the orders of one run, and checks their deliveries."""

    def __init__(self) -> None:
        self.run = f"rest{os.urandom(4).hex()}"
        self.delivered = 0
        # For each queue and publisher, the topics and bodies that are still due, oldest first.
        self._due = [[deque[tuple[str, str]]() for _ in range(CONNECTIONS)] for _ in range(QUEUES)]

    def queue_name(self, queue: int) -> str:
        return f"{self.run}-org{queue}"

    def subscription(self, queue: int) -> str:
        return f"{self.run}/Sales/SalesOrder/*/v1/org{queue}/>"

    def make(self, publisher: int, number: int) -> tuple[str, str]:
        mixed = hash((publisher, number)) >> 8
        queue, action, channel = mixed % QUEUES, _ACTIONS[mixed >> 8 & 3], 10 + (mixed >> 10 & 7)
        name = f"{publisher}-{number}"
        topic = f"{self.run}/Sales/SalesOrder/{action}/v1/org{queue}/{channel}/{name}"
        start, size = f'{{"order":"{name}","text":"', _BODY_BYTES[(mixed >> 16) % len(_BODY_BYTES)]
        order = topic, f'{start}{_FILLER[: size - len(start) - 2]}"}}'
        self._due[queue][publisher].append(order)
        return order

    def check(self, queue: int, messages: list[_Message]) -> None:
        for message in messages:
            due = self._due[queue][int(message.topic.rpartition("/")[2].partition("-")[0])]
            topic, body = due.popleft() if due else ("nothing", "")
            if message.topic != topic:
                raise BenchmarkFailed(f"Queue {queue} gave {message.topic} when {topic} was due.")
            if message.body != body:
                raise BenchmarkFailed(f"The body of {topic} was changed to {message.body!r}.")
        self.delivered += len(messages)

    def awaited(self, queue: int) -> int:
        return sum(map(len, self._due[queue]))


class _Publisher(asyncio.BufferedProtocol):
    """Posts one order at a time, as raw HTTP, since a library would use more CPU than the node."""

    _transport: asyncio.Transport

    def __init__(self, orders: _Orders, index: int, host: str, stop_at: float) -> None:
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._orders, self._index, self._host, self._stop_at = orders, index, host, stop_at
        self._count = 0
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._post()

    def _post(self) -> None:
        topic, body = self._orders.make(self._index, self._count)
        self._count += 1
        self._transport.write((_POST % (topic, self._host, len(body), body)).encode())

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._received += self._buffer[:nbytes]
        if not self._received.endswith(b"}\n"):  # Every answer's body is one line of JSON.
            return
        answer, self._received = self._received, b""
        if not answer.startswith(b"HTTP/1.1 200"):
            self._finish(f"A post was answered with {answer!r}.")
        elif time.monotonic() < self._stop_at:
            self._post()
        else:
            self._finish(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish("The node closed a publisher's connection.")

    def _finish(self, failure: str | None) -> None:
        if self.finished.done():
            return
        if failure is None:
            self.finished.set_result(None)
        else:
            self.finished.set_exception(BenchmarkFailed(failure))


async def rate(publish_on: LocalNode, consume_on: LocalNode, seconds: int) -> float:
    """Return the messages a second through ten queues, which exist only for this run.

    The time runs until the last message is acknowledged.
    """
    orders = _Orders()
    paths = [f"queues/{orders.queue_name(queue)}" for queue in range(QUEUES)]
    for queue, path in enumerate(paths):
        settings = {"subscriptions": [orders.subscription(queue)], "max_bytes": None}
        await site.ask(consume_on, "PUT", path, settings)
    started_at = time.monotonic()
    try:
        async with (
            asyncio.timeout(seconds + WAIT_S_MAX),
            aiohttp.ClientSession(consume_on.http_url) as session,
            asyncio.TaskGroup() as tasks,
        ):
            posting = [
                tasks.create_task(_publish(publish_on, orders, index, started_at + seconds))
                for index in range(CONNECTIONS)
            ]
            for queue in range(QUEUES):
                tasks.create_task(_consume(session, orders, queue, posting))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    elapsed_s = time.monotonic() - started_at
    for path in paths:
        if depth := (await site.ask(consume_on, "GET", path))["depth"]:
            raise BenchmarkFailed(f"{path} holds {depth:,} more messages than were posted to it.")
        await site.ask(consume_on, "DELETE", path)
    return orders.delivered / elapsed_s


async def _publish(node: LocalNode, orders: _Orders, index: int, stop_at: float) -> None:
    publisher = _Publisher(orders, index, f"{node.host}:{node.http_port}", stop_at)
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(lambda: publisher, node.host, node.http_port)
    try:
        await publisher.finished
    finally:
        transport.close()


async def _consume(
    session: aiohttp.ClientSession, orders: _Orders, queue: int, posting: list[asyncio.Task[None]]
) -> None:
    heard_at = time.monotonic()
    while not all(task.done() for task in posting) or orders.awaited(queue):
        messages = await _pull(session, orders.queue_name(queue))
        orders.check(queue, messages)
        if messages:
            heard_at = time.monotonic()
        elif time.monotonic() - heard_at > _SILENCE_S_MAX:
            raise BenchmarkFailed(f"Queue {queue} never gave {orders.awaited(queue):,} messages.")
        if len(messages) < _BATCH_MESSAGES:
            await asyncio.wait(posting, timeout=_PULL_GAP_S)


async def _pull(session: aiohttp.ClientSession, queue: str) -> list[_Message]:
    async with session.post(f"/PULL/{queue}?max={_BATCH_MESSAGES}&wait=50ms") as response:
        if response.status == 204:
            return []
        if response.status != 200:
            raise BenchmarkFailed(f"A pull was answered with {await response.text()}.")
        batch = msgspec.json.decode(await response.read(), type=_Batch)
    async with session.post(f"/ACK/{batch.receipt}") as response:
        if response.status != 200:
            raise BenchmarkFailed(f"An acknowledgement was answered with {await response.text()}.")
    return batch.messages
