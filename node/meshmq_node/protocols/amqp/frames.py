"""Protocol headers and frames (sections 2.2 and 2.3 of the specification)."""

import struct
from typing import NamedTuple

from meshmq.errors import invalid
from meshmq_node.protocols.amqp import composites, values
from meshmq_node.protocols.amqp.composites import Composite

AMQP_HEADER = b"AMQP\x00\x01\x00\x00"
SASL_HEADER = b"AMQP\x03\x01\x00\x00"
AMQP, SASL = 0, 1  # The types of frame.
FRAME_BYTES_MIN = 512  # Every peer must accept frames of this size.
FRAME_BYTES_MAX = 65_536

_HEAD = struct.Struct("!IBBH")
HEARTBEAT = _HEAD.pack(_HEAD.size, 2, AMQP, 0)

# The frame's head, and a transfer whose fields all have a fixed width: a handle, a delivery id,
# a tag, message format 0, settled, and more.
_TRANSFER = struct.Struct("!IBBH6sBIBI2sIBBB")
TRANSFER_OVERHEAD_BYTES = _TRANSFER.size


class Frame(NamedTuple):
    type: int
    channel: int
    body: Composite | None  # None in a heartbeat.
    payload: bytes


def encode(body: Composite, channel: int = 0, type: int = AMQP, payload: bytes = b"") -> bytes:
    content = composites.encode(body) + payload
    return _HEAD.pack(_HEAD.size + len(content), 2, type, channel) + content


def transfer_head(
    channel: int, handle: int, delivery_id: int, settled: bool, more: bool, payload_bytes: int
) -> bytes:
    """Encode a transfer without the general encoder, for speed. The tag is the delivery id."""
    return _TRANSFER.pack(
        *(_TRANSFER.size + payload_bytes, 2, AMQP, channel, b"\x00\x53\x14\xc0\x14\x06"),
        *(0x70, handle, 0x70, delivery_id, b"\xa0\x04", delivery_id),
        *(0x43, 0x42 - settled, 0x42 - more),
    )


class Reader:
    __slots__ = ("_at", "_data")

    def __init__(self) -> None:
        self._data = b""
        self._at = 0

    @property
    def unread(self) -> int:
        return len(self._data) - self._at

    @property
    def wanted(self) -> int:
        """The least that `unread` will be once the next frame has arrived in full."""
        size = int.from_bytes(self._data[self._at : self._at + 4]) if self.unread >= 4 else 0
        return max(self.unread, min(size, FRAME_BYTES_MAX))

    def feed(self, data: bytes) -> None:
        self._data, self._at = self._data[self._at :] + data, 0

    def take_header(self) -> bytes | None:
        """Return the protocol header, or at once any bytes that cannot be the start of one."""
        header = self._data[self._at : self._at + len(AMQP_HEADER)]
        if len(header) < len(AMQP_HEADER) and b"AMQP".startswith(header[:4]):
            return None
        self._at += len(header)
        return header

    def take(self) -> Frame | None:
        """Return the next whole frame. Raises InvalidInput, as soon as a bad size is declared."""
        data, at = self._data, self._at
        if len(data) - at >= 4:
            size = int.from_bytes(data[at : at + 4])
            if not _HEAD.size <= size <= FRAME_BYTES_MAX:
                message = f"A frame of {size:,} bytes is not from 8 to {FRAME_BYTES_MAX:,}."
                raise invalid("frame", message, "Split a large message into several transfers.")
            if len(data) - at >= size:
                self._at += size
                return _decode(data[at : at + size])
        self._data, self._at = data[at:], 0  # Drop the bytes that have been parsed.
        return None


def _decode(frame: bytes) -> Frame:
    size, offset, kind, channel = _HEAD.unpack_from(frame)
    if not _HEAD.size <= offset * 4 <= size:
        raise invalid("frame", f"A frame of {size:,} bytes cannot have a data offset of {offset}.")
    if offset * 4 == size:
        return Frame(kind, channel, None, b"")
    value, end = values.decode(frame, offset * 4)
    if not isinstance(body := composites.build(value), Composite):
        raise values.malformed("a frame does not start with a performative")
    return Frame(kind, channel, body, frame[end:])
