"""Keeps numbered messages in flight, and checks each delivery against what was published."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

import meshmq
from meshmq import futures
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


class _Sent:
    def __init__(
        self,
        number: int,
        topic: str,
        body: bytes,
        receipt: "asyncio.Future[meshmq.Receipt]",
        sent_at: float,
    ) -> None:
        self.number = number
        self.topic = topic
        self.body = body
        self.receipt = receipt
        self.sent_at = sent_at


class _Publisher:
    def __init__(self, publish: Publish, first_number: int) -> None:
        self.publish = publish
        self.next_number = first_number
        # Order is promised only from one publisher to one subscriber, so each has its own line.
        self.undelivered: dict[int, deque[_Sent]] = {}
        self.unanswered: list[_Sent] = []  # Those that were delivered before their receipts came.


class Ledger:
    """Publishes a message for each that lands, which is when it has its receipt and is delivered.

    Of N publishers, each takes every Nth number, so a number tells who published it.
    """

    def __init__(
        self, publishers: list[Publish], shape: Shape, on_delivery: Callable[[float], None] | None
    ) -> None:
        self.sent = 0
        self.sent_bytes = 0
        self.landed = 0
        # It is done when the last message has landed, or when one is refused.
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._publishers = [_Publisher(each, place) for place, each in enumerate(publishers)]
        self._shape = shape
        self._on_delivery = on_delivery
        self._stop_at = 0.0
        self._count = 0

    def start(self, window: int, stop_at: float, count: int) -> None:
        """Share the window between the publishers. None is sent after `stop_at` or `count`."""
        self._stop_at, self._count = stop_at, count
        for place in range(min(window, count)):
            self._send(self._publishers[place % len(self._publishers)], monotonic())

    def stop(self) -> "list[asyncio.Future[meshmq.Receipt]]":
        """Send no more, and return the receipts of the messages that are still in flight."""
        self._count = 0
        return self._receipts()

    def deliver(self, subscriber: int, message: meshmq.Message) -> None:
        """Raises MeshMQError unless this is the message that is due from its publisher."""
        body = message.body
        number = number_of(body)
        publisher = self._publishers[number % len(self._publishers)]
        if not (line := publisher.undelivered.get(subscriber)):
            raise failed(f"Message {number:,} came twice, or to the wrong subscriber.")
        sent = line[0]
        if body != sent.body or message.topic != sent.topic or message.redelivered:
            self.raise_refusal()
            raise unexpected(message, sent.number)
        line.popleft()
        if self._on_delivery is not None:
            self._on_delivery(monotonic() - sent.sent_at)
        if sent.receipt.done():
            self._land(publisher, sent)
        else:
            # A subscriber that waited here would hold up the other publishers' messages.
            publisher.unanswered.append(sent)
            if len(publisher.unanswered) == 1:
                self._await_answer(publisher)

    def raise_refusal(self) -> None:
        """Raise the error of any failed publish, which explains a missing delivery best."""
        for receipt in self._receipts():
            if receipt.done():
                receipt.result()

    def _send(self, publisher: _Publisher, now: float) -> None:
        number, shape = publisher.next_number, self._shape
        subscriber = shape.subscriber(number)
        topic, body = shape.topic(number, subscriber), shape.body(number)
        sent = _Sent(number, topic, body, publisher.publish(topic, body), now)
        if (line := publisher.undelivered.get(subscriber)) is None:
            line = publisher.undelivered[subscriber] = deque()
        line.append(sent)
        publisher.next_number += len(self._publishers)
        self.sent += 1
        self.sent_bytes += len(body)

    def _land(self, publisher: _Publisher, sent: _Sent) -> None:
        sent.receipt.result()
        self.landed += 1
        if self.sent < self._count and (now := monotonic()) < self._stop_at:
            self._send(publisher, now)
        elif self.landed == self.sent:
            futures.resolve(self.ended, None)

    def _await_answer(self, publisher: _Publisher) -> None:
        publisher.unanswered[0].receipt.add_done_callback(lambda _: self._land_answered(publisher))

    def _land_answered(self, publisher: _Publisher) -> None:
        waiting = []
        try:
            for sent in publisher.unanswered:
                if sent.receipt.done():
                    self._land(publisher, sent)
                else:
                    waiting.append(sent)
        except MeshMQError as error:
            futures.fail(self.ended, error)
            return
        publisher.unanswered = waiting
        if waiting:
            self._await_answer(publisher)

    def _receipts(self) -> "list[asyncio.Future[meshmq.Receipt]]":
        receipts = []
        for publisher in self._publishers:
            receipts += [sent.receipt for line in publisher.undelivered.values() for sent in line]
            receipts += [sent.receipt for sent in publisher.unanswered]
        return receipts
