"""Serves one MQTT connection: it decodes packets, dispatches them, and enforces timeouts."""

from functools import partial

import structlog

from meshmq.errors import MeshMQError, Problem
from meshmq.topics import DEFAULT_TENANT
from meshmq_node.base.memory import SMALL_BYTES
from meshmq_node.cluster.admission import SITE, ClientKey
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.mqtt import encoding, handshake, packets, statistics
from meshmq_node.protocols.mqtt.active_subscriptions import ActiveSubscriptions
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.decoding import Reader
from meshmq_node.protocols.mqtt.handshake import Handshake
from meshmq_node.protocols.mqtt.inbound import Inbound
from meshmq_node.protocols.mqtt.outbound import Outbound
from meshmq_node.protocols.mqtt.packets import Kind, Packet, forbidden
from meshmq_node.protocols.mqtt.subscriptions import Subscriptions
from meshmq_node.protocols.mqtt.writer import Writer
from meshmq_node.statemachine.mqtt.session_lifecycle import CUT_OFF, OPEN_MS_MAX, TAKEN_OVER
from meshmq_node.statemachine.mqtt.session_table import MqttSession
from meshmq_node.transport.protocol_handler import LOGIN_S_MAX, TICK_S, ClientSocket

log = structlog.get_logger()

# After this long, the site would refuse the Open command anyway.
_QUORUM_S_MAX = OPEN_MS_MAX / 1000 + 2 * TICK_S
# Enough for any one field, such as the will, to have MQTT's maximum of 64 KiB.
_CONNECT_BYTES_MAX = 128 * 2**10
_AT_ONCE_BYTES_MAX = 512
_STALLED_S_MAX = 30.0
_HOLDING_S_MAX = 90.0  # A client with the usual keep-alive of 60 s is never silent for so long.
_OUTPUT_BYTES_MAX = 64 * 2**20  # With this much unwritten, the client has stopped reading.

_LOGIN_TIMEOUT = Problem("login-timeout", f"The login did not finish within {LOGIN_S_MAX:g} s.")
_OVERLOADED = Problem("overloaded", "This node has too much waiting for its log.", "Try another.")
_SILENT = Problem("keep-alive-timeout", "The client was silent for 1.5 times its keep-alive.")
_REPLACED = Problem(
    "keep-alive-timeout",
    f"The client held a queue's messages in silence for {_HOLDING_S_MAX:g} s, "
    "and another consumer was waiting for them.",
    "Use a keep-alive of 60 s or less.",
)
_NOT_READING = Problem("client-too-slow", "The client does not read what it is sent.")
_STALLED = Problem(
    "client-too-slow",
    f"The client acknowledged nothing for {_STALLED_S_MAX:g} s, and its queue is nearly full.",
    "Acknowledge messages, or raise the tenant's mqtt_session_max_bytes.",
)


class _OpenSession:
    """The parts of a connection that exist only once its session is open."""

    __slots__ = ("active", "inbound", "outbound", "stalled_s", "statistics_age_s", "subscriptions")

    def __init__(self, client: Client, asked: Handshake, unreleased: list[int]) -> None:
        self.inbound = Inbound(client, unreleased)
        self.outbound = Outbound(client, Writer(client, asked.alias_maximum), asked.receive_maximum)
        self.active = ActiveSubscriptions(client, self.outbound)
        self.subscriptions = Subscriptions(client, self.active)
        self.stalled_s = self.statistics_age_s = 0.0


class MqttHandler:
    def __init__(self, gateway: Gateway, socket: ClientSocket) -> None:
        self.is_over = False
        self.client: ClientKey = SITE
        self._gateway = gateway
        self._socket = socket
        self._reader = Reader(_CONNECT_BYTES_MAX)
        self._dialect = encoding.Dialect()
        self._handshake: Handshake | None = None  # Set from the CONNECT until the CONNACK.
        self._client: Client | None = None
        self._parts: _OpenSession | None = None
        self._restoring: _OpenSession | None = None  # Holds the parts while filters are restored.
        self._next: Packet | None = None  # A packet that waits for room in the log.
        self._refusal: Problem | None = None
        self._is_logging_in = self._is_reading = self._has_hung_up = False
        # These times are counted in ticks, not read from a clock, so that a node that was frozen
        # does not blame its clients for the silence.
        self._silent_s = self._waited_s = self._age_s = 0.0
        self._silent_s_max = 0.0
        self._holding_s = 0.0  # How long the client's silence has kept other consumers waiting.

    @property
    def input_bytes(self) -> tuple[int, int]:
        held = self._reader.unread
        if isinstance(self._next, packets.Publishes):
            held += self._next.size
        return held, held + self._reader.missing

    def receive(self, data: bytes) -> None:
        self._silent_s = self._holding_s = 0.0
        self._reader.feed(data)
        self.resume()

    def resume(self) -> None:
        if self._is_reading:
            return
        self._is_reading = True
        try:
            try:
                self._read()
            finally:
                if self._parts is not None and not self.is_over:
                    self._parts.inbound.flush()
        except MeshMQError as error:
            if error.code == "packet-too-large" and self._parts is not None:
                self._gateway.publishers.counts.refused["body-too-large"] += 1
            self.end(error.problem, retry=False)
        finally:
            self._is_reading = False
        if self._has_hung_up and not self._is_held:
            self._finish()
        elif not self.is_over:
            self._socket.hold(self._is_held and self._reader.unread > SMALL_BYTES)

    def tick(self, *, is_reading: bool) -> None:
        if (parts := self._parts) is None or (client := self._client) is None:
            self._time_login()
            return
        if is_reading and not client.holds:
            self._silent_s += TICK_S
            is_holding = parts.outbound.is_waiting and self._is_keeping_others_waiting(parts)
            self._holding_s = self._holding_s + TICK_S if is_holding else 0.0
        if parts.active.wants_statistics:
            parts.statistics_age_s += TICK_S
            if parts.statistics_age_s >= statistics.INTERVAL_S:
                parts.statistics_age_s = 0.0
                parts.active.send_statistics()
        if 0 < self._silent_s_max < self._silent_s - TICK_S:
            self.end(_SILENT, retry=True)
        elif self._holding_s > _HOLDING_S_MAX:
            self.end(_REPLACED, retry=True)
        elif not self._gateway.has_quorum and (
            client.is_persistent or client.awaited or self._next or parts.active.queues
        ):
            self.end(self._gateway.standby_problem or CUT_OFF, retry=True)
        elif parts.outbound.is_waiting:
            parts.outbound.tick()
            self._watch_progress(client, parts)

    def end(self, problem: Problem, *, retry: bool = True) -> None:
        if self.is_over:
            return
        if problem.code == "limit-reached" and not self._reader.version:
            self._refusal = problem  # Wait for the CONNECT, which shows the version to refuse in.
            return
        if self._parts is not None:
            self._socket.write(self._dialect.disconnect(problem))
        elif self._reader.version:
            self._dialect.version = self._reader.version
            self._socket.write(self._dialect.refusal(problem))
        if problem.code != "node-stopping":
            who = self._handshake or self._client
            # MQTT 3.1.1 cannot tell the client why, so the log is the only place to find out.
            write = log.info if self._reader.version or problem is TAKEN_OVER else log.debug
            facts = {"client": self._socket.peer, "client_id": who.login.client_id if who else None}
            write("closed an MQTT connection", **facts, code=problem.code, reason=problem.message)
        self._finish()

    def disconnected(self) -> None:
        """Handle the packets that are still buffered, since the last may be a DISCONNECT."""
        self._has_hung_up = True
        if (self._next or self._reader.unread) and self._gateway.has_quorum:
            self.resume()
        else:
            self._finish()

    @property
    def _is_held(self) -> bool:
        is_in_handshake = self._is_logging_in or self._handshake is not None
        return is_in_handshake or (self._client is not None and self._client.holds > 0)

    def _finish(self, expiry_ms: int | None = None, *, drops_will: bool = False) -> None:
        if self.is_over:
            return
        self.is_over, self._next = True, None
        self._reader = Reader(0)  # Free the buffer, because callbacks may keep this handler alive.
        self._gateway.access.leave(self)
        if (parts := self._parts or self._restoring) is not None and self._client is not None:
            self._client.is_connected, self._client.is_lost = False, not drops_will
            parts.active.close()
        if self._client is not None:
            drops_will |= self._parts is None
            self._gateway.sessions.close(self._client.attachment, expiry_ms, drops_will=drops_will)
        self._socket.close()

    def _read(self) -> None:
        while not (self.is_over or self._is_held):
            packet, self._next = self._next or self._reader.take(), None
            if packet is None:
                return
            if self._parts is None:
                self._start_handshake(packet)
            elif self._needs_room(packet) and self._gateway.is_full(self.client):
                self._next = packet
                self._socket.pause()
                return
            elif isinstance(packet, packets.Publishes):
                self._parts.inbound.take(packet)
            else:
                self._parts.inbound.flush()
                self._handle(self._parts, packet)

    def _needs_room(self, packet: Packet) -> bool:
        if self._has_hung_up:  # No more input can come, and there is no socket to pause.
            return False
        if isinstance(packet, packets.Publishes):
            return packet.qos > 0 or self._gateway.may_need_log(packet.largest)
        if isinstance(packet, packets.Subscribe | packets.Unsubscribe):
            return self._gateway.has_quorum
        return isinstance(packet, packets.Acks)

    def _handle(self, parts: _OpenSession, packet: Packet) -> None:
        match packet:
            case packets.Acks(kind=Kind.PUBREL):
                parts.inbound.release(packet.ids)
            case packets.Acks():
                parts.outbound.take(packet)
            case packets.Subscribe():
                parts.subscriptions.subscribe(packet)
            case packets.Unsubscribe():
                parts.subscriptions.unsubscribe(packet)
            case packets.Ping():
                self._socket.write(encoding.PINGRESP)
            case packets.Disconnect(session_expiry_s=expiry_s):
                if expiry_s and not (self._client and self._client.is_persistent):
                    raise forbidden("a session expiry in DISCONNECT after none in CONNECT")
                expiry_ms = None if expiry_s is None else expiry_s * 1000
                self._finish(expiry_ms, drops_will=not packet.reason)

    def _start_handshake(self, packet: Packet) -> None:
        if not isinstance(packet, packets.Connect):
            raise forbidden("anything before CONNECT")
        if self._refusal is not None:
            raise MeshMQError(self._refusal)
        gateway, self._dialect.version = self._gateway, self._reader.version
        credentials = handshake.credentials(gateway, self._dialect, packet, self._socket)
        if not gateway.has_quorum and gateway.is_full((credentials.tenant or DEFAULT_TENANT, "")):
            raise MeshMQError(_OVERLOADED)
        self._is_logging_in = True
        gateway.log_in(credentials, partial(self._logged_in, packet))

    def _logged_in(self, packet: packets.Connect, login: Login | Problem) -> None:
        self._is_logging_in = False
        if self.is_over:
            return
        try:
            if isinstance(login, Problem):
                raise MeshMQError(login)
            self.client = login.client
            self._handshake = handshake.negotiate(self._gateway, self._dialect, packet, login)
            peer = self._socket.peer
            if problem := self._gateway.access.enter(self, login, self._login_lapsed, "mqtt", peer):
                raise MeshMQError(problem)
        except MeshMQError as error:
            self.end(error.problem)
        else:
            self._open(self._handshake)

    def _login_lapsed(self, problem: Problem) -> None:
        self.end(Problem("not-authorized", problem.message, problem.remedy))

    def _open(self, asked: Handshake) -> None:
        """Open the session. Without a quorum, only a clean session with no expiry can open."""
        gateway, login = self._gateway, asked.login
        is_transient, has_quorum = asked.clean_start and not asked.expiry_ms, gateway.has_quorum
        if self._client is None and (has_quorum or is_transient):
            sessions, self._waited_s = gateway.sessions, 0.0
            attachment = sessions.attach(login.tenant, login.user, login.client_id, self.end)
            facts = gateway, self._socket, self._dialect, login, attachment
            self._client = Client(*facts, asked.expiry_ms > 0, self._resume_or_defer)
            sessions.open(
                attachment, asked.clean_start, asked.expiry_ms, asked.will, self._session_opened
            )
        if not has_quorum and is_transient:
            self._session_opened(None, False)
        elif not has_quorum and self._waited_s >= _QUORUM_S_MAX:
            self.end(gateway.standby_problem or CUT_OFF)

    def _time_login(self) -> None:
        self._age_s += TICK_S
        self._waited_s += TICK_S
        if self._age_s > LOGIN_S_MAX:
            self.end(CUT_OFF if self._handshake else _LOGIN_TIMEOUT)
        elif self._handshake is not None:
            self._open(self._handshake)

    def _session_opened(self, session: MqttSession | None, is_present: bool) -> None:
        if (asked := self._handshake) is None or (client := self._client) is None:
            return
        client.attachment.may_ask_again = False
        unreleased = [each for span in session.incoming for each in range(*span)] if session else []
        self._restoring = _OpenSession(client, asked, unreleased)
        expiry_ms = session.expiry_ms if session else 0
        connack = asked.connack(self._dialect, is_present, expiry_ms)
        self._silent_s_max = 1.5 * asked.keep_alive_s
        if session is not None and is_present:
            restored = partial(self._accept, client, connack, session)
            self._restoring.subscriptions.restore(session, restored)
        else:
            self._accept(client, connack, None, None)

    def _accept(
        self, client: Client, connack: bytes, resumed: MqttSession | None, problem: Problem | None
    ) -> None:
        self._handshake, self._parts, self._restoring = None, self._restoring, None
        self._reader.packet_bytes_max = handshake.packet_bytes_max(self._gateway)
        self._socket.write(connack)
        client.is_connected = True
        try:
            if problem is not None:
                self.end(problem)
            elif resumed is not None and self._parts is not None:
                self._parts.subscriptions.resume(resumed)
        except MeshMQError as error:
            self.end(error.problem)
        self._resume_or_defer()

    def _resume_or_defer(self) -> None:
        """Resume reading after an answer from the log.

        One step can bring answers for many clients, so a client with much input waits for its turn.
        """
        if self._reader.unread > _AT_ONCE_BYTES_MAX and not self._is_reading:
            self._socket.defer()
        else:
            self.resume()

    def _is_keeping_others_waiting(self, parts: _OpenSession) -> bool:
        """Whether the client holds messages that another consumer is waiting to take over.

        A long keep-alive must not stop a standby from replacing a dead consumer. A non-exclusive
        queue makes progress without this client, so there the client's own keep-alive is enough.
        """
        has_keep_alive = self._silent_s_max > 0
        for feed in parts.active.shared_feeds:
            if feed.is_keeping_others_waiting(only_standbys=has_keep_alive):
                return True
        return False

    def _watch_progress(self, client: Client, parts: _OpenSession) -> None:
        """Disconnect a client that acknowledges nothing, before its queue blocks publishers."""
        outbound = parts.outbound
        parts.stalled_s = 0.0 if outbound.has_answered else parts.stalled_s + TICK_S
        outbound.has_answered = False
        if self._socket.unwritten_bytes > _OUTPUT_BYTES_MAX:
            self.end(_NOT_READING)
        elif parts.stalled_s > _STALLED_S_MAX:
            queues = parts.active.queues
            if self._gateway.queries.is_mqtt_queue_half_full(client.login.tenant, queues):
                self.end(_STALLED)
