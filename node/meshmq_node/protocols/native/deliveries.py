"""Sends one stream's messages to a native client. Large ones are shared by all their recipients."""

import struct
from typing import Any, Final, Protocol

import msgspec
from msgspec.structs import replace

from meshmq import wire
from meshmq.envelope import Stamp, StampedRun
from meshmq.errors import Problem
from meshmq.framing import LENGTH
from meshmq_node.base.memory import SMALL_BYTES
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.transport.protocol_handler import ClientSocket

_CONSUMER_BYTES_MAX: Final = 2**20  # With this much unwritten, a queue's messages wait on disk.
_DIRECT_BYTES_MAX: Final = 16 * 2**20  # With this much unwritten, direct messages are dropped.

# MessagePack's heads for an array of one item and for its bytes.
_ONE_LARGE: Final = struct.Struct("!2sI")
_LARGE_BYTES_MIN: Final = 2**16


class StreamOwner(Protocol):
    """What a stream needs from the handler of its connection."""

    @property
    def is_over(self) -> bool: ...

    def send(self, frame: wire.Frame) -> None: ...

    def stream_ended(self, number: int, problem: Problem) -> None: ...


class Stream:
    """Where the gateway sends one subscription's or one consumer's messages."""

    def __init__(
        self, owner: StreamOwner, gateway: Gateway, socket: ClientSocket, number: int
    ) -> None:
        self._owner = owner
        self._gateway = gateway
        self._socket = socket
        self._number = number

    @property
    def has_room(self) -> bool:
        return self._socket.unwritten_bytes < _CONSUMER_BYTES_MAX and self._socket.has_memory

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        if self._socket.unwritten_bytes > _DIRECT_BYTES_MAX or not self._socket.has_memory:
            return False
        self._write([wire.Deliver(self._number, stamp, envelopes)])
        return True

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        redelivered, failures, dead = history.redelivered, history.failures, history.dead_letter
        number, frames = self._number, []
        for stamp, envelopes in runs:
            frames.append(
                wire.Deliver(number, stamp, envelopes, epoch, sequence, redelivered, failures, dead)
            )
            sequence += len(envelopes)
        self._write(frames)

    def started(self) -> None:
        self._owner.send(wire.Done(self._number))

    def epoch_changed(self, epoch: int) -> None:
        self._owner.send(wire.Activity(self._number, epoch))

    def ended(self, problem: Problem) -> None:
        self._owner.stream_ended(self._number, problem)

    def _write(self, frames: list[wire.Deliver]) -> None:
        """Join consecutive small frames, because a socket accounts for each piece of its output."""
        if self._owner.is_over:
            return
        small: list[bytes] = []
        for frame in frames:
            if _is_small(frame.envelopes):
                small.append(wire.encode(frame))
                continue
            before, messages, after = _in_pieces(frame, self._gateway.encodings(frame.envelopes))
            self._socket.write(b"".join([*small, before]))
            for piece in messages:
                self._socket.write(piece)
            small = [after]
        self._socket.write(b"".join(small))


def _is_small(envelopes: list[bytes]) -> bool:
    size = 0
    for each in envelopes:
        size += len(each)
        if size >= SMALL_BYTES:
            return False
    return True


def _in_pieces(frame: wire.Deliver, shared: dict[object, Any]) -> tuple[bytes, list[bytes], bytes]:
    """Return the bytes before the frame's messages, the messages' own, and those after them.

    `shared` caches the encoded messages between calls, for as long as they are the same.
    """
    if (messages := shared.get("native")) is None:
        messages = shared["native"] = _encode_messages(frame.envelopes)
    rest = msgspec.msgpack.encode(replace(frame, envelopes=[]))
    # Find the offset of the envelopes by encoding the fields before them as an array, which takes
    # the same number of bytes.
    at = len(msgspec.msgpack.encode((frame.__struct_config__.tag, frame.stream, frame.stamp)))
    size = len(rest) - 1 + sum(map(len, messages))
    return LENGTH.pack(size) + rest[:at], messages, rest[at + 1 :]


def _encode_messages(envelopes: list[bytes]) -> list[bytes]:
    if len(envelopes) == 1 and len(envelopes[0]) >= _LARGE_BYTES_MIN:
        return [_ONE_LARGE.pack(b"\x91\xc6", len(envelopes[0])), envelopes[0]]
    return [msgspec.msgpack.encode(envelopes)]
