"""Gathers the messages of one read into few commands, and gives each message its outcome."""

from typing import TYPE_CHECKING, Protocol

from meshmq.errors import Problem
from meshmq.wire import Outcome
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.statemachine.queues.ranges import equal_runs

if TYPE_CHECKING:
    from meshmq_node.protocols.amqp.transaction import Transaction


class PublishingLink(Protocol):
    """What the publisher needs of a link on which the client sends."""

    connection: Connection

    def send_outcome(
        self,
        first_id: int | None,
        count: int,
        problem: Problem | None,
        transaction_id: bytes | None,
    ) -> None: ...


class _Run:
    """Consecutive deliveries on one link, which one disposition can settle."""

    def __init__(self, link: PublishingLink, first_id: int | None) -> None:
        self.link = link
        self.first_id = first_id  # None if the client has settled them, and waits for no outcome.
        self.count = 1

    def id_at(self, offset: int) -> int | None:
        return None if self.first_id is None else self.first_id + offset


class _Batch:
    """Messages that are published together. Their outcomes come in order, maybe a few at a time."""

    def __init__(
        self, connection: Connection, is_persistent: bool, transaction: "Transaction | None"
    ) -> None:
        self.connection = connection
        self.transaction = transaction
        self.is_persistent = is_persistent
        self.envelopes: list[bytes] = []
        self._runs: list[_Run] = []
        self._answered = 0  # How many runs have had all their outcomes.

    def add(self, link: PublishingLink, delivery_id: int | None, envelope: bytes) -> None:
        self.envelopes.append(envelope)
        last = self._runs[-1] if self._runs else None
        if last is not None and last.link is link and last.id_at(last.count) == delivery_id:
            last.count += 1
        else:
            self._runs.append(_Run(link, delivery_id))

    def answer(self, outcomes: list[Outcome] | Problem) -> None:
        connection = self.connection
        if not isinstance(outcomes, list):
            # AMQP has no outcome that means "unknown". Closing the connection with the deliveries
            # still unsettled tells the client exactly that.
            connection.fail(outcomes)
        elif not connection.is_over:
            # The log gives messages that matched different queues separate outcomes.
            count = 0
            for end, outcome in enumerate(outcomes, 1):
                if outcome.problem is not None and outcome.problem.code == "outcome-unknown":
                    connection.fail(outcome.problem)
                    return
                count += outcome.count
                if end == len(outcomes) or outcomes[end].problem != outcome.problem:
                    connection.pending_answers -= count
                    self.send_outcomes(count, outcome.problem)
                    count = 0

    def send_outcomes(self, count: int, problem: Problem | None) -> None:
        """Give the next `count` messages one outcome."""
        transaction_id = None if self.transaction is None else self.transaction.id
        while count:
            run = self._runs[self._answered]
            first_id, part = run.first_id, min(count, run.count)
            run.first_id, run.count, count = run.id_at(part), run.count - part, count - part
            if not run.count:
                self._answered += 1
            run.link.send_outcome(first_id, part, problem, transaction_id)


class Publisher:
    def __init__(self, transactions: dict[bytes, "Transaction"]) -> None:
        self.transactions = transactions
        self._batch: _Batch | None = None

    def add(
        self,
        link: PublishingLink,
        delivery_id: int | None,
        envelope: bytes,
        transaction: "Transaction | None",
        *,
        is_persistent: bool,
    ) -> None:
        """`delivery_id` is None if the client has settled the message.

        In a transaction, every message is persistent.
        """
        batch = self._batch
        if (
            batch is None
            or batch.is_persistent != is_persistent
            or batch.transaction is not transaction
        ):
            self.submit()
            batch = self._batch = _Batch(link.connection, is_persistent, transaction)
        batch.add(link, delivery_id, envelope)

    def submit(self) -> None:
        if (batch := self._batch) is None:
            return
        self._batch, connection, envelopes = None, batch.connection, batch.envelopes
        gateway, login = connection.gateway, connection.login
        if (transaction := batch.transaction) is not None:
            transaction.publish(envelopes)
            batch.send_outcomes(len(envelopes), transaction.problem)
        elif batch.is_persistent:
            connection.has_used_log = True
            connection.pending_answers += len(envelopes)
            gateway.publishers.publish(login, envelopes, batch.answer)
        else:
            refusals: dict[int, Problem] = {}
            connection.has_used_log |= gateway.publishers.publish_direct(
                login, envelopes, refusals=refusals
            )
            for problem, start, end in equal_runs(map(refusals.get, range(len(envelopes))), 0):
                batch.send_outcomes(end - start, problem)
