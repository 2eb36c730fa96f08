"""A link on which the client publishes: its credit, split messages, and their outcomes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from meshmq import transaction_limits, wire
from meshmq.errors import Problem, Refused, body_too_large, invalid
from meshmq_node.base import mapping
from meshmq_node.delivery.binding import Finished
from meshmq_node.protocols.amqp import addresses, dynamic, message_mapping
from meshmq_node.protocols.amqp.channel import Channel
from meshmq_node.protocols.amqp.conditions import UNKNOWN_TRANSACTION, unsupported, violation
from meshmq_node.protocols.amqp.dynamic import ReplyQueue
from meshmq_node.protocols.amqp.fields import Composite
from meshmq_node.protocols.amqp.link import Link
from meshmq_node.protocols.amqp.performatives import (
    RECEIVER,
    SERIAL,
    Accepted,
    Attach,
    Coordinator,
    Disposition,
    Flow,
    Rejected,
    Source,
    Target,
    TransactionalState,
    Transfer,
    ahead,
)
from meshmq_node.protocols.amqp.publisher import Publisher
from meshmq_node.statemachine.access.rights import may_not_publish

if TYPE_CHECKING:
    from meshmq_node.protocols.amqp.coordinator import TransactionCoordinator
    from meshmq_node.protocols.amqp.transaction import Transaction

CREDIT: Final = 4096  # The most that a link's credit and its unanswered messages add up to.
# Proton lets a commit pass the messages that wait for credit. So on a connection that may commit,
# half of the credit, which a link always has, covers a transaction that is just too large.
_TRANSACTED_CREDIT: Final = 2 * (transaction_limits.OPERATIONS_MAX + 1)
_PARTIAL_BYTES_MAX = 64 * 2**20  # For a whole connection. Two of the largest messages fit.
_LINK_ENDED = Problem(
    "link-ended",
    "A link ended before one of the transaction's messages had arrived on it.",
    "See the error in that link's detach, and attach it again.",
)


class InboundLink(Link):
    def __init__(
        self, channel: Channel, asked: Attach, forget: Callable[[Link], None], publisher: Publisher
    ) -> None:
        super().__init__(channel, asked, forget)
        self._publisher = publisher
        self._topic: str | None = None  # If this is None, each message has its own address.
        self._reply_queue: ReplyQueue | None = None
        self._coordinator: TransactionCoordinator | None = None
        self._count = asked.initial_delivery_count or 0
        self._credit = 0
        self._unanswered = 0
        self._first: Transfer | None = None  # The first transfer of an unfinished delivery.
        self._partial = bytearray()
        self._bytes_max = self.connection.gateway.body_bytes_max + wire.FRAME_OVERHEAD_BYTES

    def open(self, asked: Attach) -> None:
        target = Target() if asked.target is None else asked.target
        if isinstance(target, Coordinator):
            self._open_coordinator(asked)
            return
        if not isinstance(target, Target):
            raise unsupported("target", "The link's target is of an unknown kind.", "Use a target.")
        self.channel.read_with_new_sender = self.connection.reads
        source = Source(asked.source.address) if isinstance(asked.source, Source) else Source()
        own = Target(target.address, dynamic=target.dynamic, capabilities=target.capabilities)
        answer = Attach(self.name, self.handle, RECEIVER, asked.snd_settle_mode, 0, source, own)
        answer.max_message_size = self._bytes_max
        is_topic = addresses.names_topic(target.capabilities)
        if target.dynamic:
            dynamic.check(target.dynamic_node_properties)
            login = self.connection.login
            self._topic = dynamic.new_topic(login) if is_topic else dynamic.new_name(login)
            own.address = mapping.to_amqp_address(self._topic)
        elif target.address:
            self._topic = mapping.from_amqp_address(target.address, is_topic)
        if self._topic and target.dynamic and not is_topic:
            self._reply_queue = self.connection.create_reply_queue(
                self._topic, lambda: self._accept(answer), self.fail
            )
        elif target.dynamic or self._refusal() is None:
            self._accept(answer)
        else:  # The queue may just have been made through another node.
            self.connection.gateway.flush(
                self.connection.login,
                self.connection.awaiting(lambda _: self._accept(answer, self._refusal())),
            )

    def _open_coordinator(self, asked: Attach) -> None:
        from meshmq_node.protocols.amqp import coordinator  # An idle node does not load this.

        answer = coordinator.answer_to(asked)
        transactions = self._publisher.transactions
        self._coordinator = coordinator.TransactionCoordinator(self, answer.source, transactions)
        self._accept(answer)

    def _refusal(self) -> Problem | None:
        if not self._topic:
            return None
        if not self._may_publish():
            return may_not_publish(self._topic)
        queries, tenant = self.connection.gateway.queries, self.connection.login.tenant
        return queries.route_problem(tenant, self._topic.encode())

    def _may_publish(self) -> bool:
        rights = self.connection.gateway.access.rights(self.connection.login)
        return not self._topic or rights.may_publish(self._topic)

    def _accept(self, answer: Attach, problem: Problem | None = None) -> None:
        if problem is not None:
            if not self._may_publish():
                self.connection.gateway.access.refuse(self.connection.login, problem)
            self.fail(problem)
        elif not self.is_stopped:
            self.attach(answer)
            self._grant()

    @property
    def _credit_max(self) -> int:
        return _TRANSACTED_CREDIT if self.connection.has_coordinator else CREDIT

    def tick(self) -> None:
        if self.is_attached:
            self._top_up()

    def _grant(self) -> None:
        self._credit = max(self._credit_max - self._unanswered, 0)
        self.channel.send_flow(self.handle, self._count, self._credit)

    def _top_up(self) -> None:
        if self._credit + self._unanswered <= self._credit_max // 2 and not self.is_stopped:
            self._grant()

    def flow(self, flow: Flow) -> None:
        if (
            flow.delivery_count is not None
            and (used := ahead(flow.delivery_count, self._count)) > 0
        ):
            self._count, self._credit = flow.delivery_count, max(self._credit - used, 0)
        if self.is_attached and flow.echo:
            self._grant()
        elif self.is_attached:
            self._top_up()

    def transfer(self, transfer: Transfer, payload: bytes) -> None:
        """Raises Refused to end the link, and any other MeshMQError to close the connection."""
        if self.is_stopped:
            self.refuse(transfer, _LINK_ENDED)
            return
        first = self._begin(transfer) if self._first is None else self._first
        if first is not transfer:
            _check_continues(first, transfer)
        if transfer.aborted:
            self._take_partial()
            self._top_up()
        elif transfer.more or self._first is not None:
            if self._first is None and (transaction := self._transaction_of(first)) is not None:
                transaction.unfinished += 1
            self._first = replace(first, settled=True) if transfer.settled else first
            self._add_partial(payload)
            if not transfer.more:
                self._publish(self._first, self._take_partial())
        else:
            self._publish(first, payload)

    def refuse(self, transfer: Transfer, problem: Problem) -> None:
        """End the link. The transaction of this transfer must not commit without it."""
        self._fail_transaction(self._first or transfer, problem)
        self.fail(problem)

    def _transaction_of(self, first: Transfer) -> "Transaction | None":
        id = _transaction_id(first)
        return None if id is None else self._publisher.transactions.get(id)

    def _fail_transaction(self, first: Transfer, problem: Problem) -> None:
        if (transaction := self._transaction_of(first)) is not None:
            transaction.fail(problem)

    def _begin(self, transfer: Transfer) -> Transfer:
        if transfer.delivery_id is None:
            raise violation("invalid-field", "The first transfer of a delivery has no delivery-id.")
        if not self._credit:
            message = "A message came without credit, and was stored nowhere."
            raise Refused(Problem("credit-exceeded", message, "Wait until the link has credit."))
        self._count, self._credit = (self._count + 1) % SERIAL, self._credit - 1
        return transfer

    def _add_partial(self, payload: bytes) -> None:
        connection = self.connection
        if (size := len(self._partial) + len(payload)) > self._bytes_max:
            raise Refused(body_too_large(size, connection.gateway.body_bytes_max))
        if connection.partial_bytes + len(payload) > _PARTIAL_BYTES_MAX:
            message = (
                f"A connection's unfinished messages may take {_PARTIAL_BYTES_MAX:,} bytes. "
                "This one was stored nowhere."
            )
            raise Refused(Problem("limit-reached", message, "Send fewer large ones at once."))
        self._partial += payload
        connection.partial_bytes += len(payload)

    def _take_partial(self) -> bytes:
        if self._first is not None and (transaction := self._transaction_of(self._first)):
            transaction.unfinished -= 1
        message, self._partial, self._first = bytes(self._partial), bytearray(), None
        self.connection.partial_bytes -= len(message)
        return message

    def _publish(self, first: Transfer, message: bytes) -> None:
        self._unanswered += 1
        delivery_id = None if first.settled else first.delivery_id
        if self._coordinator is not None:
            self._publisher.submit()  # The messages before a discharge are part of its transaction.
            self._coordinator.receive(delivery_id, message)
            return
        transaction_id = _transaction_id(first)
        transaction = None if transaction_id is None else self._transaction_of(first)
        try:
            if transaction is None and transaction_id is not None:
                raise Refused(UNKNOWN_TRANSACTION)
            if first.message_format:
                text = f"The message-format is {first.message_format}. Nothing was stored."
                raise invalid("field", text, "Send each message by itself, in format 0.")
            body_bytes_max = self.connection.gateway.body_bytes_max
            envelope, is_durable = message_mapping.to_envelope(message, self._topic, body_bytes_max)
        except Refused as error:
            self.connection.gateway.publishers.counts.refused[error.code] += 1
            self._fail_transaction(first, error.problem)
            self.send_outcome(
                delivery_id, 1, error.problem, None if transaction is None else transaction_id
            )
            return
        is_persistent = is_durable or not first.settled
        self._publisher.add(self, delivery_id, envelope, transaction, is_persistent=is_persistent)

    def send_outcome(
        self,
        first_id: int | None,
        count: int,
        problem: Problem | None,
        transaction_id: bytes | None,
    ) -> None:
        """Send the outcome of `count` consecutive messages.

        `first_id` is None if the client sent them settled. It then expects no outcome, so a refusal
        is reported by detaching the link, unless the refusal of a commit will report it.
        """
        if first_id is not None:
            state: Composite = (
                Accepted() if problem is None else Rejected(self.connection.error(problem))
            )
            if transaction_id is not None:
                state = TransactionalState(transaction_id, state)
            self.settle(first_id, count, state)
            return
        self._unanswered -= count
        if problem is not None and transaction_id is None:
            self.detach_with(problem, "")
        self._top_up()

    def settle(self, first_id: int, count: int, state: Composite) -> None:
        self._unanswered -= count
        last = first_id + count - 1 if count > 1 else None
        self.channel.send(Disposition(RECEIVER, first_id, last, True, state))
        self._top_up()

    def detach_with(self, problem: Problem, condition: str) -> None:
        """Report a refusal in the node's detach, even if that answers the client's own."""
        if self.has_client_detached:
            self.answer_detach(problem, condition)
        else:
            self.fail(problem, condition)

    def _release(self, done: Finished | None, *, is_closed: bool) -> None:
        if self._first is not None:
            self._fail_transaction(self._first, _LINK_ENDED)
        self._take_partial()
        if self._coordinator is not None:
            self._publisher.submit()  # No message may join a transaction after its rollback.
            self._coordinator.close()
        if self._reply_queue is not None:
            self.connection.delete_reply_queue(self._reply_queue)
        if done is not None:
            self.connection.after_commit(done)


def _check_continues(first: Transfer, transfer: Transfer) -> None:
    if transfer.delivery_id not in (None, first.delivery_id):
        raise violation("illegal-state", "A delivery began before the last one had ended.")
    if _transaction_id(transfer) not in (None, _transaction_id(first)):
        raise violation("illegal-state", "A delivery's transfers name different transactions.")


def _transaction_id(transfer: Transfer) -> bytes | None:
    state = transfer.state
    return state.txn_id if type(state) is TransactionalState else None
