"""Sends requests to one receiver, and retries each until it succeeds or is dead-lettered."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import inf

from meshmq.errors import InvalidInput, quoted
from meshmq.templates.bodies import unusable
from meshmq_node.base.context import Clock
from meshmq_node.rules.outcome_reporter import OutcomeReporter, ReceiverFailure
from meshmq_node.rules.requests import ConnectionPool, Reply, Request, delay_s
from meshmq_node.statemachine.rules.parts import Receiver

IN_FLIGHT_MAX = 8

_TOO_LARGE = 400, 413, 431, 494  # nginx answers 400 to large headers, and some proxies 494.
_ABOUT_THE_URL = 404, 410, 414
# After this many refusals in a row, the receiver is more likely at fault than the events.
_REFUSALS_IN_A_ROW_MAX = 10


@dataclass(slots=True, eq=False)
class PendingRequest:
    """A request that is waiting for its next attempt, or for a reply."""

    # Builds the request before each attempt. Returning None cancels it.
    compose: Callable[[], Request | None]
    # Gets the reply, or the reason to dead-letter the events, or None if it was cancelled.
    done: Callable[[Reply | InvalidInput | None], None]
    fatal_statuses: tuple[int, ...] = ()
    # Whether the request carries several events. If so, and a smaller request might succeed, `done`
    # gets the refusal and can split it.
    can_split: Callable[[], bool] = lambda: False
    failures: int = 0


class RetryQueue:
    """Pending requests, by the time of their next attempt. IN_FLIGHT_MAX are sent at once."""

    def __init__(
        self,
        name: str,
        receiver: Receiver,
        connections: ConnectionPool,
        reporter: OutcomeReporter,
        clock: Clock,
        mark_due: Callable[[], None],
    ) -> None:
        self.close = connections.close
        self._name = name
        self._receiver = receiver
        self._connections = connections
        self._reporter = reporter
        self._clock = clock
        self._mark_due = mark_due
        self._arrival_order = count()
        self._waiting: list[tuple[float, int, PendingRequest]] = []  # A heap.
        self._answered: list[tuple[PendingRequest, Reply]] = []
        self._in_flight = 0
        self._failing: set[PendingRequest] = set()
        self._refusals = 0  # Counted since the last success.
        # Whether the log has been told that the receiver works. This starts false, because an
        # earlier worker may have reported a failure.
        self._is_reported_healthy = False

    @property
    def due_at(self) -> float:
        return self._waiting[0][0] if self._waiting and self._in_flight < IN_FLIGHT_MAX else inf

    def add(self, pending: PendingRequest, delay: float = 0) -> None:
        heappush(self._waiting, (self._clock.now + delay, next(self._arrival_order), pending))

    def collect(self) -> None:
        """Handle the replies that have arrived since the last call."""
        answered, self._answered = self._answered, []
        for pending, reply in answered:
            self._in_flight -= 1
            self._failing.discard(pending)
            if reply.added_head_bytes:  # The head was too large, so nothing was sent.
                pending.done(reply)
                continue
            self._reporter.count_request(has_failed=not reply.is_success)
            if reply.is_success:
                self._refusals = 0
                pending.done(reply)
                if not (self._is_reported_healthy or self._failing):
                    self._is_reported_healthy = True
                    self._reporter.record_recovery(self._name)
            else:
                self._failed(pending, reply)

    def dispatch(self) -> None:
        """Send the requests that are due."""
        while self.due_at <= self._clock.now:
            pending = heappop(self._waiting)[2]
            if (request := pending.compose()) is None:
                self._failing.discard(pending)
                pending.done(None)
            else:
                self._send(pending, request)

    def _send(self, pending: PendingRequest, request: Request) -> None:
        def answered(reply: Reply) -> None:
            self._answered.append((pending, reply))
            self._mark_due()

        self._in_flight += 1
        self._connections.send(request, answered)

    def _failed(self, pending: PendingRequest, reply: Reply) -> None:
        receiver, redeliveries = self._receiver, self._reporter.queue.settings.max_redeliveries
        pending.failures += 1
        self._is_reported_healthy = False
        problem = f"Receiver {quoted(self._name)} {reply.problem or f'answered {reply.status}'}."
        is_final = reply.status in (*receiver.dead_letter_statuses, *pending.fatal_statuses)
        may_be_one_event = is_final and reply.status not in _ABOUT_THE_URL
        if (may_be_one_event or reply.status in _TOO_LARGE) and pending.can_split():
            pending.done(reply)
        elif is_final:
            pending.done(self._refusal(pending, reply.status, problem))
        elif pending.failures >= (receiver.max_attempts or inf) or (
            redeliveries is not None and pending.failures > redeliveries
        ):
            pending.done(ReceiverFailure(self._name, "max-attempts", problem))
        else:
            self._failing.add(pending)
            self._reporter.report_problem(problem, is_held_up=True, receiver=self._name)
            wall_ms = self._clock.wall_ms
            self.add(pending, delay_s(receiver, pending.failures, reply.retry_after, wall_ms))

    def _refusal(self, pending: PendingRequest, status: int, problem: str) -> InvalidInput:
        reason = f"status-{status}"
        if status not in pending.fatal_statuses:
            self._refusals += 1
            if status == 410 or self._refusals >= _REFUSALS_IN_A_ROW_MAX:
                return ReceiverFailure(self._name, reason, problem)
        return unusable(reason, problem)
