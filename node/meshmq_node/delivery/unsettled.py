"""The deliveries that a protocol has numbered and sent, and its client has yet to settle."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import Final, Generic, TypeVar

Owner = TypeVar("Owner")

_START: Final = attrgetter("start")
_END: Final = attrgetter("end")


class Run(Generic[Owner]):
    """Deliveries whose ids and whose sequences in a queue both count up by one."""

    def __init__(self, start: int, end: int, owner: Owner, epoch: int, sequence: int) -> None:
        self.start = start  # The first delivery id, counted without wrapping around.
        self.end = end
        self.owner = owner
        self.epoch = epoch
        self.sequence = sequence

    @property
    def sequences(self) -> tuple[int, int]:
        return self.sequence, self.sequence + self.end - self.start

    def part(self, start: int, end: int) -> "Run[Owner]":
        start, end = max(start, self.start), min(end, self.end)
        return Run(start, end, self.owner, self.epoch, self.sequence + start - self.start)


class Unsettled(Generic[Owner]):
    """Keeps deliveries as runs, so that settling a range costs by its runs and not by its width."""

    def __init__(self) -> None:
        self._runs: list[Run[Owner]] = []
        self._kept = 0

    def __len__(self) -> int:
        """Return the number of runs, and not of deliveries."""
        return len(self._runs)

    def add(self, delivery: int, owner: Owner, epoch: int, sequence: int, count: int = 1) -> None:
        if self._runs:
            last = self._runs[-1]
            follows = last.end == delivery and last.sequences[1] == sequence
            if follows and last.owner is owner and last.epoch == epoch:
                last.end += count
                return
        self._runs.append(Run(delivery, delivery + count, owner, epoch, sequence))

    def put_back(self, runs: list[Run[Owner]]) -> None:
        """Undo the `take` that gave these."""
        self._runs = sorted(self._runs + runs, key=_START)

    def all(self) -> list[Run[Owner]]:
        return list(self._runs)

    def within(self, start: int, end: int) -> list[Run[Owner]]:
        low = bisect_right(self._runs, start, key=_END)
        high = bisect_left(self._runs, end, key=_START)
        return [each.part(start, end) for each in self._runs[low:high]]

    def take(self, start: int, end: int) -> list[Run[Owner]]:
        # Most clients settle their oldest delivery, which needs no search.
        if self._runs and (first := self._runs[0]).start == start < end < first.end:
            self._runs[0] = first.part(end, first.end)
            return [first.part(start, end)]
        low = bisect_right(self._runs, start, key=_END)
        high = bisect_left(self._runs, end, key=_START)
        if start >= end or not (met := self._runs[low:high]):
            return []
        left = met[0].part(met[0].start, start), met[-1].part(end, met[-1].end)
        self._runs[low:high] = [each for each in left if each.start < each.end]
        return [each.part(start, end) for each in met]

    def prune(self, is_wanted: Callable[[Owner], bool]) -> None:
        """Drop the runs of unwanted owners. This scans only once the runs have doubled."""
        if len(self._runs) > 2 * self._kept:
            self._runs = [each for each in self._runs if is_wanted(each.owner)]
            self._kept = len(self._runs)
