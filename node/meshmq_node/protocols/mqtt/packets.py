"""The decoded forms of the packets that a client sends, and the protocol's constants."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Final

from meshmq.errors import MeshMQError, Problem

PORT = 1883
# The protocol levels.
V31: Final = 3
V311: Final = 4
V5: Final = 5


class Kind(IntEnum):
    CONNECT = 1
    CONNACK = 2
    PUBLISH = 3
    PUBACK = 4
    PUBREC = 5
    PUBREL = 6
    PUBCOMP = 7
    SUBSCRIBE = 8
    SUBACK = 9
    UNSUBSCRIBE = 10
    UNSUBACK = 11
    PINGREQ = 12
    PINGRESP = 13
    DISCONNECT = 14
    AUTH = 15


class Reason(IntEnum):
    """The reason codes of MQTT 5 that a node sends. From FAILED on, they are failures."""

    SUCCESS = 0x00
    NO_SUBSCRIPTION_EXISTED = 0x11
    FAILED = 0x80
    MALFORMED_PACKET = 0x81
    PROTOCOL_ERROR = 0x82
    IMPLEMENTATION_SPECIFIC = 0x83
    UNSUPPORTED_VERSION = 0x84
    CLIENT_ID_INVALID = 0x85
    BAD_USER_OR_PASSWORD = 0x86
    NOT_AUTHORIZED = 0x87
    SERVER_UNAVAILABLE = 0x88
    SERVER_BUSY = 0x89
    SHUTTING_DOWN = 0x8B
    BAD_AUTHENTICATION_METHOD = 0x8C
    KEEP_ALIVE_TIMEOUT = 0x8D
    SESSION_TAKEN_OVER = 0x8E
    FILTER_INVALID = 0x8F
    TOPIC_INVALID = 0x90
    PACKET_ID_NOT_FOUND = 0x92
    RECEIVE_MAXIMUM_EXCEEDED = 0x93
    ALIAS_INVALID = 0x94
    PACKET_TOO_LARGE = 0x95
    QUOTA_EXCEEDED = 0x97
    ADMINISTRATIVE_ACTION = 0x98


class Property(IntEnum):
    PAYLOAD_FORMAT = 0x01
    MESSAGE_EXPIRY = 0x02
    CONTENT_TYPE = 0x03
    RESPONSE_TOPIC = 0x08
    CORRELATION_DATA = 0x09
    SUBSCRIPTION_ID = 0x0B
    SESSION_EXPIRY = 0x11
    ASSIGNED_CLIENT_ID = 0x12
    SERVER_KEEP_ALIVE = 0x13
    AUTHENTICATION_METHOD = 0x15
    AUTHENTICATION_DATA = 0x16
    REQUEST_PROBLEM_INFORMATION = 0x17
    WILL_DELAY = 0x18
    REQUEST_RESPONSE_INFORMATION = 0x19
    RESPONSE_INFORMATION = 0x1A
    SERVER_REFERENCE = 0x1C
    REASON_STRING = 0x1F
    RECEIVE_MAXIMUM = 0x21
    ALIAS_MAXIMUM = 0x22
    ALIAS = 0x23
    USER = 0x26  # Its value is a list of (name, value).
    PACKET_SIZE_MAXIMUM = 0x27


Properties = dict[Property, Any]


class Violation(MeshMQError):
    """The client broke the protocol or a limit, so its connection ends with this reason."""

    def __init__(self, reason: Reason, message: str, remedy: str = "") -> None:
        super().__init__(Problem(reason.name.lower().replace("_", "-"), message, remedy))
        self.reason = reason


def malformed(fault: str) -> Violation:
    return Violation(Reason.MALFORMED_PACKET, f"A packet is malformed: {fault}.")


def forbidden(fault: str) -> Violation:
    return Violation(Reason.PROTOCOL_ERROR, f"MQTT does not allow {fault}.")


@dataclass(slots=True)
class Will:
    topic: str
    payload: bytes
    qos: int
    retain: bool
    properties: Properties


@dataclass(slots=True)
class Connect:
    client_id: str
    clean_start: bool
    keep_alive_s: int
    properties: Properties
    will: Will | None = None
    user: str = ""
    password: bytes = field(default=b"", repr=False)
    is_bridge: bool = False


class Publishes:
    """Consecutive PUBLISH packets with the same flags. Each list has an item for each packet.

    The properties stay encoded, so that the result of decoding them can be cached.
    """

    def __init__(self, qos: int, retain: bool) -> None:
        self.qos = qos
        self.retain = retain
        self.topics: list[bytes] = []
        self.properties: list[bytes] = []
        self.ids: list[int] = []  # Each is 0 at QoS 0.
        self.payloads: list[bytes] = []
        self.size = 0  # The size of all the packets.
        self.largest = 0  # The size of the largest payload.


@dataclass(slots=True)
class Acks:
    """Consecutive packets of one kind: PUBACK, PUBREC, PUBREL or PUBCOMP."""

    kind: Kind
    ids: list[int]
    reason: int = 0


@dataclass(frozen=True, slots=True)
class Request:
    """A filter in a SUBSCRIBE, with its options."""

    filter: str
    qos: int
    no_local: bool = False
    retain_as_published: bool = False
    retain_handling: int = 0


@dataclass(slots=True)
class Subscribe:
    id: int
    requests: list[Request]
    identifier: int = 0


@dataclass(slots=True)
class Unsubscribe:
    id: int
    filters: list[str]


@dataclass(slots=True)
class Ping:
    pass


@dataclass(slots=True)
class Disconnect:
    reason: int = 0
    session_expiry_s: int | None = None


Packet = Connect | Publishes | Acks | Subscribe | Unsubscribe | Ping | Disconnect
