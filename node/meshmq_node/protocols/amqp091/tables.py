"""Field tables, with the types that RabbitMQ gives their letters, and not the specification's.

pamqp's reader is not used. It nests without limit, takes a value that runs past its table, copies
the rest of the table for every field, and fails on a timestamp that is no date.

A table's "fields" are its bytes without the length before them. A value's "kind" is the letter that
starts it.
"""

import struct
from decimal import Decimal
from typing import Final

from meshmq.envelope_bytes import BYTES
from meshmq_node.protocols.amqp091.errors import Reply, malformed, violation
from meshmq_node.protocols.amqp091.field_types import FieldValue, Table, Timestamp
from meshmq_node.protocols.amqp091.octets import fit, long_string, short_string, unsigned

LEVELS_MAX: Final = 32  # Of tables and arrays, counting the outermost table.

BOOLEAN: Final = 0x74  # t
FLOAT: Final = 0x66  # f
DOUBLE: Final = 0x64  # d
DECIMAL: Final = 0x44  # D
TIMESTAMP: Final = 0x54  # T
STRING: Final = 0x53  # S
BYTE_ARRAY: Final = 0x78  # x
ARRAY: Final = 0x41  # A
TABLE: Final = 0x46  # F
VOID: Final = 0x56  # V

_LONG: Final = 0x6C  # l
_SIGNED_WIDTHS: Final = {"b": 1, "s": 2, "I": 4, "l": 8, "L": 8}
_UNSIGNED_WIDTHS: Final = {"B": 1, "u": 2, "i": 4, "T": 8}
_WIDTHS: Final = {**_SIGNED_WIDTHS, **_UNSIGNED_WIDTHS, "V": 0, "t": 1, "f": 4, "D": 5, "d": 8}
# These three are indexed by kind.
_WIDTH: Final = [_WIDTHS.get(chr(each), -1) for each in range(256)]
_IS_SIGNED: Final = [chr(each) in _SIGNED_WIDTHS for each in range(256)]
_IS_UNSIGNED: Final = [chr(each) in _UNSIGNED_WIDTHS for each in range(256)]
_FLOAT: Final = struct.Struct("!f")
_DOUBLE: Final = struct.Struct("!d")
_DECIMAL: Final = struct.Struct("!Bi")


def name_end(data: bytes, at: int, end: int) -> int:
    """Return where the field's name at `at` ends. Raises Violation."""
    stop = at + 1 + data[at]
    if stop >= end:
        raise malformed("a table ends before the value of its last field")
    return stop


def value_end(data: bytes, at: int, end: int, level: int) -> int:
    """Check the value at `at` and all that it holds, and return where it ends. Raises Violation.

    `level` is that of the table or array which holds it, and which ends at `end`.
    """
    stop = _skip(data, at, end)
    kind = data[at]
    if kind in (TABLE, ARRAY):
        _check_contents(data, at + 5, stop, level + 1, kind == TABLE)
    return stop


def check_fields(fields: bytes) -> None:
    """Raises Violation."""
    _check_contents(fields, 0, len(fields), 1, True)


def _check_contents(data: bytes, at: int, end: int, level: int, has_names: bool) -> None:
    if level > LEVELS_MAX:
        message = f"Tables and arrays nest more than {LEVELS_MAX} levels deep."
        raise violation(Reply.PRECONDITION_FAILED, message, "Flatten them.", "limit-reached")
    while at < end:
        at = value_end(data, name_end(data, at, end) if has_names else at, end, level)


def _skip(data: bytes, at: int, end: int) -> int:
    kind = data[at]
    if kind in (STRING, BYTE_ARRAY, ARRAY, TABLE):
        stop = at + 5
        if stop <= end:
            stop += unsigned(data, at + 1, stop)
    elif _WIDTH[kind] < 0:
        raise malformed(f"a field has the unknown type {chr(kind)!a}")
    else:
        stop = at + 1 + _WIDTH[kind]
    if stop > end:
        raise malformed(f"a field of type {chr(kind)!a} runs past the end of its table or array")
    return stop


def decode_fields(fields: bytes) -> Table:
    """Of two fields with one name the first counts, as on RabbitMQ. Raises Violation."""
    check_fields(fields)
    return _table(fields, 0, len(fields))


def _table(data: bytes, at: int, end: int) -> Table:
    table: Table = {}
    while at < end:
        start = name_end(data, at, end)
        name = data[at + 1 : start].decode(errors="replace")
        at = _skip(data, start, end)
        table.setdefault(name, decode_value(data, start, at))
    return table


def decode_value(data: bytes, at: int, end: int) -> FieldValue:
    """Read a value that `value_end` has checked."""
    kind = data[at]
    if kind == STRING:
        try:
            return data[at + 5 : end].decode()
        except UnicodeError:
            return data[at + 5 : end]
    if kind == VOID:
        return None
    if kind == BOOLEAN:
        return data[at + 1] != 0
    if kind == TIMESTAMP:
        return Timestamp(unsigned(data, at + 1, end))
    if _IS_SIGNED[kind] or _IS_UNSIGNED[kind]:
        number = unsigned(data, at + 1, end)
        is_negative = _IS_SIGNED[kind] and data[at + 1] > 127
        return number - (1 << 8 * _WIDTH[kind]) if is_negative else number
    return _decode_rare(data, at, end)


def _decode_rare(data: bytes, at: int, end: int) -> FieldValue:
    kind = data[at]
    if kind == BYTE_ARRAY:
        return data[at + 5 : end]
    if kind == TABLE:
        return _table(data, at + 5, end)
    if kind == ARRAY:
        items: list[FieldValue] = []
        at += 5
        while at < end:
            start, at = at, _skip(data, at, end)
            items.append(decode_value(data, start, at))
        return items
    if kind == DECIMAL:
        places, digits = _DECIMAL.unpack_from(data, at + 1)
        return Decimal(f"{digits}E-{places}")
    real: float = (_FLOAT if kind == FLOAT else _DOUBLE).unpack_from(data, at + 1)[0]
    return real


def encode_fields(table: Table) -> bytes:
    return b"".join([encode_field(name, encode_value(value)) for name, value in table.items()])


def encode_field(name: str, encoded_value: bytes) -> bytes:
    return short_string(fit(name)) + encoded_value


def encode_value(value: object) -> bytes:
    """Write a FieldValue. A whole number that no type can hold is written as text."""
    if isinstance(value, str):
        return b"S" + long_string(value.encode())
    if value is None:
        return b"V"
    if isinstance(value, bool):
        return b"t\x01" if value else b"t\x00"
    # This comes first, because compiled code forgets the subclass of what it knows to be an int.
    kind = TIMESTAMP if type(value) is Timestamp else _LONG
    if isinstance(value, int):
        return encode_integer(kind, int(value)) or encode_value(str(value))
    if isinstance(value, float):
        return b"d" + _DOUBLE.pack(value)
    if isinstance(value, bytes):
        return b"x" + long_string(value)
    if isinstance(value, list):
        return b"A" + long_string(b"".join([encode_value(each) for each in value]))
    if isinstance(value, dict):
        return b"F" + long_string(encode_fields(value))
    return encode_decimal(f"{value:f}") or encode_value(str(value))


def encode_integer(kind: int, number: int) -> bytes | None:
    """Return None unless this is a kind of whole number, and can hold the number."""
    if not (_IS_SIGNED[kind] or _IS_UNSIGNED[kind]):
        return None
    try:
        return BYTES[kind] + number.to_bytes(_WIDTH[kind], "big", signed=_IS_SIGNED[kind])
    except OverflowError:
        return None


def encode_float(number: float) -> bytes | None:
    """Return None unless 32 bits hold the number exactly."""
    try:
        data = _FLOAT.pack(number)
    except OverflowError:
        return None
    return b"f" + data if _FLOAT.unpack(data)[0] == number else None


def encode_decimal(text: str) -> bytes | None:
    """Return None unless the text is a number, such as `-12.50`, that a decimal can hold."""
    whole, _, fraction = text.partition(".")
    try:
        return b"D" + _DECIMAL.pack(len(fraction), int(whole + fraction))
    except (ValueError, struct.error):
        return None
