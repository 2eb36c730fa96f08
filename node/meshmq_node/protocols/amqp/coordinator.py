"""The far end of a link that declares and discharges transactions (part 4 of the specification)."""

import secrets
from functools import partial
from typing import Protocol

from meshmq import transaction_limits
from meshmq.errors import Problem, Refused, invalid, quoted
from meshmq_node.protocols.amqp import composites, sections, values
from meshmq_node.protocols.amqp.channel import Channel
from meshmq_node.protocols.amqp.conditions import UNKNOWN_TRANSACTION, unsupported, violation
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.protocols.amqp.fields import Composite
from meshmq_node.protocols.amqp.performatives import (
    RECEIVER,
    Accepted,
    Attach,
    Coordinator,
    Declare,
    Declared,
    Discharge,
    Rejected,
    Source,
)
from meshmq_node.protocols.amqp.qpid_jms import STALE_PREFETCH, PrefetchWatch
from meshmq_node.protocols.amqp.transaction import Transaction
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.access.restrictions import TRANSACT

TRANSACTIONS_MAX = 1024  # Open on one connection. Each of its sessions can have one.
_REQUEST_BYTES_MAX = 4096
_CAPABILITIES = "amqp:local-transactions", "amqp:multi-txns-per-ssn", "amqp:multi-ssns-per-txn"
_DISTRIBUTED = "amqp:distributed-transactions", "amqp:promotable-transactions"
_ROLLBACK = "transaction:rollback"
_UNFINISHED = Problem(
    "message-unfinished",
    "The commit came before the last transfer of one of its messages, so it was rolled back.",
    "Finish or abort each delivery first.",
)
_EARLY = Problem(
    "invalid-commit",
    "The commit was sent with the attach of a sender, so it may have passed messages that still "
    "waited for that link's credit.",
    "Attach each sender, and wait until it has credit, before you send in a transaction.",
)


class ControlLink(Protocol):
    """What a coordinator needs of its link. `InboundLink` implements this."""

    channel: Channel
    connection: Connection
    name: str
    is_stopped: bool

    def settle(self, first_id: int, count: int, state: Composite) -> None: ...

    def detach_with(self, problem: Problem, condition: str) -> None: ...


def answer_to(asked: Attach) -> Attach:
    """Return the node's attach for a link to a coordinator. Raises Refused."""
    for capability in asked.target.capabilities:
        if capability in _DISTRIBUTED:
            raise _not_local(f"the capability {quoted(capability)}")
    given = asked.source if isinstance(asked.source, Source) else Source()
    source, target = Source(given.address, outcomes=given.outcomes), Coordinator(_CAPABILITIES)
    return Attach(asked.name, asked.handle, RECEIVER, asked.snd_settle_mode, 0, source, target)


class TransactionCoordinator:
    def __init__(
        self, link: ControlLink, source: Source, transactions: dict[bytes, Transaction]
    ) -> None:
        """`transactions` has the connection's open ones, which any of its sessions may use."""
        self._link = link
        self._connection = link.connection
        # Proton lists no outcomes, and yet learns of a refused commit only from `rejected`.
        self._may_reject = not source.outcomes or "amqp:rejected:list" in source.outcomes
        # Qpid JMS tells its application that a commit is in doubt if it is rejected as a rollback,
        # and that it was rolled back if it is rejected with any other condition.
        self._is_qpid_jms = self._may_reject and link.name.startswith("qpid-jms:")
        self._watch: PrefetchWatch | None = None
        if self._is_qpid_jms:
            link.channel.watch = self._watch = PrefetchWatch(link.channel)
        self._transactions = transactions
        self._own: set[bytes] = set()

    def receive(self, delivery_id: int | None, message: bytes) -> None:
        """`delivery_id` is None if the client has settled the message."""
        if delivery_id is None:
            text = "A declare or a discharge was sent settled, so it cannot be answered."
            self._link.detach_with(violation("illegal-state", text).problem, "")
            return
        try:
            request = _request_in(message)
            if isinstance(request, Discharge):
                self._discharge(delivery_id, request)
            elif request.global_id is not None:
                raise _not_local("a global-id")
            elif self._connection.gateway.site_version < 2:
                # The node may only be behind its site, as it is when it has just started.
                declare = self._connection.awaiting(partial(self._declare, delivery_id))
                self._connection.gateway.flush(self._connection.login, declare)
            else:
                self._declare(delivery_id, None)
        except Refused as error:
            self._refuse(delivery_id, error.problem)

    def close(self) -> None:
        while self._own:
            self._transactions.pop(self._own.pop()).roll_back()

    def _declare(self, delivery_id: int, problem: Problem | None) -> None:
        if self._link.is_stopped:
            return
        if problem := problem or self._refusal():
            self._refuse(delivery_id, problem)
            return
        # An id is random, so that one from a client's earlier connection means nothing here.
        id = secrets.token_bytes(8)
        self._transactions[id] = Transaction(self._connection, id)
        self._own.add(id)
        self._link.settle(delivery_id, 1, Declared(id))

    def _refusal(self) -> Problem | None:
        gateway, login = self._connection.gateway, self._connection.login
        if gateway.site_version < 2:
            return gateway.upgrade_unfinished("transactions")
        if barred := gateway.access.rights(login).restrictions.refuse(TRANSACT):
            return gateway.access.refuse(login, barred)
        if len(self._transactions) >= TRANSACTIONS_MAX:
            return problems.too_many("open transactions on a connection", TRANSACTIONS_MAX)
        return None

    def _discharge(self, delivery_id: int, request: Discharge) -> None:
        if request.txn_id not in self._own:
            raise Refused(UNKNOWN_TRANSACTION)
        if self._transactions[request.txn_id].unfinished and not request.fail:
            self._link.detach_with(_UNFINISHED, _ROLLBACK)  # Section 4.4.1 asks for the detach.
            return
        self._check_prefetch(request)
        if self._connection.is_over:
            return
        self._own.remove(request.txn_id)
        transaction = self._transactions.pop(request.txn_id)
        if not request.fail:
            if self._link.channel.read_with_new_sender == self._connection.reads:
                transaction.fail(_EARLY)
            transaction.commit(partial(self._discharged, delivery_id))
        elif transaction.roll_back():
            # A JMS client grants credit again as soon as it has the answer. By then, the node must
            # have given back any later messages that it was about to send, or they would overtake.
            self._connection.after_commit(lambda _: self._discharged(delivery_id, None))
        else:
            self._discharged(delivery_id, None)

    def _check_prefetch(self, request: Discharge) -> None:
        channel = self._link.channel
        if (watch := self._watch) is None:
            return
        is_stale = watch.discharged(is_rollback=request.fail)
        if request.fail:
            return
        # A client that has failed over once does so again, and that empties its prefetch. But it
        # would interrupt any other session's transaction, and two might take turns at that forever.
        if (is_stale or watch.has_forgotten) and len(self._transactions) == 1:
            self._transactions[request.txn_id].fail(STALE_PREFETCH)
            channel.is_ending = True  # An orderly end counts a failure only for the oldest message.
            self._connection.fail(STALE_PREFETCH)
        elif is_stale:
            self._transactions[request.txn_id].fail(STALE_PREFETCH)
        elif watch.is_finished:
            channel.watch = self._watch = None

    def _discharged(self, delivery_id: int, problem: Problem | None) -> None:
        if problem is None:
            self._link.settle(delivery_id, 1, Accepted())
        elif problem.code == transaction_limits.EXPIRED.code or self._is_qpid_jms:
            self._refuse(delivery_id, problem)
        else:
            self._refuse(delivery_id, problem, _ROLLBACK)

    def _refuse(self, delivery_id: int, problem: Problem, condition: str = "") -> None:
        if self._may_reject:
            self._link.settle(delivery_id, 1, Rejected(self._connection.error(problem, condition)))
        else:
            self._link.detach_with(problem, condition)


def _request_in(message: bytes) -> Declare | Discharge:
    """Raises InvalidInput."""
    if len(message) <= _REQUEST_BYTES_MAX and (found := sections.split(message)).is_encoded:
        request = composites.build(values.decode(message, found.body[0][0])[0].value)
        if isinstance(request, Declare | Discharge):
            return request
    text = f"A coordinator takes a declare or a discharge, of at most {_REQUEST_BYTES_MAX:,} bytes."
    raise invalid("body", text, "Send one of them as the message's amqp-value.")


def _not_local(what: str) -> Refused:
    message = f"Distributed transactions are not supported, so {what} is refused."
    return unsupported("distributed-transaction", message, "Use a local transaction.")
