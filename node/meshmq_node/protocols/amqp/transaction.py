"""One declared transaction, and what becomes of its deliveries (section 4.4 of the specification).

`gateway.transactions` holds the work and commits it. This module knows which deliveries the work
came from, so that it can settle them after a commit, and give their messages back otherwise.
"""

from functools import partial

from meshmq import transaction_limits, wire
from meshmq.errors import Problem, quoted
from meshmq.wire import MessageDisposition
from meshmq_node.delivery.binding import Binding, Finished
from meshmq_node.delivery.unsettled import Run
from meshmq_node.gateway.transactions import OpenTransaction
from meshmq_node.protocols.amqp.channel import Channel, Sender
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.protocols.amqp.outbound import disposition_of
from meshmq_node.protocols.amqp.performatives import (
    Accepted,
    Modified,
    Outcome,
    Rejected,
    Released,
)
from meshmq_node.statemachine.queues.ranges import Range, Ranges

# A transaction that has failed still holds its messages, because a client that got them again at
# once might never reach its discharge. Beyond this many runs of deliveries, it lets them go.
_RUNS_MAX = 2 * wire.CREDIT_MAX
_OUTCOME_BY_DISPOSITION: dict[MessageDisposition, Outcome] = {
    MessageDisposition.ACK: Accepted(),
    MessageDisposition.REJECT: Rejected(),
    MessageDisposition.NACK: Modified(delivery_failed=True),
    MessageDisposition.RELEASE: Released(),
}


class Transaction:
    def __init__(self, connection: Connection, id: bytes) -> None:
        self.id = id
        self.unfinished = 0  # How many of its messages have had their first transfer and no last.
        self._connection = connection
        self._transactions = connection.gateway.transactions
        self._work: OpenTransaction | None = None
        self._runs = 0
        # The ids of the deliveries that the client has left unsettled. They stay in their channel.
        self._unsettled: dict[tuple[Sender, MessageDisposition], Ranges] = {}
        # The sequences of those that it has settled, by link and epoch. Nobody else knows of them.
        self._settled: dict[tuple[Sender, int], list[Range]] = {}

    @property
    def problem(self) -> Problem | None:
        """Why a commit will be refused, if that is known already."""
        return None if self._work is None else self._work.problem

    def _begun(self) -> OpenTransaction:
        """The time limit runs from the first work, since an idle JMS session has declared too."""
        if self._work is None:
            self._work = self._transactions.begin(self._connection.login, self._abandon)
        return self._work

    def fail(self, problem: Problem) -> None:
        self._transactions.fail(self._begun(), problem)

    def publish(self, envelopes: list[bytes]) -> None:
        self._transactions.publish(self._begun(), envelopes)

    def retire(self, run: Run[Sender], binding: Binding, outcome: Outcome, settled: bool) -> None:
        """Take the client's outcome for these deliveries. It may repeat that, as it settles."""
        link, disposition = run.owner, disposition_of(outcome)
        work, key = self._begun(), (link, disposition)
        known = self._unsettled.get(key)
        new = [(run.start, run.end)] if known is None else list(known.outside(run.start, run.end))
        sequences = [run.part(*each).sequences for each in new]
        self._transactions.settle(work, binding, run.epoch, disposition, sequences)
        if settled:
            if known is not None:
                known.remove(run.start, run.end)
            self._hold(run)
        else:
            known = self._unsettled.setdefault(key, Ranges())
            for each in new:
                known.add(*each)
        self._runs += len(new)
        if self._runs > _RUNS_MAX:
            self._abandon()

    def keep_outcomes(self, channel: Channel, start: int, end: int) -> None:
        """Take whichever of these deliveries are ours: the client settles them as they stand."""
        for (link, _), known in self._unsettled.items():
            for span in list(known.within(start, end)) if link.channel is channel else ():
                for run in channel.unsettled.take(*span):
                    known.remove(run.start, run.end)
                    self._hold(run)

    def _hold(self, run: Run[Sender]) -> None:
        spans = self._settled.setdefault((run.owner, run.epoch), [])
        start, end = run.sequences
        spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))

    def roll_back(self) -> bool:
        """Returns whether messages were given back. Unsettled ones stay with the client."""
        if self._work is not None:
            self._transactions.roll_back(self._work)
        return self._give_back(is_failure=True)

    def commit(self, done: Finished) -> None:
        """`done` gets the reason for a refusal. An unknown outcome ends the connection instead."""
        if (work := self._work) is None:
            done(None)
            return
        if problem := self._lost_delivery():
            self._transactions.fail(work, problem)
        self._connection.has_used_log = True
        self._connection.pending_answers += 1
        self._transactions.commit(work, partial(self._answered, done))

    def _lost_delivery(self) -> Problem | None:
        for link, _ in (*self._settled, *self._unsettled):
            if link.is_stopped and link.binding is not None:
                return _consumer_closed(link.binding)
        for (link, _), known in self._unsettled.items():
            # A message that was released meanwhile may be with the client again, as a new delivery.
            runs = [run for span in known for run in link.channel.unsettled.within(*span)]
            if sum(run.end - run.start for run in runs) < known.count and link.binding is not None:
                return transaction_limits.already_settled(link.binding.queue)
        return None

    def _answered(self, done: Finished, outcomes: list[wire.Outcome] | Problem) -> None:
        self._connection.pending_answers -= 1
        if isinstance(outcomes, Problem):
            self._connection.fail(outcomes)
            return
        problem = next((each.problem for each in outcomes if each.problem), None)
        if problem is None:
            for (link, disposition), known in self._unsettled.items():
                for span in known:
                    for run in link.channel.unsettled.take(*span):
                        link.channel.send_settled(run, _OUTCOME_BY_DISPOSITION[disposition])
        elif problem.code == "outcome-unknown":
            self._connection.fail(problem)
            return
        else:
            self._give_back(is_failure=transaction_limits.would_recur(problem))
        done(problem)

    def _abandon(self) -> None:
        """Give back every message, even if the client has yet to settle it, and tell it so."""
        unsettled, self._unsettled = self._unsettled, {}
        for (link, _), known in unsettled.items():
            for span in known:
                for run in link.channel.unsettled.take(*span):
                    self._hold(run)
                    link.channel.send_settled(run, link.default_outcome)
        self._give_back(is_failure=True)
        self._runs = 0

    def _give_back(self, *, is_failure: bool) -> bool:
        settled, self._settled = self._settled, {}
        connection = self._connection
        for (link, epoch), spans in settled.items():
            # A consumer that ends gives back all that it holds, and knows whose fault that is.
            if link.binding is None or link.is_stopped or link.is_leaving or connection.is_over:
                continue
            disposition = disposition_of(link.default_outcome if is_failure else Released())
            connection.gateway.queues.settle(
                link.binding, epoch, disposition, spans, keeps_order=True
            )
        return bool(settled)


def _consumer_closed(binding: Binding) -> Problem:
    return Problem(
        "consumer-closed",
        f"Its consumer of queue {quoted(binding.queue)} has ended, and gave its messages back.",
        "Keep a link open until each transaction that has its messages is discharged.",
    )
