"""The protocol handler for one AMQP connection: its login, sessions, heartbeats and close."""

from typing import TYPE_CHECKING

import structlog

from meshmq import wire
from meshmq.errors import MeshMQError, Problem, invalid
from meshmq.version import __version__
from meshmq_node.cluster.admission import SITE, ClientKey
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.amqp import conditions, frames
from meshmq_node.protocols.amqp.composites import name_of
from meshmq_node.protocols.amqp.conditions import unsupported, violation
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.protocols.amqp.fields import Composite
from meshmq_node.protocols.amqp.handshake import Handshake, tenant_in
from meshmq_node.protocols.amqp.performatives import (
    Attach,
    Begin,
    Close,
    Coordinator,
    Disposition,
    End,
    Open,
    Transfer,
)
from meshmq_node.protocols.amqp.publisher import Publisher
from meshmq_node.protocols.amqp.session import Session
from meshmq_node.protocols.amqp.settler import Settler
from meshmq_node.protocols.amqp.value_types import Map, Symbol
from meshmq_node.transport.protocol_handler import (
    LOGIN_BYTES_MAX,
    LOGIN_S_MAX,
    TICK_S,
    ClientSocket,
)
from meshmq_node.transport.quorum_watch import QuorumWatch

if TYPE_CHECKING:
    from meshmq_node.protocols.amqp.transaction import Transaction

log = structlog.get_logger()

CHANNEL_MAX = 1023
_IDLE_MS_MIN = 500  # Heartbeats are sent on ticks, and two ticks must fit in this.
_SILENCE_S_MAX = 120.0  # The limit when no other consumer waits to replace the client.
_OUTPUT_BYTES_MAX = 96 * 2**20  # A client with this much unread output is disconnected.
_CAPABILITIES = "ANONYMOUS-RELAY", "DELAYED_DELIVERY"
# A JMS client puts the prefixes on its addresses, so other protocols can tell topic from queue.
_PROPERTIES = {"product": "MeshMQ", "version": __version__}
_PROPERTIES |= {"queue-prefix": "queue://", "topic-prefix": "topic://"}


def _silence(how_long: str) -> Problem:
    remedy = "Let its library send heartbeats, or raise the node's --heartbeat-timeout."
    return Problem("heartbeat-timeout", f"The client was silent for {how_long}.", remedy)


class AmqpHandler:
    def __init__(self, gateway: Gateway, socket: ClientSocket, heartbeat_timeout_s: float) -> None:
        self.is_over = False
        self.client: ClientKey = SITE
        self._gateway = gateway
        self._socket = socket
        self._timeout_s = heartbeat_timeout_s
        self._reader = frames.Reader()
        self._handshake = Handshake(gateway, socket, self._on_checked)
        self._open: Open | None = None
        self._connection: Connection | None = None  # None until the client has logged in.
        transactions: dict[bytes, Transaction] = {}  # The open ones of all sessions, by id.
        self._publisher = Publisher(transactions)
        self._settler = Settler(transactions)
        self._sessions: dict[int, Session] = {}
        self._is_closing = False
        self._is_reading_frames = False
        self._login_bytes = 0
        # These times are counted in ticks and not by a clock, so that a client is not timed out
        # because the node itself was frozen.
        self._age_s = self._silent_s = self._quiet_s = 0.0
        self._quorum = QuorumWatch(gateway)

    @property
    def input_bytes(self) -> tuple[int, int]:
        """AMQP declares no message size, so the reservation doubles as a message grows."""
        partial = self._connection.partial_bytes if self._connection else 0
        expected = min(1 << partial.bit_length(), self._gateway.body_bytes_max) if partial else 0
        reader = self._reader
        wanted = max(expected, partial) + frames.FRAME_BYTES_MAX if partial else reader.wanted
        return partial + reader.unread, wanted

    def receive(self, data: bytes) -> None:
        self._silent_s = 0.0
        if self._is_closing:
            return
        if self._connection is not None:
            self._connection.reads += 1
        self._reader.feed(data)
        self.resume()
        if self._connection is None and not self.is_over:
            self._login_bytes += len(data)
            if self._login_bytes > LOGIN_BYTES_MAX:
                message = f"The client sent over {LOGIN_BYTES_MAX:,} bytes without logging in."
                self.end(Problem("limit-reached", message), retry=False)

    def resume(self) -> None:
        if self._is_reading_frames:
            return  # A login that was answered at once has called back from inside the loop below.
        self._is_reading_frames = True
        try:
            self._handshake.advance(self._reader)
            while self._may_read() and (frame := self._reader.take()) is not None:
                self._handle(frame)
            self._submit()
        except MeshMQError as error:
            self._submit()
            self.end(error.problem, retry=False)
        finally:
            self._is_reading_frames = False

    def _submit(self) -> None:
        """Pass on what was gathered, which is either messages or outcomes, and never both."""
        self._publisher.submit()
        self._settler.submit()

    def _may_read(self) -> bool:
        if self.is_over or self._is_closing or not self._handshake.is_done:
            return False
        if self._connection is None:
            return self._open is None
        connection, gateway = self._connection, self._gateway
        needs_log = connection.has_used_log or gateway.may_need_log(connection.partial_bytes)
        if needs_log and gateway.is_full(self.client):
            self._socket.pause()
            return False
        return True

    def tick(self, *, is_reading: bool) -> None:
        self._age_s += TICK_S
        self._silent_s += TICK_S if is_reading else 0
        if (connection := self._connection) is None:
            if self._age_s > LOGIN_S_MAX:
                message = f"The login did not finish within {LOGIN_S_MAX:g} s."
                self.end(Problem("login-timeout", message), retry=True)
        elif (problem := self._reason_to_end(connection, is_reading)) is not None:
            self.end(problem, retry=True)
        else:
            for session in list(self._sessions.values()):
                session.tick()
            self._quiet_s = TICK_S + (0 if connection.has_written else self._quiet_s)
            if self._open and 0 < self._open.idle_time_out / 2000 <= self._quiet_s:
                connection.write(frames.HEARTBEAT)
                self._quiet_s = 0.0
            connection.has_written = False

    def _reason_to_end(self, connection: Connection, is_reading: bool) -> Problem | None:
        # A blocking client sends no heartbeats while it works on a message. So the short timeout
        # applies only if another consumer is waiting to take over its queue.
        if self._silent_s > self._timeout_s:
            if self._silent_s > _SILENCE_S_MAX:
                return _silence(f"{max(self._timeout_s, _SILENCE_S_MAX):g} s")
            if self._gateway.queries.has_standby(connection.login.tenant, connection.bindings):
                return _silence(f"over {self._timeout_s:g} s, and another consumer stands by")
        if self._socket.unwritten_bytes > _OUTPUT_BYTES_MAX:
            return Problem("client-too-slow", "The client does not read its answers.")
        is_waiting = connection.pending_answers > 0 or connection.consumers > 0
        return self._quorum.tick(needs_log=is_waiting or not is_reading)

    def end(self, problem: Problem, *, retry: bool) -> None:
        if self.is_over:
            return
        if problem.code != "node-stopping":
            facts = {"client": self._socket.peer, "code": problem.code, "reason": str(problem)}
            log.warning("closed an AMQP connection", **facts)
        if self._connection is not None:
            self._connection.send(Close(self._connection.error(problem)))
        elif self._handshake.is_done:
            # This property tells a JMS client that the open failed, and that a close will follow.
            failed = Map([(Symbol("amqp:connection-establishment-failed"), True)])
            # Proton reconnects only after one of its writes fails. A short idle timeout makes it
            # write heartbeats.
            opened = Open(self._gateway.node_name, idle_time_out=_IDLE_MS_MIN, properties=failed)
            self._socket.write(frames.encode(opened))
            error = conditions.refusal_of_open(problem, frames.FRAME_BYTES_MIN * 2 // 3)
            self._socket.write(frames.encode(Close(error)))
        else:
            self._handshake.refuse(problem, retry=retry)
        self.disconnected()
        self._socket.close()

    def disconnected(self) -> None:
        self.is_over = True
        self._gateway.access.leave(self)
        # Free the buffered input, since callbacks may keep us alive.
        self._reader = frames.Reader()
        if self._connection is not None:
            self._connection.is_over = True
        while self._sessions:
            self._sessions.popitem()[1].drop_links()

    def _handle(self, frame: frames.Frame) -> None:
        body, connection = frame.body, self._connection
        if frame.type != frames.AMQP:
            raise invalid("frame", f"A frame of type {frame.type} cannot follow the AMQP header.")
        if body is None:
            return
        if connection is None:
            if not isinstance(body, Open):
                raise violation("illegal-state", f"The first frame is {name_of(body)}, not open.")
            self._receive_open(body)
        elif type(body) is Transfer:
            self._settler.submit()
            self._session_at(frame.channel, body).transfer(body, frame.payload)
        elif type(body) is Disposition:
            self._publisher.submit()
            self._session_at(frame.channel, body).handle(body)
        else:
            self._submit()  # What came earlier must reach the log before this frame's effect.
            if isinstance(body, Close):
                self._close(connection)
            elif isinstance(body, Begin):
                self._begin(connection, frame.channel, body)
            elif isinstance(body, End):
                self._session_at(frame.channel, body).end()
            else:
                if isinstance(body, Attach) and isinstance(body.target, Coordinator):
                    self._raise_credit(connection)
                self._session_at(frame.channel, body).handle(body)

    def _raise_credit(self, connection: Connection) -> None:
        """Each link must have a whole transaction's credit before the first one is declared."""
        if not connection.has_coordinator:
            connection.has_coordinator = True
            for session in list(self._sessions.values()):
                session.tick()

    def _receive_open(self, opened: Open) -> None:
        self._open, gateway, host = opened, self._gateway, opened.hostname
        if opened.max_frame_size < frames.FRAME_BYTES_MIN:
            raise invalid("field", f"A max-frame-size must be at least {frames.FRAME_BYTES_MIN}.")
        if 0 < opened.idle_time_out < _IDLE_MS_MIN:
            message = f"An idle-time-out of {opened.idle_time_out} ms is too short to be kept."
            raise unsupported("setting", message, f"Use {_IDLE_MS_MIN} ms or more.")
        if len(opened.container_id) > wire.NAME_CHARACTERS_MAX:
            message = f"A container-id may have {wire.NAME_CHARACTERS_MAX} characters at most."
            raise invalid("field", message)

        def checked(login: Login | Problem) -> None:
            peer = self._socket.peer
            if self.is_over:
                return
            if isinstance(login, Problem):
                self.end(login, retry=False)
            elif problem := gateway.access.enter(self, login, self._fail, "amqp", peer):
                self.end(problem, retry=False)
            else:
                self.client = login.client
                frame_bytes_max = min(opened.max_frame_size, frames.FRAME_BYTES_MAX)
                self._connection = Connection(
                    gateway, self._socket, login, frame_bytes_max, self._fail
                )
                self._connection.send(self._own_open())
                self.resume()

        if self._handshake.deferred_problem is not None:
            raise MeshMQError(self._handshake.deferred_problem)
        gateway.log_in(self._handshake.credentials(tenant_in(host), opened.container_id), checked)

    def _on_checked(self, problem: Problem | None) -> None:
        if problem is not None:
            self.end(problem, retry=False)
        elif not self.is_over:
            self.resume()

    def _fail(self, problem: Problem) -> None:
        self.end(problem, retry=True)

    def _own_open(self) -> Open:
        return Open(
            self._gateway.node_name,
            max_frame_size=frames.FRAME_BYTES_MAX,
            channel_max=CHANNEL_MAX,
            # Advertise half of the real timeout, as section 2.4.5 advises.
            idle_time_out=int(self._timeout_s * 500),
            offered_capabilities=_CAPABILITIES,
            properties=Map((Symbol(name), value) for name, value in _PROPERTIES.items()),
        )

    def _session_at(self, channel: int, body: Composite) -> Session:
        session = self._sessions.get(channel)
        if session is None or session.is_ending:
            message = f"A {name_of(body)} came on channel {channel}, which has no session."
            raise violation("illegal-state", message)
        return session

    def _begin(self, connection: Connection, channel: int, begin: Begin) -> None:
        if channel > CHANNEL_MAX:
            raise invalid("frame", f"Channel {channel} is over the channel-max of {CHANNEL_MAX}.")
        old = self._sessions.get(channel)
        if begin.remote_channel is not None or (old is not None and not old.is_ending):
            raise violation("illegal-state", f"The begin on channel {channel} is out of turn.")
        if old is not None:
            # The node uses the client's channel numbers, and the client has reused this one without
            # waiting for the node's end.
            old.answer_end(None)
        self._sessions[channel] = Session(
            connection,
            self._publisher,
            self._settler,
            channel,
            begin,
            lambda: self._sessions.pop(channel, None),
        )

    def _close(self, connection: Connection) -> None:
        """Answer only once the log has caught up, so a clean close leaves nothing in doubt."""
        self._is_closing = True
        for session in list(self._sessions.values()):
            session.stop()

        def committed(problem: Problem | None) -> None:
            if not self.is_over:
                connection.send(Close(connection.error(problem)))
                self.disconnected()
                self._socket.close()

        connection.after_commit(committed)
