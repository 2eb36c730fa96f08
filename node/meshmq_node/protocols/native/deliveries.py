"""Encodes a Deliver frame in pieces, so that all its recipients share the messages' bytes."""

import struct
from typing import Any

import msgspec
from msgspec.structs import replace

from meshmq import wire
from meshmq.framing import LENGTH
from meshmq_node.base.memory import SMALL_BYTES

# MessagePack's heads for an array of one item and for its bytes.
_ONE_LARGE = struct.Struct("!2sI")
_LARGE_BYTES_MIN = 2**16


def encode(frame: wire.Deliver, shared: dict[object, Any]) -> list[bytes]:
    """`shared` caches the encoded messages between calls, for as long as they are the same."""
    if (messages := shared.get("native")) is None:
        messages = shared["native"] = _encode_messages(frame.envelopes)
    if len(messages[-1]) < SMALL_BYTES:
        return [wire.encode(frame)]
    rest = msgspec.msgpack.encode(replace(frame, envelopes=[]))
    # Find the offset of the envelopes by encoding the fields before them as an array, which takes
    # the same number of bytes.
    at = len(msgspec.msgpack.encode((frame.__struct_config__.tag, frame.stream, frame.stamp)))
    size = len(rest) - 1 + sum(map(len, messages))
    return [LENGTH.pack(size) + rest[:at], *messages, rest[at + 1 :]]


def _encode_messages(envelopes: list[bytes]) -> list[bytes]:
    if len(envelopes) == 1 and len(envelopes[0]) >= _LARGE_BYTES_MIN:
        return [_ONE_LARGE.pack(b"\x91\xc6", len(envelopes[0])), envelopes[0]]
    return [msgspec.msgpack.encode(envelopes)]
