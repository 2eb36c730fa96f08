"""Encodes and decodes the values of AMQP 1.0 (part 1 of the specification).

The codec is written here and not taken from Qpid Proton, which is a C extension: a node must bound
the nesting and the counts in untrusted input, and find where a body lies without decoding it.
"""

import struct
from typing import Any, Final

from meshmq.errors import InvalidInput, invalid
from meshmq_node.protocols.amqp.value_types import (
    Array,
    Byte,
    Described,
    Float,
    Int,
    Map,
    Opaque,
    Short,
    Symbol,
    Timestamp,
    UByte,
    UInt,
    ULong,
    UShort,
)

NESTING_MAX: Final = 32
UUID: Final = 0x98
# Elements such as null take no bytes, so ten bytes could otherwise declare four billion of them.
_EMPTY_ELEMENTS_MAX: Final = 16

_CONSTANTS: Final[list[object]] = [None, True, False, UInt(0), ULong(0)]  # From the code 0x40.
_NUMBERS: Final[dict[int, tuple[type, struct.Struct]]] = {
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
# Every number of one byte, from the code 0x50. Looking one up is much quicker than making it.
_SMALL_NUMBERS: Final[list[list[object]]] = [
    [_NUMBERS[code][0](each) for (each,) in _NUMBERS[code][1].iter_unpack(bytes(range(256)))]
    for code in range(0x50, 0x57)
]
_BYTES: Final = [bytes([each]) for each in range(256)]
_OPAQUE_BYTES: Final = {0x73: 4, 0x74: 4, 0x84: 8, 0x94: 16, UUID: 16}
_WIDEST: Final = {kind: code for code, (kind, _) in _NUMBERS.items()}
_WIDEST.update({type(None): 0x40, bytes: 0xB0, str: 0xB1, Symbol: 0xB3})
_WIDEST.update({list: 0xD0, Map: 0xD1, Array: 0xF0})
_IS_SIZED: Final = [
    code in b"\xa0\xa1\xa3\xb0\xb1\xb3\xc0\xc1\xd0\xd1\xe0\xf0" for code in range(256)
]
_WIDE: Final = 0x10  # In a sized code, this bit means that sizes and counts take four bytes.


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
    if at < len(data) and _IS_SIZED[data[at]]:
        return _span(data, at + 1, data[at])
    return at + 1, decode(data, at)[1]


def unsigned(data: bytes, start: int, end: int) -> int:
    """Read a big-endian number, from as many of its bytes as there are."""
    number = 0
    for at in range(start, min(end, len(data))):
        number = number << 8 | data[at]
    return number


def _span(data: bytes, at: int, code: int) -> tuple[int, int]:
    start = at + (4 if code & _WIDE else 1)
    if (end := start + unsigned(data, at, start)) > len(data):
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
    if 0x40 <= code <= 0x44:
        return _CONSTANTS[code - 0x40], at
    if 0x50 <= code <= 0x56:
        return _SMALL_NUMBERS[code - 0x50][data[at]], at + 1
    if _IS_SIZED[code]:
        start, end = _span(data, at, code)
        if code >= 0xC0:
            return _compound(data, start, end, code, _deeper(depth)), end
        content = data[start:end]
        if code & 3:
            return Symbol(content.decode("ascii")) if code & 2 else content.decode(), end
        return content, end
    if code == 0x45:
        _deeper(depth)
        return [], at
    if (number := _NUMBERS.get(code)) is not None:
        kind, layout = number
        return kind(layout.unpack_from(data, at)[0]), at + layout.size
    if code not in _OPAQUE_BYTES:
        raise malformed(f"0x{code:02x} is not a type")
    if (end := at + _OPAQUE_BYTES[code]) > len(data):
        raise IndexError
    return Opaque(code, data[at:end]), end


def _compound(data: bytes, start: int, end: int, code: int, depth: int) -> Any:
    at = start + (4 if code & _WIDE else 1)
    count = unsigned(data, start, at)
    items: list[Any] = []
    if code < 0xE0:
        for _ in range(count):
            item, at = _value(data, at, depth)
            items.append(item)
    elif count:
        items, at = _elements(data, at, count, depth)
    else:
        at = max(at, end)
    if at != end:
        raise malformed("a list, map or array is not of the size that it declares")
    if code >= 0xE0:
        return Array(items)
    if not code & 1:
        return items
    if count % 2:
        raise malformed("a map has a key without a value")
    return Map([(items[key], items[key + 1]) for key in range(0, count, 2)])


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
    if kind is str:
        return encode_text(value)
    if kind is UInt or kind is ULong:
        return encode_unsigned(_WIDEST[kind], value)
    if (kind is Int or kind is int) and -128 <= value < 128:
        return bytes((0x54 if kind is Int else 0x55, value & 0xFF))
    if kind is Described:
        return b"\0" + encode(value.descriptor) + encode(value.value)
    if kind is list:
        return join_list([encode(each) for each in value])
    code: int = value.code if kind is Opaque else _WIDEST[kind]
    if not _IS_SIZED[code]:
        return _BYTES[code] + _widest(value)
    if code < 0xC0:
        return _sized(code, value if kind is bytes else value.encode())
    count, content = _members(value)
    return _counted(code, count, content)


def encode_text(text: str) -> bytes:
    return _sized(0xB1, text.encode())


def encode_unsigned(code: int, number: int) -> bytes:
    """Encode a ubyte, a ushort, a uint or a ulong. `code` is that of the type's widest form."""
    if code >= 0x70 and number < 256:
        small = 0x52 if code == 0x70 else 0x53
        return _BYTES[small] + _BYTES[number] if number else _BYTES[small - 0x0F]
    return _BYTES[code] + number.to_bytes(1 << ((code >> 4) - 5), "big")


def join_list(items: list[bytes]) -> bytes:
    """Encode a list whose items are encoded already."""
    return _counted(0xD0, len(items), b"".join(items)) if items else b"\x45"


def join_map(items: list[bytes]) -> bytes:
    """Encode a map whose keys and values are encoded already, and alternate in `items`."""
    return _counted(0xD1, len(items), b"".join(items))


def encode_descriptor(code: int) -> bytes:
    """Return what precedes the value of one of the specification's own described types."""
    return b"\x00\x53" + _BYTES[code]


def _sized(code: int, content: bytes) -> bytes:
    if 4 + len(content) < 256:
        return _BYTES[code - _WIDE] + _BYTES[len(content)] + content
    return _BYTES[code] + len(content).to_bytes(4, "big") + content


def _counted(code: int, count: int, content: bytes) -> bytes:
    if 8 + len(content) < 256 and count < 256:
        return b"".join([_BYTES[code - _WIDE], _BYTES[1 + len(content)], _BYTES[count], content])
    return _BYTES[code] + (4 + len(content)).to_bytes(4, "big") + count.to_bytes(4, "big") + content


def _constructor(value: Any) -> bytes:
    if type(value) is Described:
        return b"\0" + encode(value.descriptor) + _constructor(value.value)
    return _BYTES[value.code if type(value) is Opaque else _WIDEST[type(value)]]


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
    else:
        count, members = _members(value)
        content = count.to_bytes(4, "big") + members
    return len(content).to_bytes(4, "big") + content


def _members(value: Any) -> tuple[int, bytes]:
    """Return the count of a list, a map or an array, and the bytes that follow the count."""
    if type(value) is Array:
        constructor = _constructor(value[0] if value else None)
        return len(value), constructor + b"".join([_widest(each) for each in value])
    items = value if type(value) is list else [each for pair in value for each in pair]
    return len(items), b"".join([encode(each) for each in items])
