"""Measures a queue's present rates of arrival and acknowledgement."""

from meshmq_node.statemachine.queues.counters import Counters

RATE_WINDOW_S = 5


class RateMeter:
    """Samples a queue's counters. No command depends on it, so snapshots leave it out."""

    __slots__ = ("_seconds", "_totals")

    def __init__(self, counters: Counters) -> None:
        self._totals: tuple[int, int] = counters.received, counters.acknowledged
        self._seconds: list[tuple[int, int, int]] = []  # A busy second, and the totals before it.

    def sample(self, now_ms: int, counters: Counters) -> None:
        second = now_ms // 1000
        if not self._seconds or self._seconds[-1][0] != second:
            self._seconds = [*self._seconds[-RATE_WINDOW_S:], (second, *self._totals)]
        self._totals = counters.received, counters.acknowledged

    def rates(self, now_ms: int) -> tuple[float, float]:
        """Return the messages received and acknowledged per second, over the last few seconds."""
        since = now_ms // 1000 - RATE_WINDOW_S
        elapsed_s = now_ms / 1000 - since
        for second, received, acknowledged in self._seconds:
            if second >= since:
                gained = self._totals[0] - received, self._totals[1] - acknowledged
                return round(gained[0] / elapsed_s, 1), round(gained[1] / elapsed_s, 1)
        return 0.0, 0.0
