"""Protocol headers and frames (sections 2.2 and 2.3 of the specification)."""

import struct
from typing import Final

from meshmq.errors import invalid
from meshmq_node.protocols.amqp import composites, values
from meshmq_node.protocols.amqp.fields import Composite
from meshmq_node.transport.frame_buffer import FrameBuffer

AMQP_HEADER = b"AMQP\x00\x01\x00\x00"
SASL_HEADER = b"AMQP\x03\x01\x00\x00"
AMQP: Final = 0  # This and SASL are the types of frame.
SASL: Final = 1
FRAME_BYTES_MIN = 512  # Every peer must accept frames of this size.
FRAME_BYTES_MAX: Final = 65_536

_HEAD: Final = struct.Struct("!IBBH")
_HEAD_BYTES: Final = 8
HEARTBEAT = _HEAD.pack(_HEAD_BYTES, 2, AMQP, 0)

# The frame's head, and a transfer whose fields all have a fixed width: a handle, a delivery id,
# a tag, message format 0, settled, and more.
_TRANSFER: Final = struct.Struct("!IBBH6sBIBI2sIBBB")
TRANSFER_OVERHEAD_BYTES: Final = _TRANSFER.size


class Frame:
    def __init__(self, type: int, channel: int, body: Composite | None, payload: bytes) -> None:
        self.type = type
        self.channel = channel
        self.body = body  # None in a heartbeat.
        self.payload = payload


def encode(body: Composite, channel: int = 0, type: int = AMQP, payload: bytes = b"") -> bytes:
    content = composites.encode(body) + payload
    return _HEAD.pack(_HEAD_BYTES + len(content), 2, type, channel) + content


def transfer_head(
    channel: int, handle: int, delivery_id: int, settled: bool, more: bool, payload_bytes: int
) -> bytes:
    """Encode a transfer without the general encoder, for speed. The tag is the delivery id."""
    return _TRANSFER.pack(
        TRANSFER_OVERHEAD_BYTES + payload_bytes, 2, AMQP, channel, b"\x00\x53\x14\xc0\x14\x06",
        0x70, handle, 0x70, delivery_id, b"\xa0\x04", delivery_id,
        0x43, 0x41 if settled else 0x42, 0x41 if more else 0x42,
    )  # fmt: skip


class Reader(FrameBuffer):
    @property
    def wanted(self) -> int:
        """The least that `unread` will be once the next frame has arrived in full."""
        size = values.unsigned(self._data, self._at, self._at + 4) if self.unread >= 4 else 0
        return max(self.unread, min(size, FRAME_BYTES_MAX))

    def take(self) -> Frame | None:
        """Return the next whole frame. Raises InvalidInput, as soon as a bad size is declared."""
        data, at = self._data, self._at
        if len(data) - at >= 4:
            size = values.unsigned(data, at, at + 4)
            if not _HEAD_BYTES <= size <= FRAME_BYTES_MAX:
                message = f"A frame of {size:,} bytes is not from 8 to {FRAME_BYTES_MAX:,}."
                raise invalid("frame", message, "Split a large message into several transfers.")
            if len(data) - at >= size:
                self._at += size
                return _decode(data[at : at + size])
        self._drop_parsed()
        return None


def _decode(frame: bytes) -> Frame:
    size, offset, kind, channel = len(frame), frame[4], frame[5], values.unsigned(frame, 6, 8)
    if not _HEAD_BYTES <= offset * 4 <= size:
        raise invalid("frame", f"A frame of {size:,} bytes cannot have a data offset of {offset}.")
    if offset * 4 == size:
        return Frame(kind, channel, None, b"")
    value, end = values.decode(frame, offset * 4)
    if not isinstance(body := composites.build(value), Composite):
        raise values.malformed("a frame does not start with a performative")
    return Frame(kind, channel, body, frame[end:])
