"""Threads that wait for the disk, so that the event loop never does."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from meshmq_consensus.disk import BackgroundWorker, Result
from meshmq_node.base.counters import Durations


class ThreadWorker:
    def __init__(self, name: str, finish: Callable[[Callable[[], None]], None]) -> None:
        """On the loop, `finish` gets a function that runs a job's callback or raises its error."""
        self._finish = finish
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], Result], done: Callable[[Result], None]) -> None:
        self._jobs.put((work, done))

    def stop(self, seconds: float) -> None:
        self._jobs.put(None)
        self._thread.join(seconds)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                self._loop.call_soon_threadsafe(self._finished, job[1], job[0]())
            except Exception as error:
                # After a failed sync nobody knows what the disk holds, so no later job may run.
                if not self._loop.is_closed():
                    self._loop.call_soon_threadsafe(self._finished, _throw, error)
                return
            del job  # The job may hold a whole snapshot, which should be freed before the wait.

    def _finished(self, done: Callable[[Any], None], result: object) -> None:
        self._finish(lambda: done(result))


class TimedWorker:
    """Times each job on the worker's own thread, so that a busy loop is not blamed on the disk."""

    def __init__(self, worker: BackgroundWorker) -> None:
        self.durations = Durations()
        self._worker = worker

    def submit(self, work: Callable[[], Result], done: Callable[[Result], None]) -> None:
        def timed() -> Result:
            started_at = time.monotonic()
            result = work()
            self.durations.add(time.monotonic() - started_at)
            return result

        self._worker.submit(timed, done)


def _throw(error: Exception) -> None:
    raise error
