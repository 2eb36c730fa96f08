"""The protocol header and frames (section 4.2 of the specification)."""

import struct
from typing import Final

from meshmq_node.protocols.amqp091.errors import Reply, malformed, violation
from meshmq_node.protocols.amqp091.octets import unsigned
from meshmq_node.transport.frame_buffer import FrameBuffer

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"
METHOD: Final = 1  # This and the next three are the types of frame.
HEADER: Final = 2
BODY: Final = 3
HEARTBEAT: Final = 8
FRAME_BYTES_MIN: Final = 4096  # Every peer must accept frames of this size.
FRAME_BYTES_MAX: Final = 131_072
OVERHEAD_BYTES: Final = 8
HEARTBEAT_FRAME: Final = b"\x08\x00\x00\x00\x00\x00\x00\xce"

_UNTUNED_BYTES_MAX: Final = 8192
_HEAD_BYTES: Final = 7
_END: Final = 0xCE
_pack_head: Final = struct.Struct("!BHI").pack


class Frame:
    def __init__(self, type: int, channel: int, payload: bytes) -> None:
        self.type = type
        self.channel = channel
        self.payload = payload


def encode(type: int, channel: int, payload: bytes) -> bytes:
    return b"".join([_pack_head(type, channel, len(payload)), payload, b"\xce"])


class Reader(FrameBuffer):
    def __init__(self) -> None:
        super().__init__()
        # As on RabbitMQ this limits the payload, because some clients forget the other 8 bytes.
        self.frame_bytes_max = _UNTUNED_BYTES_MAX

    @property
    def wanted(self) -> int:
        """The least that `unread` will be once the next frame has arrived in full."""
        if self.unread < _HEAD_BYTES:
            return self.unread
        size = unsigned(self._data, self._at + 3, self._at + _HEAD_BYTES)
        return max(self.unread, min(size, self.frame_bytes_max) + OVERHEAD_BYTES)

    def take(self) -> Frame | None:
        """Return the next whole frame. Raises Violation, as soon as a bad size is declared."""
        data, at = self._data, self._at
        start = at + _HEAD_BYTES
        if start <= len(data):
            kind, size = data[at], unsigned(data, at + 3, start)
            if not (METHOD <= kind <= BODY or (kind == HEARTBEAT and size == 0)):
                raise malformed(f"there is no frame of type {kind} with {size:,} bytes")
            if size > self.frame_bytes_max:
                message = (
                    f"A frame of {size:,} bytes is over the limit of {self.frame_bytes_max:,}."
                )
                remedy = "Split a body into frames of the agreed size, and keep headers within one."
                raise violation(Reply.FRAME_ERROR, message, remedy)
            if (end := start + size) < len(data):
                if data[end] != _END:
                    raise malformed(f"it ends with the byte {data[end]}, and not {_END}")
                self._at = end + 1
                return Frame(kind, data[at + 1] << 8 | data[at + 2], data[start:end])
        self._drop_parsed()
        return None
