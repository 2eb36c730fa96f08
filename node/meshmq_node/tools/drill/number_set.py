"""A set of message numbers.

The broker has a similar class, which is not used here so that the checker shares none of its bugs.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator


class NumberSet:
    """Stores ranges, so that its size grows with the number of gaps, and not of members."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # The start and the end of each run, ascending.

    def __contains__(self, number: int) -> bool:
        return bisect_right(self._edges, number) % 2 == 1

    def __len__(self) -> int:
        return sum(end - start for start, end in self.runs())

    @property
    def end(self) -> int:
        """One past the highest number."""
        return self._edges[-1] if self._edges else 0

    def runs(self) -> Iterator[tuple[int, int]]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def add(self, number: int) -> None:
        if self._edges and self._edges[-1] == number:
            self._edges[-1] += 1
        else:
            self._set_range(number, number + 1, inside=True)

    def __or__(self, other: "NumberSet") -> "NumberSet":
        return self._with_ranges(other, inside=True)

    def __sub__(self, other: "NumberSet") -> "NumberSet":
        return self._with_ranges(other, inside=False)

    def __and__(self, other: "NumberSet") -> "NumberSet":
        return self - (self - other)

    def _with_ranges(self, other: "NumberSet", *, inside: bool) -> "NumberSet":
        result = NumberSet()
        result._edges = self._edges.copy()
        for start, end in other.runs():
            result._set_range(start, end, inside=inside)
        return result

    def _set_range(self, start: int, end: int, *, inside: bool) -> None:
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
        # An odd position is within a run. An edge is needed only where the state changes.
        self._edges[low:high] = [
            edge for edge, position in ((start, low), (end, high)) if position % 2 != inside
        ]
