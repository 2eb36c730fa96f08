"""A message's properties, as a list that has each one's bytes, or None if it is absent.

They are not decoded here, because they must reach a consumer exactly as they came.
"""

from typing import Final

from meshmq.envelope_bytes import BYTES
from meshmq_node.protocols.amqp091.errors import malformed
from meshmq_node.protocols.amqp091.octets import long_string, unsigned

Properties = list[bytes | None]

# These are places in the list. The node never reads `type`, `app_id` or `cluster_id`.
CONTENT_TYPE: Final = 0
CONTENT_ENCODING: Final = 1
HEADERS: Final = 2
DELIVERY_MODE: Final = 3
PRIORITY: Final = 4
CORRELATION_ID: Final = 5
REPLY_TO: Final = 6
EXPIRATION: Final = 7
MESSAGE_ID: Final = 8
TIMESTAMP: Final = 9
USER_ID: Final = 11

_COUNT: Final = 14
_FIRST_FLAG: Final = 0x8000


def empty() -> Properties:
    return [None] * _COUNT


def _fixed_width(place: int) -> int:
    return 1 if place in (DELIVERY_MODE, PRIORITY) else 8 if place == TIMESTAMP else 0


def decode(data: bytes) -> Properties:
    """Raises Violation. The headers are not checked."""
    properties, end = decode_start(data)
    if end < len(data):
        raise malformed(f"a content header has {len(data) - end:,} bytes after its properties")
    return properties


def decode_start(data: bytes) -> tuple[Properties, int]:
    """Return the properties that `data` starts with, and where they end. Raises Violation."""
    if len(data) < 2 or data[1] & 1:
        raise malformed("a content header must have exactly one word of flags")
    properties, flags, at = empty(), unsigned(data, 0, 2), 2
    for place in range(_COUNT):
        if flags & _FIRST_FLAG >> place:
            size = _fixed_width(place)
            if not size:
                start, at = at, at + (4 if place == HEADERS else 1)
                size = unsigned(data, start, at) if at <= len(data) else 0
            start, at = at, at + size
            if at > len(data):
                raise malformed("a content header ends within a property")
            properties[place] = data[start:at]
    return properties, at


def encode(properties: Properties) -> bytes:
    pieces, flags = [b""], 0
    for place in range(_COUNT):
        if (value := properties[place]) is not None:
            flags |= _FIRST_FLAG >> place
            if place == HEADERS:
                value = long_string(value)
            elif not _fixed_width(place):
                pieces.append(BYTES[len(value)])
            pieces.append(value)
    pieces[0] = BYTES[flags >> 8] + BYTES[flags & 0xFF]
    return b"".join(pieces)
