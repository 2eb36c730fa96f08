"""What the core uses instead of I/O: a clock that is set for it, and an error that halts it."""

from collections.abc import Callable
from dataclasses import dataclass

from meshmq_consensus.disk import Result


class Halt(Exception):
    """The node cannot go on. The text is one line that tells the operator what to do."""


@dataclass(slots=True)
class Clock:
    """The event loop sets this before each input, so that the core never reads a real clock."""

    now: float = 0.0  # Seconds that never run backwards.
    wall_ms: int = 0


class InlineWorker:
    """Runs work at once and without a thread, for uses in which no client is kept waiting."""

    def submit(self, work: Callable[[], Result], done: Callable[[Result], None]) -> None:
        done(work())
