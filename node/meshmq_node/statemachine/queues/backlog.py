"""Where a queue's messages are in the log: twelve bytes a message, in packed chunks."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Final

from meshmq.wire import DeadLetter
from meshmq_node.statemachine.queues.ranges import Ranges, equal_runs

CHUNK_BITS: Final = 10
CHUNK_MESSAGES: Final = 1 << CHUNK_BITS
ORDINAL_BITS: Final = 16  # A position is (log index << ORDINAL_BITS | ordinal).
ORDINAL_MASK: Final = (1 << ORDINAL_BITS) - 1
_SPARSE = 16  # A chunk is compacted when it holds less than one in this many of its messages.

# Names a backlog in the history: a tenant, a queue's name and its id. The source of an import is
# named by a tenant, the origin's incarnation and 0.
Place = tuple[str, str, int]


class Column(IntEnum):
    """Values that only some messages have. A column is 0, and takes no memory, until it is set."""

    PRIORITY = 0  # The priority minus the default priority.
    ATTEMPTS = 1  # Once the message has come back from a consumer: its failures, plus one.
    DEAD_LETTER = 2  # Its place in the chunk's `dead_letters`, plus one.
    KEY = 3
    BEFORE = 4  # BEFORE and AFTER are the sequences, plus one, of the neighbours with the same key.
    AFTER = 5
    # With an acknowledgement time-out: how many messages its consumer had been handed before this
    # one.
    TURN = 6
    INTERRUPTIONS = 7  # Deliveries that the broker cut short. They do not count as failures.
    RANK = 8  # It stands in for PRIORITY in a queue that has a `max_priority`.
    FRAMING = 9  # With a `max_waiting_bytes`: the bytes of the message that are not its body.


TYPECODES = "bHHQQQQHBI"


class Run:
    """Messages that are next to each other in one log entry."""

    def __init__(self, position: int, sizes: list[int], parts: tuple[int, ...] = ()) -> None:
        self.position = position  # The position of the first message.
        self.sizes = sizes
        # The further entries of a large message, which is then the run's only message.
        self.parts = parts
        self.size = 0
        for size in sizes:
            self.size += size

    def cut(self, start: int, end: int) -> "Run":
        if start == 0 and end == len(self.sizes):
            return self
        return Run(self.position + start, self.sizes[start:end], self.parts)


class Chunk:
    """Consecutive messages.

    Once a chunk is full, snapshots share all its arrays but the columns.
    """

    __slots__ = (
        "_last_ms",
        "columns",
        "dead_letters",
        "end",
        "first",
        "held",
        "offsets",
        "positions",
        "sizes",
        "times",
    )

    def __init__(self, first: int) -> None:
        self.first = self.end = first
        self.held = 0
        self.positions = array("Q")
        self.sizes = array("I")
        # One item wherever the time of arrival changes: (time << CHUNK_BITS | offset).
        self.times = array("Q")
        self._last_ms = -1  # The last of those times, if known, which is quicker to read here.
        # Only in a compacted chunk: each message's distance from `first`.
        self.offsets = array("H")
        self.columns: dict[int, array[int]] = {}
        self.dead_letters: list[DeadLetter] = []

    def extend(self, sequence: int, run: Run, start: int, count: int, time_ms: int) -> None:
        """Add `count` messages of a run, from its message `start` on."""
        if time_ms != self._last_ms:
            self._last_ms = time_ms
            if not self.times or self.times[-1] >> CHUNK_BITS != time_ms:
                self.times.append(time_ms << CHUNK_BITS | sequence - self.first)
        position = run.position + start
        if count == 1:  # This is the usual case with many queues, and appending is much quicker.
            self.positions.append(position)
            self.sizes.append(run.sizes[start])
        else:
            self.positions.fromlist(list(range(position, position + count)))
            self.sizes.fromlist(run.sizes[start : start + count])
        if self.columns:
            for column, values in self.columns.items():
                values.extend(_zeros(column, count))
        self.held += count
        self.end = sequence + count

    def slot(self, sequence: int) -> int:
        offset = sequence - self.first
        return bisect_left(self.offsets, offset) if self.offsets else offset

    def column(self, column: Column) -> "array[int]":
        if column not in self.columns:
            self.columns[column] = _zeros(column, len(self.sizes))
        return self.columns[column]

    def arrival_ms(self, sequence: int) -> int:
        at = bisect_right(self.times, sequence - self.first, key=lambda mark: mark % CHUNK_MESSAGES)
        return self.times[at - 1] >> CHUNK_BITS

    def shared(self) -> "Chunk":
        """Return an unchanging chunk with the same messages, without their columns."""
        copy = Chunk(self.first)
        copy.end, copy.offsets = self.end, self.offsets
        copy.positions, copy.sizes, copy.times = self.positions, self.sizes, self.times
        if self.end % CHUNK_MESSAGES:
            copy.positions, copy.sizes, copy.times = self.positions[:], self.sizes[:], self.times[:]
        return copy

    def keep_only(self, sequences: list[int]) -> None:
        """Compact the chunk, so that one remaining message does not cost as much as a thousand."""
        slots = [self.slot(each) for each in sequences]

        def pick(values: "array[int]") -> "array[int]":
            return array(values.typecode, [values[slot] for slot in slots])

        marks = [self.arrival_ms(each) << CHUNK_BITS | each - self.first for each in sequences]
        self.times = array("Q", marks)
        self.offsets = array("H", [each - self.first for each in sequences])
        self.positions, self.sizes = pick(self.positions), pick(self.sizes)
        self.columns = {column: pick(values) for column, values in self.columns.items()}


class Backlog:
    """Messages by the queue's own sequence numbers, which are never used twice."""

    __slots__ = ("bytes", "chunks", "count", "end", "held", "parts")

    def __init__(self) -> None:
        self.end = 0  # The next sequence.
        self.count = 0
        self.bytes = 0
        self.held = Ranges()
        self.chunks: dict[int, Chunk] = {}  # By sequence // CHUNK_MESSAGES.
        self.parts: dict[int, tuple[int, ...]] = {}  # The further entries of a large message.

    @property
    def lowest(self) -> int:
        return self.held.first()[0] if self.count else self.end

    def append(self, run: Run, time_ms: int) -> None:
        self.put(self.end, run, time_ms)
        self.end += len(run.sizes)

    def reserve(self, count: int) -> int:
        """Set sequences aside, in chunks of their own, for `put` to fill. Returns the first."""
        start = self.end + -self.end % CHUNK_MESSAGES
        self.end = start + count + -count % CHUNK_MESSAGES
        return start

    def put(self, sequence: int, run: Run, time_ms: int) -> None:
        sizes, done = run.sizes, 0
        if run.parts:
            self.parts[sequence] = run.parts
        self.count += len(sizes)
        self.bytes += run.size
        self.held.add(sequence, sequence + len(sizes))
        while done < len(sizes):
            if (chunk := self.chunks.get(sequence >> CHUNK_BITS)) is None:
                chunk = self.chunks[sequence >> CHUNK_BITS] = Chunk(sequence)
            count = min(len(sizes) - done, CHUNK_MESSAGES - sequence % CHUNK_MESSAGES)
            chunk.extend(sequence, run, done, count, time_ms)
            sequence, done = sequence + count, done + count

    def slices(self, start: int, end: int) -> Iterator[tuple[Chunk, slice]]:
        """Yield each chunk that a range covers, with the range's slice of it.

        This method and those below accept only sequences that are held.
        """
        while start < end:
            chunk = self.chunks[start >> CHUNK_BITS]
            slot, count = chunk.slot(start), min(end, chunk.end) - start
            yield chunk, slice(slot, slot + count)
            start += count

    def positions(self, start: int, end: int) -> "array[int]":
        return _join("Q", (chunk.positions[part] for chunk, part in self.slices(start, end)))

    def position(self, sequence: int) -> int:
        chunk = self.chunks[sequence >> CHUNK_BITS]
        return chunk.positions[chunk.slot(sequence)]

    def sizes(self, start: int, end: int) -> "array[int]":
        return _join("I", (chunk.sizes[part] for chunk, part in self.slices(start, end)))

    def parts_in(self, start: int, end: int) -> dict[int, tuple[int, ...]]:
        if not self.parts:
            return {}
        return {at: self.parts[at] for at in range(start, end) if at in self.parts}

    def runs(self, start: int, end: int) -> list[Run]:
        positions, sizes = self.positions(start, end), self.sizes(start, end).tolist()
        shifts = [position - at for at, position in enumerate(positions)]
        found = []
        for _, first, stop in equal_runs(shifts, 0):
            is_large = bool(self.parts_in(start + first, start + stop))
            for at in range(first, stop) if is_large else (first,):
                parts = self.parts.get(start + at, ())
                found.append(Run(positions[at], sizes[at : at + 1 if is_large else stop], parts))
        return found

    def arrival_ms(self, sequence: int) -> int:
        return self.chunks[sequence >> CHUNK_BITS].arrival_ms(sequence)

    def has(self, column: Column, start: int, end: int) -> bool:
        """Return whether any of these messages may have a value. It is a quick test for callers."""
        for number in range(start >> CHUNK_BITS, (end - 1 >> CHUNK_BITS) + 1):
            if column in self.chunks[number].columns:
                return True
        return False

    def values(self, column: Column, start: int, end: int) -> "array[int]":
        pieces = (
            chunk.columns[column][part]
            if column in chunk.columns
            else _zeros(column, part.stop - part.start)
            for chunk, part in self.slices(start, end)
        )
        return _join(TYPECODES[column], pieces)

    def value(self, column: Column, sequence: int) -> int:
        chunk = self.chunks[sequence >> CHUNK_BITS]
        return chunk.columns[column][chunk.slot(sequence)] if column in chunk.columns else 0

    def set_values(self, column: Column, start: int, values: list[int]) -> None:
        at = 0
        for chunk, part in self.slices(start, start + len(values)):
            piece = values[at : at + part.stop - part.start]
            chunk.column(column)[part] = array(TYPECODES[column], piece)
            at += len(piece)

    def set_value(self, column: Column, sequence: int, value: int) -> None:
        chunk = self.chunks[sequence >> CHUNK_BITS]
        chunk.column(column)[chunk.slot(sequence)] = value

    def dead_letter(self, sequence: int) -> DeadLetter | None:
        number = self.value(Column.DEAD_LETTER, sequence)
        return self.chunks[sequence >> CHUNK_BITS].dead_letters[number - 1] if number else None

    def set_dead_letter(self, start: int, end: int, dead_letter: DeadLetter) -> None:
        for chunk, part in self.slices(start, end):
            if dead_letter not in chunk.dead_letters:
                chunk.dead_letters.append(dead_letter)
            number = array("H", [chunk.dead_letters.index(dead_letter) + 1])
            chunk.column(Column.DEAD_LETTER)[part] = number * (part.stop - part.start)

    def fit(self, start: int, end: int, bytes_max: int) -> tuple[int, int]:
        """Return the end and the size of the run from `start` that first reaches `bytes_max`."""
        size = 0
        for chunk, part in self.slices(start, end):
            sizes = chunk.sizes[part]
            if size + (more := sum(sizes)) < bytes_max:
                start, size = start + len(sizes), size + more
                continue
            for each in sizes:
                if size >= bytes_max:
                    break
                start, size = start + 1, size + each
            break
        return start, size

    def release(self, start: int, end: int) -> int:
        """Forget messages, and return their size."""
        size = 0
        self.held.remove(start, end)
        for chunk, part in self.slices(start, end):
            size += sum(chunk.sizes[part])
            chunk.held -= part.stop - part.start
            if not chunk.held:
                del self.chunks[chunk.first >> CHUNK_BITS]
            elif chunk.held * _SPARSE < len(chunk.sizes) and not chunk.end % CHUNK_MESSAGES:
                left = self.held.within(chunk.first, chunk.end)
                chunk.keep_only([each for span in left for each in range(*span)])
        for sequence in self.parts_in(start, end):
            del self.parts[sequence]
        self.count -= end - start
        self.bytes -= size
        return size

    def absorb(self, other: "Backlog") -> None:
        """Take all of another backlog's messages, which must be in later chunks. None is copied."""
        if self.count:
            for start, end in other.held:
                self.held.add(start, end)
        else:
            self.held = Ranges.unpack(other.held.pack())
        self.end, self.count = other.end, self.count + other.count
        self.bytes += other.bytes
        self.chunks.update(other.chunks)
        self.parts.update(other.parts)
        other.clear()

    def clear(self) -> None:
        self.count = self.bytes = 0
        self.held.clear()
        self.chunks, self.parts = {}, {}


def _zeros(column: int, count: int) -> "array[int]":
    zero: array[int] = array(TYPECODES[column], [0])
    return zero * count


def _join(kind: str, pieces: Iterable["array[int]"]) -> "array[int]":
    joined: array[int] = array(kind)
    for piece in pieces:
        joined += piece
    return joined
