"""Holds clients' open transactions in this node's memory, and commits each as one command."""

from collections.abc import Callable
from functools import partial

from meshmq import transaction_limits
from meshmq.envelope_bytes import size_of
from meshmq.errors import Problem, stale_epoch
from meshmq.wire import MessageDisposition, Outcome
from meshmq_node.base.memory import Account, Pool
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.binding import Binding
from meshmq_node.gateway.publishers import Answer, Publishers
from meshmq_node.gateway.security.access import Access
from meshmq_node.gateway.security.login import NOT_CAUGHT_UP, Login
from meshmq_node.statemachine.access.restrictions import TRANSACT
from meshmq_node.statemachine.commands import ProducerSequence, Settle, Settlement, Transaction
from meshmq_node.statemachine.queues.ranges import Range, Ranges
from meshmq_node.statemachine.sites import remote_queues

_TRANSACTION_BYTES = 1000
_OPERATION_BYTES = 100

_NO_MEMORY = Problem(
    "overloaded",
    "Open transactions hold all that they may of this node's memory budget.",
    "Try again in a moment, or commit more often. The node's operator can raise --memory-budget.",
)


class OpenTransaction:
    """What a client has put in a transaction so far. Only `Transactions` changes it."""

    def __init__(
        self, login: Login, account: Account, ends_at: float, expired: Callable[[], None] | None
    ) -> None:
        self.login = login
        self.account = account
        self.ends_at = ends_at
        self.expired = expired
        # Why the commit will be refused. The transaction then holds nothing, but goes on counting.
        self.problem: Problem | None = None
        self.message_count = 0
        self.operations = 0
        self.size = 0
        self.envelopes: list[bytes] = []
        self.mandatory: list[Range] = []
        # The messages to settle, by their consumer and epoch: all of them, and by disposition.
        self.named: dict[tuple[Binding, int], Ranges] = {}
        self.settlements: dict[tuple[Binding, int, MessageDisposition], list[Range]] = {}

    @property
    def sequence_count(self) -> int:
        return max(self.message_count, 1)


class Transactions:
    """End each transaction with `commit` or `roll_back`. Neither gives any message back.

    The protocol does that, since what its client holds after a rollback or a refusal differs.
    """

    def __init__(
        self,
        status: NodeStatus,
        publishers: Publishers,
        access: Access,
        memory: Pool,
        wake: Callable[[], None],
        upgrade_unfinished: Callable[[str], Problem],
    ) -> None:
        self.counts = publishers.transaction_counts
        self._status = status
        self._publishers = publishers
        self._access = access
        self._memory = memory
        self._wake = wake
        self._upgrade_unfinished = upgrade_unfinished
        self._open: dict[OpenTransaction, None] = {}  # The oldest comes first.

    @property
    def open_count(self) -> int:
        return len(self._open)

    def ages_ms(self) -> list[tuple[OpenTransaction, int]]:
        """Return the open transactions, oldest first, and how long each has been open."""
        latest_end = self._status.clock.now + transaction_limits.OPEN_S_MAX
        return [(each, round((latest_end - each.ends_at) * 1000)) for each in self._open]

    def step(self) -> None:
        while self._open and (oldest := next(iter(self._open))).ends_at <= self._status.clock.now:
            del self._open[oldest]
            self.fail(oldest, transaction_limits.EXPIRED)
            if oldest.expired is not None:
                oldest.expired()

    def begin(self, login: Login, expired: Callable[[], None] | None = None) -> OpenTransaction:
        """Open a transaction. `expired` is called if it stays open for too long, failed or not."""
        self._wake()
        ends_at = self._status.clock.now + transaction_limits.OPEN_S_MAX
        transaction = OpenTransaction(login, Account(self._memory, login.tenant), ends_at, expired)
        self._open[transaction] = None
        self._grow(transaction, 0, 0, _TRANSACTION_BYTES)
        return transaction

    def publish(
        self, transaction: OpenTransaction, envelopes: list[bytes], *, mandatory: bool = False
    ) -> None:
        start = transaction.message_count
        transaction.message_count += len(envelopes)
        if self._grow(transaction, len(envelopes), size_of(envelopes)):
            transaction.envelopes += envelopes
            if mandatory:
                transaction.mandatory.append((start, transaction.message_count))

    def settle(
        self,
        transaction: OpenTransaction,
        binding: Binding,
        epoch: int,
        disposition: MessageDisposition,
        ranges: list[Range],
    ) -> None:
        if binding.at_home is not None:
            self.fail(transaction, remote_queues.not_in_transactions(binding.queue))
        for start, end in ranges:
            if start >= end or not self._grow(transaction, end - start, 0):
                continue
            if (named := transaction.named.get((binding, epoch))) is None:
                named = transaction.named[binding, epoch] = Ranges()
            if any(named.within(start, end)):
                self.fail(transaction, transaction_limits.already_settled(binding.queue))
                return
            named.add(start, end)
            spans = transaction.settlements.setdefault((binding, epoch, disposition), [])
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))

    def fail(self, transaction: OpenTransaction, problem: Problem) -> None:
        """Let go of what the transaction holds, and have its commit refused for this reason."""
        transaction.problem = transaction.problem or problem
        self._release(transaction)

    def roll_back(self, transaction: OpenTransaction) -> None:
        if transaction.problem is None:
            self.counts.rolled_back += 1
        else:
            self.counts.refused[transaction.problem.code] += 1
        self._open.pop(transaction, None)
        self._release(transaction)

    def commit(
        self,
        transaction: OpenTransaction,
        answer: Answer,
        producer_sequence: ProducerSequence | None = None,
    ) -> None:
        """`answer` is called once, perhaps before this returns.

        It gets the outcomes of all the messages, or one outcome if there are none. It gets a
        problem instead if the node cannot say what became of the transaction.
        """
        self._wake()
        login, status, problem = transaction.login, self._status, self._refusal(transaction)
        envelopes, named = transaction.envelopes, transaction.named
        settlements = [
            Settlement(binding.queue, Settle(binding.number, epoch, disposition, spans))
            for (binding, epoch, disposition), spans in transaction.settlements.items()
        ]
        stored = Transaction(settlements, transaction.mandatory)
        self._open.pop(transaction, None)
        self._release(transaction)
        if status.state.version < 2 and not status.has_caught_up:
            answer(NOT_CAUGHT_UP)  # The node does not know its site's version yet.
            return
        answered = partial(self._answered, named, answer)
        publishers = self._publishers
        if problem := problem or publishers.commit(
            login, envelopes, stored, answered, producer_sequence
        ):
            refusal, count = transaction_limits.refused(problem), transaction.sequence_count
            publishers.refuse_commit(login, count, refusal, answered, producer_sequence)

    def _refusal(self, transaction: OpenTransaction) -> Problem | None:
        if transaction.problem is not None:
            return transaction.problem
        if self._status.state.version < 2:
            return self._upgrade_unfinished("transactions")
        if barred := self._access.rights(transaction.login).restrictions.refuse(TRANSACT):
            return self._access.refuse(transaction.login, barred)
        for (binding, epoch), named in transaction.named.items():
            if epoch != binding.epoch:
                return stale_epoch(binding.queue, epoch)
            # Only messages that were sent can be settled: see `Consumers.settle`.
            if any(any(binding.unsettled.outside(*span)) for span in named):
                return transaction_limits.already_settled(binding.queue)
        return None

    def _answered(
        self,
        named: dict[tuple[Binding, int], Ranges],
        answer: Answer,
        outcomes: list[Outcome] | Problem,
    ) -> None:
        if isinstance(outcomes, list) and outcomes[0].problem is None:
            for (binding, epoch), settled in named.items():
                binding.take_unsettled(list(settled) if epoch == binding.epoch else [])
        answer(outcomes)

    def _grow(
        self, transaction: OpenTransaction, operations: int, size: int, more: int = 0
    ) -> bool:
        """Count what is about to be added. Returns False if the transaction has failed."""
        if transaction.problem is not None:
            return False
        transaction.operations += operations
        transaction.size += size
        memory = size + operations * _OPERATION_BYTES + more
        problem = transaction_limits.excess(transaction.operations, transaction.size)
        if problem is None and self._has_room(transaction.account, memory):
            transaction.account.add(memory)
            return True
        self.fail(transaction, problem or _NO_MEMORY)
        return False

    def _has_room(self, account: Account, size: int) -> bool:
        """Waiting for room could deadlock, since only a commit frees any.

        A tenant's only transaction may overdraw the pool, so that the largest fits any budget. That
        must not stop a tenant that holds little.
        """
        if size <= account.room:
            return True
        pool = self._memory
        held = pool.held_by(account.tenant)
        if held + size <= pool.limit // 32:
            return pool.used < 2 * pool.limit + transaction_limits.BYTES_MAX
        return held == account.held and pool.used - held < pool.limit

    def _release(self, transaction: OpenTransaction) -> None:
        transaction.account.close()
        transaction.envelopes, transaction.mandatory = [], []
        transaction.named, transaction.settlements = {}, {}
