"""Counters for metrics that the replicated state lacks. They grow per batch, not per message."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

BOUNDS_S = 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0


class Durations:
    """A histogram with a bucket for each of `BOUNDS_S`, and one for anything longer."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)
        self.total_s = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.total_s += seconds


@dataclass(slots=True)
class PublishCounts:
    persistent: int = 0
    unroutable: int = 0  # Those of the persistent messages that no queue or site took.
    direct: int = 0
    refused: Counter[str] = field(default_factory=Counter)  # By error code, of which there are few.


@dataclass(slots=True)
class TransactionCounts:
    committed: int = 0
    rolled_back: int = 0
    refused: Counter[str] = field(default_factory=Counter)  # By error code.
