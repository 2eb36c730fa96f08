"""Cuts a command that is too large for one log entry into parts, which precede it in the log."""

from collections.abc import Iterator
from typing import Final

from msgspec.structs import replace

from meshmq.envelope_bytes import body_start, size_of
from meshmq_node.cluster.costs import ENTRY_BYTES, TRANSACTION_ENTRY_BYTES
from meshmq_node.statemachine.commands import Publish, Transaction, WithMessages

# A body that is in a part costs each of its queues about this much memory, so a smaller one stays.
_SMALL_BODY_BYTES: Final = 128


def cut(command: WithMessages) -> tuple[WithMessages, Iterator[bytes]]:
    """Return what is left of a command, and the data of its parts, of which it may need none."""
    if isinstance(command, Publish) and command.transaction is not None:
        return _cut_transaction(command, command.transaction)
    if len(whole := command.envelopes[0]) <= ENTRY_BYTES:
        return command, iter(())
    first = replace(command, envelopes=[whole[:ENTRY_BYTES]], large=True)
    return first, _in_parts([memoryview(whole)[ENTRY_BYTES:]])


def _cut_transaction(command: Publish, transaction: Transaction) -> tuple[Publish, Iterator[bytes]]:
    """Every topic and header stays in the command, since applying it reads no earlier entry."""
    if size_of(command.envelopes) <= TRANSACTION_ENTRY_BYTES:
        return command, iter(())
    room = TRANSACTION_ENTRY_BYTES - sum(map(body_start, command.envelopes))
    kept, bodies = [], []
    for each in command.envelopes:
        end = len(each)
        if (size := end - body_start(each)) <= max(room, _SMALL_BODY_BYTES):
            room -= size
        else:
            end = body_start(each)
        kept.append(each[:end])
        bodies.append(memoryview(each)[end:])
    transaction = replace(transaction, moved=list(map(len, bodies)), part_bytes=ENTRY_BYTES)
    return replace(command, envelopes=kept, transaction=transaction), _in_parts(bodies)


def _in_parts(pieces: list[memoryview]) -> Iterator[bytes]:
    part = bytearray()
    for piece in pieces:
        while piece:
            room = ENTRY_BYTES - len(part)
            part += piece[:room]
            piece = piece[room:]
            if len(part) == ENTRY_BYTES:
                yield bytes(part)
                part.clear()
    if part:
        yield bytes(part)
