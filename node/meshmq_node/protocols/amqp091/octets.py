"""Reads and writes the protocol's numbers and strings. Callers check that the bytes are there."""

import struct
from typing import Final

from meshmq.envelope_bytes import BYTES

SHORT_STRING_BYTES_MAX: Final = 255

_pack_long: Final = struct.Struct("!I").pack


def unsigned(data: bytes, start: int, end: int) -> int:
    """Compiled, this is much faster than `int.from_bytes` on a slice."""
    number = 0
    for at in range(start, end):
        number = number << 8 | data[at]
    return number


def short_string(data: bytes) -> bytes:
    return BYTES[len(data)] + data


def long_string(data: bytes) -> bytes:
    return _pack_long(len(data)) + data


def fit(text: str) -> bytes:
    """Return as many whole characters as a short string can hold."""
    data = text.encode()
    if len(data) <= SHORT_STRING_BYTES_MAX:
        return data
    return data[:SHORT_STRING_BYTES_MAX].decode(errors="ignore").encode()


def text_or_none(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeError:
        return None
