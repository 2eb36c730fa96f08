"""One file of log entries, and the index of where each one is."""

import re
import struct
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec import Struct

from meshmq_consensus import records
from meshmq_consensus.disk import Disk

_KIND = b"MMQ-SEGM"
_NAME = re.compile(r"(\d{10})\.segment")
_ENTRY = struct.Struct("<QQ")  # index, term

# The first byte of an entry's data. The engine itself writes NO_OP when it is elected.
COMMAND, NO_OP, MEMBERSHIP = b"\0", b"\1", b"\2"

Entry = tuple[int, int, bytes]  # index, term, data


class SegmentHeader(Struct, frozen=True, array_like=True):
    """Says whether a segment is part of the log, and if so where it continues it.

    A log segment continues the log after the entry `after`, and cancels any older entries that
    followed that one. A segment of bodies (`after` is None) holds scattered committed entries that
    are still needed.
    """

    after: tuple[int, int] | None = None  # term, index


def serial_of(name: str) -> int | None:
    found = _NAME.fullmatch(name)
    return int(found[1]) if found else None


def name_of(serial: int) -> str:
    return f"{serial:010}.segment"


class Segment:
    def __init__(self, serial: int, after: tuple[int, int] | None) -> None:
        self.serial = serial
        self.name = name_of(serial)
        self.after = after
        self.opening = records.preamble(_KIND) + records.record(
            msgspec.msgpack.encode(SegmentHeader(after))
        )
        self.indexes = array("Q")
        self.size = len(self.opening)
        self._bounds = array("I", [self.size])  # Entry n spans bounds n to n + 1.

    @staticmethod
    def read_after(disk: Disk, serial: int) -> tuple[int, int] | None:
        """Read only the header. Raises Damaged or NewerFormat."""
        name = name_of(serial)
        found = records.read_records(disk, name, _KIND)
        return records.read_header(found, SegmentHeader, disk.path(name)).after

    @classmethod
    def scan(
        cls, disk: Disk, serial: int, end: int | None, visit: Callable[[Entry], None]
    ) -> "Segment":
        """Check every record up to `end`, and index it. Raises Damaged or NewerFormat."""
        name = name_of(serial)
        found = records.read_records(disk, name, _KIND, end)
        segment = cls(serial, records.read_header(found, SegmentHeader, disk.path(name)).after)
        for offset, payload in found:
            index, term = _ENTRY.unpack_from(payload)
            visit((index, term, payload[_ENTRY.size :]))
            segment.indexes.append(index)
            segment.size = offset + records.RECORD_HEADER_BYTES + len(payload)
            segment._bounds.append(segment.size)
        return segment

    def add(self, entry: Entry) -> tuple[bytes, bytes]:
        """Index an entry, and return the pieces that belong at the end of the file."""
        index, term, data = entry
        header = records.record_header(data, _ENTRY.pack(index, term))
        self.indexes.append(index)
        self.size += len(header) + len(data)
        self._bounds.append(self.size)
        return header, data

    def fill(self, entries: Iterable[Entry]) -> Iterator[bytes]:
        """Yield a whole file's contents, indexing the entries on the way."""
        yield self.opening
        for entry in entries:
            yield from self.add(entry)

    def find(self, index: int) -> int | None:
        """Return the slot that holds an entry."""
        slot = bisect_left(self.indexes, index)
        return slot if slot < len(self.indexes) and self.indexes[slot] == index else None

    def bytes_in(self, slot: int) -> int:
        return self._bounds[slot + 1] - self._bounds[slot]

    def read(self, disk: Disk, slot: int) -> Entry:
        """Raises Damaged."""
        offset, path = self._bounds[slot], disk.path(self.name)
        try:
            stored = records.read_bytes(disk, self.name, offset, self.bytes_in(slot))
        except FileNotFoundError:
            raise records.Damaged(path, offset, "the file is missing") from None
        payload = records.open_record(stored, path, offset)
        index, term = _ENTRY.unpack_from(payload)
        if index != self.indexes[slot]:
            raise records.Damaged(path, offset, f"entry {self.indexes[slot]} should be there")
        return index, term, payload[_ENTRY.size :]
