"""What applying a command asks of the node. Only a node's present boot is given effects."""

from array import array
from dataclasses import dataclass

from meshmq.errors import Problem
from meshmq.wire import Outcome
from node.broker.commands import Interest


@dataclass(frozen=True, slots=True)
class Published:
    outcomes: list[Outcome]
    repeats: int  # How many of the first messages had been answered before.
    time_ms: int


# Published for a Publish. For the rest a problem, None, or a number that the command explains.
Result = Published | Problem | int | None


@dataclass(frozen=True, slots=True)
class Answered:
    """The node's oldest batch was applied, with one result for each command."""

    results: list[Result]


@dataclass(frozen=True, slots=True)
class Activated:
    consumer: int
    epoch: int


@dataclass(frozen=True, slots=True)
class CheckedOut:
    consumer: int
    sequence: int
    redelivered: bool
    positions: "array[int]"
    parts: dict[int, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Evicted:
    """With no problem, the node was taken for lost, and may bind the consumer again."""

    consumer: int
    problem: Problem | None


@dataclass(frozen=True, slots=True)
class InterestChanged:
    """Every node is told, so that whichever leads next can send other sites a delta."""

    version: int
    added: list[Interest]
    removed: list[Interest]


@dataclass(frozen=True, slots=True)
class ImportGap:
    """An origin no longer holds messages that this site has no record of."""

    site: str
    tenant: str
    count: int


Effect = Answered | Activated | CheckedOut | Evicted | InterestChanged | ImportGap
