"""A received message."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from meshmq import envelope
from meshmq.envelope import Properties, PropertyValue
from meshmq.errors import invalid, quoted
from meshmq.wire import Deliver, Verdict

if TYPE_CHECKING:
    from meshmq.client.streams import Stream


class Message:
    """A message from a queue or a subscription. Its fields are decoded when they are asked for."""

    __slots__ = ("_delivery", "_envelope", "_offset", "_settled", "_stream")

    def __init__(self, delivery: Deliver, offset: int, stream: "Stream") -> None:
        self._delivery = delivery
        self._envelope = delivery.envelopes[offset]
        self._offset = offset
        self._stream = stream
        self._settled: Verdict | None = None

    @property
    def id(self) -> str | None:
        """The id from the publisher's receipt, alike at every site. None if it was never stored."""
        stamp = self._delivery.stamp
        return envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal + self._offset)

    @property
    def topic(self) -> str:
        return envelope.topic_of(self._envelope).decode()

    @property
    def body(self) -> bytes:
        return self._envelope[envelope.body_start(self._envelope) :]

    @property
    def properties(self) -> dict[str, PropertyValue]:
        """The properties by name. Of a repeated name, the last value."""
        return dict(self.property_list)

    @property
    def property_list(self) -> list[tuple[str, PropertyValue]]:
        """The properties in the publisher's order, repeats included."""
        return list(envelope.header_of(self._envelope).properties)

    @property
    def key(self) -> str | None:
        return envelope.header_of(self._envelope).key

    @property
    def reply_to(self) -> str | None:
        return envelope.header_of(self._envelope).reply_to

    @property
    def correlation_id(self) -> str | None:
        return envelope.header_of(self._envelope).correlation_id

    @property
    def content_type(self) -> str | None:
        return envelope.header_of(self._envelope).content_type

    @property
    def time(self) -> datetime:
        """When the first site took the message."""
        return datetime.fromtimestamp(self._delivery.stamp.time_ms / 1000, UTC)

    @property
    def user(self) -> str:
        """Who the publisher logged in as. Empty on a node that needs no login."""
        return self._delivery.stamp.user

    @property
    def client_id(self) -> str:
        return self._delivery.stamp.client_id

    @property
    def redelivered(self) -> bool:
        """Whether the queue handed this message out before, so that it may have been processed."""
        return self._delivery.redelivered

    @property
    def epoch(self) -> int:
        """Rises whenever a consumer becomes active. Fence your own writes with it."""
        return self._delivery.epoch

    async def ack(self, *, confirm: bool = False) -> None:
        """Remove the message from its queue. Does nothing for a direct subscription.

        Returns once the acknowledgement is queued. With `confirm`, waits until it is committed,
        and raises StaleEpoch if this consumer was replaced, or OutcomeUnknown with no answer.
        """
        await self._settle(Verdict.ACK, confirm)

    async def nack(self, *, confirm: bool = False) -> None:
        """Return the message to its place in the queue, to be delivered again."""
        await self._settle(Verdict.NACK, confirm)

    async def reject(self, *, confirm: bool = False) -> None:
        """Move the message to #DEAD_MSG_QUEUE."""
        await self._settle(Verdict.REJECT, confirm)

    async def reply(
        self,
        body: bytes = b"",
        *,
        properties: Properties | None = None,
        content_type: str | None = None,
    ) -> None:
        """Answer a request, with a direct message. Raises InvalidInput if it asks for no reply."""
        header = envelope.header_of(self._envelope)
        if header.reply_to is None:
            message = f"The message on {quoted(self.topic)} has no reply_to. Nothing was sent."
            raise invalid("reply", message, "Send requests with client.request().")
        await self._stream._client.publish(
            header.reply_to,
            body,
            persistent=False,
            properties=properties,
            correlation_id=header.correlation_id,
            content_type=content_type,
        )

    async def _settle(self, verdict: Verdict, confirm: bool) -> None:
        # Only the first verdict is sent. After a nack, a second one would hit the redelivery.
        start = self._delivery.sequence + self._offset
        end = start if self._settled is not None else start + 1
        self._settled = verdict
        answer = self._stream._settle(self._delivery.epoch, verdict, start, end, confirm)
        if answer is not None:
            await answer

    def __repr__(self) -> str:
        return f"Message(id={self.id!r}, topic={self.topic!r}, body=<{len(self.body)} bytes>)"
