"""Publishes numbered messages for the demo, and counts what each queue delivers."""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import dataclass, field

import meshmq
from meshmq_node.tools.local import LaunchError, LocalNode, wait_for

_BODY_BYTES = 100
_IN_FLIGHT = 1000
_MESSAGES_MAX = 2_000_000
_ARRIVAL_S_MAX = 30.0


@dataclass(slots=True)
class DeliveryTracker:
    """Tracks what one queue has delivered, over all its consumers."""

    seen: set[int] = field(default_factory=set)
    redelivered: int = 0  # Repeats that were marked as redelivered, which is correct.
    duplicated: int = 0  # Repeats that had no such mark.
    reordered: int = 0
    _highest: int = -1

    def add(self, number: int, *, redelivered: bool) -> None:
        if number not in self.seen:
            self.seen.add(number)
            self.reordered += number < self._highest
            self._highest = max(self._highest, number)
        elif redelivered:
            self.redelivered += 1
        else:
            self.duplicated += 1

    def compare_with(self, accepted: set[int]) -> "DeliveryCounts":
        lost = len(accepted - self.seen)
        return DeliveryCounts(
            len(self.seen), lost, self.duplicated, self.reordered, self.redelivered
        )


@dataclass(frozen=True, slots=True)
class DeliveryCounts:
    received: int
    lost: int
    duplicated: int
    reordered: int
    redelivered: int

    @property
    def is_right(self) -> bool:
        return not (self.lost or self.duplicated or self.reordered)


class Reader:
    """Acknowledges one consumer's messages, and records their numbers and timing."""

    def __init__(self, consumer: meshmq.Consumer, tracker: DeliveryTracker) -> None:
        self.count = 0
        self.first_at = 0.0
        self.longest_pause_s = 0.0
        self.last: meshmq.Message | None = None
        self._last_at = 0.0
        self._consumer = consumer
        self._tracker = tracker

    async def read(self) -> None:
        async for message in self._consumer:
            now = time.monotonic()
            self.first_at = self.first_at or now
            self.longest_pause_s = max(self.longest_pause_s, now - (self._last_at or now))
            self.last, self._last_at = message, now
            self.count += 1
            self._tracker.add(int(message.body), redelivered=message.redelivered)
            await message.ack()

    async def reaches(self, count: int, what: str) -> None:
        async def has_reached() -> bool:
            return self.count >= count

        await wait_for(has_reached, what)


async def start_reader(
    stack: contextlib.AsyncExitStack, node: LocalNode, queue: str, tracker: DeliveryTracker
) -> Reader:
    client = await stack.enter_async_context(meshmq.connect(node.url))
    reader = Reader(await stack.enter_async_context(client.consume(queue)), tracker)
    stack.callback(asyncio.create_task(reader.read()).cancel)
    return reader


async def final_counts(
    trackers: dict[str, DeliveryTracker], accepted: set[int]
) -> dict[str, DeliveryCounts]:
    """Wait for the accepted messages to arrive, and return each queue's final counts."""

    async def all_arrived() -> bool:
        return all(accepted <= tracker.seen for tracker in trackers.values())

    with contextlib.suppress(LaunchError):  # What has not come by then is counted as lost.
        await wait_for(all_arrived, "every message", _ARRIVAL_S_MAX)
    return {name: tracker.compare_with(accepted) for name, tracker in trackers.items()}


async def publish(client: meshmq.Client, topic: str, enough: asyncio.Event) -> set[int]:
    """Publish until `enough` is set, and return the numbers of the messages.

    Raises MeshMQError unless every message was accepted.
    """
    in_flight: deque[asyncio.Future[meshmq.Receipt]] = deque()
    sent = 0
    try:
        while not enough.is_set() and sent < _MESSAGES_MAX:
            in_flight.append(client.publish_nowait(topic, b"%0*d" % (_BODY_BYTES, sent)))
            sent += 1
            if len(in_flight) >= _IN_FLIGHT:
                await in_flight.popleft()
        while in_flight:
            await in_flight.popleft()
    finally:
        for future in in_flight:
            future.cancel()
    return set(range(sent))
