"""What the parts of a node's core are given in place of the outside world."""

from collections.abc import Callable
from dataclasses import dataclass

from meshmq_consensus.disk import Result


class Halt(Exception):
    """The node cannot go on. The text is one line that tells the operator what to do."""


@dataclass(slots=True)
class Clock:
    """Set by the shell before each input, so that the core never reads a clock of its own."""

    now: float = 0.0  # Seconds that never run backwards.
    wall_ms: int = 0


class InlineWorker:
    """A worker with no thread, for where no client is kept waiting."""

    def submit(self, work: Callable[[], Result], done: Callable[[Result], None]) -> None:
        done(work())
