"""What a CONNECT asks for, and what the CONNACK grants."""

import re
import secrets
from dataclasses import dataclass

from meshmq import wire
from meshmq.envelope import TIME_MS_MAX
from meshmq.errors import Refused
from node.broker.mqtt.book import MqttSession
from node.broker.mqtt.commands import Will
from node.broker.mqtt.sessions import refuse_stranger
from node.gateway import Gateway, Login
from node.protocols.mqtt import spelling
from node.protocols.mqtt.encoding import PACKET_BYTES_MAX, Dialect
from node.protocols.mqtt.intake import ALIAS_MAXIMUM, RECEIVE_MAXIMUM
from node.protocols.mqtt.packets import V5, Connect, Properties, Property, Reason, Violation
from node.protocols.sockets import Wire
from node.security.login import Credentials
from node.security.rights import RESPONSE_PREFIX

KEEP_ALIVE_S_MAX = 60  # Only MQTT 5 lets a server choose.


@dataclass(slots=True)
class Greeting:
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


def credentials(gateway: Gateway, dialect: Dialect, connect: Connect, socket: Wire) -> Credentials:
    """It also tells the dialect what the client takes. Raises MeshMQError."""
    asked, is_v5 = connect.properties, dialect.version == V5
    dialect.packet_bytes_max = asked.get(Property.PACKET_SIZE_MAXIMUM, PACKET_BYTES_MAX)
    dialect.wants_explanations = bool(asked.get(Property.REQUEST_PROBLEM_INFORMATION, 1))
    if Property.AUTHENTICATION_METHOD in asked:
        message = "Enhanced authentication is not supported."
        raise Violation(Reason.BAD_AUTHENTICATION_METHOD, message, "Give a user name and password.")
    client_id = _client_id(gateway, connect, is_v5)
    password = connect.password.decode(errors="replace")
    peer = socket.source, socket.certificate_name
    return Credentials(connect.user, password, "", client_id, *peer, protocol="mqtt")


def greet(gateway: Gateway, dialect: Dialect, connect: Connect, login: Login) -> Greeting:
    """Raises MeshMQError."""
    asked, is_v5, client_id = connect.properties, dialect.version == V5, login.client_id
    will, tenant = _will(connect), gateway.core.state.tenants[login.tenant]
    if problem := will and gateway.access.rights(login).refuse_message(will.envelope):
        raise Refused(gateway.access.refuse(login, problem))
    if problem := refuse_stranger(tenant, client_id, login.user):
        raise Refused(gateway.access.refuse(login, problem))
    granted: Properties = {
        Property.RECEIVE_MAXIMUM: RECEIVE_MAXIMUM,
        Property.PACKET_SIZE_MAXIMUM: packet_bytes_max(gateway),
        Property.ALIAS_MAXIMUM: ALIAS_MAXIMUM,
    }
    keep_alive_s = connect.keep_alive_s
    if is_v5 and not 0 < keep_alive_s <= KEEP_ALIVE_S_MAX:
        keep_alive_s = granted[Property.SERVER_KEEP_ALIVE] = KEEP_ALIVE_S_MAX
    if not connect.client_id:
        granted[Property.ASSIGNED_CLIENT_ID] = client_id
    if asked.get(Property.REQUEST_RESPONSE_INFORMATION):
        session = None if connect.clean_start else tenant.mqtt.sessions.get(client_id)
        granted[Property.RESPONSE_INFORMATION] = _reply_address(login, session)
    lasting_ms = 0 if connect.clean_start else TIME_MS_MAX
    return Greeting(
        login,
        connect.clean_start,
        asked.get(Property.SESSION_EXPIRY, 0) * 1000 if is_v5 else lasting_ms,
        will,
        keep_alive_s,
        asked.get(Property.RECEIVE_MAXIMUM, 65_535),
        asked.get(Property.ALIAS_MAXIMUM, 0),
        granted,
    )


def _reply_address(login: Login, session: MqttSession | None) -> str:
    """Whoever knows it may publish to it, so it is random. A session keeps the one that it uses."""
    own = f"{RESPONSE_PREFIX}{login.mark}/"
    for text in session.subscriptions if session else ():
        if found := re.match(re.escape(own) + "[0-9a-f]{24}", text):
            return found[0]
    return own + secrets.token_hex(12)


def _client_id(gateway: Gateway, connect: Connect, is_v5: bool) -> str:
    if len(connect.client_id) > wire.NAME_CHARACTERS_MAX:
        message = f"A client id may have at most {wire.NAME_CHARACTERS_MAX} characters."
        raise Violation(Reason.CLIENT_ID_INVALID, message)
    if not (connect.client_id or connect.clean_start or is_v5):
        raise Violation(Reason.CLIENT_ID_INVALID, "A session that is to last needs a client id.")
    return connect.client_id or gateway.sessions.new_client_id()


def _will(connect: Connect) -> Will | None:
    if (will := connect.will) is None:
        return None
    head = spelling.head_for(will.topic, will.properties, will.qos, will.retain)
    return Will(
        head + will.payload, will.properties.get(Property.WILL_DELAY, 0) * 1000, will.retain
    )
