"""The methods that declare, bind, purge and delete exchanges and queues."""

from typing import Any, get_args

from pamqp.base import Frame as Method
from pamqp.commands import Exchange, Queue

from meshmq.errors import Problem, quoted
from meshmq_node.delivery.binding import Finished
from meshmq_node.gateway.declarations import QueueCounts, QueueRequest
from meshmq_node.protocols.amqp091.channel import Channel
from meshmq_node.protocols.amqp091.errors import Reply, violation
from meshmq_node.protocols.amqp091.reply_addresses import DIRECT_REPLY_QUEUE, inbox_of
from meshmq_node.statemachine.exchanges import checks
from meshmq_node.statemachine.exchanges.settings import (
    ExchangeBinding,
    ExchangeSettings,
    ExchangeType,
)

_TYPES: dict[str, ExchangeType] = {each: each for each in get_args(ExchangeType)}


def serve(channel: Channel, method: Method) -> bool:
    """Return whether the method is one of these. Raises MeshMQError."""
    match method:
        case Exchange.Declare():
            _declare_exchange(channel, method)
        case Exchange.Delete():
            _delete_exchange(channel, method)
        case Exchange.Bind() | Exchange.Unbind():
            _bind_exchange(channel, method)
        case Queue.Declare():
            _declare_queue(channel, method)
        case Queue.Bind() | Queue.Unbind():
            _bind_queue(channel, method)
        case Queue.Purge() | Queue.Delete():
            _empty_queue(channel, method)
        case _:
            return False
    channel.connection.has_used_log = True
    return True


def _exchange_name(given: str) -> str:
    if not given:
        message = "The default exchange can only be published to."
        raise violation(Reply.ACCESS_REFUSED, message, "Name another.", "exchange-protected")
    return given


def _declare_exchange(channel: Channel, asked: Exchange.Declare) -> None:
    name, gateway, login = _exchange_name(asked.exchange), channel.gateway, channel.connection.login
    done = channel.replying(Exchange.DeclareOk, nowait=asked.nowait)
    if not asked.passive:
        gateway.exchanges.declare(login, name, _exchange_settings(asked), done)
    else:
        gateway.exchanges.find(
            login, name, lambda found: done(found if isinstance(found, Problem) else None)
        )


def _exchange_settings(asked: Exchange.Declare) -> ExchangeSettings:
    """RabbitMQ's four types of exchange have one argument, and ignore any other."""
    if asked.exchange_type not in _TYPES:
        message = f"The exchange type {quoted(asked.exchange_type)} is not supported."
        remedy = f"Use one of {', '.join(_TYPES)}."
        raise violation(Reply.PRECONDITION_FAILED, message, remedy, "unsupported-exchange-type")
    arguments: dict[str, Any] = asked.arguments or {}
    alternate = arguments.get("alternate-exchange")
    if "alternate-exchange" in arguments and not isinstance(alternate, str):
        message = "The argument alternate-exchange must be text."
        raise violation(Reply.PRECONDITION_FAILED, message, code="invalid-argument")
    return ExchangeSettings(
        _TYPES[asked.exchange_type], asked.durable, asked.auto_delete, asked.internal, alternate
    )


def _delete_exchange(channel: Channel, asked: Exchange.Delete) -> None:
    name, login = _exchange_name(asked.exchange), channel.connection.login
    done = channel.replying(Exchange.DeleteOk, nowait=asked.nowait)
    channel.gateway.exchanges.delete(login, name, asked.if_unused, done)


def _bind_exchange(channel: Channel, asked: Exchange.Bind | Exchange.Unbind) -> None:
    ends = _exchange_name(asked.source), _exchange_name(asked.destination)
    binding = checks.binding(*ends, asked.routing_key, asked.arguments or {}, True)
    if isinstance(asked, Exchange.Bind):
        _bind(channel, binding, channel.replying(Exchange.BindOk, nowait=asked.nowait))
    else:
        _unbind(channel, binding, channel.replying(Exchange.UnbindOk, nowait=asked.nowait))


def _bind_queue(channel: Channel, asked: Queue.Bind | Queue.Unbind) -> None:
    queue = channel.queue_name(asked.queue)
    # With neither a queue nor a key, the key too is the name of the last queue.
    key = asked.routing_key if asked.queue else asked.routing_key or queue
    source = _exchange_name(asked.exchange)
    binding = checks.binding(source, queue, key, asked.arguments or {}, False)
    if isinstance(asked, Queue.Bind):
        _bind(channel, binding, channel.replying(Queue.BindOk, nowait=asked.nowait))
    else:
        _unbind(channel, binding, channel.replying(Queue.UnbindOk))


def _bind(channel: Channel, binding: ExchangeBinding, done: Finished) -> None:
    connection = channel.connection
    channel.gateway.exchanges.bind(connection.login, binding, connection.owner, done)


def _unbind(channel: Channel, binding: ExchangeBinding, done: Finished) -> None:
    login, owner = channel.connection.login, channel.connection.owner
    channel.gateway.exchanges.unbind(login, binding, owner, done)


def _declare_queue(channel: Channel, asked: Queue.Declare) -> None:
    def declared(found: QueueCounts) -> None:
        channel.last_queue = found.name
        if not asked.nowait:
            counts = {"message_count": found.messages, "consumer_count": found.consumers}
            channel.send(Queue.DeclareOk, queue=found.name, **counts)

    name, connection = asked.queue, channel.connection
    if name == DIRECT_REPLY_QUEUE or inbox_of(name) is not None:
        declared(QueueCounts(name, 0, 1))  # Some clients declare whatever they consume or answer.
    elif asked.passive and not name:
        message = "A passive declaration must name its queue."
        raise violation(Reply.NOT_FOUND, message, code="queue-not-found")
    else:
        flags = asked.passive, asked.durable, asked.exclusive, asked.auto_delete
        request = QueueRequest(name, *flags, asked.arguments or {})
        declarations = channel.gateway.declarations
        declarations.declare(connection.login, request, connection.owner, channel.waiting(declared))


def _empty_queue(channel: Channel, asked: Queue.Purge | Queue.Delete) -> None:
    def emptied(count: int) -> None:
        if not asked.nowait:
            reply = Queue.PurgeOk if isinstance(asked, Queue.Purge) else Queue.DeleteOk
            channel.send(reply, message_count=count)

    name, declarations = channel.queue_name(asked.queue), channel.gateway.declarations
    login, owner = channel.connection.login, channel.connection.owner
    done = channel.waiting(emptied)
    if isinstance(asked, Queue.Purge):
        declarations.purge(login, name, owner, done)
    else:
        declarations.delete(login, name, asked.if_unused, asked.if_empty, owner, done)
