"""Blocking subscriptions and consumers, and their messages."""

import contextlib
from typing import Self, TypeVar

from meshmq.client import consumer, message, streams
from meshmq.errors import ClientClosed
from meshmq.sync.runner import Runner, Wrapper, blocking
from meshmq.wire import MessageDisposition

Inner = TypeVar("Inner", bound=streams.Stream)


class Message(message.Received):
    """A message from a queue or a subscription.

    `ack`, `nack`, `release` and `reject` settle the message, and only the first such call counts.
    Each returns at once. With `confirm=True` it waits until the site has committed it, and raises
    StaleEpoch if this consumer was replaced, or OutcomeUnknown if no answer comes.
    """

    __slots__ = ("_inner", "_runner")

    def __init__(self, runner: Runner, inner: message.Message) -> None:
        self._runner, self._inner = runner, inner
        self._delivery, self._envelope = inner._delivery, inner._envelope
        self._offset = inner._offset

    def ack(self, *, confirm: bool = False) -> None:
        """Remove the message from its queue. Does nothing for a direct subscription."""
        self._settle(MessageDisposition.ACK, confirm)

    def nack(self, *, confirm: bool = False) -> None:
        """Return the message to its queue, as a failed attempt."""
        self._settle(MessageDisposition.NACK, confirm)

    def release(self, *, confirm: bool = False) -> None:
        """Return the message to its queue, with no redelivery delay and no failure counted."""
        self._settle(MessageDisposition.RELEASE, confirm)

    def reject(self, *, confirm: bool = False) -> None:
        """Move the message to its queue's dead-letter queue."""
        self._settle(MessageDisposition.REJECT, confirm)

    reply = blocking(message.Message.reply)

    def _settle(self, disposition: MessageDisposition, confirm: bool) -> None:
        async def confirmed() -> None:
            if answer := self._inner._send(disposition, True):
                await answer

        if confirm:
            self._runner.run(confirmed)
        else:
            self._runner.post(lambda: self._inner._send(disposition, False))


class _Stream(Wrapper[Inner]):
    """A stream that is already open. Read it with `for`, and close it with `with`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the stream, once the acknowledgements before it are committed."""
        with contextlib.suppress(ClientClosed):
            self._runner.run(self._inner.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        try:
            return self.receive()
        except ClientClosed:
            raise StopIteration from None

    def receive(self, timeout: float | None = None) -> Message:
        """Return the next message. Raises TimeoutError, or ClientClosed once the stream ends."""
        return Message(self._runner, self._runner.run(lambda: self._inner.receive(timeout)))


class Subscription(_Stream[streams.Subscription]):
    """Direct messages: at most once, and only while the client is connected."""

    @property
    def subscriptions(self) -> list[str]:
        return self._inner.subscriptions

    @property
    def dropped(self) -> int:
        """How many messages were dropped here, because they came faster than they were read."""
        return self._inner.dropped


class Consumer(_Stream[consumer.Consumer]):
    """A queue's messages. Each stays in the queue until it is acknowledged."""

    wait_active = blocking(consumer.Consumer.wait_active)
    wait_inactive = blocking(consumer.Consumer.wait_inactive)

    @property
    def queue(self) -> str:
        return self._inner.queue

    @property
    def address(self) -> str:
        """The topic that sends a message straight to this queue, for use as a `reply_to`."""
        return self._inner.address

    @property
    def active(self) -> bool:
        """Whether the queue delivers to this consumer now. If not, it stands by."""
        return self._inner.active

    @property
    def epoch(self) -> int:
        """The epoch that this consumer is active in, or 0 while it stands by."""
        return self._inner.epoch
