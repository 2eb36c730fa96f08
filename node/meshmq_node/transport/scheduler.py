"""Shares a time budget for each iteration of the event loop fairly between tenants and clients.

Work that does not fit waits for a later iteration. So the core's step and the frames of other nodes
are handled every few hundredths of a second, however many clients are busy. asyncio alone would run
every ready callback, in order of arrival and with no limit.
"""

import time
from collections.abc import Callable
from typing import Final

from meshmq_node.base.fair_queue import TenantQueue

LOOP_BUDGET_S: Final = 0.01

Job = Callable[[], None]


class FairScheduler:
    def __init__(
        self, wake: Callable[[], None], timer: Callable[[], float] = time.perf_counter
    ) -> None:
        """Calling `wake` must cause `serve` to be called soon."""
        self.timer = timer
        self.queue: TenantQueue[Job] = TenantQueue()
        self._wake = wake
        self._spent_s = 0.0

    @property
    def has_time(self) -> bool:
        return self._spent_s < LOOP_BUDGET_S and not len(self.queue)

    def run(self, tenant: str, job: Job, cost_s: float) -> None:
        """Run a job now if there is time, or else queue it by its estimated cost."""
        if self.has_time:
            self._do(job)
        else:
            self.defer(tenant, job, cost_s)

    def defer(self, tenant: str, job: Job, cost_s: float) -> None:
        """Queue a job by its estimated cost. It runs after a step of the core."""
        self.queue.push(tenant, job, cost_s)
        self._wake()

    def charge(self, seconds: float) -> None:
        """Count time against the budget, such as for work that a job starts but does not finish."""
        self._spent_s += seconds

    def serve(self) -> None:
        """Renew the budget, and run queued jobs until it is spent."""
        self._spent_s = 0.0
        while len(self.queue) and self._spent_s < LOOP_BUDGET_S:
            self._do(self.queue.pop())
        if len(self.queue):
            self._wake()

    def _do(self, job: Job) -> None:
        started_at = self.timer()
        job()
        self.charge(self.timer() - started_at)
