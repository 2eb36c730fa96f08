"""Runs of a queue's messages in order of a time, at sixteen bytes a run."""

from array import array
from bisect import bisect_right

from meshmq_node.statemachine.queues.ranges import NO_END, Range, Ranges

NEVER = NO_END
BLOCK_RUNS = 256
_COUNT_BITS = 16
_COUNT_MAX = 2**_COUNT_BITS - 1
_PRUNED_AT_ONCE = 64

Block = tuple["array[int]", "array[int]"]  # Times, and for each (start << _COUNT_BITS | count).


class Timetable:
    """Messages by time. One that leaves its queue early is not searched for and removed.

    Instead, callers pass the set of messages that are still `live`, and other runs are swept away.
    """

    __slots__ = ("blocks", "swept")

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.swept = 0  # The block that was last cleared of runs that no longer matter.

    @property
    def next_ms(self) -> int:
        return self.blocks[0][0][0] if self.blocks else NEVER

    def add(self, time_ms: int, start: int, end: int, live: Ranges) -> None:
        for first in range(start, end, _COUNT_MAX):
            if not self.blocks:
                self.blocks.append((array("Q"), array("Q")))
            at = bisect_right(self.blocks, time_ms, 1, key=lambda block: block[0][0]) - 1
            times, runs = self.blocks[at]
            slot = bisect_right(times, time_ms)
            times.insert(slot, time_ms)
            runs.insert(slot, first << _COUNT_BITS | min(end - first, _COUNT_MAX))
            if len(times) >= 2 * BLOCK_RUNS:
                halves = slice(BLOCK_RUNS), slice(BLOCK_RUNS, None)
                self.blocks[at : at + 1] = [(times[half], runs[half]) for half in halves]
                # Sweep two blocks for each that is added, so dead runs cannot outgrow live ones.
                self._sweep(live)
                self._sweep(live)

    def take(self, count_max: int) -> Range:
        """Remove the earliest run, or its first `count_max` messages."""
        times, runs = self.blocks[0]
        start, end = _span(runs[0])
        if end - start > count_max:
            runs[0] = start + count_max << _COUNT_BITS | end - start - count_max
            return start, start + count_max
        del times[0], runs[0]
        if not times:
            del self.blocks[0]
            self.swept = max(self.swept - 1, 0) if self.blocks else 0
        return start, end

    def prune(self, live: Ranges) -> None:
        """Drop the earliest runs if they no longer matter, so that they cause no needless tick."""
        if not live:
            self.blocks, self.swept = [], 0
        for _ in range(_PRUNED_AT_ONCE):
            if not self.blocks or _matters(self.blocks[0][1][0], live):
                return
            self.take(_COUNT_MAX)

    def _sweep(self, live: Ranges) -> None:
        if not self.blocks:
            return
        at = self.swept = (self.swept + 1) % len(self.blocks)
        times, runs = self.blocks[at]
        slots = [slot for slot, run in enumerate(runs) if _matters(run, live)]
        if not slots:
            del self.blocks[at]
            self.swept = at - 1 if self.blocks else 0
        elif len(slots) < len(runs):
            kept = [array("Q", [values[slot] for slot in slots]) for values in (times, runs)]
            self.blocks[at] = kept[0], kept[1]


def _span(run: int) -> Range:
    return run >> _COUNT_BITS, (run >> _COUNT_BITS) + (run & _COUNT_MAX)


def _matters(run: int, live: Ranges) -> bool:
    return run >> _COUNT_BITS in live or any(live.within(*_span(run)))
