"""Turns a client's bytes into packets.

The codec is written here because every MQTT message passes through it. It must be compiled with
the other hot modules, and refuse an oversized packet before buffering it.
"""

from typing import Final

from meshmq.errors import quoted
from meshmq_node.protocols.mqtt import packets
from meshmq_node.protocols.mqtt.fields import Cursor, decode_properties
from meshmq_node.protocols.mqtt.packets import (
    V5,
    V31,
    V311,
    Kind,
    Packet,
    Properties,
    Property,
    Reason,
    Violation,
    forbidden,
    malformed,
)
from meshmq_node.statemachine.mqtt.filters import QUEUE_PREFIXES

CONTROL_BYTES_MAX: Final = 256 * 2**10  # The size limit for every packet except PUBLISH.
RUN_PACKETS_MAX: Final = 1024

_MESSAGE_PROPERTIES = {
    Property.PAYLOAD_FORMAT,
    Property.MESSAGE_EXPIRY,
    Property.CONTENT_TYPE,
    Property.RESPONSE_TOPIC,
    Property.CORRELATION_DATA,
    Property.USER,
}
# An application that forwards a message with the properties that it came with sends subscription
# identifiers too. MQTT forbids that, but Mosquitto ignores them, and so does a node.
PUBLISH_PROPERTIES = _MESSAGE_PROPERTIES | {Property.ALIAS, Property.SUBSCRIPTION_ID}
_WILL_PROPERTIES = _MESSAGE_PROPERTIES | {Property.WILL_DELAY}
_CONNECT_PROPERTIES = {
    Property.SESSION_EXPIRY,
    Property.RECEIVE_MAXIMUM,
    Property.PACKET_SIZE_MAXIMUM,
    Property.ALIAS_MAXIMUM,
    Property.REQUEST_RESPONSE_INFORMATION,
    Property.REQUEST_PROBLEM_INFORMATION,
    Property.AUTHENTICATION_METHOD,
    Property.AUTHENTICATION_DATA,
    Property.USER,
}
_ACK_PROPERTIES = {Property.REASON_STRING, Property.USER}
_DISCONNECT_PROPERTIES = _ACK_PROPERTIES | {Property.SESSION_EXPIRY, Property.SERVER_REFERENCE}

# The first byte of each packet, other than PUBLISH, that a client may send after its CONNECT.
_KINDS = {
    0x40: Kind.PUBACK,
    0x50: Kind.PUBREC,
    0x62: Kind.PUBREL,
    0x70: Kind.PUBCOMP,
    0x82: Kind.SUBSCRIBE,
    0xA2: Kind.UNSUBSCRIBE,
    0xC0: Kind.PINGREQ,
    0xE0: Kind.DISCONNECT,
}
# Mosquitto up to 2.0.11 lets a PUBACK carry a QoS flag, and a PUBLISH of QoS 0 the DUP flag, so
# devices that set them exist. MQTT 3.1 also sets DUP on the other packets that it resends.
_KINDS_OF_V311 = _KINDS | {0x42: Kind.PUBACK, 0x38: Kind.PUBLISH, 0x39: Kind.PUBLISH}
_KINDS_OF_V31 = _KINDS_OF_V311 | {0x6A: Kind.PUBREL, 0x8A: Kind.SUBSCRIBE, 0xAA: Kind.UNSUBSCRIBE}
_KINDS_BY_LEVEL = {V31: _KINDS_OF_V31, V311: _KINDS_OF_V311, V5: _KINDS}
_LEVELS = {"MQIsdp": (V31,), "MQTT": (V311, V5)}
_BRIDGE_FLAG = 0x80  # Mosquitto's bridges add it to the protocol level.
# There is no QoS 3, and no DUP flag at QoS 0.
_PUBLISH_BYTES: Final = frozenset(b"\x30\x31\x32\x33\x34\x35\x3a\x3b\x3c\x3d")


class Reader:
    __slots__ = (
        "_at",
        "_data",
        "_is_bridge",
        "_kinds",
        "_missing",
        "_pieces",
        "packet_bytes_max",
        "unread",
        "version",
    )

    def __init__(self, packet_bytes_max: int) -> None:
        self.packet_bytes_max = packet_bytes_max
        self.version = 0  # Known as soon as the CONNECT has said it, even if the rest is bad.
        self.unread = 0
        self._data = b""
        self._at = 0
        # New input is joined to `_data` only when a packet is complete, so that a large packet is
        # copied once.
        self._pieces: bytearray | None = None
        self._missing = 0
        self._kinds = _KINDS
        self._is_bridge = False

    @property
    def missing(self) -> int:
        """How many bytes of the current packet have yet to arrive."""
        return max(self._missing, 0)

    def feed(self, data: bytes) -> None:
        if not self.unread:
            self._data, self._at = data, 0
        elif self._pieces is None:
            self._pieces = bytearray(data)
        else:
            self._pieces += data
        self.unread += len(data)
        self._missing -= len(data)

    def take(self) -> Packet | None:
        """Return the next packet, or None until more has come. Raises Violation."""
        if self._missing > 0 or not self.unread:
            return None
        if self._pieces is not None:
            self._data, self._at, self._pieces = self._data[self._at :] + self._pieces, 0, None
        data, start = self._data, self._at
        first = data[start]
        if not (first in _PUBLISH_BYTES or first in self._kinds if self.version else first == 0x10):
            raise self._unexpected(first)
        cursor = self._bounds(start)
        if cursor is None:
            self._data, self._at = data[start:], 0
            return None
        self._at = cursor.end
        packet = self._decode(first, cursor, start)
        self.unread = len(data) - self._at
        if not self.unread:
            self._data, self._at = b"", 0  # An idle connection holds no buffer.
        return packet

    def _bounds(self, start: int) -> Cursor | None:
        """Find one packet's bounds. Its length is checked before its body is awaited."""
        data, size, shift, at = self._data, 0, 0, start + 1
        while True:
            if at == len(data):
                return None
            byte, at = data[at], at + 1
            size, shift = size | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                break
            if shift == 28:
                raise malformed("its length takes more than four bytes")
        whole, limit = at + size - start, self.packet_bytes_max
        if whole > (limit := limit if data[start] >> 4 == 3 else min(limit, CONTROL_BYTES_MAX)):
            message = (
                f"A packet of {whole:,} bytes is over the limit of {limit:,}, and was dropped."
            )
            raise Violation(Reason.PACKET_TOO_LARGE, message, "Send a smaller one.")
        self._missing = at + size - len(data)
        return None if self._missing > 0 else Cursor(data, at, at + size)

    def _unexpected(self, first: int) -> Violation:
        if not self.version:
            return forbidden("anything before CONNECT")
        if first >> 4 in (0, Kind.PUBLISH) or first >> 4 in _KINDS.values():
            return malformed(f"no packet starts with {first:#04x}")
        return forbidden(f"a client to send {Kind(first >> 4).name} now")

    def _decode(self, first: int, cursor: Cursor, start: int) -> Packet:
        if first >> 4 == 3:
            return self._publishes(first, cursor, start)
        packet: Packet
        match kind := self._kinds.get(first, Kind.CONNECT):
            case Kind.CONNECT:
                packet = self._connect(cursor)
            case Kind.SUBSCRIBE:
                packet = self._subscribe(cursor)
            case Kind.UNSUBSCRIBE:
                packet = self._unsubscribe(cursor)
            case Kind.PINGREQ:
                packet = packets.Ping()
            case Kind.DISCONNECT:
                reason, properties = self._reason_and_properties(cursor, _DISCONNECT_PROPERTIES)
                packet = packets.Disconnect(reason, properties.get(Property.SESSION_EXPIRY))
            case _:
                packet = self._acks(kind, first, cursor)
        cursor.finish()
        return packet

    def _publishes(self, first: int, cursor: Cursor, start: int) -> packets.Publishes:
        """Decode a PUBLISH, with all that follow it with the same flags."""
        data, run = self._data, packets.Publishes(first >> 1 & 3, bool(first & 1))
        self._add_publish(run, cursor)
        try:
            while self._at < len(data) and data[self._at] == first:
                if len(run.ids) >= RUN_PACKETS_MAX or (more := self._bounds(self._at)) is None:
                    break
                self._add_publish(run, more)
                self._at = more.end
        except Violation:
            pass  # The next `take` raises it again, after the good packets have been handled.
        run.size, self._missing = self._at - start, 0
        return run

    def _add_publish(self, run: packets.Publishes, cursor: Cursor) -> None:
        topic = cursor.binary()
        packet_id = cursor.packet_id() if run.qos else 0
        run.properties.append(cursor.property_bytes() if self.version == V5 else b"")
        run.topics.append(topic)
        run.ids.append(packet_id)
        run.payloads.append(self._data[cursor.at : cursor.end])
        run.largest = max(run.largest, cursor.end - cursor.at)

    def _acks(self, kind: Kind, first: int, cursor: Cursor) -> packets.Acks:
        ids = [cursor.packet_id()]
        reason, _ = self._reason_and_properties(cursor, _ACK_PROPERTIES)
        data, at = self._data, cursor.end
        last = at if reason else min(len(data) - 3, at + 4 * (RUN_PACKETS_MAX - 1))
        while at < last and data[at] == first and data[at + 1] == 2:
            if not (packet_id := data[at + 2] << 8 | data[at + 3]):
                break
            ids.append(packet_id)
            at += 4
        self._at = at
        return packets.Acks(kind, ids, reason)

    def _reason_and_properties(
        self, cursor: Cursor, allowed: set[Property]
    ) -> tuple[int, Properties]:
        """In MQTT 5, a packet may stop before its reason code, or before its properties."""
        reason = cursor.number(1) if self.version == V5 and cursor.has_more else 0
        return reason, self._properties(cursor, allowed) if cursor.has_more else {}

    def _properties(self, cursor: Cursor, allowed: set[Property]) -> Properties:
        return decode_properties(cursor.property_bytes(), allowed) if self.version == V5 else {}

    def _connect(self, cursor: Cursor) -> packets.Connect:
        self._read_protocol(cursor)
        level, flags = self.version, cursor.number(1)
        if level == V31:  # MQTT 3.1 lets unused flags have any value.
            flags &= 0xFE if flags & 0x04 else 0xC2
        has_user, has_password, has_will = flags & 0x80, flags & 0x40, flags & 0x04
        will_qos = flags >> 3 & 3
        if flags & 0x01 or will_qos == 3 or (flags & 0x38 and not has_will):
            raise malformed(f"its CONNECT flags are {flags:#04x}")
        if has_password and not has_user and level != V5:
            raise malformed("it has a password and no user name")
        keep_alive_s = cursor.number(2)
        properties = self._properties(cursor, _CONNECT_PROPERTIES)
        connect = packets.Connect(cursor.text(), bool(flags & 0x02), keep_alive_s, properties)
        if has_will:
            properties = self._properties(cursor, _WILL_PROPERTIES)
            topic, payload = cursor.text(), cursor.binary()
            connect.will = packets.Will(topic, payload, will_qos, bool(flags & 0x20), properties)
        # MQTT 3.1 lets a packet end before the user name or the password that its flags announce.
        connect.user = cursor.text() if has_user and (cursor.has_more or level != V31) else ""
        if has_password and (cursor.has_more or level != V31):
            connect.password = cursor.binary()
        connect.is_bridge = self._is_bridge
        return connect

    def _read_protocol(self, cursor: Cursor) -> None:
        name, announced = cursor.text(), cursor.number(1)
        if name not in _LEVELS:
            raise malformed(f"it names the protocol {quoted(name)}")
        level = announced & ~_BRIDGE_FLAG
        if level not in _LEVELS[name]:
            self.version = V311  # Clients of every version can read a refusal in 3.1.1.
            message = f"Level {announced} of the protocol {name} is not supported."
            raise Violation(Reason.UNSUPPORTED_VERSION, message, "Use MQTT 3.1, 3.1.1 or 5.")
        self.version = level
        self._kinds = _KINDS_BY_LEVEL[level]
        # In MQTT 5, a bridge uses subscription options instead.
        self._is_bridge = announced != level and level != V5

    def _subscribe(self, cursor: Cursor) -> packets.Subscribe:
        packet = packets.Subscribe(cursor.packet_id(), [])
        properties = self._properties(cursor, {Property.SUBSCRIPTION_ID, Property.USER})
        packet.identifier = properties.get(Property.SUBSCRIPTION_ID, 0)
        while cursor.has_more:
            text, options = cursor.text(), cursor.number(1)
            qos, handling = options & 3, options >> 4
            if qos == 3 or handling > 2 or (self.version != V5 and options > 2):
                raise malformed(f"the options of {quoted(text)} are {options:#04x}")
            no_local, retain_as_published = bool(options & 4), bool(options & 8)
            if self._is_bridge:  # No Local cannot apply to messages that other consumers share.
                no_local, retain_as_published = not text.startswith(QUEUE_PREFIXES), True
            request = packets.Request(text, qos, no_local, retain_as_published, handling)
            packet.requests.append(request)
        if not packet.requests:
            raise forbidden("a SUBSCRIBE with no filter")
        return packet

    def _unsubscribe(self, cursor: Cursor) -> packets.Unsubscribe:
        packet = packets.Unsubscribe(cursor.packet_id(), [])
        self._properties(cursor, {Property.USER})
        while cursor.has_more:
            packet.filters.append(cursor.text())
        if not packet.filters:
            raise forbidden("an UNSUBSCRIBE with no filter")
        return packet
