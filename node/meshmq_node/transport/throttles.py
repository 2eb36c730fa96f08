"""What all the throttles share: the schedulers, the memory budget and the file descriptors.

A periodic sweep also closes the connections that are stuck while holding memory that others need.
"""

import asyncio
import time
from collections.abc import Callable
from typing import cast

import structlog

from meshmq.errors import Problem
from meshmq_node.base.counters import Durations
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.transport import ports
from meshmq_node.transport.poller import DefaultPoller, Poller
from meshmq_node.transport.scheduler import FairScheduler
from meshmq_node.transport.throttle import Throttle

log = structlog.get_logger()

SWEEP_S = 0.25

_STUCK_SWEEPS = 40
# A client that moves less than these amounts in `_STUCK_SWEEPS` sweeps (ten seconds) is stuck.
_WRITTEN_BYTES_MIN = 2**17
_READ_SHARE_MIN = 1 / 16  # A fraction of the size of the message that it is sending.
_SPARE_S_MAX = 2.0

_NOT_READING = Problem(
    "client-too-slow",
    "The client does not read what it is sent, and others of its tenant need the memory.",
    "Read faster, or raise the node's --memory-budget.",
)
_NOT_SENDING = Problem(
    "client-too-slow",
    "The client has stalled in the midst of a message, and others wait for its memory. "
    "That message was stored nowhere.",
    "Send it again, or raise the node's --memory-budget.",
)
NO_FILES = Problem(
    "limit-reached",
    "The node has as many connections as its limit on open files allows.",
    "Try another node. Its operator can raise `ulimit -n`.",
)


class Throttles:
    def __init__(self, gateway: Gateway, timer: Callable[[], float] = time.perf_counter) -> None:
        self.memory = gateway.memory
        self.slowed = gateway.slowed
        self.wake = gateway.wake
        self.reads = FairScheduler(gateway.wake, timer)
        self.writes = FairScheduler(gateway.wake, timer)
        self.lags = Durations()  # How late the event loop has run its timers.
        self.paused = 0  # How many sockets are not being read.
        self.poller: Poller = DefaultPoller()
        self.first_spare = ports.first_spare_descriptor()
        self.all: dict[Throttle, None] = {}
        self._shed = gateway.shed
        self._spares: dict[Throttle, asyncio.TimerHandle] = {}
        # For each connection, its byte count when it last made progress, and the sweeps since then.
        self._unwritten: dict[Throttle, tuple[int, int]] = {}
        self._unread: dict[Throttle, tuple[int, int]] = {}

    def acceptor(
        self, accept: Callable[[], asyncio.Protocol], read_cost_s: float = 0.0
    ) -> Callable[[], asyncio.Protocol]:
        """Return a factory for `loop.create_server` that puts a throttle under each protocol."""
        return lambda: cast(asyncio.Protocol, Throttle(self, accept(), read_cost_s))

    def enter(self, throttle: Throttle) -> None:
        self.all[throttle] = None
        if throttle.get_extra_info("socket").fileno() < self.first_spare:
            return
        if not self._shed["open-files"] % 1000:
            log.warning("turning clients away: the limit on open files is reached")
        self._shed["open-files"] += 1
        throttle.is_spare = True
        self._spares[throttle] = asyncio.get_running_loop().call_later(_SPARE_S_MAX, throttle.abort)
        # Drop the oldest, as the new one may be a health check.
        if len(self._spares) > ports.SPARES_MAX:
            self._spares.pop(oldest := next(iter(self._spares))).cancel()
            oldest.abort()

    def leave(self, throttle: Throttle) -> None:
        del self.all[throttle]
        if (timer := self._spares.pop(throttle, None)) is not None:
            timer.cancel()

    def serve(self) -> None:
        """Call after each step of the core, and after its output has been written."""
        if self.memory.input.waiting:
            self.memory.input.serve()
        self.reads.serve()

    async def watch(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            due_at = loop.time() + SWEEP_S
            await asyncio.sleep(SWEEP_S)
            self.lags.add(max(loop.time() - due_at, 0))
            self.sweep()

    def sweep(self) -> None:
        """Close each connection that makes no progress while others need its memory."""
        holders = [each for each in self.all if each.output.held] if self.memory.output.used else []
        for each in holders:
            each.count_buffer()
        written = {each: each.written_bytes - each.buffered_bytes for each in holders}
        self._unwritten, stuck = _count_sweeps(
            self._unwritten, written, lambda _: _WRITTEN_BYTES_MIN
        )
        for each in sorted(stuck, key=lambda each: -each.output.held - each.output.shared):
            if each.output.room <= 0:
                self._close(each, _NOT_READING, "not-reading")
        read = {each: each.read_bytes for each in self._senders_holding_memory()}
        self._unread, stuck = _count_sweeps(
            self._unread, read, lambda each: each.input.size * _READ_SHARE_MIN
        )
        for each in stuck:
            self._close(each, _NOT_SENDING, "not-sending")

    def _senders_holding_memory(self) -> list[Throttle]:
        """Return the connections that hold memory for unfinished input while others wait for some.

        A tenant's connections count only if its own clients wait, or those of a tenant that holds
        no more than it does.
        """
        pool = self.memory.input
        if not pool.waiting:
            return []
        least = min(map(pool.held_by, pool.waiting))
        senders = (each for each in self.all if each.is_expecting and each.is_reading())
        return [each for each in senders if pool.held_by(each.tenant) >= least]

    def _close(self, throttle: Throttle, problem: Problem, reason: str) -> None:
        self._shed[reason] += 1
        throttle.shed(problem)


def _count_sweeps(
    progress: dict[Throttle, tuple[int, int]],
    totals: dict[Throttle, int],
    needed: Callable[[Throttle], float],
) -> tuple[dict[Throttle, tuple[int, int]], list[Throttle]]:
    """Return the updated progress records, and the connections that have been stuck too long."""
    new = {}
    for each, total in totals.items():
        mark, sweeps = progress.get(each, (total, 0))
        new[each] = (total, 0) if total - mark >= needed(each) else (mark, sweeps + 1)
    return new, [each for each, (_, sweeps) in new.items() if sweeps > _STUCK_SWEEPS]
