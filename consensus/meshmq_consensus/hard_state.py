"""The mark: a node's term and vote, and how far its log was synced.

A torn tail looks just like a damaged one, so only this file can say which bytes may be cut off.
Writes alternate between two pages, so a torn write leaves the one before. Each page holds two
copies, so a flipped bit does not pass for a torn write and take back a vote.
"""

import contextlib

import msgspec
from msgspec import Struct

from meshmq_consensus import records
from meshmq_consensus.disk import Disk, replace_file
from meshmq_consensus.records import Damaged

NAME = "mark"
_KIND = b"MMQ-MARK"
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


def _page(mark: HardState) -> bytes:
    copy = records.preamble(_KIND) + records.record(msgspec.msgpack.encode(mark))
    return copy.ljust(_COPY_BYTES, b"\0") * 2


def create(disk: Disk, mark: HardState) -> None:
    replace_file(disk, NAME, [_page(mark).ljust(_PAGE_BYTES, b"\0")] * 2)


def write(disk: Disk, mark: HardState) -> None:
    disk.write(NAME, mark.generation % 2 * _PAGE_BYTES, _page(mark))


def read(disk: Disk) -> HardState:
    """Return the newest intact copy. Raises Damaged or NewerFormat."""
    path = disk.path(NAME)
    if NAME not in disk.names():
        raise Damaged(path, 0, "the file is missing")
    if (size := records.size_of(disk, NAME)) < 2 * _PAGE_BYTES:
        raise Damaged(path, size, "the file ends too soon")
    marks = _read_page(disk, 0) + _read_page(disk, _PAGE_BYTES)
    if not marks:
        raise Damaged(path, 0, "no copy matches its checksum")
    return max(marks, key=lambda mark: mark.generation)


def _read_page(disk: Disk, start: int) -> list[HardState]:
    """Return the intact copies. Raises Damaged if there is none, and one could not be read.

    Such a page may have been the newer, and whole. To go by the other could take back a vote, and
    cut off synced entries as a torn tail.
    """
    path, marks = disk.path(NAME), []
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
            marks.append(msgspec.msgpack.decode(payload, type=HardState))
    if unreadable is not None and not marks:
        raise unreadable
    return marks
