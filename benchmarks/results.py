"""The options that a benchmark takes, and the figures that it returns."""

import operator
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal, TypeVar

Relation = Literal["<", "<=", ">=", "=="]
Key = TypeVar("Key")
Sample = TypeVar("Sample")

_RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge, "==": operator.eq}
_FEWER_ROUNDS = 3
_STARTED_AT = time.monotonic()


class BenchmarkFailed(Exception):
    """Nothing could be measured, or the broker gave a wrong answer. The message is one line."""


@dataclass(frozen=True, slots=True)
class Options:
    rounds: int = 5
    round_seconds: int = 3
    failovers: int = 10
    backlog: int = 1_000_000
    passing: int = 10_000_000
    soak_seconds: int = 1800
    site_nodes: int = 3
    standby_nodes: int = 1
    subscriptions: int = 100_000
    load_seconds: int = 30
    load_percent: int = 100
    connections: int = 10_000
    with_peer: bool = True

    def with_fewer_rounds(self) -> "Options":
        return replace(self, rounds=min(self.rounds, _FEWER_ROUNDS))

    def with_shorter_rounds(self) -> "Options":
        return replace(self, round_seconds=max(1, self.round_seconds * 2 // 3))


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    target: tuple[Relation, float] | None = None
    samples: tuple[float, ...] = ()  # The samples from which the value was computed.
    against: str = ""  # For a ratio to another broker: its name. Above 1, MeshMQ is better.
    sides: tuple["Figure", ...] = ()  # For such a ratio: our own figure, and the other broker's.
    note: str = ""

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


def share_of(name: str, case: Figure, plain: Figure, least: float) -> Figure:
    return Figure(name, case.value / plain.value, "x", (">=", least))


async def run_alternating(
    rounds: Mapping[Key, Callable[[int], Awaitable[Sample]]],
    options: Options,
    describe: Callable[[Sample], str] = "{:,.0f} a second".format,
) -> dict[Key, list[Sample]]:
    """Warm each case up, then alternate their rounds, so that background noise affects all equally.

    A round is given its length in seconds.
    """
    samples: dict[Key, list[Sample]] = {key: [] for key in rounds}
    progress("warming up")
    for one_round in rounds.values():
        await one_round(1)
    for number in range(1, options.rounds + 1):
        for key, one_round in rounds.items():
            samples[key].append(await one_round(options.round_seconds))
            progress(f"round {number} of {options.rounds}: {key}, {describe(samples[key][-1])}")
    return samples


def progress(text: str) -> None:
    print(f"[{time.monotonic() - _STARTED_AT:6.1f} s] {text}", file=sys.stderr, flush=True)
