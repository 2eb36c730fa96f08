"""Encodes a Deliver frame in pieces, so that all who are sent its messages share their bytes."""

import struct
from typing import Any

import msgspec
from msgspec.structs import replace

from meshmq import wire
from meshmq.framing import LENGTH
from meshmq_node.base.memory import SMALL_BYTES

_ONE_LARGE = struct.Struct("!2sI")  # In MessagePack: an array of one, and the head of its bytes.
_LARGE_BYTES_MIN = 2**16


def encode(frame: wire.Deliver, shared: dict[object, Any]) -> list[bytes]:
    """`shared` is kept from one call to the next, for as long as the messages are the same."""
    if (messages := shared.get("native")) is None:
        messages = shared["native"] = _encode_messages(frame.envelopes)
    if len(messages[-1]) < SMALL_BYTES:
        return [wire.encode(frame)]
    rest = msgspec.msgpack.encode(replace(frame, envelopes=[]))
    # The fields before the messages take as many bytes in an array of their own.
    at = len(msgspec.msgpack.encode((frame.__struct_config__.tag, frame.stream, frame.stamp)))
    size = len(rest) - 1 + sum(map(len, messages))
    return [LENGTH.pack(size) + rest[:at], *messages, rest[at + 1 :]]


def _encode_messages(envelopes: list[bytes]) -> list[bytes]:
    if len(envelopes) == 1 and len(envelopes[0]) >= _LARGE_BYTES_MIN:
        return [_ONE_LARGE.pack(b"\x91\xc6", len(envelopes[0])), envelopes[0]]
    return [msgspec.msgpack.encode(envelopes)]
