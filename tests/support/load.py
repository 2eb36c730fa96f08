"""Numbered messages through an exclusive queue, and the checks on what became of them."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator
from typing import NamedTuple

import meshmq
from tests.support.admin import depth, put_queue
from tests.support.waiting import DEADLINE_S, eventually

PATIENT_S = 2 * DEADLINE_S  # A client's time-out, when no publish is meant to fail.


class Delivery(NamedTuple):
    number: int
    id: str
    redelivered: bool
    epoch: int


def numbered(number: int, size: int = 0) -> bytes:
    return (b"%d" % number).ljust(size)


async def publish_all(client, topic: str, count: int, *, size: int = 0) -> list[str]:
    """Publish the numbers from 0, and return their ids."""
    futures = [client.publish_nowait(topic, numbered(number, size)) for number in range(count)]
    return [receipt.id for receipt in await asyncio.gather(*futures)]


async def store_orders(site, count: int) -> None:
    """Make the queue `orders`, and return once every node holds each message in its own entry."""
    await put_queue(site, "orders", "orders/>")
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
        for number in range(count):
            await client.publish("orders/new", numbered(number, 200))
    for node in site.nodes:
        assert await depth(node, "orders") == count


async def take(stream, count: int) -> list[meshmq.Message]:
    async with asyncio.timeout(DEADLINE_S):
        return [await anext(stream) for _ in range(count)]


async def drain(url: str, queue: str) -> list[meshmq.Message]:
    """Acknowledge and return all that a queue holds, by reading up to a marker that this sends."""
    messages = []
    async with meshmq.connect(url, timeout=PATIENT_S) as client, client.consume(queue) as consumer:
        last = await client.publish(meshmq.queue_topic(queue))
        async with asyncio.timeout(DEADLINE_S):
            async for message in consumer:
                await message.ack()
                if message.id == last.id:
                    break
                messages.append(message)
    # If a busy machine breaks the connection, some messages come again, marked as redelivered.
    kept, seen = [], set()
    for message in messages:
        if not (message.redelivered and message.id in seen):
            kept.append(message)
            seen.add(message.id)
    return kept


class Load:
    """One publisher and any number of consumers. Call `check` after the publisher has stopped."""

    def __init__(self, topic: str, queue: str, *, size: int = 0, window: int = 50) -> None:
        self.accepted: dict[int, str] = {}
        self.refused: set[int] = set()
        self.unknown: set[int] = set()
        self.deliveries: list[Delivery] = []
        self._topic, self._queue, self._size, self._window = topic, queue, size, window
        self._next = 0

    @contextlib.asynccontextmanager
    async def publishing(
        self, url: str, timeout: float = PATIENT_S
    ) -> AsyncIterator[meshmq.Client]:
        """Keep a window of messages in flight until the block ends, then await their outcomes."""
        stopping = asyncio.Event()
        async with meshmq.connect(url, timeout=timeout) as client:
            task = asyncio.create_task(self._publish(client, stopping))
            try:
                yield client
                stopping.set()
                await task
            finally:
                task.cancel()

    @contextlib.asynccontextmanager
    async def consuming(self, url: str) -> AsyncIterator[meshmq.Consumer]:
        async with meshmq.connect(url) as client, client.consume(self._queue) as consumer:
            task = asyncio.create_task(self._consume(consumer))
            try:
                yield consumer
            finally:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task

    async def accepts_more(self) -> None:
        """Wait for receipts for messages that have not been published yet."""
        goal = len(self.accepted) + 3 * self._window
        await eventually(lambda: len(self.accepted) >= goal)

    async def delivers_more(self) -> None:
        """Wait for the delivery of a message that has not been published yet."""
        goal = self._next
        await eventually(lambda: self.deliveries and self.deliveries[-1].number >= goal)

    async def check(self, url: str, *, all_accepted: bool = True) -> None:
        """Drain the queue, once its consumers have left. Nothing is lost, repeated or reordered."""
        self.deliveries += map(_delivery, await drain(url, self._queue))
        assert self.accepted
        if all_accepted:
            assert not self.refused and not self.unknown
        first: dict[int, str] = {}
        # By epoch, since a replaced consumer may still be reading what it had been sent.
        for each in sorted(self.deliveries, key=lambda each: each.epoch):
            assert each.number not in self.refused, f"{each} had been refused"
            if each.number in first:
                assert each.id == first[each.number], f"{each} was stored twice"
                assert each.redelivered, f"{each} came again with no mark"
            first[each.number] = each.id
        wrong = [number for number, given in self.accepted.items() if first.get(number) != given]
        assert not wrong, f"{len(wrong)} were lost or changed their id, from number {wrong[0]}"
        numbers = list(first)
        late = [after for before, after in itertools.pairwise(numbers) if after < before]
        assert not late, f"{len(late)} came out of order, from number {late[0]}"

    async def _publish(self, client: meshmq.Client, stopping: asyncio.Event) -> None:
        waiting = deque()
        while waiting or not stopping.is_set():
            while len(waiting) < self._window and not stopping.is_set():
                body = numbered(self._next, self._size)
                waiting.append((self._next, client.publish_nowait(self._topic, body)))
                self._next += 1
            number, future = waiting.popleft()
            try:
                self.accepted[number] = (await future).id
            except meshmq.OutcomeUnknown:
                self.unknown.add(number)
            except meshmq.Refused:
                self.refused.add(number)

    async def _consume(self, consumer: meshmq.Consumer) -> None:
        async for message in consumer:
            self.deliveries.append(_delivery(message))
            await message.ack()


def _delivery(message: meshmq.Message) -> Delivery:
    return Delivery(int(message.body), message.id, message.redelivered, message.epoch)
