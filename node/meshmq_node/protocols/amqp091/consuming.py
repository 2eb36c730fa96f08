"""A channel's methods for receiving messages: qos, consume, cancel, get and recover."""

import secrets
from typing import Any

from pamqp.base import Frame as Method
from pamqp.commands import Basic

from meshmq import wire
from meshmq.errors import Problem, quoted
from meshmq_node.protocols.amqp091.channel import Channel
from meshmq_node.protocols.amqp091.connection import CONSUMER_BYTES, UNACKED_MAX
from meshmq_node.protocols.amqp091.consumers import Consumer, Getter, QueueRecipient, ReplyConsumer
from meshmq_node.protocols.amqp091.deliveries import Deliveries
from meshmq_node.protocols.amqp091.errors import Reply, violation
from meshmq_node.protocols.amqp091.refusals import refusal
from meshmq_node.protocols.amqp091.reply_addresses import DIRECT_REPLY_QUEUE

_CONSUMERS_MAX = 10_000  # For a whole connection.
_UNPACED_CONSUMERS_MAX = 64
# The most that a consumer which needs no acknowledgements keeps from others while it is not read.
_NO_ACK_CREDIT = 4096
# Each would change what is delivered. Any other argument is ignored, as RabbitMQ ignores it.
_UNSUPPORTED_ARGUMENTS = "x-stream-offset", "x-stream-filter", "x-credit"
# Celery raises its prefetch for each countdown that it holds, and expects a broker that is not
# RabbitMQ to apply that to the consumers that are running.
_PRODUCTS_THAT_CHANGE_PREFETCH = ("py-amqp",)


class Consuming:
    def __init__(self, channel: Channel, deliveries: Deliveries) -> None:
        self._channel = channel
        self._connection = channel.connection
        self._queues = channel.gateway.queues
        self._deliveries = deliveries
        self._prefetch = 0  # The limit for each new consumer, or 0 for none.
        self._consumers: dict[str, Consumer | ReplyConsumer] = {}  # By tag, until cancelled.
        self._getters: dict[str, Getter] = {}  # By queue.
        self._bound: dict[QueueRecipient, None] = {}

    def serve(self, method: Method) -> bool:
        """Return whether the method is one of these. Raises MeshMQError."""
        match method:
            case Basic.Qos():
                self._set_prefetch(method)
            case Basic.Consume():
                self._consume(method)
            case Basic.Cancel():
                self._cancel(method.consumer_tag or "", nowait=method.nowait)
            case Basic.CancelOk():
                pass  # Some clients answer the node's cancel, although it asks for no answer.
            case Basic.Get():
                self._get(self._channel.queue_name(method.queue), needs_ack=not method.no_ack)
            case Basic.Recover() | Basic.RecoverAsync():
                if not method.requeue:
                    raise violation(Reply.NOT_IMPLEMENTED, "requeue=false")
                self._deliveries.requeue_all()
                if isinstance(method, Basic.Recover):
                    self._channel.send(Basic.RecoverOk)
            case _:
                return False
        return True

    def _set_prefetch(self, qos: Basic.Qos) -> None:
        if qos.prefetch_size:
            raise violation(Reply.NOT_IMPLEMENTED, f"prefetch_size!=0 ({qos.prefetch_size})")
        running = [each for each in self._consumers.values() if isinstance(each, Consumer)]
        if qos.global_:
            self._deliveries.set_prefetch(qos.prefetch_count)
        else:
            self._prefetch = qos.prefetch_count
            if self._connection.handshake.product in _PRODUCTS_THAT_CHANGE_PREFETCH:
                for consumer in running:
                    consumer.prefetch = qos.prefetch_count
        for consumer in running:
            self._queues.set_credit(consumer.binding, self._credit(consumer))
        self._channel.gateway.wake()
        self._channel.reply_paced(Basic.QosOk, is_costly=len(running) > _UNPACED_CONSUMERS_MAX)

    def _credit(self, consumer: Consumer) -> int:
        if not consumer.needs_acks:
            return _NO_ACK_CREDIT
        limits = consumer.prefetch, self._deliveries.prefetch
        return min(filter(None, limits), default=wire.CREDIT_MAX)

    def _consume(self, asked: Basic.Consume) -> None:
        channel, connection = self._channel, self._connection
        queue = channel.queue_name(asked.queue)
        tag = asked.consumer_tag or f"amq.ctag-{secrets.token_urlsafe(16)}"
        if tag in self._consumers:
            message = f"The channel has a consumer with the tag {quoted(tag)} already."
            raise violation(Reply.NOT_ALLOWED, message, "Choose another, or leave it empty.")
        priority = _priority_in(asked.arguments or {})
        self._check_count()
        started = channel.replying(Basic.ConsumeOk, nowait=asked.nowait, consumer_tag=tag)
        if queue == DIRECT_REPLY_QUEUE:
            self._consumers[tag] = self._consume_replies(tag, needs_acks=not asked.no_ack)
            started(None)
            return
        consumer = Consumer(
            channel, self._deliveries, tag, not asked.no_ack, self._prefetch, started, self._ended
        )
        binding = self._queues.bind(
            connection.login,
            queue,
            self._credit(consumer),
            consumer,
            owner=connection.owner,
            is_sole=asked.exclusive,
            is_auto_ack=asked.no_ack,
            priority=priority,
        )
        if not consumer.has_ended:  # It may have been refused at once, which closed the channel.
            consumer.attach(binding, self._bound)
            self._consumers[tag] = consumer

    def _consume_replies(self, tag: str, *, needs_acks: bool) -> ReplyConsumer:
        if needs_acks:
            message = "Direct replies cannot be acknowledged."
            raise violation(Reply.PRECONDITION_FAILED, message, "Consume them with no_ack.")
        if self._channel.inbox is not None:
            message = "The channel has a consumer of direct replies already."
            raise violation(Reply.PRECONDITION_FAILED, message, "Use that one.")
        return ReplyConsumer(self._channel, self._deliveries, tag)

    def _check_count(self) -> None:
        if self._connection.consumers >= _CONSUMERS_MAX:
            message = f"A connection may have {_CONSUMERS_MAX:,} consumers."
            raise violation(Reply.NOT_ALLOWED, message, "Open another.", "limit-reached")
        self._connection.check_memory(CONSUMER_BYTES)

    def _cancel(self, tag: str, *, nowait: bool) -> None:
        cancelled = self._channel.replying(Basic.CancelOk, nowait=nowait, consumer_tag=tag)
        if (consumer := self._consumers.pop(tag, None)) is None:
            cancelled(None)
        else:
            consumer.cancel(cancelled)

    def _ended(self, consumer: Consumer, problem: Problem) -> None:
        """A cancel cannot give a reason, so it is sent only for the one that clients assume."""
        tag = consumer.tag.decode()
        self._consumers.pop(tag, None)
        if problem.code != "queue-not-found":
            self._channel.fail(refusal(problem), 0)
        elif self._connection.handshake.has_capability("consumer_cancel_notify"):
            self._channel.send(Basic.Cancel, consumer_tag=tag, nowait=True)

    def _get(self, queue: str, *, needs_ack: bool) -> None:
        if needs_ack and self._connection.unacked >= UNACKED_MAX:
            message = f"A connection may hold {UNACKED_MAX:,} unacknowledged messages."
            remedy = "Acknowledge some first."
            raise violation(Reply.PRECONDITION_FAILED, message, remedy, "limit-reached")

        def answered(has_message: bool) -> None:
            if not has_message:
                self._channel.send(Basic.GetEmpty)

        getter = self._getters.get(queue)
        if getter is None or not getter.is_bound:
            getter = self._add_getter(queue)
        getter.get(needs_ack, self._channel.waiting(answered))

    def _add_getter(self, queue: str) -> Getter:
        for name, old in list(self._getters.items()):
            if not (old.is_bound and old.unacked):
                del self._getters[name]
                old.unbind()
        self._check_count()
        connection, getter = self._connection, Getter(self._channel, self._deliveries)
        binding = self._queues.getter(connection.login, queue, getter, owner=connection.owner)
        getter.attach(binding, self._bound)
        self._getters[queue] = getter
        return getter

    def stop(self) -> None:
        for recipient in list(self._bound):
            recipient.unbind()
        for consumer in self._consumers.values():
            if isinstance(consumer, ReplyConsumer):
                consumer.cancel(lambda _: None)
        self._consumers, self._getters = {}, {}


def _priority_in(arguments: dict[str, Any]) -> int:
    """Check a consumer's arguments, of which only the priority is honoured."""
    for name in filter(arguments.__contains__, _UNSUPPORTED_ARGUMENTS):
        message = f"The consumer argument {name} is not supported."
        raise violation(Reply.PRECONDITION_FAILED, message, "Leave it out.", "unsupported-argument")
    priority = arguments.get("x-priority", 0)
    if type(priority) is not int:
        message = "The consumer argument x-priority must be a whole number."
        raise violation(Reply.PRECONDITION_FAILED, message, code="invalid-argument")
    return priority
