"""AMQP 0-9-1 frames as a client sees them. It checks nothing, so wrong operations can be sent.

Methods are pika's, and content headers are read here, so nothing is shared with the node's codec.
"""

import struct
from io import BytesIO
from typing import NamedTuple

from pika import spec

PROTOCOL_HEADER = b"AMQP\0\0\x09\x01"
METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
FRAME_BYTES_MAX = 131_072

# In the order of their flags, each with the letter of its type. "s" is a short string here.
_PROPERTIES = {
    "content_type": "s",
    "content_encoding": "s",
    "headers": "F",
    "delivery_mode": "B",
    "priority": "B",
    "correlation_id": "s",
    "reply_to": "s",
    "expiration": "s",
    "message_id": "s",
    "timestamp": "Q",
    "type": "s",
    "user_id": "s",
    "app_id": "s",
    "cluster_id": "s",
}
_FIELD_BYTES = dict(zip("tbBsuIifdDTlV", (1, 1, 1, 2, 2, 4, 4, 4, 8, 5, 8, 8, 0), strict=True))
_METHODS = {each.NAME.lower(): each for each in spec.methods.values()}


class Field(NamedTuple):
    """A table's value with its exact type. Plain `str` is S, `int` is l, and `None` is V."""

    kind: str
    data: bytes


def frame(kind, channel, payload):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def method_frame(channel, name, /, **fields):
    """`name` is in lower case, such as "queue.declare"."""
    method = _METHODS[name](**fields)
    return frame(METHOD, channel, struct.pack(">I", method.INDEX) + b"".join(method.encode()))


def content_frames(channel, properties, body, frame_bytes=FRAME_BYTES_MAX):
    flags, encoded = 0, b""
    for place, (name, kind) in enumerate(_PROPERTIES.items()):
        if (value := properties.get(name)) is not None:
            flags |= 0x8000 >> place
            if kind == "F":
                encoded += _field(value)[1:]
            else:
                encoded += _short(value) if kind == "s" else struct.pack(f">{kind}", value)
    header = frame(HEADER, channel, struct.pack(">HHQH", 60, 0, len(body), flags) + encoded)
    room = frame_bytes - 8
    parts = (body[at : at + room] for at in range(0, len(body), room))
    return [header, *(frame(BODY, channel, each) for each in parts)]


def _short(text):
    return bytes([len(text.encode())]) + text.encode()


def _field(value):
    match value:
        case None:
            return b"V"
        case bool():
            return b"t" + bytes([value])
        case int():
            return b"l" + struct.pack(">q", value)
        case Field(kind, data) if kind in _FIELD_BYTES:
            return kind.encode() + data
        case Field(kind, data):
            pass
        case str():
            kind, data = "S", value.encode(errors="surrogateescape")
        case list():
            kind, data = "A", b"".join(map(_field, value))
        case dict():
            kind, data = "F", b"".join(_short(key) + _field(each) for key, each in value.items())
    return kind.encode() + struct.pack(">I", len(data)) + data


def _read_short(stream):
    return stream.read(stream.read(1)[0]).decode(errors="surrogateescape")


def _read_field(stream, kind=None):
    kind = kind or stream.read(1).decode()
    size = _FIELD_BYTES[kind] if kind in _FIELD_BYTES else int.from_bytes(stream.read(4))
    data = stream.read(size)
    assert len(data) == size, "a field is cut short"
    inner, items = BytesIO(data), []
    match kind:
        case "V":
            return None
        case "l":
            return int.from_bytes(data, signed=True)
        case "S":
            return data.decode(errors="surrogateescape")
        case "A":
            while inner.tell() < size:
                items.append(_read_field(inner))
            return items
        case "F":
            while inner.tell() < size:
                items.append((_read_short(inner), _read_field(inner)))
            return dict(items)
    return Field(kind, data)


def _read_header(payload):
    size, flags = struct.unpack_from(">4xQH", payload)
    stream, properties = BytesIO(payload[14:]), {}
    for place, (name, kind) in enumerate(_PROPERTIES.items()):
        if not flags & 0x8000 >> place:
            continue
        if kind in "BQ":
            properties[name] = int.from_bytes(stream.read(struct.calcsize(kind)))
        else:
            properties[name] = _read_short(stream) if kind == "s" else _read_field(stream, "F")
    assert not stream.read(), "bytes follow the last property"
    return size, properties


class Command(NamedTuple):
    """A method, with its content if it has any."""

    channel: int
    name: str
    fields: dict
    properties: dict | None = None
    body: bytes = b""


class Reader:
    """Puts a broker's output together into commands, and fails if it breaks the framing rules."""

    def __init__(self, frame_bytes=FRAME_BYTES_MAX):
        self.frame_bytes, self._buffer, self._partial = frame_bytes, bytearray(), {}

    def read(self, data):
        self._buffer += data
        commands = []
        while len(self._buffer) >= 7:
            kind, channel, size = struct.unpack_from(">BHI", self._buffer)
            assert kind != BODY or size + 8 <= self.frame_bytes, "a frame is too large"
            if len(self._buffer) < size + 8:
                break
            assert self._buffer[size + 7] == 0xCE, "a frame has no end mark"
            payload = bytes(self._buffer[7 : size + 7])
            del self._buffer[: size + 8]
            if kind != HEARTBEAT and (command := self._assemble(kind, channel, payload)):
                commands.append(command)
        return commands

    def _assemble(self, kind, channel, payload):
        command, size = self._partial.pop(channel, (None, None))
        expected = METHOD if command is None else HEADER if size is None else BODY
        assert kind == expected, f"channel {channel} got a frame of type {kind}, not {expected}"
        if kind == METHOD:
            method = spec.methods[int.from_bytes(payload[:4])]()
            method.decode(payload, 4)
            command = Command(channel, method.NAME.lower(), vars(method))
            if not spec.has_content(method.INDEX):
                return command
        elif kind == HEADER:
            size, properties = _read_header(payload)
            command = command._replace(properties=properties)
        else:
            command = command._replace(body=command.body + payload)
        if len(command.body) == size:
            return command
        self._partial[channel] = command, size
        return None


def opening(user="guest", password="guest", virtual_host="/", frame_bytes=FRAME_BYTES_MAX):
    """Return what a client sends to open a connection. The broker answers each item once."""
    wanted = "consumer_cancel_notify", "authentication_failure_close", "connection.blocked"
    client = {"capabilities": dict.fromkeys(wanted, True)}
    login = f"\0{user}\0{password}"
    return [
        PROTOCOL_HEADER,
        method_frame(0, "connection.startok", client_properties=client, response=login),
        method_frame(0, "connection.tuneok", channel_max=64, frame_max=frame_bytes, heartbeat=0)
        + method_frame(0, "connection.open", virtual_host=virtual_host),
    ]
