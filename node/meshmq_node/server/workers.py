"""Threads that wait for the disk, so that the event loop never does."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from meshmq_consensus.disk import BackgroundWorker, Result
from meshmq_node.base.counters import Durations

_Done = Callable[[Any], None]


class ThreadWorker:
    """Reports each finished job by a byte in a pipe.

    `call_soon_threadsafe` would take the loop a further system call and an exception for each.
    """

    def __init__(self, name: str, finish: Callable[[Callable[[], None]], None]) -> None:
        """On the loop, `finish` gets a function that runs a job's callback or raises its error."""
        self._finish = finish
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], _Done] | None] = queue.SimpleQueue()
        self._results: deque[tuple[_Done, object]] = deque()
        self._read_end, self._write_end = os.pipe()
        self._loop.add_reader(self._read_end, self._take_results)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], Result], done: Callable[[Result], None]) -> None:
        self._jobs.put((work, done))

    def stop(self, seconds: float) -> None:
        self._jobs.put(None)
        self._thread.join(seconds)
        self._loop.remove_reader(self._read_end)
        os.close(self._read_end)

    def _run(self) -> None:
        # The pipe breaks if the worker is stopped in the middle of a long job.
        with open(self._write_end, "wb", buffering=0) as pipe, contextlib.suppress(BrokenPipeError):
            while (job := self._jobs.get()) is not None:
                try:
                    self._results.append((job[1], job[0]()))
                except Exception as error:
                    self._results.append((_throw, error))
                    pipe.write(b".")
                    # After a failed sync nobody knows what the disk holds, so no later job may run.
                    return
                del job  # The job may hold a whole snapshot, which should be freed before the wait.
                pipe.write(b".")

    def _take_results(self) -> None:
        if not os.read(self._read_end, 4096):
            self._loop.remove_reader(self._read_end)  # The thread has ended.
        for _ in range(len(self._results)):  # Those that come meanwhile wait for the next turn.
            done, result = self._results.popleft()
            self._finish(partial(done, result))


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
