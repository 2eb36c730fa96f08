"""A budget for each turn of the event loop, which tenants and their connections share fairly.

Whatever does not fit waits for a later turn. So the core's step, and the frames of other nodes,
come round every few hundredths of a second, however many clients have something to do.
"""

import time
from collections.abc import Callable

from meshmq_node.base.fair_queue import TenantQueue

LOOP_BUDGET_S = 0.01

Job = Callable[[], None]


class FairScheduler:
    def __init__(
        self, wake: Callable[[], None], timer: Callable[[], float] = time.perf_counter
    ) -> None:
        """`wake` has `serve` called soon."""
        self.timer = timer
        self.queue: TenantQueue[Job] = TenantQueue()
        self._wake = wake
        self._spent_s = 0.0

    @property
    def has_time(self) -> bool:
        return self._spent_s < LOOP_BUDGET_S and not len(self.queue)

    def run(self, tenant: str, job: Job, cost_s: float) -> None:
        """Now if there is time, or else in its turn. `cost_s` is a guess, which sets its place."""
        if self.has_time:
            self._do(job)
        else:
            self.queue.push(tenant, job, cost_s)
            self._wake()

    def charge(self, seconds: float) -> None:
        """For work that a job has only set going."""
        self._spent_s += seconds

    def serve(self) -> None:
        """Start a new turn."""
        self._spent_s = 0.0
        while len(self.queue) and self._spent_s < LOOP_BUDGET_S:
            self._do(self.queue.pop())
        if len(self.queue):
            self._wake()

    def _do(self, job: Job) -> None:
        started_at = self.timer()
        job()
        self.charge(self.timer() - started_at)
