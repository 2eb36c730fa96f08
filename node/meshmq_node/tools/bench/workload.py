"""Sends numbered messages through the Python client at full speed, and checks every delivery."""

import asyncio
import math
import sys
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import meshmq
from meshmq_node.tools.bench.ledger import Ledger, Publish, failed
from meshmq_node.tools.bench.shapes import Shape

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

        `on_delivery` is given the seconds from each message's publish to its delivery.
        """
        calls: list[Publish] = [publisher.publish_nowait for publisher in publishers]
        if not isinstance(consumers[0], meshmq.Consumer):
            calls = [partial(each.publish_nowait, persistent=False) for each in publishers]
        self.ledger = Ledger(calls, shape, on_delivery)
        self._consumers = consumers
        self._window = window
        self._latest: list[meshmq.Message | None] = [None] * len(consumers)

    @property
    def delivered(self) -> int:
        return self.ledger.landed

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
        started_at, ledger = time.monotonic(), self.ledger
        tasks = [asyncio.create_task(self._consume(each)) for each in range(len(self._consumers))]
        endings = [ledger.ended, *tasks]
        try:
            ledger.start(self._window, started_at + seconds, int(min(count, sys.maxsize)))
            await self._watch(endings, each_second)
        finally:
            for ending in endings:
                ending.cancel()
            asyncio.gather(*endings, *ledger.stop(), return_exceptions=True)  # Nobody awaits them.
        await all_of(message.ack(confirm=True) for message in self._latest if message)
        return self.delivered / (time.monotonic() - started_at)

    async def _watch(
        self, endings: list[asyncio.Future[None]], each_second: Callable[[], None]
    ) -> None:
        """Wait until the last message has landed. Raises MeshMQError for a fault or a stall."""
        delivered, moved_at = 0, time.monotonic()
        while True:
            ended, _ = await asyncio.wait(endings, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            for ending in ended:
                ending.result()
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

    async def _consume(self, subscriber: int) -> None:
        deliver, latest = self.ledger.deliver, self._latest
        async for message in self._consumers[subscriber]:
            deliver(subscriber, message)
            await message.ack()
            latest[subscriber] = message
        raise failed(f"A consumer ended after {self.delivered:,} messages.")


async def all_of(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run the coroutines together. The first error cancels the others, and is raised unwrapped."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, coroutines))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
