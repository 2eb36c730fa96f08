"""Has the leader write an empty entry when a timer is due.

The state machine's time moves only with the log, so an idle site would otherwise fire no timer.
"""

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
        # The earliest time for the next tick; infinite while one is in flight.
        self._free_at = -inf

    def step(self, wait_ms: int) -> None:
        """`wait_ms` is how far the next timer lies beyond the time that an entry would get now."""
        now = self._clock.now
        self.due_at = max(now + wait_ms / 1000, self._free_at)
        if wait_ms <= 0 and now >= self._free_at:
            self.due_at = self._free_at = inf
            self._batcher.submit(Barrier(), self._ticked)

    def _ticked(self, _: object) -> None:
        self._free_at = self._clock.now + _GAP_S
