"""A client's half of the MQTT codec. It shares no code with the node's, and so can check it."""

from dataclasses import dataclass, field

CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = range(2, 8)
SUBACK, UNSUBACK, PINGRESP, DISCONNECT = 9, 11, 13, 14
PING = b"\xc0\x00"

# Each property's number, and its width in bytes or its type.
PROPERTIES = {
    "payload_format": (1, 1),
    "message_expiry": (2, 4),
    "content_type": (3, "text"),
    "response_topic": (8, "text"),
    "correlation_data": (9, "binary"),
    "subscription_id": (11, "varying"),
    "session_expiry": (17, 4),
    "assigned_client_id": (18, "text"),
    "server_keep_alive": (19, 2),
    "authentication_method": (21, "text"),
    "request_problem_information": (23, 1),
    "will_delay": (24, 4),
    "request_response_information": (25, 1),
    "response_information": (26, "text"),
    "reason_string": (31, "text"),
    "receive_maximum": (33, 2),
    "alias_maximum": (34, 2),
    "alias": (35, 2),
    "user": (38, "pair"),
    "packet_size_maximum": (39, 4),
}
_NAMES = {number: (name, kind) for name, (number, kind) in PROPERTIES.items()}
_REPEATABLE = "user", "subscription_id"


def varying(number):
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + varying(rest) if rest else bytes([low])


def counted(value):
    data = value.encode() if isinstance(value, str) else value
    return len(data).to_bytes(2) + data


def packet(first, rest):
    return bytes([first]) + varying(len(rest)) + rest


def properties(version, **given):
    encoded = b""
    for name, values in given.items():
        number, kind = PROPERTIES[name]
        for value in values if isinstance(values, list) else [values]:
            if kind == "pair":
                encoded += bytes([number]) + counted(value[0]) + counted(value[1])
            elif isinstance(kind, int):
                encoded += bytes([number]) + value.to_bytes(kind)
            else:
                encoded += bytes([number]) + (varying if kind == "varying" else counted)(value)
    return varying(len(encoded)) + encoded if version == 5 else b""


def will(version, topic, payload, qos=1, retain=False, **given):
    flags = 4 | qos << 3 | retain << 5
    return flags, properties(version, **given) + counted(topic) + counted(payload)


def connect(version, client_id, clean=True, keep_alive=0, will=(0, b""), login=(), **given):
    flags = clean << 1 | will[0] | (0, 0x80, 0xC0)[len(login)]
    name = "MQIsdp" if version & 0x7F == 3 else "MQTT"
    head = counted(name) + bytes([version, flags]) + keep_alive.to_bytes(2)
    tail = counted(client_id) + will[1] + b"".join(map(counted, login))
    return packet(0x10, head + properties(version, **given) + tail)


def publish(version, topic, payload, qos=0, id=0, retain=False, dup=False, **given):
    head = counted(topic) + (id.to_bytes(2) if qos else b"") + properties(version, **given)
    return packet(0x30 | dup << 3 | qos << 1 | retain, head + payload)


def ack(kind, id, reason=0):
    return packet(kind << 4 | 2 * (kind == PUBREL), id.to_bytes(2) + bytes([reason] * (reason > 0)))


def subscribe(version, id, options_by_filter, **given):
    listed = b"".join(counted(text) + bytes([options]) for text, options in options_by_filter)
    return packet(0x82, id.to_bytes(2) + properties(version, **given) + listed)


def unsubscribe(version, id, filters):
    return packet(0xA2, id.to_bytes(2) + properties(version) + b"".join(map(counted, filters)))


def disconnect(version, reason=0, **given):
    return packet(0xE0, bytes([reason]) + properties(5, **given) if version == 5 else b"")


@dataclass
class Packet:
    kind: int
    size: int = 0
    id: int = 0
    reason: int = 0
    properties: dict = field(default_factory=dict)
    is_present: bool = False
    codes: bytes = b""
    topic: str = ""
    payload: bytes = b""
    qos: int = 0
    retain: bool = False
    dup: bool = False


class _Fields:
    def __init__(self, data):
        self.data, self.at = data, 0

    @property
    def left(self):
        return len(self.data) - self.at

    def take(self, count):
        if count > self.left:
            raise EOFError
        self.at += count
        return bytes(self.data[self.at - count : self.at])

    def read(self, kind):
        if isinstance(kind, int):
            return int.from_bytes(self.take(kind))
        if kind == "varying":
            rest, low = divmod(self.read(1), 128)
            return low + 128 * self.read(kind) if rest else low
        if kind == "pair":
            return self.read("text"), self.read("text")
        data = self.take(self.read(2))
        assert kind == "binary" or b"\0" not in data
        return data if kind == "binary" else data.decode()

    def properties(self):
        inner, found = _Fields(self.take(self.read("varying"))), {}
        while inner.left:
            name, kind = _NAMES[inner.read(1)]
            if name in _REPEATABLE:
                found.setdefault(name, []).append(inner.read(kind))
            else:
                assert name not in found
                found[name] = inner.read(kind)
        return found


class Parser:
    """Parses a server's packets, and fails on anything that a server may not send."""

    def __init__(self, version):
        self.version = version
        self._buffer = bytearray()

    def feed(self, data):
        self._buffer += data
        fields, found, end = _Fields(self._buffer), [], 0
        while True:
            try:
                first, rest = fields.read(1), fields.take(fields.read("varying"))
            except EOFError:
                del self._buffer[:end]
                return found
            found.append(self._parse(first, _Fields(rest)))
            found[-1].size, end = fields.at - end, fields.at

    def _parse(self, first, fields):
        read, is_v5 = Packet(first >> 4), self.version == 5
        if read.kind == PUBLISH:
            read.dup, read.qos, read.retain = bool(first & 8), first >> 1 & 3, bool(first & 1)
            read.topic, read.id = fields.read("text"), fields.read(2) if read.qos else 0
            read.properties = fields.properties() if is_v5 else {}
            read.payload = fields.take(fields.left)
            assert read.qos < 3 and bool(read.id) == bool(read.qos) >= read.dup
            assert not {"+", "#"} & set(read.topic) and (read.topic or read.properties["alias"])
            return read
        assert first & 15 == 2 * (read.kind == PUBREL)
        assert read.kind in (*range(2, 8), SUBACK, UNSUBACK, PINGRESP, *[DISCONNECT] * is_v5)
        if read.kind == CONNACK:
            read.is_present, read.reason = {0: False, 1: True}[fields.read(1)], fields.read(1)
        elif read.kind < PINGRESP:
            read.id = fields.read(2)
        if read.kind not in (CONNACK, SUBACK, UNSUBACK) and is_v5 and fields.left:
            read.reason = fields.read(1)
        read.properties = fields.properties() if is_v5 and fields.left else {}
        if read.kind == SUBACK or (read.kind == UNSUBACK and is_v5):
            read.codes = fields.take(fields.left)
        assert not fields.left
        return read
