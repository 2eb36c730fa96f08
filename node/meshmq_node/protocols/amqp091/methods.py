"""Reads and writes any method, by pamqp's description of its fields.

pamqp's own marshalling suits a client. It refuses names that RabbitMQ allows, such as a queue's
with an `é` or a `$`, and takes a method that is cut short or has bytes left over.
"""

from typing import Any

from pamqp import commands
from pamqp.base import Frame as Method

from meshmq_node.protocols.amqp091 import frames, octets, tables
from meshmq_node.protocols.amqp091.errors import Reply, malformed, violation

_WIDTHS = {"octet": 1, "short": 2, "long": 4, "longlong": 8}
_LENGTH_WIDTHS = {"shortstr": 1, "longstr": 4, "table": 4}


def _layout(kind: type[Method]) -> list[tuple[str, list[str]]]:
    """Return each field's type and name. Neighbouring bits share an octet, and so an entry."""
    layout: list[tuple[str, list[str]]] = []
    for name in kind.attributes():
        if kind.amqp_type(name) == "bit" and layout and layout[-1][0] == "bit":
            layout[-1][1].append(name)
        else:
            layout.append((kind.amqp_type(name), [name]))
    return layout


_KINDS: dict[int, type[Method]] = dict(commands.INDEX_MAPPING)
_LAYOUTS = {index: _layout(kind) for index, kind in _KINDS.items()}


def ids(payload: bytes) -> tuple[int, int]:
    """Return a method's class id and method id, or zeros if it is too short to have them."""
    return divmod(int.from_bytes(payload[:4]), 1 << 16) if len(payload) >= 4 else (0, 0)


def decode(payload: bytes) -> Method:
    """Long strings are read as bytes: see `raw`. Raises Violation."""
    if len(payload) < 4:
        raise malformed("a method is too short to say which it is")
    kind = _KINDS.get(int.from_bytes(payload[:4]))
    if kind is None:
        class_id, method_id = ids(payload)
        message = f"AMQP 0-9-1 has no method {method_id} in class {class_id}."
        raise violation(Reply.COMMAND_INVALID, message)
    method = object.__new__(kind)
    at = 4
    for field_type, names in _LAYOUTS[kind.index]:
        start, at = at, at + (_WIDTHS.get(field_type) or _LENGTH_WIDTHS.get(field_type, 1))
        if field_type in _LENGTH_WIDTHS:
            start, at = at, at + int.from_bytes(payload[start:at])
        if at > len(payload):
            raise malformed(f"{kind.name.lower()} ends within its field {names[0]}")
        if field_type == "bit":
            for place, name in enumerate(names):
                setattr(method, name, bool(payload[start] >> place & 1))
        else:
            setattr(method, names[0], _read(field_type, names[0], payload[start:at]))
    if at < len(payload):
        raise malformed(f"{kind.name.lower()} has {len(payload) - at:,} bytes after its last field")
    return method


def _read(field_type: str, name: str, data: bytes) -> object:
    if field_type == "longstr":
        return data
    if field_type == "table":
        return tables.decode_fields(data)
    if field_type != "shortstr":
        return int.from_bytes(data)
    if (text := octets.text_or_none(data)) is None:
        raise malformed(f"its field {name} is not UTF-8")
    return text


def raw(long_string: str | bytes | None) -> bytes:
    """Return a long string's bytes. pamqp declares such a field as text, which it need not be."""
    return long_string.encode() if isinstance(long_string, str) else long_string or b""


def encode(channel: int, kind: type[Method], /, **fields: Any) -> bytes:
    """Return a method's frame. A field that is left out is zero or empty."""
    pieces = [kind.index.to_bytes(4)]
    for field_type, names in _LAYOUTS[kind.index]:
        if field_type == "bit":
            bits = sum(bool(fields.pop(name, 0)) << place for place, name in enumerate(names))
            pieces.append(bytes([bits]))
        else:
            pieces.append(_write(field_type, fields.pop(names[0], None)))
    if fields:
        raise TypeError(f"{kind.name} has no field {min(fields)}.")
    return frames.encode(frames.METHOD, channel, b"".join(pieces))


def _write(field_type: str, value: Any) -> bytes:
    if field_type == "shortstr":
        return octets.short_string(octets.fit(value or ""))
    if field_type == "longstr":
        return octets.long_string(raw(value))
    if field_type == "table":
        return octets.long_string(tables.encode_fields(value or {}))
    return int(value or 0).to_bytes(_WIDTHS[field_type])
