"""Serves one channel's frames: it joins those of a message, passes on methods, and closes."""

from collections.abc import Callable
from typing import Final

import structlog
from pamqp import commands
from pamqp.base import Frame as Method

from meshmq.errors import MeshMQError, Problem, Refused, body_too_large
from meshmq_node.delivery.binding import Finished
from meshmq_node.protocols.amqp091 import content, frames, methods, topology
from meshmq_node.protocols.amqp091.channel import Channel
from meshmq_node.protocols.amqp091.connection import Connection
from meshmq_node.protocols.amqp091.consuming import Consuming
from meshmq_node.protocols.amqp091.content import Publish
from meshmq_node.protocols.amqp091.deliveries import Deliveries
from meshmq_node.protocols.amqp091.errors import Reply, Violation, reply_text, violation
from meshmq_node.protocols.amqp091.frames import Frame
from meshmq_node.protocols.amqp091.handshake import PROTOCOL
from meshmq_node.protocols.amqp091.publisher import Publisher
from meshmq_node.protocols.amqp091.refusals import as_violation
from meshmq_node.protocols.amqp091.transaction import Transaction

log = structlog.get_logger()

_PARTIAL_BYTES_MAX: Final = 64 * 2**20  # For a whole connection. Two of the largest messages fit.
_NO_ROOM = Problem(
    "limit-reached",
    f"A connection's unfinished messages may take {_PARTIAL_BYTES_MAX:,} bytes. "
    "This one was stored nowhere.",
    "Send fewer large ones at once.",
)
# For each connection. Some applications ask whether a queue exists by causing an error.
_LOGGED_ERRORS_MAX: Final = 100
_CLOSE: Final[int] = commands.Channel.Close.index
_CLOSE_OK: Final[int] = commands.Channel.CloseOk.index


class Dispatcher:
    def __init__(
        self,
        connection: Connection,
        number: int,
        submit_all: Callable[[], None],
        forget: Callable[[int], None],
    ) -> None:
        """`submit_all` has each of the connection's channels `submit`."""
        self.channel = Channel(connection, number, self._fail)
        self._connection = connection
        self._submit_all = submit_all
        self._forget = forget
        self._publisher = Publisher(self.channel)
        self._deliveries = Deliveries(self.channel)
        self._consuming = Consuming(self.channel, self._deliveries)
        self._transaction: Transaction | None = None
        self._is_stopped = self._has_failed = False
        # These describe the message whose frames are arriving.
        self._publish: Publish | None = None
        self._properties: bytes | None = None
        self._body_bytes = 0
        self._body: bytearray | None = None  # Only for a body that comes in several frames.

    def receive(self, frame: Frame) -> None:
        """Call `submit` after the last frame of a read."""
        try:
            if self._is_stopped:
                self._await_close(frame)
            elif (publish := self._publish) is not None:
                self._add_content(publish, frame)
            elif frame.type == frames.METHOD:
                self._serve(frame.payload)
            else:
                self.channel.method = 0
                raise out_of_turn(frame, "a method")
        except MeshMQError as error:
            self._fail(as_violation(error), self.channel.method)

    def submit(self) -> None:
        """Messages go first, so that a worker's input is not removed before its output exists."""
        self._publisher.submit()
        self._deliveries.submit()

    def _serve(self, payload: bytes) -> None:
        index = self.channel.method = content.index_of(payload)
        if index == content.PUBLISH:
            self._publish = content.read_publish(payload)
        elif index in (content.ACK, content.NACK, content.REJECT):
            settlement = content.read_settlement(payload)
            if not settlement.is_ack:
                self.submit()
            self._deliveries.settle(settlement)
        else:
            method = methods.decode(payload)
            self.submit()
            self._submit_all()  # What came earlier must reach the log before this method's effect.
            if self._is_stopped:
                self._await_close(Frame(frames.METHOD, self.channel.number, payload))
            elif not (topology.serve(self.channel, method) or self._consuming.serve(method)):
                self._serve_own(method)

    def _serve_own(self, method: Method) -> None:
        channel = self.channel
        if isinstance(method, commands.Channel.Close):
            self.stop()
            self._connection.after_commit(channel.waiting(self._confirm_close))
        elif isinstance(method, commands.Channel.Flow):
            if not method.active:
                raise violation(Reply.NOT_IMPLEMENTED, "active=false", "Cancel the consumers.")
            channel.send(commands.Channel.FlowOk, active=True)
        elif isinstance(method, commands.Confirm.Select):
            self._select_confirms(nowait=bool(method.nowait))
        elif isinstance(method, commands.Tx.Select):
            self._select_transactions()
        elif isinstance(method, commands.Tx.Commit):
            self._open_transaction().commit()
        elif isinstance(method, commands.Tx.Rollback):
            is_costly = bool(self._deliveries.deferred)
            self._open_transaction().roll_back()
            channel.reply_paced(commands.Tx.RollbackOk, is_costly=is_costly)
        elif isinstance(method, commands.Channel.Open):
            raise violation(Reply.CHANNEL_ERROR, f"Channel {channel.number} is open already.")
        else:
            message = f"A client cannot send {method.name} on an open channel."
            raise violation(Reply.COMMAND_INVALID, message)

    def _select_confirms(self, *, nowait: bool) -> None:
        if self._transaction is not None:
            message = "A channel that uses transactions cannot have confirms."
            raise violation(Reply.PRECONDITION_FAILED, message, "Open another channel.")
        self._publisher.start_confirms()
        self._after_outcomes(self.channel.replying(commands.Confirm.SelectOk, nowait=nowait))

    def _select_transactions(self) -> None:
        if self._publisher.has_confirms:
            message = "A channel that has confirms cannot use transactions."
            raise violation(Reply.PRECONDITION_FAILED, message, "Open another channel.")
        if self._transaction is None:
            self._transaction = Transaction(self.channel, self._deliveries)
            self._publisher.transaction = self._transaction
        self._after_outcomes(self.channel.replying(commands.Tx.SelectOk))

    def _after_outcomes(self, done: Finished) -> None:
        """Clients take a return that follows a select for one of a later message."""
        if self._publisher.awaits_outcomes:
            self._connection.after_commit(done)
        else:
            done(None)

    def _open_transaction(self) -> Transaction:
        if self._transaction is None:
            message = "The channel does not use transactions."
            raise violation(Reply.PRECONDITION_FAILED, message, "Send tx.select first.")
        return self._transaction

    def _add_content(self, publish: Publish, frame: Frame) -> None:
        properties = self._properties
        if frame.type != (frames.HEADER if properties is None else frames.BODY):
            raise out_of_turn(frame, "a content header" if properties is None else "a body")
        if properties is None:
            self._begin_content(frame.payload)
            if not self._body_bytes:
                self._finish_content(publish, b"")
        elif self._body is None and len(frame.payload) == self._body_bytes:
            self._finish_content(publish, frame.payload)
        else:
            body = self._body = self._body or bytearray()
            if len(body) + len(frame.payload) > self._body_bytes:
                message = f"A body is longer than the {self._body_bytes:,} bytes in its header."
                raise violation(Reply.FRAME_ERROR, message)
            body.extend(frame.payload)
            self._connection.partial_bytes += len(frame.payload)
            if len(body) == self._body_bytes:
                self._finish_content(publish, bytes(body))

    def _begin_content(self, payload: bytes) -> None:
        size, properties = content.read_header(payload)
        connection, most = self._connection, self.channel.gateway.body_bytes_max
        if size > most:
            connection.gateway.publishers.counts.refused["body-too-large"] += 1
            raise Refused(body_too_large(size, most))
        if connection.announced_bytes + size + len(properties) > _PARTIAL_BYTES_MAX:
            raise Refused(_NO_ROOM)
        self._properties, self._body_bytes = properties, size
        connection.partial_bytes += len(properties)
        connection.announced_bytes += size + len(properties)

    def _finish_content(self, publish: Publish, body: bytes) -> None:
        self._publisher.publish(publish, self._drop_content(), body)

    def _drop_content(self) -> bytes:
        """Forget the unfinished message, and return its properties."""
        properties, body = self._properties or b"", self._body
        self._connection.partial_bytes -= len(properties) + (0 if body is None else len(body))
        self._connection.announced_bytes -= len(properties) + self._body_bytes
        self._publish, self._properties, self._body, self._body_bytes = None, None, None, 0
        return properties

    def stop(self) -> None:
        """Pass on what was gathered, and let go of all else. Outcomes are still reported."""
        if self._is_stopped:
            return
        self._is_stopped = True
        self.channel.stop_waiting()
        self.submit()
        self._drop_content()
        self._publisher.stop()
        if self._transaction is not None:
            self._transaction.roll_back()
        self._consuming.stop()
        self._deliveries.stop()

    def _fail(self, error: Violation, method: int) -> None:
        connection, channel = self._connection, self.channel
        if error.reply.closes_connection:
            connection.fail(error, method)
            return
        if self._has_failed:
            return
        self._has_failed, problem = True, error.problem
        connection.channel_errors += 1
        if connection.channel_errors <= _LOGGED_ERRORS_MAX:
            facts = {"client": connection.socket.peer, "code": problem.code, "reason": str(problem)}
            log.warning("closed an AMQP 0-9-1 channel", protocol=PROTOCOL, **facts)

        def close(_: None) -> None:
            channel.write(closing_frame(channel.number, error, method))
            channel.is_silent = True

        self.stop()
        owes_confirms = self._publisher.has_confirms and self._publisher.awaits_outcomes
        if owes_confirms and not channel.is_waiting:
            # The client can then tell which messages were stored before the error.
            connection.after_commit(channel.waiting(close))
        else:
            close(None)

    def _await_close(self, frame: Frame) -> None:
        """Discard what the client sent before it knew that the node had closed the channel."""
        index = content.index_of(frame.payload) if frame.type == frames.METHOD else 0
        if index == _CLOSE:
            self._confirm_close(None)
        elif index == _CLOSE_OK:
            self._forget(self.channel.number)

    def _confirm_close(self, _: None) -> None:
        self._connection.write(methods.encode(self.channel.number, commands.Channel.CloseOk))
        self.channel.is_silent = True
        self._forget(self.channel.number)


def out_of_turn(frame: Frame, due: str) -> Violation:
    message = f"A frame of type {frame.type} came where {due} was due."
    return violation(Reply.UNEXPECTED_FRAME, message)


def closing_frame(channel: int, error: Violation, method: int) -> bytes:
    """Encode the close of a channel or, with 0, of the connection."""
    return methods.encode(
        channel,
        commands.Channel.Close if channel else commands.Connection.Close,
        reply_code=error.reply,
        reply_text=reply_text(error.reply, error.problem),
        class_id=method >> 16,
        method_id=method & 0xFFFF,
    )
