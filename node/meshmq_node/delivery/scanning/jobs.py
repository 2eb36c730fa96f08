"""Runs long reads as generators that take turns, so that each step of the node stays short."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from meshmq.errors import Problem
from meshmq_node.cluster.message_reader import WORK_PER_STEP, MessageReader

Value = TypeVar("Value")
Job = Generator[None, None, Value | Problem]

_JOBS_MAX = 1024
_TURN_WORK = 1024

_BUSY = Problem(
    "overloaded",
    f"This node is reading for {_JOBS_MAX:,} requests already. Nothing was changed.",
    "Try again in a moment.",
)
_INTERRUPTED = Problem(
    "overloaded", "The node fell behind its site while reading. Nothing was changed.", "Try again."
)


class Jobs:
    def __init__(self, reader: MessageReader) -> None:
        self._reader = reader
        self._running: deque[tuple[Job[Any], Callable[[Any], None]]] = deque()

    def start(self, job: Job[Value], done: Callable[[Value | Problem], None]) -> None:
        """To cancel a job, close its generator. `done` then gets None."""
        if len(self._running) >= _JOBS_MAX:
            done(_BUSY)
        else:
            self._running.append((job, done))

    def step(self) -> bool:
        """Returns whether there is more to do."""
        work_max = self._reader.work + WORK_PER_STEP
        while self._running and self._reader.work < work_max:
            job, done = self._running.popleft()
            self._reader.work += _TURN_WORK
            try:
                next(job)
            except StopIteration as stop:
                done(stop.value)
            else:
                self._running.append((job, done))
        return bool(self._running)

    def abandon(self) -> None:
        """Fail every job. Call when a snapshot has replaced the state that they were reading."""
        running, self._running = self._running, deque()
        for _, done in running:
            done(_INTERRUPTED)
