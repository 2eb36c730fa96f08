"""The state's time moves only with the log, so a leader writes an entry when a timer is due."""

from math import inf

from meshmq_node.base.context import Clock
from meshmq_node.cluster.batching import Batcher
from meshmq_node.statemachine.commands import Barrier

_GAP_S = 0.005  # Timers that are close together share a tick.


class Ticker:
    def __init__(self, batcher: Batcher, clock: Clock) -> None:
        self.due_at = inf
        self._batcher = batcher
        self._clock = clock
        self._free_at = -inf  # Infinite while a tick is on its way.

    def step(self, wait_ms: int) -> None:
        """`wait_ms` is how far the next timer lies beyond the stamp that an entry would get now."""
        now = self._clock.now
        self.due_at = max(now + wait_ms / 1000, self._free_at)
        if wait_ms <= 0 and now >= self._free_at:
            self.due_at = self._free_at = inf
            self._batcher.submit(Barrier(), self._ticked)

    def _ticked(self, _: object) -> None:
        self._free_at = self._clock.now + _GAP_S
