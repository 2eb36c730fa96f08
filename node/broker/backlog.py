"""Where a queue's messages are in the log: twelve bytes a message, in packed chunks."""

from array import array
from collections.abc import Iterable, Iterator

CHUNK_MESSAGES = 1024
ORDINAL_BITS = 16  # A position is (log index << ORDINAL_BITS | ordinal).
ORDINAL_MASK = 2**ORDINAL_BITS - 1


class Chunk:
    """Consecutive messages. A full chunk's arrays never change, so snapshots share them."""

    __slots__ = ("first", "held", "positions", "sizes")

    def __init__(self, first: int) -> None:
        self.first = first
        self.held = 0
        self.positions = array("Q")
        self.sizes = array("I")


class Backlog:
    """Messages by the queue's own sequence numbers, which have no gaps and never fall."""

    __slots__ = ("bytes", "chunks", "count", "end", "parts")

    def __init__(self) -> None:
        self.end = 0  # The next sequence.
        self.count = 0
        self.bytes = 0
        self.chunks: dict[int, Chunk] = {}  # By sequence // CHUNK_MESSAGES.
        self.parts: dict[int, tuple[int, ...]] = {}  # The further entries of a large message.

    def extend(self, position: int, sizes: list[int], parts: tuple[int, ...] = ()) -> None:
        """Add messages that lie side by side in one entry."""
        if parts:
            self.parts[self.end] = parts
        self.count += len(sizes)
        self.bytes += sum(sizes)
        while sizes:
            number, slot = divmod(self.end, CHUNK_MESSAGES)
            if (chunk := self.chunks.get(number)) is None:
                chunk = self.chunks[number] = Chunk(self.end)
            taken, sizes = sizes[: CHUNK_MESSAGES - slot], sizes[CHUNK_MESSAGES - slot :]
            chunk.positions.extend(range(position, position + len(taken)))
            chunk.sizes.extend(taken)
            chunk.held += len(taken)
            position += len(taken)
            self.end += len(taken)

    def slices(self, start: int, end: int) -> Iterator[tuple[Chunk, slice]]:
        while start < end:
            number = start // CHUNK_MESSAGES
            chunk, stop = self.chunks[number], min(end, (number + 1) * CHUNK_MESSAGES)
            yield chunk, slice(start - chunk.first, stop - chunk.first)
            start = stop

    def positions(self, start: int, end: int) -> "array[int]":
        return _join("Q", (chunk.positions[part] for chunk, part in self.slices(start, end)))

    def sizes(self, start: int, end: int) -> "array[int]":
        return _join("I", (chunk.sizes[part] for chunk, part in self.slices(start, end)))

    def parts_in(self, start: int, end: int) -> dict[int, tuple[int, ...]]:
        if not self.parts:
            return {}
        return {at: self.parts[at] for at in range(start, end) if at in self.parts}

    def fit(self, start: int, end: int, bytes_max: int) -> tuple[int, int]:
        """Return the end and the size of the run from `start` that first reaches `bytes_max`."""
        sizes = self.sizes(start, end)
        if (size := sum(sizes)) > bytes_max:
            end, size = start, 0
            while size < bytes_max:
                size += sizes[end - start]
                end += 1
        return end, size

    def release(self, start: int, end: int) -> int:
        """Forget messages that are held, and return their size."""
        size = 0
        for chunk, part in self.slices(start, end):
            size += sum(chunk.sizes[part])
            chunk.held -= part.stop - part.start
            if not chunk.held:
                del self.chunks[chunk.first // CHUNK_MESSAGES]
        for sequence in self.parts_in(start, end):
            del self.parts[sequence]
        self.count -= end - start
        self.bytes -= size
        return size


def _join(kind: str, pieces: Iterable["array[int]"]) -> "array[int]":
    joined: array[int] = array(kind)
    for piece in pieces:
        joined += piece
    return joined
