"""Encodes and decodes MQTT's data types, and the properties that are made of them."""

from collections.abc import Callable, Collection
from typing import Any, Final

from meshmq.envelope_bytes import BYTES
from meshmq.errors import quoted
from meshmq_node.protocols.mqtt.packets import (
    Properties,
    Property,
    Reason,
    Violation,
    forbidden,
    malformed,
)

PROPERTY_BYTES_MAX: Final = 128 * 2**10

_WIDTHS = {
    Property.PAYLOAD_FORMAT: 1,
    Property.REQUEST_PROBLEM_INFORMATION: 1,
    Property.REQUEST_RESPONSE_INFORMATION: 1,
    Property.SERVER_KEEP_ALIVE: 2,
    Property.RECEIVE_MAXIMUM: 2,
    Property.ALIAS_MAXIMUM: 2,
    Property.ALIAS: 2,
    Property.MESSAGE_EXPIRY: 4,
    Property.SESSION_EXPIRY: 4,
    Property.WILL_DELAY: 4,
    Property.PACKET_SIZE_MAXIMUM: 4,
}
_BINARY = Property.CORRELATION_DATA, Property.AUTHENTICATION_DATA
_NEVER_ZERO = Property.RECEIVE_MAXIMUM, Property.PACKET_SIZE_MAXIMUM, Property.SUBSCRIPTION_ID


def text_of(encoded: bytes) -> str:
    """Raises Violation."""
    try:
        decoded = encoded.decode()
    except UnicodeError:
        raise malformed("a string is not UTF-8") from None
    if "\0" in decoded:
        raise malformed(f"the string {quoted(decoded)} holds a NUL character")
    return decoded


class Cursor:
    """Reads the fields of one packet. Every method raises Violation."""

    __slots__ = ("_data", "at", "end")

    def __init__(self, data: bytes, at: int, end: int) -> None:
        self._data = data
        self.at = at
        self.end = end

    @property
    def has_more(self) -> bool:
        return self.at < self.end

    def take(self, count: int) -> bytes:
        start = self.at
        self.at += count
        if self.at > self.end:
            raise malformed("a field runs past its end")
        return self._data[start : self.at]

    def number(self, width: int) -> int:
        start, value = self.at, 0
        self.at += width
        if self.at > self.end:
            raise malformed("a field runs past its end")
        for at in range(start, self.at):
            value = value << 8 | self._data[at]
        return value

    def packet_id(self) -> int:
        if not (packet_id := self.number(2)):
            raise forbidden("a packet id of 0")
        return packet_id

    def varying_number(self) -> int:
        value = 0
        for shift in (0, 7, 14, 21):
            byte = self.number(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise malformed("a length takes more than four bytes")

    def binary(self) -> bytes:
        data, start = self._data, self.at + 2  # Inlined, because this runs for every PUBLISH.
        if (
            start <= self.end
            and (end := start + (data[start - 2] << 8 | data[start - 1])) <= self.end
        ):
            self.at = end
            return data[start:end]
        raise malformed("a field runs past its end")

    def text(self) -> str:
        return text_of(self.binary())

    def property_bytes(self) -> bytes:
        if (size := self.varying_number()) > PROPERTY_BYTES_MAX and self.at + size <= self.end:
            message = f"Properties take {size:,} bytes, and the limit is {PROPERTY_BYTES_MAX:,}."
            raise Violation(Reason.PACKET_TOO_LARGE, message, "Move large values to the payload.")
        return self.take(size)

    def finish(self) -> None:
        if self.has_more:
            raise malformed("it has bytes left over")


def decode_properties(encoded: bytes, allowed: Collection[Property]) -> Properties:
    """Raises Violation."""
    cursor = Cursor(encoded, 0, len(encoded))
    found: Properties = {}
    while cursor.has_more:
        if (number := cursor.number(1)) not in allowed:
            raise malformed(f"property {number:#04x} does not belong in it")
        key = Property(number)
        if key is Property.USER:
            found.setdefault(key, []).append((cursor.text(), cursor.text()))
        elif key in found and not (key is Property.SUBSCRIPTION_ID and Property.ALIAS in allowed):
            # Only a PUBLISH may have an alias, and only there may subscription identifiers repeat.
            raise forbidden(f"the property {key.name} twice")
        else:
            found[key] = _decode_value(cursor, key)
    return found


def _decode_value(cursor: Cursor, key: Property) -> int | str | bytes:
    if key in _WIDTHS:
        value = cursor.number(_WIDTHS[key])
    elif key is Property.SUBSCRIPTION_ID:
        value = cursor.varying_number()
    else:
        return cursor.binary() if key in _BINARY else cursor.text()
    if (value == 0 and key in _NEVER_ZERO) or (value > 1 and _WIDTHS.get(key) == 1):
        raise forbidden(f"{value} for the property {key.name}")
    return value


def varying_number(value: int) -> bytes:
    if value < len(_SHORT_NUMBERS):
        return _SHORT_NUMBERS[value]
    return _encode_number(value)


def _encode_number(value: int) -> bytes:
    encoded = b""
    while value > 0x7F:
        encoded += BYTES[value & 0x7F | 0x80]
        value >>= 7
    return encoded + BYTES[value]


# Computed in advance, because every packet's length is encoded in this way.
_SHORT_NUMBERS: Final = [_encode_number(each) for each in range(2048)]


def binary(value: bytes) -> bytes:
    return len(value).to_bytes(2) + value


def text(value: str) -> bytes:
    return binary(value.encode())


def encode_properties(properties: Properties) -> bytes:
    """Encode properties without their length prefix, so that two sets can be concatenated.

    A value that is a list repeats its property.
    """
    pieces: list[bytes] = []
    for key, value in properties.items():
        encode = _encoder(key)
        pieces += (key.to_bytes() + encode(each) for each in _listed(value))
    return b"".join(pieces)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _encoder(key: Property) -> Callable[[Any], bytes]:
    if key in _WIDTHS:
        return lambda value: int.to_bytes(value, _WIDTHS[key])
    if key is Property.USER:
        return lambda pair: text(pair[0]) + text(pair[1])
    if key is Property.SUBSCRIPTION_ID:
        return varying_number
    return binary if key in _BINARY else text
