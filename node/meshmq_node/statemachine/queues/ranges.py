"""A set of sequence numbers, kept as ranges, so that its cost depends on gaps and not on size."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TypeVar

Range = tuple[int, int]  # The start is included and the end is not.
Value = TypeVar("Value")

NO_END = 2**63
BLOCK_BOUNDS = 512


class Ranges:
    __slots__ = ("_blocks", "_ends", "count")

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        # The bounds (start, end, start, end, and so on) rise strictly. They are kept in blocks, so
        # that a change moves few of them.
        self._blocks: list[array[int]] = []
        self._ends: list[int] = []  # The last bound of each block.
        self.count = 0
        for start, end in ranges:
            self.add(start, end)

    def __bool__(self) -> bool:
        return self.count > 0

    def __iter__(self) -> Iterator[Range]:
        for block in self._blocks:
            yield from zip(block[::2], block[1::2], strict=True)

    def __contains__(self, number: int) -> bool:
        at = bisect_right(self._ends, number)
        return at < len(self._ends) and bisect_right(self._blocks[at], number) % 2 == 1

    def first(self) -> Range:
        return self._blocks[0][0], self._blocks[0][1]

    def within(self, start: int, end: int) -> Iterator[Range]:
        """Yield the parts of this span that are in the set, which must not change meanwhile."""
        for at in range(bisect_right(self._ends, start), len(self._ends) if start < end else 0):
            block = self._blocks[at]
            for slot in range(bisect_right(block, start) // 2 * 2, len(block), 2):
                if block[slot] >= end:
                    return
                yield max(block[slot], start), min(block[slot + 1], end)

    def outside(self, start: int, end: int) -> Iterator[Range]:
        """Yield the parts of this span that are not in the set."""
        for begin, stop in self.within(start, end):
            if start < begin:
                yield start, begin
            start = stop
        if start < end:
            yield start, end

    def add(self, start: int, end: int) -> None:
        """Add numbers that are not in the set."""
        if start >= end:
            return
        self.count += end - start
        blocks, ends = self._blocks, self._ends
        if not blocks:
            blocks.append(array("Q", (start, end)))
            ends.append(end)
        elif start == ends[-1]:
            blocks[-1][-1] = ends[-1] = end
        else:
            at = min(bisect_left(ends, start), len(ends) - 1)
            if at + 1 < len(blocks) and blocks[at + 1][0] == end:  # It joins two blocks.
                end = blocks[at + 1][1]
                self._replace(at + 1, start, end, outside=1)
            self._replace(at, start, end, outside=0)

    def remove(self, start: int, end: int) -> list[Range]:
        """Remove whichever of these numbers are in the set, and return them."""
        if not self.count:
            return []
        first = self._blocks[0]
        if first[0] == start < end <= first[1]:  # Nearly always, the oldest are removed.
            self.count -= end - start
            if end < first[1]:
                first[0] = end
            elif len(first) > 2:
                del first[:2]
            else:
                del self._blocks[0], self._ends[0]
            return [(start, end)]
        removed = list(self.within(start, end))
        if removed:
            low, high = bisect_right(self._ends, start), bisect_left(self._ends, removed[-1][1])
            for at in range(high, low - 1, -1):
                self._replace(at, start, end, outside=1)
            self.count -= sum(stop - begin for begin, stop in removed)
        return removed

    def clear(self) -> None:
        self._blocks, self._ends, self.count = [], [], 0

    def _replace(self, at: int, start: int, end: int, outside: int) -> None:
        # A bound at an even position is a start, so parity says whether a number is in a range.
        block = self._blocks[at]
        left, right = bisect_left(block, start), bisect_right(block, end)
        kept = [start] * (left % 2 == outside) + [end] * (right % 2 == outside)
        block[left:right] = array("Q", kept)
        if not block:
            del self._blocks[at], self._ends[at]
            return
        self._ends[at] = block[-1]
        if len(block) >= 2 * BLOCK_BOUNDS:
            self._blocks[at : at + 1] = block[:BLOCK_BOUNDS], block[BLOCK_BOUNDS:]
            self._ends.insert(at, block[BLOCK_BOUNDS - 1])

    def pack(self) -> bytes:
        return b"".join(self._blocks)

    @classmethod
    def unpack(cls, packed: bytes) -> "Ranges":
        ranges, bounds = cls(), array("Q", packed)
        starts = range(0, len(bounds), BLOCK_BOUNDS)
        ranges._blocks = [bounds[at : at + BLOCK_BOUNDS] for at in starts]
        ranges._ends = [block[-1] for block in ranges._blocks]
        ranges.count = sum(bounds[1::2]) - sum(bounds[::2])
        return ranges


def equal_runs(values: Iterable[Value], start: int) -> Iterator[tuple[Value, int, int]]:
    """Yield each run of equal values with its range, the first value having the number `start`."""
    for value, run in groupby(values):
        end = start + len(list(run))
        yield value, start, end
        start = end
