"""What a benchmark is given, and what it hands back."""

import operator
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

Relation = Literal["<", "<=", ">=", "=="]

_RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge, "==": operator.eq}
_STARTED_AT = time.monotonic()


class BenchmarkFailed(Exception):
    """Nothing could be measured, or the broker gave a wrong answer. Says which, in one line."""


@dataclass(frozen=True, slots=True)
class Options:
    rounds: int = 5
    round_seconds: int = 5
    failovers: int = 10
    backlog: int = 1_000_000
    passing: int = 10_000_000
    soak_seconds: int = 600
    site_nodes: int = 3
    subscriptions: int = 100_000
    load_seconds: int = 30
    connections: int = 10_000
    with_peer: bool = True


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    target: tuple[Relation, float] | None = None
    samples: tuple[float, ...] = ()  # What the value was drawn from.

    @property
    def is_missed(self) -> bool:
        if self.target is None:
            return False
        relation, bound = self.target
        return not _RELATIONS[relation](self.value, bound)


def median_of(
    name: str, samples: Sequence[float], unit: str, target: tuple[Relation, float] | None = None
) -> Figure:
    return Figure(name, median(samples), unit, target, tuple(samples))


def progress(text: str) -> None:
    print(f"[{time.monotonic() - _STARTED_AT:6.1f} s] {text}", file=sys.stderr, flush=True)
