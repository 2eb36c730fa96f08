"""The benchmarks' usual messages: numbered, 100 bytes long, and on one topic."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence

import meshmq
from benchmarks.results import progress
from benchmarks.site import TOPIC
from meshmq_node.tools.bench import ledger, shapes, workload

BODY_BYTES = workload.BODY_BYTES
WINDOW = workload.WINDOW
WIDE_WINDOW = 30_000  # At a round trip of 100 ms, it allows 300,000 messages a second.

_FILLER = shapes.filler(BODY_BYTES)
_FILL_WINDOW = 5000
_PROGRESS_S = 10.0


class Workload(workload.Load):
    """One publisher and one consumer, with messages of one size that go to each topic in turn."""

    def __init__(
        self,
        publisher: meshmq.Client,
        consumer: workload.Stream,
        topics: Sequence[str] = (TOPIC,),
        *,
        window: int = WINDOW,
        body_bytes: int = BODY_BYTES,
        on_delivery: Callable[[float], None] | None = None,
    ) -> None:
        shape = shapes.FixedTopics(list(topics), 1, body_bytes, body_bytes)
        super().__init__([publisher], [consumer], shape, window, on_delivery)


def body(number: int) -> bytes:
    return number.to_bytes(shapes.NUMBER_BYTES) + _FILLER


def number_of(message: meshmq.Message) -> int:
    return shapes.number_of(message.body)


async def expect_next(consumer: workload.Stream, number: int) -> meshmq.Message:
    message = await consumer.receive(workload.SILENCE_S_MAX)
    if message.body != body(number):
        raise ledger.unexpected(message, number)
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
