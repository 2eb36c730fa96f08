"""A set of sequence numbers, kept as ranges, so that its cost follows its gaps and not its size."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Range = tuple[int, int]  # The start is included and the end is not.


class Ranges:
    __slots__ = ("_bounds", "count")

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._bounds: list[int] = []  # start, end, start, end... strictly rising
        self.count = 0
        for start, end in ranges:
            self.add(start, end)

    def __iter__(self) -> Iterator[Range]:
        return zip(self._bounds[::2], self._bounds[1::2], strict=True)

    def first(self) -> Range:
        return self._bounds[0], self._bounds[1]

    def add(self, start: int, end: int) -> None:
        """Add numbers that are not in the set."""
        if start < end:
            self._replace(start, end, outside=0)
            self.count += end - start

    def remove(self, start: int, end: int) -> list[Range]:
        """Remove whichever of these numbers are in the set, and return them."""
        if start >= end:
            return []
        bounds = self._bounds
        left, right = bisect_right(bounds, start), bisect_left(bounds, end)
        inside = [start] * (left % 2) + bounds[left:right] + [end] * (right % 2)
        removed = list(zip(inside[::2], inside[1::2], strict=True))
        if removed:
            self._replace(start, end, outside=1)
            self.count -= sum(stop - begin for begin, stop in removed)
        return removed

    def _replace(self, start: int, end: int, outside: int) -> None:
        # A bound at an even position is a start, so parity says whether a number is in a range.
        left, right = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
        kept = [start] * (left % 2 == outside) + [end] * (right % 2 == outside)
        self._bounds[left:right] = kept
