"""What a client and the node agree before a connection opens: start, tune and open."""

import secrets
from typing import Any, Final

from pamqp import commands
from pamqp.base import Frame as Method

from meshmq import wire
from meshmq.errors import Problem, quoted
from meshmq.version import __version__
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security.login import LOGIN_FAILED, Credentials
from meshmq_node.protocols.amqp091 import frames, methods, tables
from meshmq_node.protocols.amqp091.errors import Reply, Violation, violation
from meshmq_node.transport.protocol_handler import ClientSocket

PROTOCOL: Final = "amqp091"
CHANNEL_MAX: Final = 2047
_HEARTBEAT_S = 60
_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
)


class Handshake:
    """Users belong to tenants, so credentials can be checked only once the open has named one."""

    def __init__(self, gateway: Gateway, socket: ClientSocket) -> None:
        self.user = ""  # As the client gave it, which proves nothing.
        self.product = ""
        self.channel_max = CHANNEL_MAX
        self.frame_bytes_max = frames.FRAME_BYTES_MAX
        self.heartbeat_s = 0
        self._gateway = gateway
        self._socket = socket
        self._expected: type[Method] = commands.Connection.StartOk
        self._password = self._tenant = self._client_id = ""
        self._capabilities: set[str] = set()

    def has_capability(self, name: str) -> bool:
        return name in self._capabilities

    def start(self) -> None:
        properties = {
            "product": "MeshMQ",
            "version": __version__,
            "platform": "Python",
            "cluster_name": self._gateway.site_name,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        self._send(
            commands.Connection.Start,
            version_major=0,
            version_minor=9,
            server_properties=properties,
            mechanisms=" ".join(self._mechanisms()),
            locales="en_US",
        )

    def receive(self, method: Method) -> Credentials | None:
        """Return the credentials to check, once the client has sent its open. Raises Violation."""
        if type(method) is not self._expected:
            message = f"The client sent {method.name} where {self._expected.name} was due."
            raise violation(Reply.COMMAND_INVALID, message)
        if isinstance(method, commands.Connection.StartOk):
            self._identify(method.client_properties or {})
            self._take_credentials(method.mechanism, methods.raw(method.response))
            self._expected = commands.Connection.TuneOk
            self._send(
                commands.Connection.Tune,
                channel_max=CHANNEL_MAX,
                frame_max=frames.FRAME_BYTES_MAX,
                heartbeat=_HEARTBEAT_S,
            )
        elif isinstance(method, commands.Connection.TuneOk):
            self._tune(method)
            self._expected = commands.Connection.Open
        elif isinstance(method, commands.Connection.Open):
            self._tenant = method.virtual_host.removeprefix("/")
            password, self._password = self._password, ""
            return self.credentials(password)
        return None

    def credentials(self, password: str) -> Credentials:
        peer = self._socket.source, self._socket.certificate_name
        given = self.user, password, self._tenant, self._client_id
        return Credentials(*given, *peer, protocol=PROTOCOL, connection=self._socket.peer)

    def _mechanisms(self) -> tuple[str, ...]:
        # Some clients pick EXTERNAL whenever it is offered.
        by_certificate = ("EXTERNAL",) * bool(self._socket.certificate_name)
        anonymous = ("ANONYMOUS",) * self._gateway.authenticator.admits_anonymous
        return "PLAIN", "AMQPLAIN", *by_certificate, *anonymous

    def _identify(self, properties: dict[str, Any]) -> None:
        self.product = str(properties.get("product"))[: wire.NAME_CHARACTERS_MAX]
        if isinstance(claimed := properties.get("capabilities"), dict):
            self._capabilities = {each for each in _CAPABILITIES if claimed.get(each) is True}
        name = properties.get("connection_name")
        is_named = isinstance(name, str) and name != ""
        own = str(name) if is_named else f"{PROTOCOL}-{secrets.token_hex(6)}"
        self._client_id = own[: wire.NAME_CHARACTERS_MAX]

    def _take_credentials(self, mechanism: str, response: bytes) -> None:
        if mechanism not in (offered := self._mechanisms()):
            message = f"The SASL mechanism {quoted(mechanism)} is not offered."
            problem = Problem(LOGIN_FAILED.code, message, f"Use {' or '.join(offered)}.")
            raise Violation(Reply.ACCESS_REFUSED, problem)
        if mechanism == "PLAIN":
            self.user, self._password = _plain(response)
        elif mechanism == "AMQPLAIN":
            self.user, self._password = _amqplain(response)

    def _tune(self, asked: commands.Connection.TuneOk) -> None:
        """A limit of 0 means that the client has none of its own."""
        self.channel_max = asked.channel_max or CHANNEL_MAX
        self.frame_bytes_max = asked.frame_max or frames.FRAME_BYTES_MAX
        self.heartbeat_s = asked.heartbeat
        if self.channel_max > CHANNEL_MAX:
            message = f"A channel_max of {self.channel_max:,} is over the node's {CHANNEL_MAX:,}."
            raise violation(Reply.NOT_ALLOWED, message)
        least, most = frames.FRAME_BYTES_MIN, frames.FRAME_BYTES_MAX
        if not least <= self.frame_bytes_max <= most:
            message = f"A frame_max of {self.frame_bytes_max:,} is not from {least:,} to {most:,}."
            raise violation(Reply.NOT_ALLOWED, message)

    def _send(self, method: type[Method], **fields: Any) -> None:
        self._socket.write(methods.encode(0, method, **fields))


def _plain(response: bytes) -> tuple[str, str]:
    try:
        acting_as, user, password = response.decode().split("\0")
    except ValueError:
        raise Violation(Reply.ACCESS_REFUSED, LOGIN_FAILED) from None
    if acting_as not in ("", user):
        raise Violation(Reply.ACCESS_REFUSED, LOGIN_FAILED)
    return user, password


def _amqplain(response: bytes) -> tuple[str, str]:
    fields = tables.decode_fields(response)
    user, password = fields.get("LOGIN"), fields.get("PASSWORD")
    if not (isinstance(user, str) and isinstance(password, str)):
        raise Violation(Reply.ACCESS_REFUSED, LOGIN_FAILED)
    return user, password
