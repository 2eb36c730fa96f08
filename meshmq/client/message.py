"""A received message: its fields, and the calls that settle it or reply to it."""

import asyncio
import json
from collections.abc import Awaitable
from datetime import datetime
from typing import Any, Protocol

from meshmq import envelope, units
from meshmq.client.encoding import Body
from meshmq.envelope import Properties, PropertyValue
from meshmq.errors import invalid, quoted
from meshmq.wire import DeadLetter, Deliver, MessageDisposition

_ACK = MessageDisposition.ACK  # Looking up a member of an enum is slow.


class Publish(Protocol):
    """The part of `Client.publish` that a reply needs."""

    def __call__(
        self,
        topic: str,
        body: Body,
        *,
        persistent: bool,
        properties: Properties | None,
        correlation_id: str | None,
        content_type: str | None,
    ) -> Awaitable[object]: ...


class MessageSource(Protocol):
    """What a message needs from the stream that delivered it, to be settled and replied to."""

    _publish: Publish

    def _settle(
        self, epoch: int, disposition: MessageDisposition, start: int, end: int, confirm: bool
    ) -> "asyncio.Future[Any] | None": ...


def text_of(body: bytes, topic: str) -> str:
    try:
        return body.decode()
    except UnicodeDecodeError as error:
        message = f"The body of a message on {quoted(topic)} is not UTF-8 at byte {error.start}."
        raise invalid("body", message, "Read its bytes from `body`.") from None


def json_of(body: bytes, topic: str) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        message = f"The body of a message on {quoted(topic)} is not JSON: {error}."
        raise invalid("body", message, "Read it from `body` or `text`.") from None


class Received:
    """The fields of a message, which are decoded when they are asked for."""

    __slots__ = ("_delivery", "_envelope", "_offset")

    _delivery: Deliver
    _envelope: bytes
    _offset: int

    @property
    def id(self) -> str | None:
        """The id from the publisher's receipt, the same at every site. None if never stored."""
        stamp = self._delivery.stamp
        return envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal + self._offset)

    @property
    def topic(self) -> str:
        """The topic that the message was published to."""
        return envelope.topic_of(self._envelope).decode()

    @property
    def body(self) -> bytes:
        """The body, as bytes."""
        return self._envelope[envelope.body_start(self._envelope) :]

    @property
    def text(self) -> str:
        """The body, read as UTF-8. Raises InvalidInput, which is a ValueError."""
        return text_of(self.body, self.topic)

    def json(self) -> Any:
        """The body, read as JSON. Raises InvalidInput, which is a ValueError."""
        return json_of(self.body, self.topic)

    @property
    def properties(self) -> dict[str, PropertyValue]:
        """The properties by name. A repeated name has its last value."""
        return dict(self.property_list)

    @property
    def property_list(self) -> list[tuple[str, PropertyValue]]:
        """The properties in the publisher's order, repeats included."""
        return list(envelope.header_of(self._envelope).properties)

    @property
    def key(self) -> str | None:
        """The publisher's key, by which a queue can keep related messages in order."""
        return envelope.header_of(self._envelope).key

    @property
    def reply_to(self) -> str | None:
        """The topic on which the publisher wants a reply, if any."""
        return envelope.header_of(self._envelope).reply_to

    @property
    def correlation_id(self) -> str | None:
        """The publisher's text for matching a reply to its request, if any."""
        return envelope.header_of(self._envelope).correlation_id

    @property
    def content_type(self) -> str | None:
        """The body's media type, such as `application/json`, if it has one."""
        return envelope.header_of(self._envelope).content_type

    @property
    def content_encoding(self) -> str | None:
        """The body's encoding, such as `gzip`, if an AMQP or HTTP publisher gave one."""
        return envelope.header_of(self._envelope).content_encoding

    @property
    def application_id(self) -> str | None:
        """The id that an AMQP or HTTP publisher gave the message, if any."""
        return envelope.header_of(self._envelope).application_id

    @property
    def created_at(self) -> datetime | None:
        """The creation time that an AMQP or HTTP publisher gave the message, if any."""
        time_ms = envelope.header_of(self._envelope).created_at_ms
        return None if time_ms is None else units.to_datetime(time_ms)

    @property
    def priority(self) -> int:
        """The priority, from 0 to 9. It is 4 if the publisher gave none."""
        priority = envelope.header_of(self._envelope).priority
        return envelope.PRIORITY_DEFAULT if priority is None else priority

    @property
    def deliver_at(self) -> datetime | None:
        """When the message became due, if it was scheduled."""
        due_ms = envelope.due_ms(envelope.header_of(self._envelope), self._delivery.stamp.time_ms)
        return units.to_datetime(due_ms) if due_ms else None

    @property
    def expires_at(self) -> datetime | None:
        """When the publisher's time to live ends, if any. A queue's own limit is not counted."""
        header = envelope.header_of(self._envelope)
        expiry_ms = envelope.expiry_ms(header, self._delivery.stamp.time_ms)
        return units.to_datetime(expiry_ms) if expiry_ms else None

    @property
    def time(self) -> datetime:
        """When the first site took the message."""
        return units.to_datetime(self._delivery.stamp.time_ms)

    @property
    def user(self) -> str:
        """Who the publisher logged in as. Empty on a node that needs no login."""
        return self._delivery.stamp.user

    @property
    def client_id(self) -> str:
        """The client id of the publisher."""
        return self._delivery.stamp.client_id

    @property
    def redelivered(self) -> bool:
        """Whether the queue handed this message out before, so that it may have been processed."""
        return self._delivery.redelivered

    @property
    def failures(self) -> int:
        """How many earlier attempts failed. They count towards the queue's max_redeliveries."""
        return self._delivery.failures

    @property
    def dead_letter(self) -> DeadLetter | None:
        """In a dead-letter queue, the `reason` why it is there and the `queue` it came from."""
        return self._delivery.dead_letter

    @property
    def epoch(self) -> int:
        """The consumer's epoch at delivery, which rises whenever a consumer becomes active.

        Store it with your own writes and refuse lower ones, to shut out a replaced consumer.
        """
        return self._delivery.epoch

    def __repr__(self) -> str:
        return f"Message(id={self.id!r}, topic={self.topic!r}, body=<{len(self.body)} bytes>)"


class Message(Received):
    """A message from a queue or a subscription.

    `ack`, `nack`, `release` and `reject` settle the message, and only the first such call counts.
    Each takes `confirm`, as `ack` describes.
    """

    __slots__ = ("_settled", "_stream")

    def __init__(self, delivery: Deliver, offset: int, stream: MessageSource) -> None:
        self._delivery = delivery
        self._envelope = delivery.envelopes[offset]
        self._offset = offset
        self._stream = stream
        self._settled: MessageDisposition | None = None

    async def ack(self, *, confirm: bool = False) -> None:
        """Remove the message from its queue. Does nothing for a direct subscription.

        Returns once the acknowledgement is queued. With `confirm`, waits until it is committed,
        and raises StaleEpoch if this consumer was replaced, or OutcomeUnknown with no answer.
        """
        if answer := self._send(_ACK, confirm):
            await answer

    async def nack(self, *, confirm: bool = False) -> None:
        """Return the message to its queue, as a failed attempt."""
        if answer := self._send(MessageDisposition.NACK, confirm):
            await answer

    async def release(self, *, confirm: bool = False) -> None:
        """Return the message to its queue, with no redelivery delay and no failure counted."""
        if answer := self._send(MessageDisposition.RELEASE, confirm):
            await answer

    async def reject(self, *, confirm: bool = False) -> None:
        """Move the message to its queue's dead-letter queue."""
        if answer := self._send(MessageDisposition.REJECT, confirm):
            await answer

    async def reply(
        self,
        body: Body = b"",
        *,
        properties: Properties | None = None,
        content_type: str | None = None,
    ) -> None:
        """Answer a request, with a direct message. Raises InvalidInput if it asks for no reply."""
        header = envelope.header_of(self._envelope)
        if header.reply_to is None:
            message = f"The message on {quoted(self.topic)} has no reply_to. Nothing was sent."
            raise invalid("reply", message, "Send requests with client.request().")
        await self._stream._publish(
            header.reply_to,
            body,
            persistent=False,
            properties=properties,
            correlation_id=header.correlation_id,
            content_type=content_type,
        )

    @property
    def _sequence(self) -> int:
        return self._delivery.sequence + self._offset

    def _send(self, disposition: MessageDisposition, confirm: bool) -> "asyncio.Future[Any] | None":
        # Only the first disposition is sent. After a nack, a second one would hit the redelivery.
        start = self._delivery.sequence + self._offset
        end = start if self._settled is not None else start + 1
        self._settled = disposition
        return self._stream._settle(self._delivery.epoch, disposition, start, end, confirm)
