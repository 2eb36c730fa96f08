"""A channel's transactions. `gateway.transactions` holds their messages, and commits them."""

from pamqp import commands

from meshmq import transaction_limits
from meshmq.errors import Problem
from meshmq.wire import Outcome
from meshmq_node.gateway.transactions import OpenTransaction
from meshmq_node.protocols.amqp091 import returns
from meshmq_node.protocols.amqp091.channel import Channel
from meshmq_node.protocols.amqp091.deliveries import Deliveries
from meshmq_node.protocols.amqp091.errors import Reply, Violation
from meshmq_node.protocols.amqp091.refusals import refusal
from meshmq_node.protocols.amqp091.returns import Returnable


class Transaction:
    """The open transaction of a channel. A commit or a rollback begins the next one."""

    def __init__(self, channel: Channel, deliveries: Deliveries) -> None:
        self._channel = channel
        self._connection = channel.connection
        self._transactions = channel.gateway.transactions
        self._deliveries = deliveries
        self._work: OpenTransaction | None = None
        self._mandatory: dict[int, Returnable] = {}  # By their places in the transaction.
        self._unroutable: list[Returnable] = []
        self._held_bytes = 0  # What those two hold beside the transaction itself.
        deliveries.deferred = []

    def _begun(self) -> OpenTransaction:
        """The time limit runs from the first message, since an idle channel has selected too."""
        if self._work is None:
            self._work = self._transactions.begin(self._connection.login, self._drop_returns)
        return self._work

    def add(self, envelopes: list[bytes], mandatory: dict[int, Returnable]) -> None:
        work = self._begun()
        self._mandatory |= {work.message_count + at: each for at, each in mandatory.items()}
        self._transactions.publish(work, envelopes)
        self._hold(work, sum(len(each.properties) for each in mandatory.values()))

    def add_unroutable(self, message: Returnable | None) -> None:
        """Leave out a message for a queue that does not exist, which would fail the commit."""
        if message is not None:
            self._unroutable.append(message)
            self._hold(self._begun(), len(message.properties) + len(message.packed))

    def _hold(self, work: OpenTransaction, size: int) -> None:
        self._held_bytes += size
        self._connection.socket.hold_output(size)
        if problem := transaction_limits.excess(len(self._unroutable), self._held_bytes):
            self._transactions.fail(work, problem)
        if work.problem is not None:
            self._drop_returns()

    def _drop_returns(self) -> None:
        self._connection.socket.hold_output(-self._held_bytes)
        self._mandatory, self._unroutable, self._held_bytes = {}, [], 0

    def roll_back(self) -> None:
        """What the client had acknowledged stays with it, unacknowledged, as in RabbitMQ."""
        if (work := self._work) is not None:
            self._work = None
            self._transactions.roll_back(work)
        self._drop_returns()
        self._deliveries.undo_deferred()

    def commit(self) -> None:
        """A refusal closes the channel, and so gives back every message that it holds."""
        channel = self._channel
        for run, disposition in self._deliveries.deferred or ():
            # Nobody else can be given the messages of a queue that has been deleted.
            if not run.owner.has_lost_queue():
                binding = run.owner.binding
                self._transactions.settle(
                    self._begun(), binding, run.epoch, disposition, [run.sequences]
                )
        work, self._work = self._work, None
        if work is None:
            self._committed([])
            return
        committed = channel.waiting(self._committed)

        def answered(outcomes: list[Outcome] | Problem) -> None:
            if isinstance(outcomes, Problem):
                channel.fail(Violation(Reply.CONNECTION_FORCED, outcomes), 0)
            else:
                committed(outcomes)

        self._connection.has_used_log = True
        self._transactions.commit(work, answered)

    def _committed(self, outcomes: list[Outcome]) -> None:
        channel, start = self._channel, 0
        for outcome in outcomes:
            if outcome.problem is not None:
                raise refusal(outcome.problem)
            if returns.is_unroutable(outcome):
                returns.send(channel, self._mandatory, start, start + outcome.count)
            start += outcome.count
        for message in self._unroutable:
            message.send(channel)
        self._drop_returns()
        channel.send(commands.Tx.CommitOk)
        self._deliveries.finish_deferred()
