"""Encodes the packets that a node sends, and maps each problem to a reason code."""

from dataclasses import dataclass

from meshmq.envelope_bytes import BYTES
from meshmq.errors import Problem
from meshmq_node.protocols.mqtt.fields import encode_properties, varying_number
from meshmq_node.protocols.mqtt.packets import V5, V31, V311, Kind, Properties, Property, Reason

PACKET_BYTES_MAX = 2**28 + 4
PINGRESP = b"\xd0\x00"

_REASONS = {
    "login-failed": Reason.BAD_USER_OR_PASSWORD,
    "site-not-listed": Reason.NOT_AUTHORIZED,
    "not-exported": Reason.NOT_AUTHORIZED,
    "tenant-not-found": Reason.NOT_AUTHORIZED,
    "invalid-tenant-name": Reason.BAD_USER_OR_PASSWORD,
    "no-quorum": Reason.SERVER_UNAVAILABLE,
    "standby-unreachable": Reason.SERVER_UNAVAILABLE,
    "overloaded": Reason.SERVER_BUSY,
    "node-stopping": Reason.SHUTTING_DOWN,
    "session-deleted": Reason.ADMINISTRATIVE_ACTION,
    "session-purged": Reason.ADMINISTRATIVE_ACTION,
    "invalid-topic": Reason.TOPIC_INVALID,
    "invalid-subscription": Reason.FILTER_INVALID,
    "rate-limited": Reason.QUOTA_EXCEEDED,
    "limit-reached": Reason.QUOTA_EXCEEDED,
    "queue-full": Reason.QUOTA_EXCEEDED,
    "tenant-full": Reason.QUOTA_EXCEEDED,
    "outbox-full": Reason.QUOTA_EXCEEDED,
    "retained-full": Reason.QUOTA_EXCEEDED,
    "disk-full": Reason.QUOTA_EXCEEDED,
    "client-too-slow": Reason.QUOTA_EXCEEDED,
    **{reason.name.lower().replace("_", "-"): reason for reason in Reason},
}
# The CONNACK codes of MQTT 3.1.1. For any other reason, the node closes the connection with no
# CONNACK.
_RETURN_CODES = {
    Reason.SUCCESS: 0,
    Reason.UNSUPPORTED_VERSION: 1,
    Reason.CLIENT_ID_INVALID: 2,
    Reason.SERVER_UNAVAILABLE: 3,
    Reason.SERVER_BUSY: 3,
    Reason.QUOTA_EXCEEDED: 3,
    Reason.BAD_USER_OR_PASSWORD: 4,
    Reason.NOT_AUTHORIZED: 5,
}
_NOT_IN_CONNACK = Reason.SHUTTING_DOWN, Reason.SESSION_TAKEN_OVER, Reason.ADMINISTRATIVE_ACTION
_NOT_IN_DISCONNECT = Reason.SERVER_UNAVAILABLE


def reason_for(problem: Problem) -> Reason:
    return _REASONS.get(problem.code, Reason.IMPLEMENTATION_SPECIFIC)


def _packet(first: int, rest: bytes) -> bytes:
    return first.to_bytes() + varying_number(len(rest)) + rest


def _first_byte(kind: Kind) -> int:
    return kind << 4 | (2 if kind is Kind.PUBREL else 0)


def acks(kind: Kind, ids: list[int]) -> bytes:
    head, pieces = BYTES[_first_byte(kind)] + b"\2", []
    for packet_id in ids:
        pieces.append(head)
        pieces.append(BYTES[packet_id >> 8])
        pieces.append(BYTES[packet_id & 0xFF])
    return b"".join(pieces)


@dataclass(slots=True)
class Dialect:
    """Encodes packets in one client's protocol version, and within its size limit."""

    version: int = V311
    packet_bytes_max: int = PACKET_BYTES_MAX
    # Whether packets other than CONNACK and DISCONNECT may carry a reason string.
    wants_explanations: bool = True

    def connack(self, is_present: bool, properties: Properties) -> bytes:
        is_present = is_present and self.version != V31  # MQTT 3.1 has no such flag.
        return self._build(Kind.CONNACK, bytes((is_present, 0)), properties, b"", None)

    def refusal(self, problem: Problem) -> bytes:
        """The CONNACK that turns a client away."""
        reason = reason_for(problem)
        reason = Reason.SERVER_UNAVAILABLE if reason in _NOT_IN_CONNACK else reason
        code = reason if self.version == V5 else _RETURN_CODES.get(reason)
        return (
            b"" if code is None else self._build(Kind.CONNACK, bytes((0, code)), {}, b"", problem)
        )

    def disconnect(self, problem: Problem) -> bytes:
        if self.version != V5:
            return b""
        reason = reason_for(problem)
        reason = Reason.SERVER_BUSY if reason is _NOT_IN_DISCONNECT else reason
        return self._build(Kind.DISCONNECT, reason.to_bytes(), {}, b"", problem)

    def failure(self, kind: Kind, packet_id: int, reason: Reason, problem: Problem | None) -> bytes:
        """Encode an acknowledgement with a reason code. MQTT 3.1.1 has no place for the code."""
        if self.version != V5:
            return acks(kind, [packet_id])
        head = packet_id.to_bytes(2) + reason.to_bytes()
        return self._build(kind, head, {}, b"", problem if self.wants_explanations else None)

    def suback(self, packet_id: int, results: list[int | Problem]) -> bytes:
        """Each result is the QoS that was granted, or why none was."""
        problems = [each for each in results if isinstance(each, Problem)]
        codes = bytes(each if isinstance(each, int) else self._code(each) for each in results)
        is_explained = problems and self.wants_explanations and Reason.FAILED not in codes
        problem = problems[0] if is_explained else None
        return self._build(Kind.SUBACK, packet_id.to_bytes(2), {}, codes, problem)

    def unsuback(self, packet_id: int, existed: list[bool]) -> bytes:
        codes = bytes(
            Reason.SUCCESS if each else Reason.NO_SUBSCRIPTION_EXISTED for each in existed
        )
        codes = codes if self.version == V5 else b""
        return self._build(Kind.UNSUBACK, packet_id.to_bytes(2), {}, codes, None)

    def _code(self, problem: Problem) -> int:
        reason = reason_for(problem)
        # For a forbidden filter, MQTT 5 also allows 0x87 and a reason string, but Paho's
        # conformance suite does not.
        return reason if self.version == V5 and reason != Reason.NOT_AUTHORIZED else Reason.FAILED

    def _build(
        self, kind: Kind, head: bytes, properties: Properties, tail: bytes, problem: Problem | None
    ) -> bytes:
        """The explanation is left out if it would make the packet too large for the client."""
        if self.version != V5:
            return _packet(_first_byte(kind), head + tail)
        explanation = {Property.REASON_STRING: f"{problem.code}: {problem}"} if problem else {}
        encoded = encode_properties(properties | explanation)
        packet = _packet(_first_byte(kind), head + varying_number(len(encoded)) + encoded + tail)
        if problem and len(packet) > self.packet_bytes_max:
            return self._build(kind, head, properties, tail, None)
        return packet
