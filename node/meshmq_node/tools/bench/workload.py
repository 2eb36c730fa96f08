"""Sends numbered messages through the Python client at full speed, and checks every delivery."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import meshmq
from meshmq_node.tools.bench.ledger import Ledger, Publish, failed
from meshmq_node.tools.bench.ledger import unexpected as unexpected
from meshmq_node.tools.bench.shapes import NUMBER_BYTES as NUMBER_BYTES
from meshmq_node.tools.bench.shapes import FixedTopics, Shape
from meshmq_node.tools.bench.shapes import filler as filler
from meshmq_node.tools.bench.shapes import number_of as number_of

BODY_BYTES = 100
WINDOW = 1000
SILENCE_S_MAX = 60.0

Stream = meshmq.Consumer | meshmq.Subscription
Result = TypeVar("Result")


class Load:
    """Publishers and consumers that keep a fixed window of messages in flight.

    A message is in flight until it has both got its receipt and been delivered.
    """

    def __init__(
        self,
        publishers: Sequence[meshmq.Client],
        consumers: Sequence[Stream],
        shape: Shape,
        window: int,
        on_delivery: Callable[[float], None] | None = None,
    ) -> None:
        """The publishers share the window. Messages are direct if the consumers are subscriptions.

        `on_delivery` is given the seconds since the latest publish of the message's publisher, so
        each publisher must have only one in flight.
        """
        self.delivered = 0
        calls: list[Publish] = [publisher.publish_nowait for publisher in publishers]
        if not isinstance(consumers[0], meshmq.Consumer):
            calls = [partial(each.publish_nowait, persistent=False) for each in publishers]
        self.ledger = Ledger(calls, shape)
        self._consumers = consumers
        self._window = window
        self._on_delivery = on_delivery
        self._sent_at = [0.0] * len(publishers)
        self._latest: list[meshmq.Message | None] = [None] * len(consumers)

    async def run(
        self,
        *,
        seconds: float = math.inf,
        count: float = math.inf,
        each_second: Callable[[], None] = lambda: None,
    ) -> float:
        """Return the messages a second, timed until the last acknowledgement is committed.

        Raises MeshMQError for a message that is refused, lost, repeated, changed or out of order.
        """
        started_at = time.monotonic()
        tasks = [
            asyncio.create_task(self._consume(subscriber, started_at + seconds, count))
            for subscriber in range(len(self._consumers))
        ]
        try:
            self._sent_at = [started_at] * len(self._sent_at)
            for place in range(int(min(self._window, count))):
                self.ledger.send(place % len(self._sent_at))
            await self._watch(tasks, each_second)
        finally:
            for task in tasks:
                task.cancel()
            receipts = [sent.receipt for sent in self.ledger.undelivered()]
            asyncio.gather(*tasks, *receipts, return_exceptions=True)  # Nobody awaits them now.
        await all_of(message.ack(confirm=True) for message in self._latest if message)
        return self.delivered / (time.monotonic() - started_at)

    async def _watch(
        self, tasks: list[asyncio.Task[None]], each_second: Callable[[], None]
    ) -> None:
        """Wait until one consumer has failed or has taken the last message, or until a stall."""
        delivered, moved_at = 0, time.monotonic()
        while True:
            ended, _ = await asyncio.wait(tasks, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
            if ended:
                return
            if self.delivered > delivered:
                delivered, moved_at = self.delivered, time.monotonic()
            else:
                self.ledger.raise_refusal()
                if time.monotonic() - moved_at > SILENCE_S_MAX:
                    missing = self.ledger.sent - delivered
                    raise failed(f"Of the messages sent, {missing:,} never came.")
            each_second()

    async def _consume(self, subscriber: int, stop_at: float, count: float) -> None:
        """Publish one more message for each delivery, so that the window stays full."""
        ledger, clock, on_delivery = self.ledger, time.monotonic, self._on_delivery
        async for message in self._consumers[subscriber]:
            sent = ledger.check(subscriber, message)
            if on_delivery is not None:
                on_delivery(clock() - self._sent_at[sent.publisher])
            await sent.receipt
            self.delivered += 1
            if ledger.sent < count and (now := clock()) < stop_at:
                self._sent_at[sent.publisher] = now
                ledger.send(sent.publisher)
            await message.ack()
            self._latest[subscriber] = message
            if self.delivered == ledger.sent:
                return
        raise failed(f"A consumer ended after {self.delivered:,} messages.")


class Workload(Load):
    """One publisher and one consumer, with messages of one size that go to each topic in turn."""

    def __init__(
        self,
        publisher: meshmq.Client,
        consumer: Stream,
        topics: Sequence[str],
        *,
        window: int = WINDOW,
        body_bytes: int = BODY_BYTES,
        on_delivery: Callable[[float], None] | None = None,
    ) -> None:
        shape = FixedTopics(list(topics), 1, body_bytes, body_bytes)
        super().__init__([publisher], [consumer], shape, window, on_delivery)


async def all_of(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run the coroutines together. The first error cancels the others, and is raised unwrapped."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, coroutines))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
