"""Requests to one receiver, each tried until it succeeds or is given up."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import inf

from meshmq.errors import InvalidInput, quoted
from meshmq.templates.bodies import unusable
from meshmq_node.base.context import Clock
from meshmq_node.rules.outcomes import GivenUp, Ledger
from meshmq_node.rules.requests import Line, Reply, Request, delay_s
from meshmq_node.statemachine.rules.parts import Receiver

AT_ONCE_MAX = 8

_TOO_LARGE = 400, 413, 431, 494  # nginx answers 400 to large headers, and some proxies 494.
_ABOUT_THE_URL = 404, 410, 414
_REFUSALS_WHEN_FAILING = 10  # So many in a row are more likely the receiver's fault than events'.


@dataclass(slots=True, eq=False)
class Errand:
    compose: Callable[[], Request | None]  # Asked before each attempt. None calls it off.
    done: Callable[[Reply | InvalidInput | None], None]
    fatal_statuses: tuple[int, ...] = ()
    # Whether it carries several events. If a part of them might succeed, `done` gets the refusal.
    can_split: Callable[[], bool] = lambda: False
    failures: int = 0


class Errands:
    def __init__(
        self,
        name: str,
        receiver: Receiver,
        line: Line,
        ledger: Ledger,
        clock: Clock,
        stir: Callable[[], None],
    ) -> None:
        self.close = line.close
        self._name = name
        self._receiver = receiver
        self._line = line
        self._ledger = ledger
        self._clock = clock
        self._stir = stir
        self._turns = count()
        self._waiting: list[tuple[float, int, Errand]] = []  # A heap.
        self._answered: list[tuple[Errand, Reply]] = []
        self._under_way = 0
        self._failing: set[Errand] = set()
        self._refusals = 0  # Since the last success.
        self._is_proven = False  # At first too, since an earlier worker may have seen it fail.

    @property
    def due_at(self) -> float:
        return self._waiting[0][0] if self._waiting and self._under_way < AT_ONCE_MAX else inf

    def add(self, errand: Errand, delay: float = 0) -> None:
        heappush(self._waiting, (self._clock.now + delay, next(self._turns), errand))

    def collect(self) -> None:
        answered, self._answered = self._answered, []
        for errand, reply in answered:
            self._under_way -= 1
            self._failing.discard(errand)
            if reply.line_bytes:  # Nothing was sent.
                errand.done(reply)
                continue
            self._ledger.count_request(has_failed=not reply.is_success)
            if reply.is_success:
                self._refusals = 0
                errand.done(reply)
                if not (self._is_proven or self._failing):
                    self._is_proven = True
                    self._ledger.note_recovery(self._name)
            else:
                self._failed(errand, reply)

    def dispatch(self) -> None:
        while self.due_at <= self._clock.now:
            errand = heappop(self._waiting)[2]
            if (request := errand.compose()) is None:
                self._failing.discard(errand)
                errand.done(None)
            else:
                self._send(errand, request)

    def _send(self, errand: Errand, request: Request) -> None:
        def answered(reply: Reply) -> None:
            self._answered.append((errand, reply))
            self._stir()

        self._under_way += 1
        self._line.send(request, answered)

    def _failed(self, errand: Errand, reply: Reply) -> None:
        receiver, redeliveries = self._receiver, self._ledger.queue.settings.max_redeliveries
        errand.failures += 1
        self._is_proven = False
        problem = f"Receiver {quoted(self._name)} {reply.problem or f'answered {reply.status}'}."
        is_final = reply.status in (*receiver.dead_letter_statuses, *errand.fatal_statuses)
        may_be_one_event = is_final and reply.status not in _ABOUT_THE_URL
        if (may_be_one_event or reply.status in _TOO_LARGE) and errand.can_split():
            errand.done(reply)
        elif is_final:
            errand.done(self._refusal(errand, reply.status, problem))
        elif errand.failures >= (receiver.max_attempts or inf) or (
            redeliveries is not None and errand.failures > redeliveries
        ):
            errand.done(GivenUp(self._name, "max-attempts", problem))
        else:
            self._failing.add(errand)
            self._ledger.complain(problem, is_held_up=True, receiver=self._name)
            wall_ms = self._clock.wall_ms
            self.add(errand, delay_s(receiver, errand.failures, reply.retry_after, wall_ms))

    def _refusal(self, errand: Errand, status: int, problem: str) -> InvalidInput:
        reason = f"status-{status}"
        if status not in errand.fatal_statuses:
            self._refusals += 1
            if status == 410 or self._refusals >= _REFUSALS_WHEN_FAILING:
                return GivenUp(self._name, reason, problem)
        return unusable(reason, problem)
