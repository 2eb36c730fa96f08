"""Publishes numbered messages, and holds each until the delivery that must match it."""

import asyncio
from collections import deque
from collections.abc import Callable

import meshmq
from meshmq.errors import MeshMQError, Problem
from meshmq_node.tools.bench.shapes import Shape, number_of

Publish = Callable[[str, bytes], "asyncio.Future[meshmq.Receipt]"]


def unexpected(message: meshmq.Message, expected: int) -> MeshMQError:
    if message.redelivered:
        fault = "came again, so its consumer was replaced"
    elif (number := number_of(message.body)) != expected:
        fault = f"was due, and message {number:,} came"
    else:
        fault = "came with another body or topic"
    return failed(f"Message {expected:,} {fault}.")


def failed(message: str) -> MeshMQError:
    remedy = (
        "Nothing was measured. Measure while no node or link fails, and give direct messages a "
        "smaller window. `meshmq drill` is for faults."
    )
    return MeshMQError(Problem("bench-failed", message, remedy))


class Sent:
    def __init__(
        self,
        publisher: int,
        number: int,
        topic: str,
        body: bytes,
        receipt: "asyncio.Future[meshmq.Receipt]",
    ) -> None:
        self.publisher = publisher
        self.number = number
        self.topic = topic
        self.body = body
        self.receipt = receipt


class Ledger:
    """Of N publishers, each takes every Nth number, so a number tells who published it."""

    def __init__(self, publishers: list[Publish], shape: Shape) -> None:
        self.sent = 0
        self.sent_bytes = 0
        self._publishers = publishers
        self._shape = shape
        self._next_numbers = list(range(len(publishers)))
        # Order is promised only from one publisher to one subscriber, so each pair has a line.
        self._lines: dict[int, deque[Sent]] = {}

    def send(self, publisher: int) -> None:
        number, shape = self._next_numbers[publisher], self._shape
        subscriber = shape.subscriber(number)
        topic, body = shape.topic(number, subscriber), shape.body(number)
        receipt = self._publishers[publisher](topic, body)
        self._line(publisher, subscriber).append(Sent(publisher, number, topic, body, receipt))
        self._next_numbers[publisher] += len(self._publishers)
        self.sent += 1
        self.sent_bytes += len(body)

    def check(self, subscriber: int, message: meshmq.Message) -> Sent:
        """Return what was sent as this message. Raises MeshMQError unless it is the one due."""
        body = message.body
        number = number_of(body)
        if not (line := self._line(number % len(self._publishers), subscriber)):
            raise failed(f"Message {number:,} came twice, or to the wrong subscriber.")
        sent = line[0]
        if body != sent.body or message.topic != sent.topic or message.redelivered:
            self.raise_refusal()
            raise unexpected(message, sent.number)
        return line.popleft()

    def undelivered(self) -> list[Sent]:
        return [sent for line in self._lines.values() for sent in line]

    def raise_refusal(self) -> None:
        """Raise the error of any failed publish, which explains a missing delivery best."""
        for sent in self.undelivered():
            if sent.receipt.done():
                sent.receipt.result()

    def _line(self, publisher: int, subscriber: int) -> "deque[Sent]":
        key = publisher * self._shape.subscribers + subscriber
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = deque()
        return line
