"""Sends numbered messages through the Python client at full speed, and checks every delivery."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence

import meshmq
from meshmq.errors import MeshMQError, Problem

BODY_BYTES = 100
NUMBER_BYTES = 8
WINDOW = 1000
SILENCE_S_MAX = 60.0

Stream = meshmq.Consumer | meshmq.Subscription


def filler(body_bytes: int) -> bytes:
    """Return the bytes that follow the number in a message's body.

    The pattern repeats with a prime period, so a body with a displaced piece compares as different.
    """
    return (bytes(range(251)) * (body_bytes // 251 + 1))[: body_bytes - NUMBER_BYTES]


def number_of(body: bytes) -> int:
    return int.from_bytes(body[:NUMBER_BYTES])


def unexpected(message: meshmq.Message, expected: int) -> MeshMQError:
    if message.redelivered:
        fault = "came again, so its consumer was replaced"
    elif (number := number_of(message.body)) != expected:
        fault = f"was due, and message {number:,} came"
    else:
        fault = "came with another body"
    return _failed(f"Message {expected:,} {fault}.")


def _failed(message: str) -> MeshMQError:
    remedy = (
        "Nothing was measured. Measure while no node or link fails, and give direct messages a "
        "smaller window. `meshmq drill` is for faults."
    )
    return MeshMQError(Problem("bench-failed", message, remedy))


class Workload:
    """One publisher and one consumer, which keep a fixed window of messages in flight.

    A message is in flight until it has both got its receipt and been delivered.
    """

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
        """Messages go to each topic in turn, and are direct if `consumer` is a subscription.

        `on_delivery` is given the seconds since the latest publish, so it needs a window of 1.
        """
        self.delivered = 0
        self._publisher = publisher
        self._consumer = consumer
        self._topics = topics
        self._window = window
        self._filler = filler(body_bytes)
        self._on_delivery = on_delivery
        self._receipts: deque[asyncio.Future[meshmq.Receipt]] = deque()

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
        load_task = asyncio.create_task(self._run_load(started_at + seconds, count))
        try:
            delivered, moved_at = 0, started_at
            while not (await asyncio.wait([load_task], timeout=1))[0]:
                if self.delivered > delivered:
                    delivered, moved_at = self.delivered, time.monotonic()
                else:
                    self._raise_refusal()
                    if time.monotonic() - moved_at > SILENCE_S_MAX:
                        raise _failed(f"Message {delivered:,} was not delivered.")
                each_second()
            load_task.result()
        finally:
            load_task.cancel()
            asyncio.gather(*self._receipts, return_exceptions=True)  # Nobody awaits them now.
        return self.delivered / (time.monotonic() - started_at)

    def _raise_refusal(self) -> None:
        """Raise the error of any failed publish, which explains a missing delivery best."""
        for receipt in self._receipts:
            if receipt.done():
                receipt.result()

    async def _run_load(self, stop_at: float, count: float) -> None:
        """Publish one more message for each delivery, so that the window stays full."""
        publish, receipts, rest = self._publisher.publish_nowait, self._receipts, self._filler
        topics, persistent = self._topics, isinstance(self._consumer, meshmq.Consumer)
        clock, on_delivery = time.monotonic, self._on_delivery
        sent, sent_at = int(min(self._window, count)), clock()
        for number in range(sent):
            body = number.to_bytes(NUMBER_BYTES) + rest
            receipts.append(publish(topics[number % len(topics)], body, persistent=persistent))
        async for message in self._consumer:
            if on_delivery is not None:
                on_delivery(clock() - sent_at)
            if message.body != self.delivered.to_bytes(NUMBER_BYTES) + rest or message.redelivered:
                self._raise_refusal()
                raise unexpected(message, self.delivered)
            await receipts.popleft()
            self.delivered += 1
            if sent < count and (sent_at := clock()) < stop_at:
                body = sent.to_bytes(NUMBER_BYTES) + rest
                receipts.append(publish(topics[sent % len(topics)], body, persistent=persistent))
                sent += 1
            await message.ack(confirm=not receipts)
            if not receipts:
                return
        raise _failed(f"The consumer ended before message {self.delivered:,}.")
