"""Computes latency percentiles from any number of samples, in bounded memory."""

from collections import Counter


class Latencies:
    """A histogram of latencies, each rounded to three significant digits."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()

    def add(self, seconds: float) -> None:
        self._counts[float(f"{seconds * 1000:.3g}")] += 1

    def percentile_ms(self, percent: int) -> float:
        """Return the least time that this share of the samples do not exceed."""
        total, seen = self._counts.total(), 0
        for milliseconds, count in sorted(self._counts.items()):
            seen += count
            if seen * 100 >= total * percent:
                return milliseconds
        raise ValueError("There are no samples.")
