"""Where a channel's deliveries come from: a consumer, gets from a queue, or direct replies."""

import secrets
from collections.abc import Callable
from typing import Final

from meshmq.envelope import Stamp, StampedRun
from meshmq.errors import Problem
from meshmq.wire import MessageDisposition
from meshmq_node.delivery.binding import Binding, Finished
from meshmq_node.protocols.amqp091.channel import Channel
from meshmq_node.protocols.amqp091.connection import CONSUMER_BYTES, UNACKED_MAX
from meshmq_node.protocols.amqp091.deliveries import Deliveries, Message, Recipient
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.settings import QueueSettings

_DIRECT_BYTES_MAX: Final = 16 * 2**20  # With this much unread output, direct replies are dropped.


class QueueRecipient(Recipient):
    """The part of a `ConsumerSink` that consumers and gets have in common."""

    def __init__(
        self, channel: Channel, deliveries: Deliveries, tag: str, needs_acks: bool, is_limited: bool
    ) -> None:
        super().__init__(tag, needs_acks=needs_acks, is_limited=is_limited)
        self.is_bound = self.has_ended = self._was_queue_deleted = False
        self._channel = channel
        self._connection = channel.connection
        self._deliveries = deliveries
        self._bound: dict[QueueRecipient, None] = {}

    def attach(self, binding: Binding, bound: "dict[QueueRecipient, None]") -> None:
        """`bound` lists the recipients that must be unbound when their channel closes."""
        self.binding, self.is_bound, self._bound = binding, True, bound
        bound[self] = None
        self._connection.consumers += 1
        self._connection.charge(CONSUMER_BYTES)
        self._connection.has_used_log = True

    def _settings(self) -> QueueSettings | None:
        return self._channel.gateway.queries.queue_settings(self.binding.tenant, self.binding.queue)

    def counts_deliveries(self) -> bool:
        declarations = self._channel.gateway.declarations
        return declarations.is_quorum(self._connection.login, self.binding.queue)

    def has_lost_queue(self) -> bool:
        return self._was_queue_deleted or self._settings() is None

    def requeue_disposition(self) -> MessageDisposition:
        """A failure makes an ordinary queue back off, and RabbitMQ's clients expect no delay."""
        settings = self._settings()
        counts_failures = settings is not None and (
            settings.max_redeliveries is not None
            or bool(settings.redelivery_delay_ms)
            or settings.home is not None  # Only the home knows its queue's settings.
            or self.counts_deliveries()
        )
        return MessageDisposition.NACK if counts_failures else MessageDisposition.RELEASE

    def unbind(self) -> None:
        if self.is_bound:
            self._detach()
            is_failure = self.requeue_disposition() is MessageDisposition.NACK
            self._channel.gateway.queues.unbind(self.binding, seen=None if is_failure else [])

    def _detach(self) -> None:
        if self.is_bound:
            self.is_bound = False
            del self._bound[self]
            self._connection.consumers -= 1
            self._connection.charge(-CONSUMER_BYTES)
            self._deliveries.release_withheld(self)

    def epoch_changed(self, epoch: int) -> None:
        self._deliveries.release_withheld(self)

    def _note_end(self, problem: Problem) -> None:
        self.has_ended = True
        self._was_queue_deleted = problem.code == "queue-not-found"
        self._detach()


class Consumer(QueueRecipient):
    def __init__(
        self,
        channel: Channel,
        deliveries: Deliveries,
        tag: str,
        needs_acks: bool,
        prefetch: int,
        on_started: Finished,
        on_ended: "Callable[[Consumer, Problem], None]",
    ) -> None:
        """`on_ended` is called only after a successful start, and not after `cancel`."""
        super().__init__(channel, deliveries, tag, needs_acks, needs_acks)
        self.prefetch = prefetch
        self._on_started: Finished | None = on_started
        self._on_ended = on_ended
        self._is_cancelled = False

    @property
    def has_room(self) -> bool:
        connection = self._connection
        if self.needs_acks and (self._deliveries.is_full or connection.unacked >= UNACKED_MAX):
            return False
        return connection.has_room

    def started(self) -> None:
        on_started, self._on_started = self._on_started, None
        if on_started is not None:  # It starts again whenever its node has to bind it again.
            on_started(None)

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        messages: list[Message] = []
        for stamp, envelopes in runs:
            for offset, packed in enumerate(envelopes):
                at = sequence + len(messages)
                messages.append(Message(packed, stamp.skip(offset), history, epoch, at))
        self._deliveries.send(self, messages)

    def ended(self, problem: Problem) -> None:
        self._note_end(problem)
        if self._on_started is not None:
            self._on_started(problem)
        elif not self._is_cancelled:
            self._on_ended(self, problem)

    def cancel(self, done: Finished) -> None:
        """Stop the deliveries. Those that the client holds can still be settled."""
        self._is_cancelled = True
        self._deliveries.release_withheld(self)

        def cancelled(problem: Problem | None) -> None:
            if not self.unacked:
                self.unbind()
            done(problem)

        self._channel.gateway.queues.cancel(self.binding, cancelled)

    def emptied(self) -> None:
        if self._is_cancelled:
            self.unbind()


class Getter(QueueRecipient):
    """Holds what a channel has got from one queue."""

    def __init__(self, channel: Channel, deliveries: Deliveries) -> None:
        super().__init__(channel, deliveries, "", True, False)
        self._done: Callable[[bool | Problem], None] | None = None
        self._remaining = 0

    @property
    def has_room(self) -> bool:
        return self._connection.has_room

    def get(self, needs_ack: bool, done: Callable[[bool | Problem], None]) -> None:
        """`done` is told whether a message has been sent."""
        self.needs_acks, self._done = needs_ack, done
        self._channel.gateway.queues.get(self.binding, not needs_ack, self._answered)

    def _answered(self, result: int | Problem | None) -> None:
        if isinstance(result, int):
            self._remaining = result
        else:
            self._finish(False if result is None else result)

    def _finish(self, result: bool | Problem) -> None:
        done, self._done = self._done, None
        if done is not None:
            done(result)

    def started(self) -> None:
        pass

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        stamp, envelopes = runs[0]
        message = Message(envelopes[0], stamp, history, epoch, sequence)
        self._deliveries.send_got(self, message, self._remaining)
        self._finish(True)

    def ended(self, problem: Problem) -> None:
        self._note_end(problem)
        self._finish(problem)


class ReplyConsumer(Recipient):
    """Receives direct replies on an inbox topic, which reaches this node from every site."""

    def __init__(self, channel: Channel, deliveries: Deliveries, tag: str) -> None:
        """Raises Refused."""
        super().__init__(tag, needs_acks=False, is_limited=False)
        self._channel = channel
        self._deliveries = deliveries
        gateway, login = channel.gateway, channel.connection.login
        inbox = gateway.inbox_prefix(login) + secrets.token_hex(12)
        self._subscriber = gateway.subscribe(login, [inbox], self, lambda: None)
        channel.inbox = inbox

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        socket, history = self._channel.connection.socket, DeliveryHistory()
        if socket.unwritten_bytes > _DIRECT_BYTES_MAX or not socket.has_memory:
            return False
        if self._channel.inbox is not None:
            self._deliveries.send(
                self,
                [Message(each, stamp.skip(at), history, 0, 0) for at, each in enumerate(envelopes)],
            )
        return True

    def cancel(self, done: Finished) -> None:
        self._channel.inbox = None
        self._channel.gateway.unsubscribe(self._subscriber)
        done(None)
