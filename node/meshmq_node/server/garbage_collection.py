"""Keeps Python's cycle collector from repeatedly scanning all of a large node's memory.

A full collection stops the event loop for about a second for each 30,000 sessions, and nearly all
that it scans is alive. So the objects that survive a long collection are frozen, which leaves them
out of later ones, until memory has grown by more than the node's clients and queues explain.
"""

import gc
import sys
import time
from collections.abc import Callable

# Python's own first threshold is 700 objects, which the messages of one batch exceed. They are
# freed by their reference counts a moment later, so walking them is wasted. The second is lowered
# to keep the walk of the middle generation short.
_THRESHOLDS = 10_000, 2, 10
_HEAP_BLOCK_BYTES = 2 * 2**20
_LONG_WALK_S = 0.04
_GROWTH_MAX = 1.5
_BASE_WEIGHT = 3000  # The memory of a node with no clients, counted in sessions.


class Collector:
    def __init__(self, weigh: Callable[[], int]) -> None:
        """`weigh` estimates how much memory should be alive, counted in sessions."""
        self._weigh = weigh
        self._started_at = 0.0
        self._has_frozen = False
        self._peak_weight = 0  # The highest weight since the last collection of everything.
        # Memory blocks per unit of weight, just after garbage was last collected.
        self._density = 0.0
        self._thresholds_before = gc.get_threshold()
        gc.set_threshold(*_THRESHOLDS)
        gc.callbacks.append(self._watch)
        _keep_freed_pages()

    def close(self) -> None:
        gc.callbacks.remove(self._watch)
        gc.set_threshold(*self._thresholds_before)

    def review(self) -> None:
        """Call every few seconds."""
        gc.collect(1)  # On a quiet node, garbage would take long to reach the first threshold.
        if not self._has_frozen:
            return
        if not self._density:
            self._density = self._measure()
        elif self._measure() > _GROWTH_MAX * self._density:
            self._has_frozen, self._density, self._peak_weight = False, 0.0, 0
            gc.unfreeze()
            gc.collect()

    def _measure(self) -> float:
        """Return memory blocks per unit of the peak weight.

        Using the peak keeps the garbage of departed clients from counting as growth. It is not
        worth a stall.
        """
        self._peak_weight = max(self._peak_weight, self._weigh())
        return sys.getallocatedblocks() / (self._peak_weight + _BASE_WEIGHT)

    def _watch(self, phase: str, facts: dict[str, int]) -> None:
        if facts["generation"] < 2:
            return
        if phase == "start":
            self._started_at = time.thread_time()
        elif time.thread_time() - self._started_at > _LONG_WALK_S:
            self._has_frozen = True
            gc.freeze()


def _keep_freed_pages() -> None:
    """Stop glibc from giving the kernel each freed log entry's pages, only to fault them in again.

    It keeps up to twice as much free as the largest block that it has seen freed. This block is
    never touched, so it takes no memory, and it has no effect on other allocators.
    """
    bytes(_HEAP_BLOCK_BYTES)
