"""Encodes and decodes the type system of AMQP 1.0 (part 1 of the specification).

None, bool, str, bytes and list stand for themselves, int for a long, and float for a double.

The codec is written here and not taken from Qpid Proton, which is a C extension: a node must bound
the nesting and the counts in untrusted input, and find where a body lies without decoding it.
"""

import struct
from dataclasses import dataclass
from typing import Any

from meshmq.errors import InvalidInput, invalid

NESTING_MAX = 32
UUID = 0x98
# Elements such as null take no bytes, so ten bytes could otherwise declare four billion of them.
_EMPTY_ELEMENTS_MAX = 16


class UByte(int): ...


class UShort(int): ...


class UInt(int): ...


class ULong(int): ...


class Byte(int): ...


class Short(int): ...


class Int(int): ...


class Timestamp(int): ...


class Float(float): ...


class Symbol(str): ...


class Map(tuple[tuple[Any, Any], ...]):
    """A map, kept as pairs so that a key may be of any type, and is never hashed."""

    def get(self, key: object) -> Any:
        return next((value for each, value in self if each == key), None)


class Array(tuple[Any, ...]):
    """Values of one type."""


@dataclass(frozen=True, slots=True)
class Described:
    descriptor: Any
    value: Any


@dataclass(frozen=True, slots=True)
class Opaque:
    """A decimal, a char or a UUID, kept as its type code and undecoded bytes."""

    code: int
    data: bytes


_CONSTANTS = {0x40: None, 0x41: True, 0x42: False, 0x43: UInt(0), 0x44: ULong(0)}
_NUMBERS: dict[int, tuple[type, struct.Struct]] = {
    code: (kind, struct.Struct(f"!{layout}"))
    for code, kind, layout in (  # A type's widest form comes last.
        (0x56, bool, "B"),
        (0x50, UByte, "B"),
        (0x60, UShort, "H"),
        (0x52, UInt, "B"),
        (0x70, UInt, "I"),
        (0x53, ULong, "B"),
        (0x80, ULong, "Q"),
        (0x51, Byte, "b"),
        (0x61, Short, "h"),
        (0x54, Int, "b"),
        (0x71, Int, "i"),
        (0x55, int, "b"),
        (0x81, int, "q"),
        (0x72, Float, "f"),
        (0x82, float, "d"),
        (0x83, Timestamp, "q"),
    )
}
_OPAQUE_BYTES = {0x73: 4, 0x74: 4, 0x84: 8, 0x94: 16, UUID: 16}
_WIDEST = {kind: code for code, (kind, _) in _NUMBERS.items()}
_WIDEST |= {type(None): 0x40, bytes: 0xB0, str: 0xB1, Symbol: 0xB3}
_WIDEST |= {list: 0xD0, Map: 0xD1, Array: 0xF0}
_SIZED = {0xA0, 0xA1, 0xA3, 0xB0, 0xB1, 0xB3, 0xC0, 0xC1, 0xD0, 0xD1, 0xE0, 0xF0}
_WIDE = 0x10  # In a `_SIZED` code, this bit means that sizes and counts take four bytes, not one.


def malformed(fault: str) -> InvalidInput:
    return invalid("encoding", f"The AMQP data is malformed: {fault}.")


def decode(data: bytes, at: int = 0) -> tuple[Any, int]:
    """Return the value that starts at `at`, and where it ends. Raises InvalidInput."""
    try:
        return _value(data, at, 0)
    except (IndexError, struct.error):
        raise malformed("a value is cut short") from None
    except UnicodeError:
        raise malformed("a string is not UTF-8, or a symbol is not ASCII") from None


def span(data: bytes, at: int) -> tuple[int, int]:
    """Return where a value's content lies, without reading it. Raises InvalidInput."""
    depth = 0
    while at < len(data) and not data[at]:
        if data[at + 1 : at + 2] == b"\0":
            raise malformed("a descriptor is itself described")
        depth = _deeper(depth)
        at = span(data, at + 1)[1]
    if at < len(data) and data[at] in _SIZED:
        return _span(data, at + 1, data[at])
    return at + 1, decode(data, at)[1]


def _span(data: bytes, at: int, code: int) -> tuple[int, int]:
    start = at + (4 if code & _WIDE else 1)
    if (end := start + int.from_bytes(data[at:start])) > len(data):
        raise malformed("a value declares more bytes than there are")
    return start, end


def _deeper(depth: int) -> int:
    if depth >= NESTING_MAX:
        raise malformed(f"values are nested more than {NESTING_MAX} deep")
    return depth + 1


def _value(data: bytes, at: int, depth: int) -> tuple[Any, int]:
    if code := data[at]:
        return _content(data, at + 1, code, depth)
    descriptor, at = _value(data, at + 1, _deeper(depth))
    # A described list counts as one level of nesting, as it does for its sender. In a chain of
    # descriptors, each counts as a level.
    value, at = _value(data, at, depth if data[at] else depth + 1)
    return Described(descriptor, value), at


def _content(data: bytes, at: int, code: int, depth: int) -> tuple[Any, int]:
    if code in _CONSTANTS:
        return _CONSTANTS[code], at
    if code in _NUMBERS:
        kind, layout = _NUMBERS[code]
        return kind(layout.unpack_from(data, at)[0]), at + layout.size
    if code in _SIZED:
        start, end = _span(data, at, code)
        if code >= 0xC0:
            return _compound(data, start, end, code, _deeper(depth)), end
        content = data[start:end]
        if code & 3:
            return Symbol(content, "ascii") if code & 2 else content.decode(), end
        return content, end
    if code == 0x45:
        _deeper(depth)
        return [], at
    if code not in _OPAQUE_BYTES:
        raise malformed(f"0x{code:02x} is not a type")
    if (end := at + _OPAQUE_BYTES[code]) > len(data):
        raise IndexError
    return Opaque(code, data[at:end]), end


def _compound(data: bytes, start: int, end: int, code: int, depth: int) -> Any:
    at = start + (4 if code & _WIDE else 1)
    count = int.from_bytes(data[start:at])
    if code >= 0xE0:
        items, at = _elements(data, at, count, depth) if count else ([], max(at, end))
    else:
        items = []
        for _ in range(count):
            item, at = _value(data, at, depth)
            items.append(item)
    if at != end:
        raise malformed("a list, map or array is not of the size that it declares")
    if code >= 0xE0:
        return Array(items)
    if not code & 1:
        return items
    if count % 2:
        raise malformed("a map has a key without a value")
    return Map(zip(items[::2], items[1::2], strict=True))


def _elements(data: bytes, at: int, count: int, depth: int) -> tuple[list[Any], int]:
    descriptor, is_described = None, not data[at]
    if is_described:
        descriptor, at = _value(data, at + 1, depth)
    code, at, items = data[at], at + 1, []
    if code >> 4 == 4 and count > _EMPTY_ELEMENTS_MAX:
        raise malformed(f"an array has over {_EMPTY_ELEMENTS_MAX} elements that take no bytes")
    for _ in range(count):
        item, at = _content(data, at, code, depth)
        items.append(Described(descriptor, item) if is_described else item)
    return items, at


def encode(value: Any) -> bytes:
    """Encode a value in its shortest form. The elements of an array take their widest form."""
    kind = type(value)
    if value is None:
        return b"\x40"
    if kind is bool:
        return b"\x41" if value else b"\x42"
    if (kind is UInt or kind is ULong) and value < 256:
        code = 0x52 if kind is UInt else 0x53
        return bytes((code, value) if value else (code - 0x0F,))
    if (kind is Int or kind is int) and -128 <= value < 128:
        return bytes((0x54 if kind is Int else 0x55, value & 0xFF))
    if kind is Described:
        return b"\0" + encode(value.descriptor) + encode(value.value)
    if kind is list and not value:
        return b"\x45"
    constructor, content = _constructor(value), _widest(value)
    if (code := constructor[0]) in _SIZED and len(content) < 256:
        if code < 0xC0:
            return bytes((code - _WIDE,)) + content[3:]
        if content[4:7] == b"\0\0\0":
            return bytes((code - _WIDE, len(content) - 7)) + content[7:]
    return constructor + content


def _constructor(value: Any) -> bytes:
    if type(value) is Described:
        return b"\0" + encode(value.descriptor) + _constructor(value.value)
    return bytes((value.code if type(value) is Opaque else _WIDEST[type(value)],))


def _widest(value: Any) -> bytes:
    kind = type(value)
    if kind is Described:
        return _widest(value.value)
    if kind is Opaque:
        return bytes(value.data)
    if (code := _WIDEST[kind]) in _NUMBERS:
        return _NUMBERS[code][1].pack(value)
    if value is None:
        return b""
    if code < 0xC0:
        content: bytes = value if kind is bytes else value.encode()
    elif kind is Array:
        constructor = _constructor(value[0] if value else None)
        content = b"".join((len(value).to_bytes(4), constructor, *map(_widest, value)))
    else:
        items = value if kind is list else [each for pair in value for each in pair]
        content = b"".join((len(items).to_bytes(4), *map(encode, items)))
    return len(content).to_bytes(4) + content
