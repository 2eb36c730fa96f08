"""Gathers the messages of one read into few commands, and gives each message its outcome."""

from collections import deque
from functools import partial
from typing import NamedTuple, Protocol

from meshmq.errors import Problem
from meshmq.wire import Outcome
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.statemachine.queues.ranges import equal_runs


class PublishingLink(Protocol):
    """What the publisher needs of a link on which the client sends."""

    connection: Connection

    def send_outcome(self, first_id: int | None, count: int, problem: Problem | None) -> None: ...


class InboundDelivery(NamedTuple):
    link: PublishingLink
    delivery_id: int | None  # None if the client has settled it, and waits for no outcome.


class Publisher:
    def __init__(self) -> None:
        self._envelopes: list[bytes] = []
        self._deliveries: list[InboundDelivery] = []
        self._is_persistent = False

    def add(self, delivery: InboundDelivery, envelope: bytes, *, is_persistent: bool) -> None:
        if is_persistent != self._is_persistent:
            self.submit()
            self._is_persistent = is_persistent
        self._envelopes.append(envelope)
        self._deliveries.append(delivery)

    def submit(self) -> None:
        if not self._envelopes:
            return
        envelopes, self._envelopes = self._envelopes, []
        deliveries, self._deliveries = self._deliveries, []
        connection = deliveries[0].link.connection
        gateway, login = connection.gateway, connection.login
        if self._is_persistent:
            connection.has_used_log = True
            connection.pending_answers += len(envelopes)
            gateway.publishers.publish(
                login, envelopes, partial(_answer, connection, deque(deliveries))
            )
        else:
            refusals: dict[int, Problem] = {}
            connection.has_used_log |= gateway.publishers.publish_direct(
                login, envelopes, refusals=refusals
            )
            for problem, start, end in equal_runs(map(refusals.get, range(len(deliveries))), 0):
                _send_outcomes(deliveries[start:end], problem)


def _answer(
    connection: Connection, deliveries: deque[InboundDelivery], outcomes: list[Outcome] | Problem
) -> None:
    if isinstance(outcomes, Problem):
        # AMQP has no outcome that means "unknown". Closing the connection with the deliveries still
        # unsettled tells the client exactly that.
        connection.fail(outcomes)
    elif not connection.is_over:
        for outcome in outcomes:
            connection.pending_answers -= outcome.count
            _send_outcomes([deliveries.popleft() for _ in range(outcome.count)], outcome.problem)


def _send_outcomes(deliveries: list[InboundDelivery], problem: Problem | None) -> None:
    """Send one disposition for each run of consecutive deliveries on the same link."""
    start = 0
    for end, (link, last) in enumerate(deliveries, 1):
        following = InboundDelivery(link, None if last is None else last + 1)
        if end == len(deliveries) or deliveries[end] != following:
            link.send_outcome(deliveries[start].delivery_id, end - start, problem)
            start = end
