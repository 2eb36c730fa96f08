"""Gathers the messages of one read into few commands, and gives each message its outcome."""

from collections import deque
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from meshmq.errors import Problem
from meshmq.wire import Outcome
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.statemachine.queues.ranges import alike

if TYPE_CHECKING:
    from meshmq_node.protocols.amqp.inbound import Incoming


class Arrival(NamedTuple):
    link: "Incoming"
    delivery_id: int | None  # None if the client has settled it, and waits for no outcome.


class Publisher:
    def __init__(self) -> None:
        self._envelopes: list[bytes] = []
        self._arrivals: list[Arrival] = []
        self._is_persistent = False

    def add(self, arrival: Arrival, envelope: bytes, *, is_persistent: bool) -> None:
        if is_persistent != self._is_persistent:
            self.submit()
            self._is_persistent = is_persistent
        self._envelopes.append(envelope)
        self._arrivals.append(arrival)

    def submit(self) -> None:
        if not self._envelopes:
            return
        envelopes, self._envelopes = self._envelopes, []
        arrivals, self._arrivals = self._arrivals, []
        connection = arrivals[0].link.connection
        gateway, login = connection.gateway, connection.login
        if self._is_persistent:
            connection.has_logged = True
            connection.awaited += len(envelopes)
            gateway.publishers.publish(
                login, envelopes, partial(_answer, connection, deque(arrivals))
            )
        else:
            refusals: dict[int, Problem] = {}
            connection.has_logged |= gateway.publishers.publish_direct(
                login, envelopes, refusals=refusals
            )
            for problem, start, end in alike(map(refusals.get, range(len(arrivals))), 0):
                _conclude(arrivals[start:end], problem)


def _answer(
    connection: Connection, arrivals: deque[Arrival], outcomes: list[Outcome] | Problem
) -> None:
    if isinstance(outcomes, Problem):
        # No outcome of AMQP's says "unknown". A delivery that is never settled does.
        connection.fail(outcomes)
    elif not connection.is_over:
        for outcome in outcomes:
            connection.awaited -= outcome.count
            _conclude([arrivals.popleft() for _ in range(outcome.count)], outcome.problem)


def _conclude(arrivals: list[Arrival], problem: Problem | None) -> None:
    """One disposition serves for as many as follow each other on a link."""
    start = 0
    for end, (link, last) in enumerate(arrivals, 1):
        following = Arrival(link, None if last is None else last + 1)
        if end == len(arrivals) or arrivals[end] != following:
            link.conclude(arrivals[start].delivery_id, end - start, problem)
            start = end
