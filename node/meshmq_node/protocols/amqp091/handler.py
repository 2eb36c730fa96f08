"""The protocol handler for one connection: its login, channels, heartbeats and close."""

from collections import deque
from typing import Final

import structlog
from pamqp import commands
from pamqp.base import Frame as Method

from meshmq.errors import MeshMQError, Problem
from meshmq_node.cluster.admission import SITE, ClientKey
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.gateway.security.login import NOT_CAUGHT_UP
from meshmq_node.protocols.amqp091 import content, frames, methods
from meshmq_node.protocols.amqp091.connection import CHANNEL_BYTES, Connection
from meshmq_node.protocols.amqp091.dispatcher import Dispatcher, closing_frame, out_of_turn
from meshmq_node.protocols.amqp091.errors import Reply, Violation, violation
from meshmq_node.protocols.amqp091.frames import Frame
from meshmq_node.protocols.amqp091.handshake import PROTOCOL, Handshake
from meshmq_node.protocols.amqp091.refusals import as_violation, login_refusal
from meshmq_node.transport.protocol_handler import (
    LOGIN_BYTES_MAX,
    LOGIN_S_MAX,
    TICK_S,
    ClientSocket,
)
from meshmq_node.transport.quorum_watch import QuorumWatch

log = structlog.get_logger()

_OUTPUT_BYTES_MAX: Final = 96 * 2**20  # A client with this much unread output is disconnected.
# Reading stops while this much is kept back for channels that wait.
_KEPT_BYTES_MAX: Final = 2**17
_FRAME_OVERHEAD_BYTES: Final = 100
_OTHER_USER = Problem("login-failed", "The new secret is another user's.", "Connect anew with it.")


class Amqp091Handler:
    def __init__(self, gateway: Gateway, socket: ClientSocket) -> None:
        self.is_over = False
        self.client: ClientKey = SITE
        self._gateway = gateway
        self._socket = socket
        self._reader = frames.Reader()
        self._reader.frame_bytes_max = LOGIN_BYTES_MAX  # A token may be nearly this long.
        self._handshake = Handshake(gateway, socket)
        self._connection: Connection | None = None  # None until the client has logged in.
        self._channels: dict[int, Dispatcher] = {}
        self._kept: dict[int, deque[Frame]] = {}  # The frames of the channels that wait.
        self._kept_bytes = 0
        self._unsubmitted: dict[Dispatcher, None] = {}
        self._method = 0  # The method to blame for an error of the connection.
        self._login_bytes = 0
        self._has_started = self._is_logging_in = self._is_reading_frames = False
        self._is_closing = self._has_stopped = False
        self._quorum = QuorumWatch(gateway)
        # These times are counted in ticks and not by a clock, so that a client is not timed out
        # because the node itself was frozen.
        self._age_s = self._silent_s = self._quiet_s = 0.0

    @property
    def input_bytes(self) -> tuple[int, int]:
        held, wanted = self._reader.unread, self._reader.wanted
        if (connection := self._connection) is not None:
            held += connection.partial_bytes
            wanted += connection.announced_bytes
        return held + self._kept_bytes, wanted + self._kept_bytes

    def receive(self, data: bytes) -> None:
        self._silent_s = 0.0
        if self._is_closing:
            return
        self._reader.feed(data)
        self.resume()
        if self._connection is None and not self.is_over:
            self._login_bytes += len(data)
            if self._login_bytes > LOGIN_BYTES_MAX:
                message = f"The client sent over {LOGIN_BYTES_MAX:,} bytes without logging in."
                self.end(Problem("limit-reached", message), retry=False)

    def resume(self) -> None:
        if self._is_reading_frames or self.is_over or self._must_wait_for_log():
            return
        self._is_reading_frames = True
        try:
            self._read_frames()
        except MeshMQError as error:
            self._fail(as_violation(error), self._method)
        finally:
            self._is_reading_frames = False
        if self._connection is not None:
            self._socket.hold(self._is_held)

    @property
    def _is_held(self) -> bool:
        return self._is_logging_in or self._kept_bytes >= _KEPT_BYTES_MAX

    def _must_wait_for_log(self) -> bool:
        if (connection := self._connection) is None:
            return False
        needs_log = connection.has_used_log or self._gateway.may_need_log(connection.partial_bytes)
        if needs_log and self._gateway.is_full(self.client):
            self._socket.pause()
            return True
        return False

    def _resume_soon(self) -> None:
        if (self._kept or self._is_closing) and not self.is_over:
            self._socket.defer()

    def _read_frames(self) -> None:
        if not self._has_started:
            if self._reader.take_header() is None:
                return
            self._has_started = True
            self._handshake.start()
        for number in list(self._kept):
            self._serve_kept(number)
        while not (self.is_over or self._is_closing or self._is_held):
            self._method = 0
            if (frame := self._reader.take()) is None:
                break
            connection = self._connection
            if frame.type == frames.HEARTBEAT and not frame.channel:
                continue
            if connection is None or not frame.channel:
                self._serve_connection(frame)
            elif frame.channel in self._kept or not self._serve_channel(connection, frame):
                self._kept.setdefault(frame.channel, deque()).append(frame)
                self._kept_bytes += len(frame.payload) + _FRAME_OVERHEAD_BYTES
        self._submit()
        if self._is_closing and self._connection is not None:
            self._close_if_idle(self._connection)

    def _serve_kept(self, number: int) -> None:
        while (kept := self._kept.get(number)) and (connection := self._connection) is not None:
            frame = kept[0]
            if not self._serve_channel(connection, frame) or self.is_over:
                return
            kept.popleft()
            self._kept_bytes -= len(frame.payload) + _FRAME_OVERHEAD_BYTES
        self._kept.pop(number, None)

    def _serve_channel(self, connection: Connection, frame: Frame) -> bool:
        """Return False, and do nothing, if the frame's channel is waiting."""
        dispatcher = self._channels.get(frame.channel)
        if dispatcher is None:
            self._open_channel(connection, frame)
        elif dispatcher.channel.is_waiting:
            return False
        else:
            self._unsubmitted[dispatcher] = None
            dispatcher.receive(frame)
        return True

    def _submit(self) -> None:
        """Pass on the messages and acknowledgements that the channels have gathered."""
        unsubmitted, self._unsubmitted = self._unsubmitted, {}
        for dispatcher in unsubmitted:
            dispatcher.submit()

    def _method_in(self, frame: Frame) -> Method:
        if frame.type != frames.METHOD:
            raise out_of_turn(frame, "a method")
        self._method = content.index_of(frame.payload)
        return methods.decode(frame.payload)

    def _open_channel(self, connection: Connection, frame: Frame) -> None:
        number, method = frame.channel, self._method_in(frame)
        if isinstance(method, commands.Channel.CloseOk):
            return  # Both ends closed the channel at once.
        if not isinstance(method, commands.Channel.Open):
            message = f"{method.name} came on channel {number}, which is not open."
            raise violation(Reply.CHANNEL_ERROR, message)
        if number > (most := self._handshake.channel_max):
            message = f"Channel {number} is over the connection's channel_max of {most:,}."
            raise violation(Reply.NOT_ALLOWED, message, "Close some, or open another connection.")
        connection.check_memory(CHANNEL_BYTES)
        connection.charge(CHANNEL_BYTES)
        dispatcher = Dispatcher(connection, number, self._submit, self._forget_channel)
        self._channels[number] = dispatcher
        dispatcher.channel.send(commands.Channel.OpenOk)

    def _forget_channel(self, number: int) -> None:
        if self._channels.pop(number, None) is not None and self._connection is not None:
            self._connection.charge(-CHANNEL_BYTES)

    def _serve_connection(self, frame: Frame) -> None:
        method, connection = self._method_in(frame), self._connection
        if frame.channel:
            message = f"{method.name} came on channel {frame.channel} before the connection opened."
            raise violation(Reply.CHANNEL_ERROR, message)
        if isinstance(method, commands.Connection.Close):
            self._is_closing = True
            if connection is None:
                self._closed(None)
        elif connection is None:
            if (credentials := self._handshake.receive(method)) is not None:
                self._is_logging_in = True
                self._gateway.log_in(credentials, self._logged_in)
        elif isinstance(method, commands.Connection.UpdateSecret):
            secret = methods.raw(method.new_secret).decode(errors="replace")
            self._is_logging_in = True
            self._gateway.log_in(self._handshake.credentials(secret), self._logged_in)
        else:
            message = f"{method.name} cannot be sent on channel 0 of an open connection."
            raise violation(Reply.CHANNEL_ERROR, message)

    def _logged_in(self, login: Login | Problem) -> None:
        if self.is_over:
            return
        self._is_logging_in = False
        if problem := login if isinstance(login, Problem) else self._admit(login):
            self._fail(login_refusal(problem), self._method)
        elif not self._is_reading_frames:
            self._socket.defer()

    def _admit(self, login: Login) -> Problem | None:
        gateway, access, connection = self._gateway, self._gateway.access, self._connection
        if gateway.site_version < 2:
            # A node that has not caught up does not know its site's version yet.
            return (
                gateway.upgrade_unfinished("AMQP 0-9-1") if gateway.has_caught_up else NOT_CAUGHT_UP
            )
        if connection is not None:
            old = connection.login
            if (login.tenant, login.user, login.account) != (old.tenant, old.user, old.account):
                return _OTHER_USER
            access.leave(self)
        if problem := access.enter(self, login, self._send_away, PROTOCOL, self._socket.peer):
            return problem
        if connection is not None:
            connection.login = login
            connection.write(methods.encode(0, commands.Connection.UpdateSecretOk))
            return None
        self.client = login.client
        self._reader.frame_bytes_max = frames.FRAME_BYTES_MAX
        self._connection = Connection(
            self._gateway, self._socket, login, self._handshake, self._fail, self._resume_soon
        )
        self._connection.write(methods.encode(0, commands.Connection.OpenOk))
        return None

    def tick(self, *, is_reading: bool) -> None:
        self._age_s += TICK_S
        self._silent_s += TICK_S if is_reading and not (self._is_held or self._is_closing) else 0
        if (connection := self._connection) is None:
            if self._age_s > LOGIN_S_MAX:
                message = f"The login did not finish within {LOGIN_S_MAX:g} s."
                self._send_away(Problem("login-timeout", message))
        elif (problem := self._reason_to_end(connection, is_reading)) is not None:
            self._send_away(problem)
        else:
            connection.tick()
            self._quiet_s = TICK_S + (0 if connection.has_written else self._quiet_s)
            if 0 < self._handshake.heartbeat_s / 2 <= self._quiet_s:
                connection.write(frames.HEARTBEAT_FRAME)
                self._quiet_s = 0.0
            connection.has_written = False

    def _reason_to_end(self, connection: Connection, is_reading: bool) -> Problem | None:
        if 0 < (most_s := 2 * self._handshake.heartbeat_s) < self._silent_s:
            message = f"The client was silent for {most_s} s, which is twice its heartbeat."
            remedy = "Let its library send heartbeats, or ask for a longer heartbeat."
            return Problem("heartbeat-timeout", message, remedy)
        if self._socket.unwritten_bytes > _OUTPUT_BYTES_MAX:
            return Problem("client-too-slow", "The client does not read its answers.")
        waits = connection.waiting_channels + connection.unanswered + connection.consumers
        return self._quorum.tick(needs_log=waits > 0 or self._is_closing or not is_reading)

    def _close_if_idle(self, connection: Connection) -> None:
        """Answer only once the log has caught up, so a clean close leaves nothing in doubt."""
        if not (self._kept or connection.waiting_channels or self._has_stopped):
            self._stop(connection)
            connection.after_commit(self._closed)

    def _closed(self, problem: Problem | None) -> None:
        if problem is not None:
            self._send_away(problem)
        elif not self.is_over:
            self._socket.write(methods.encode(0, commands.Connection.CloseOk))
            self.disconnected()
            self._socket.close()

    def _send_away(self, problem: Problem) -> None:
        self.end(problem, retry=True)

    def end(self, problem: Problem, *, retry: bool) -> None:
        self._fail(Violation(Reply.CONNECTION_FORCED if retry else Reply.NOT_ALLOWED, problem), 0)

    def _fail(self, error: Violation, method: int) -> None:
        if self.is_over:
            return
        if (problem := error.problem).code != "node-stopping":
            facts = {"client": self._socket.peer, "code": problem.code, "reason": str(problem)}
            log.warning("closed an AMQP 0-9-1 connection", protocol=PROTOCOL, **facts)
        self._socket.write(closing_frame(0, error, method))
        self.disconnected()
        self._socket.close()

    def disconnected(self) -> None:
        self.is_over = True
        self._gateway.access.leave(self)
        # Free the buffered input, since callbacks may keep us alive.
        self._reader, self._kept, self._kept_bytes = frames.Reader(), {}, 0
        if self._connection is not None:
            self._connection.end()
            self._stop(self._connection)
        self._channels = {}

    def _stop(self, connection: Connection) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            for dispatcher in list(self._channels.values()):
                dispatcher.stop()
            self._gateway.declarations.release(connection.login, connection.owner)
