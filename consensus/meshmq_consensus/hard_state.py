"""Raft's hard state: a node's term and vote, and how far its log was synced.

It is kept in the file named `mark`. The torn tail that a crash leaves in the log looks just like
damage, so only this file can say which bytes may be cut off.

Writes alternate between two pages, so a torn write leaves the previous state intact. Each page
holds two copies, so a flipped bit is not mistaken for a torn write, which would undo a vote.
"""

import contextlib

import msgspec
from msgspec import Struct

from meshmq_consensus import records
from meshmq_consensus.disk import Disk, replace_file
from meshmq_consensus.records import Damaged

NAME = "mark"
_KIND = b"MMQ-MARK"
_PREAMBLE = records.preamble(_KIND)
_PAGE_BYTES = 4096
_COPY_BYTES = 512


class HardState(Struct, frozen=True, array_like=True):
    generation: int = 0
    term: int = 0
    vote: str | None = None
    segment: int = 0  # Everything before this segment and offset was synced.
    offset: int = 0
    last: tuple[int, int] = (0, 0)  # The term and index of the last synced entry.
    commit_index: int = 0  # A lower bound, so that a restart can apply without a leader.
    floor: tuple[int, int] = (0, 0)  # `last` as it was before damage took entries away.


def _page(state: HardState) -> bytes:
    packed = msgspec.msgpack.encode(state)
    copy = _PREAMBLE + records.record_header(packed) + packed
    return copy.ljust(_COPY_BYTES, b"\0") * 2


def create(disk: Disk, state: HardState) -> None:
    replace_file(disk, NAME, [_page(state).ljust(_PAGE_BYTES, b"\0")] * 2)


def write(disk: Disk, state: HardState) -> None:
    disk.write(NAME, state.generation % 2 * _PAGE_BYTES, _page(state))


def read(disk: Disk) -> HardState:
    """Return the newest intact copy. Raises Damaged or NewerFormat."""
    path = disk.path(NAME)
    if NAME not in disk.names():
        raise Damaged(path, 0, "the file is missing")
    if (size := records.size_of(disk, NAME)) < 2 * _PAGE_BYTES:
        raise Damaged(path, size, "the file ends too soon")
    copies = _read_page(disk, 0) + _read_page(disk, _PAGE_BYTES)
    if not copies:
        raise Damaged(path, 0, "no copy matches its checksum")
    return max(copies, key=lambda state: state.generation)


def _read_page(disk: Disk, start: int) -> list[HardState]:
    """Return the intact copies. Raises Damaged if there is none, and one could not be read.

    The unreadable page may hold the newer state. Falling back to the other page could undo a vote,
    and cut off synced entries as if they were a torn tail.
    """
    path, copies = disk.path(NAME), []
    unreadable: Damaged | None = None
    for offset in (start, start + _COPY_BYTES):
        try:
            copy = records.read_bytes(disk, NAME, offset, _COPY_BYTES)
        except Damaged as damage:
            unreadable = unreadable or damage
            continue
        with contextlib.suppress(Damaged):
            records.check_preamble(copy, _KIND, path)
            payload = records.open_record(copy[records.PREAMBLE_BYTES :], path, offset)
            copies.append(msgspec.msgpack.decode(payload, type=HardState))
    if unreadable is not None and not copies:
        raise unreadable
    return copies
