"""Encodes and decodes a log entry: an 8-byte time stamp, then a Batch in MessagePack."""

import re
import struct

import msgspec
from msgspec import Struct

from meshmq_node.statemachine.commands import UNNUMBERED, Batch, Command, Unreadable

_TIME = struct.Struct("!Q")


class _RawBatch(Struct, array_like=True):
    node: str
    boot: int
    number: int
    commands: list[msgspec.Raw]


_batch_decoder = msgspec.msgpack.Decoder(Batch)
_command_decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)


def fault_in(command: Command) -> str | None:
    """Return why a command could not be decoded again, or None if it could.

    In the log, such a command would stop every node for good.
    """
    try:
        _batch_decoder.decode(msgspec.msgpack.encode(Batch("", 0, 0, [command])))
    except msgspec.ValidationError as error:
        return re.sub(r"\$(\[\d+\])*\.?|`", "", str(error))
    except (UnicodeError, OverflowError):
        return "It is text that UTF-8 cannot hold, or a number over 64 bits"
    return None


def make_entry(time_ms: int, batch: bytes) -> bytes:
    return _TIME.pack(time_ms) + batch


def open_entry(entry: bytes) -> tuple[int, Batch]:
    time_ms, packed = _TIME.unpack_from(entry)[0], memoryview(entry)[_TIME.size :]
    try:
        return time_ms, _batch_decoder.decode(packed)
    except (msgspec.DecodeError, UnicodeError) as error:
        return time_ms, _salvage(packed, str(error))


def _salvage(packed: memoryview, reason: str) -> Batch:
    """Keep the commands that can be read, so that skipping the others costs no message."""
    try:
        raw = msgspec.msgpack.decode(packed, type=_RawBatch)
    except (msgspec.DecodeError, UnicodeError):
        return Batch("", 0, UNNUMBERED, [Unreadable(reason)])
    commands = list(map(_salvage_command, raw.commands))
    if not any(isinstance(each, Unreadable) for each in commands):
        commands.append(Unreadable(reason))  # The fault lies in the batch's own fields.
    return Batch(raw.node, raw.boot, raw.number, commands)


def _salvage_command(packed: msgspec.Raw) -> Command:
    try:
        return _command_decoder.decode(packed)
    except (msgspec.DecodeError, UnicodeError) as error:
        return Unreadable(str(error))
