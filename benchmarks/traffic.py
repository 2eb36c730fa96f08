"""Numbered messages through the Python client, as fast as they go, with every delivery checked."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence

import meshmq
from benchmarks.results import BenchmarkFailed, progress
from benchmarks.site import TOPIC

BODY_BYTES = 100
WINDOW = 1000
WIDE_WINDOW = 30_000  # At a round trip of 100 ms, it allows 300,000 messages a second.

_NUMBER_BYTES = 8
_FILLER = bytes(range(BODY_BYTES - _NUMBER_BYTES))
_FILL_WINDOW = 5000
_SILENCE_S_MAX = 60.0
_PROGRESS_S = 10.0


def body(number: int) -> bytes:
    return number.to_bytes(_NUMBER_BYTES) + _FILLER


def number_of(message: meshmq.Message) -> int:
    return int.from_bytes(message.body[:_NUMBER_BYTES])


async def expect_next(
    consumer: meshmq.Consumer | meshmq.Subscription, number: int
) -> meshmq.Message:
    message = await consumer.receive(_SILENCE_S_MAX)
    if message.body != body(number):
        raise _unexpected(message, number)
    return message


async def fill(url: str, numbers: range) -> None:
    """Queue messages that nobody consumes."""
    reported_at = time.monotonic()
    async with meshmq.connect(url) as client:
        receipts: deque[asyncio.Future[meshmq.Receipt]] = deque()
        for number in numbers:
            receipts.append(client.publish_nowait(TOPIC, body(number)))
            if len(receipts) >= _FILL_WINDOW:
                await receipts.popleft()
            if number % _FILL_WINDOW == 0 and time.monotonic() - reported_at > _PROGRESS_S:
                reported_at = time.monotonic()
                progress(f"{number:,} of {numbers.stop:,} queued")
        await asyncio.gather(*receipts)


class Flow:
    """As in `mqttload`, a message is in flight until it has its receipt and has been delivered."""

    def __init__(
        self,
        publisher: meshmq.Client,
        consumer: meshmq.Consumer | meshmq.Subscription,
        *,
        window: int = WINDOW,
        topics: Sequence[str] = (TOPIC,),
    ) -> None:
        """The topics take turns. Messages are direct if the consumer is a subscription."""
        self.delivered = 0
        self._publisher = publisher
        self._consumer = consumer
        self._window = window
        self._topics = topics
        self._receipts: deque[asyncio.Future[meshmq.Receipt]] = deque()

    async def run(
        self,
        *,
        seconds: float = math.inf,
        count: float = math.inf,
        each_second: Callable[[], None] = lambda: None,
    ) -> float:
        """Return the messages a second, timed until the last acknowledgement is committed."""
        started_at = time.monotonic()
        carrying = asyncio.create_task(self._carry(started_at + seconds, count))
        try:
            delivered, moved_at = 0, started_at
            while not (await asyncio.wait([carrying], timeout=1))[0]:
                if self.delivered > delivered:
                    delivered, moved_at = self.delivered, time.monotonic()
                elif time.monotonic() - moved_at > _SILENCE_S_MAX:
                    raise BenchmarkFailed(f"Message {delivered:,} was not delivered.")
                each_second()
            carrying.result()
        finally:
            carrying.cancel()
        return self.delivered / (time.monotonic() - started_at)

    async def _carry(self, stop_at: float, count: float) -> None:
        """Each delivery lets one more message in, so the window stays full."""
        publish, receipts = self._publisher.publish_nowait, self._receipts
        topics, persistent = self._topics, isinstance(self._consumer, meshmq.Consumer)
        receipts.extend(
            publish(topics[number % len(topics)], body(number), persistent=persistent)
            for number in range(int(min(self._window, count)))
        )
        sent = len(receipts)
        async for message in self._consumer:
            if message.body != body(self.delivered) or message.redelivered:
                raise _unexpected(message, self.delivered)
            await receipts.popleft()
            self.delivered += 1
            if sent < count and time.monotonic() < stop_at:
                topic = topics[sent % len(topics)]
                receipts.append(publish(topic, body(sent), persistent=persistent))
                sent += 1
            await message.ack(confirm=not receipts)
            if not receipts:
                return


def _unexpected(message: meshmq.Message, expected: int) -> BenchmarkFailed:
    return BenchmarkFailed(
        f"Expected message {expected:,} but got {number_of(message):,}: {message!r}, "
        f"redelivered={message.redelivered}."
    )
