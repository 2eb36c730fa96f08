"""A backlog in a snapshot: a structure, and then each chunk's three arrays as separate parts."""

import heapq
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct

from meshmq.wire import DeadLetter
from meshmq_consensus.disk import Bytes
from meshmq_node.statemachine.queues.backlog import (
    CHUNK_BITS,
    ORDINAL_BITS,
    TYPECODES,
    Backlog,
    Chunk,
)
from meshmq_node.statemachine.queues.ranges import Ranges

_SEEN_MAX = 512


class Snapshot(Struct, array_like=True, forbid_unknown_fields=True):
    """The base of every structure in a snapshot.

    The order of fields is stored. New fields go last, with defaults, and formats.py lists them.
    """


class ChunkSnapshot(Snapshot):
    first: int
    end: int
    held: int
    offsets: bytes
    columns: dict[int, bytes]
    dead_letters: list[DeadLetter]


class BacklogSnapshot(Snapshot):
    end: int
    size: int
    held: bytes
    chunks: list[ChunkSnapshot]
    parts: dict[int, tuple[int, ...]]


class BacklogCollector:
    """Captures backlogs quickly. The slow work is left for `needs`, which may run on a thread."""

    def __init__(self) -> None:
        self.arrays: list[array[int]] = []
        self.indexes: list[int] = []  # Log entries that are needed for any other reason.
        self._backlogs: list[tuple[bytes, dict[int, Chunk]]] = []

    def backlog(self, backlog: Backlog) -> BacklogSnapshot:
        chunks, held = {}, backlog.held.pack()
        snapshots = []
        for number, chunk in backlog.chunks.items():
            shared = chunks[number] = chunk.shared()
            self.arrays += shared.positions, shared.sizes, shared.times
            columns = {int(column): values.tobytes() for column, values in chunk.columns.items()}
            offsets, dead_letters = chunk.offsets.tobytes(), chunk.dead_letters[:]
            snapshots.append(
                ChunkSnapshot(chunk.first, chunk.end, chunk.held, offsets, columns, dead_letters)
            )
        if chunks:
            self._backlogs.append((held, chunks))
            self.indexes += (index for parts in backlog.parts.values() for index in parts)
        return BacklogSnapshot(backlog.end, backlog.bytes, held, snapshots, dict(backlog.parts))

    def needs(self) -> "array[int]":
        """The log entries that hold a message of any backlog, each once and in order."""
        runs = [array("Q", sorted(self.indexes))]
        seen: set[bytes] = set()  # Queues with the same subscriptions hold the same positions.
        for held, chunks in self._backlogs:
            backlog = Backlog()
            backlog.chunks = chunks
            runs.append(array("Q"))
            for span in Ranges.unpack(held):
                for chunk, part in backlog.slices(*span):
                    if (packed := (positions := chunk.positions[part]).tobytes()) in seen:
                        continue
                    if len(seen) < _SEEN_MAX:
                        seen.add(packed)
                    indexes = _entries_of(sorted(positions))
                    if runs[-1] and indexes[0] < runs[-1][-1]:  # A replay or a move went back.
                        runs.append(array("Q"))
                    runs[-1].extend(indexes)
        return array("Q", (index for index, _ in groupby(heapq.merge(*filter(None, runs)))))


def _entries_of(positions: list[int]) -> list[int]:
    """Return the log indexes of sorted positions, jumping ahead where many share an entry."""
    if ((positions[-1] - positions[0]) >> ORDINAL_BITS) * 8 > len(positions):
        return sorted({each >> ORDINAL_BITS for each in positions})
    indexes, at = [], 0
    while at < len(positions):
        indexes.append(index := positions[at] >> ORDINAL_BITS)
        at = bisect_left(positions, (index + 1) << ORDINAL_BITS, at)
    return indexes


def restore_backlog(backlog: Backlog, snapshot: BacklogSnapshot, arrays: Iterator[Bytes]) -> None:
    backlog.held = Ranges.unpack(snapshot.held)
    backlog.end, backlog.count, backlog.bytes = snapshot.end, backlog.held.count, snapshot.size
    backlog.parts = snapshot.parts
    for stored in snapshot.chunks:
        chunk = backlog.chunks[stored.first >> CHUNK_BITS] = Chunk(stored.first)
        chunk.end, chunk.held, chunk.dead_letters = stored.end, stored.held, stored.dead_letters
        chunk.offsets.frombytes(stored.offsets)
        for column, packed in stored.columns.items():
            chunk.columns[column] = array(TYPECODES[column], packed)
        for values in (chunk.positions, chunk.sizes, chunk.times):
            values.frombytes(next(arrays))
