"""Converts between a message's table of headers and native properties.

A property has fewer types than a field. So a publisher's kinds are kept too, one byte for each
header, and with them the table is rebuilt exactly.
"""

from typing import Final

from meshmq.envelope import PropertyValue
from meshmq_node.base.mapping import Pairs
from meshmq_node.protocols.amqp091 import tables
from meshmq_node.protocols.amqp091.errors import Reply, Violation, violation
from meshmq_node.protocols.amqp091.octets import long_string, text_or_none, unsigned

# With the largest of the other properties, this still fits in the largest frame.
TABLE_BYTES_MAX: Final = 128_000


class ReadHeaders:
    def __init__(self, pairs: Pairs, kinds: bytes, is_exact: bool) -> None:
        self.pairs = pairs
        self.kinds = kinds
        # False if a name is not UTF-8, or a boolean or a NaN has bits that a property would lose.
        self.is_exact = is_exact


def read(fields: bytes) -> ReadHeaders:
    """Raises Violation."""
    pairs: list[tuple[str, PropertyValue]] = []
    kinds: list[int] = []
    at, is_exact = 0, True
    while at < len(fields):
        start = tables.name_end(fields, at, len(fields))
        if (name := text_or_none(fields[at + 1 : start])) is None:
            name, is_exact = fields[at + 1 : start].decode(errors="replace"), False
        if name in ("CC", "BCC"):
            message = f"The header {name} is not supported. The message was stored nowhere."
            remedy = "Publish once for each key, or bind the queues to one key."
            raise violation(Reply.PRECONDITION_FAILED, message, remedy, "unsupported-header")
        at = tables.value_end(fields, start, len(fields), 1)
        kind, value = fields[start], _plain(fields, start, at)
        if kind in (tables.BOOLEAN, tables.FLOAT) and _encode(kind, value) != fields[start:at]:
            is_exact = False
        pairs.append((name, value))
        kinds.append(kind)
    return ReadHeaders(tuple(pairs), bytes(kinds), is_exact)


def _plain(fields: bytes, start: int, end: int) -> PropertyValue:
    kind = fields[start]
    if kind in (tables.TABLE, tables.ARRAY):
        return fields[start:end]
    if kind == tables.TIMESTAMP:
        return unsigned(fields, start + 1, end)  # A property must be a plain int.
    value = tables.decode_value(fields, start, end)
    if value is None or isinstance(value, (str, bool, int, float, bytes)):
        return value
    return f"{value:f}"  # Only a decimal is left.


def write(pairs: Pairs, kinds: bytes, added: dict[str, bytes]) -> bytes:
    """Return a table's fields: those of `pairs`, and then the encoded values that the node adds.

    An added header replaces any of the publisher's with its name. Any publisher can forge `kinds`,
    so a kind counts only if it fits its value.
    """
    last = b"".join([tables.encode_field(name, value) for name, value in added.items()])
    pieces: list[bytes] = []
    room = TABLE_BYTES_MAX - len(last)
    for place, (name, value) in enumerate(pairs):
        if name not in added:
            kind = kinds[place] if place < len(kinds) else 0
            piece = tables.encode_field(name, _encode(kind, value))
            if len(piece) <= room:
                pieces.append(piece)
                room -= len(piece)
    pieces.append(last)
    return b"".join(pieces)


def _encode(kind: int, value: object) -> bytes:
    encoded: bytes | None = None
    if isinstance(value, str):
        if kind == tables.DECIMAL:
            encoded = tables.encode_decimal(value)
    elif isinstance(value, bytes):
        if kind == tables.STRING:
            encoded = b"S" + long_string(value)
        elif kind in (tables.TABLE, tables.ARRAY) and _is_value(value):
            encoded = value
    elif isinstance(value, float):
        if kind == tables.FLOAT:
            encoded = tables.encode_float(value)
    elif isinstance(value, int) and not isinstance(value, bool):
        encoded = tables.encode_integer(kind, value)
    return tables.encode_value(value) if encoded is None else encoded


def _is_value(data: bytes) -> bool:
    try:
        return len(data) > 0 and tables.value_end(data, 0, len(data), 1) == len(data)
    except Violation:
        return False
