"""Reads what a CONNECT asks for, and decides what the CONNACK grants."""

import re
import secrets
from dataclasses import dataclass
from hashlib import blake2b

from meshmq import wire
from meshmq.envelope import TIME_MS_MAX
from meshmq.errors import Refused
from meshmq.topics import DEFAULT_TENANT
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.gateway.security.login import Credentials
from meshmq_node.protocols.mqtt import bridges, message_mapping
from meshmq_node.protocols.mqtt.encoding import PACKET_BYTES_MAX, Dialect
from meshmq_node.protocols.mqtt.inbound import ALIAS_MAXIMUM, RECEIVE_MAXIMUM
from meshmq_node.protocols.mqtt.packets import V5, Connect, Properties, Property, Reason, Violation
from meshmq_node.statemachine.access.rights import RESPONSE_PREFIX
from meshmq_node.statemachine.mqtt.commands import Will
from meshmq_node.statemachine.mqtt.session_table import MqttSession
from meshmq_node.transport.protocol_handler import ClientSocket

# MQTT 5 lets a server set the keep-alive. Some clients ignore that, so a node only suggests this
# value, and enforces the one that the client asked for. A client that asks for 5 minutes or more is
# saving power or data, and gets no suggestion.
_SUGGESTED_KEEP_ALIVE_S = 60
_SPARING_KEEP_ALIVE_S_MIN = 300


@dataclass(slots=True)
class Handshake:
    login: Login
    clean_start: bool
    expiry_ms: int
    will: Will | None
    keep_alive_s: int
    receive_maximum: int
    alias_maximum: int
    granted: Properties

    def connack(self, dialect: Dialect, is_present: bool, expiry_ms: int) -> bytes:
        shortened = (
            {Property.SESSION_EXPIRY: expiry_ms // 1000} if expiry_ms < self.expiry_ms else {}
        )
        return dialect.connack(is_present, self.granted | shortened)


def packet_bytes_max(gateway: Gateway) -> int:
    return gateway.body_bytes_max + wire.FRAME_OVERHEAD_BYTES


def credentials(
    gateway: Gateway, dialect: Dialect, connect: Connect, socket: ClientSocket
) -> Credentials:
    """Read a CONNECT's credentials, and put its limits in `dialect`. Raises MeshMQError."""
    asked, is_v5 = connect.properties, dialect.version == V5
    dialect.packet_bytes_max = asked.get(Property.PACKET_SIZE_MAXIMUM, PACKET_BYTES_MAX)
    dialect.wants_explanations = bool(asked.get(Property.REQUEST_PROBLEM_INFORMATION, 1))
    if Property.AUTHENTICATION_METHOD in asked:
        message = "Enhanced authentication is not supported."
        raise Violation(Reason.BAD_AUTHENTICATION_METHOD, message, "Give a user name and password.")
    client_id = _client_id(gateway, connect, is_v5)
    password = connect.password.decode(errors="replace")
    peer = socket.source, socket.certificate_name
    return Credentials(
        _user(gateway, connect.user), password, "", client_id, *peer, protocol="mqtt"
    )


def negotiate(gateway: Gateway, dialect: Dialect, connect: Connect, login: Login) -> Handshake:
    """Raises MeshMQError."""
    asked, is_v5, client_id = connect.properties, dialect.version == V5, login.client_id
    will = _will(connect)
    if problem := will and gateway.access.rights(login).refuse_message(will.envelope):
        gateway.access.refuse(login, problem)
        topic = connect.will.topic if connect.will else ""
        if not bridges.is_forbidden_notification(gateway, login, topic):
            raise Refused(problem)
        will = None
    if problem := gateway.queries.refuse_mqtt_session(login):
        raise Refused(gateway.access.refuse(login, problem))
    granted: Properties = {
        Property.RECEIVE_MAXIMUM: RECEIVE_MAXIMUM,
        Property.PACKET_SIZE_MAXIMUM: packet_bytes_max(gateway),
        Property.ALIAS_MAXIMUM: ALIAS_MAXIMUM,
    }
    if _SUGGESTED_KEEP_ALIVE_S < connect.keep_alive_s < _SPARING_KEEP_ALIVE_S_MIN:
        granted[Property.SERVER_KEEP_ALIVE] = _SUGGESTED_KEEP_ALIVE_S
    if not connect.client_id:
        granted[Property.ASSIGNED_CLIENT_ID] = client_id
    if asked.get(Property.REQUEST_RESPONSE_INFORMATION):
        session = None if connect.clean_start else gateway.queries.mqtt_session(login)
        granted[Property.RESPONSE_INFORMATION] = _reply_address(login, session)
    return Handshake(
        login,
        connect.clean_start,
        _expiry_ms(connect, is_v5),
        will,
        connect.keep_alive_s,
        asked.get(Property.RECEIVE_MAXIMUM, bridges.default_receive_maximum(connect)),
        asked.get(Property.ALIAS_MAXIMUM, 0),
        granted,
    )


def _expiry_ms(connect: Connect, is_v5: bool) -> int:
    """Return how long the session lasts after its connection ends.

    Over MQTT 5, Mosquitto 2.0 sends no expiry even for a bridge that wants a persistent session.
    """
    asked_s: int | None = connect.properties.get(Property.SESSION_EXPIRY)
    if asked_s is not None:
        return asked_s * 1000
    is_lasting = not connect.clean_start and (not is_v5 or bridges.is_bridge(connect))
    return TIME_MS_MAX if is_lasting else 0


def _reply_address(login: Login, session: MqttSession | None) -> str:
    """Return the client's response topic. A resumed session keeps the one it subscribes to.

    The topic is random, because anyone who knows it may publish to it.
    """
    own = f"{RESPONSE_PREFIX}{login.user_hash}/"
    for text in session.subscriptions if session else ():
        if found := re.match(re.escape(own) + "[0-9a-f]{24}", text):
            return found[0]
    return own + secrets.token_hex(12)


def _user(gateway: Gateway, given: str) -> str:
    """An open node accepts any user name, so it does not take an e-mail domain for a tenant."""
    name, _, domain = given.rpartition("@")
    is_address = bool(name) and "." in domain and not gateway.queries.has_tenant(domain)
    return f"{given}@{DEFAULT_TENANT}" if is_address and gateway.authenticator.is_open else given


def _client_id(gateway: Gateway, connect: Connect, is_v5: bool) -> str:
    if len(connect.client_id) > wire.NAME_CHARACTERS_MAX:
        # The client id is stored with every message, so a long one is shortened to a prefix and a
        # hash.
        digest = blake2b(connect.client_id.encode(), digest_size=16).hexdigest()
        return f"{connect.client_id[: wire.NAME_CHARACTERS_MAX - len(digest) - 1]}={digest}"
    if not (connect.client_id or connect.clean_start or is_v5):
        raise Violation(Reason.CLIENT_ID_INVALID, "A session that is to last needs a client id.")
    return connect.client_id or gateway.sessions.new_client_id()


def _will(connect: Connect) -> Will | None:
    if (will := connect.will) is None:
        return None
    head = message_mapping.head_for(will.topic, will.properties, will.qos, will.retain)
    return Will(
        head + will.payload, will.properties.get(Property.WILL_DELAY, 0) * 1000, will.retain
    )
