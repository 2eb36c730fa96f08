"""Checks a channel's messages, publishes those of one read together, and confirms them."""

from meshmq import envelope
from meshmq.errors import Problem, Refused, quoted
from meshmq.wire import Outcome
from meshmq_node.protocols.amqp091 import content, message_mapping, returns
from meshmq_node.protocols.amqp091.channel import Channel
from meshmq_node.protocols.amqp091.content import Publish
from meshmq_node.protocols.amqp091.errors import Reply, Violation, violation
from meshmq_node.protocols.amqp091.refusals import refusal
from meshmq_node.protocols.amqp091.reply_addresses import DIRECT_REPLY_QUEUE
from meshmq_node.protocols.amqp091.returns import Returnable
from meshmq_node.protocols.amqp091.transaction import Transaction
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.access.restrictions import SEND
from meshmq_node.statemachine.exchanges.settings import ExchangeSettings


class _Batch:
    """Messages that are published together. Their outcomes come in order, maybe a few at a time."""

    def __init__(self, channel: Channel, first_tag: int) -> None:
        self.envelopes: list[bytes] = []
        self.mandatory: dict[int, Returnable] = {}  # By their places among the envelopes.
        self._channel = channel
        self._first_tag = first_tag  # 0 if the client has not asked for confirms.
        self._answered = 0

    def answer(self, outcomes: list[Outcome] | Problem) -> None:
        channel = self._channel
        if not isinstance(outcomes, list):
            # A nack would say that the messages are stored nowhere. A close leaves that open.
            channel.fail(Violation(Reply.CONNECTION_FORCED, outcomes), 0)
            return
        unconfirmed = self._answered
        for outcome in outcomes:
            start, end = self._answered, self._answered + outcome.count
            self._answered = end
            channel.connection.unanswered -= outcome.count
            if returns.is_unroutable(outcome):
                returns.send(channel, self.mandatory, start, end)
            elif outcome.problem is not None:
                self._confirm(unconfirmed, start, is_ack=True)
                self._refuse(start, end, outcome.problem)
                unconfirmed = end
        self._confirm(unconfirmed, self._answered, is_ack=True)

    @property
    def is_answered(self) -> bool:
        return self._answered == len(self.envelopes)

    def _refuse(self, start: int, end: int, problem: Problem) -> None:
        if problem.code == "outcome-unknown":
            self._channel.fail(refusal(problem), 0)
        elif self._first_tag:
            self._confirm(start, end, is_ack=False)
            # Sending these again cannot help, and a nack cannot say so.
            if (error := refusal(problem)).reply is Reply.ACCESS_REFUSED:
                self._channel.fail(error, content.PUBLISH)
        elif not problems.is_declined_by_its_only_queue(problem):
            # The client would not learn of it otherwise. Only `reject-publish` asks for that.
            self._channel.fail(refusal(problem), content.PUBLISH)

    def _confirm(self, start: int, end: int, *, is_ack: bool) -> None:
        if self._first_tag and start < end:
            channel, tag = self._channel, self._first_tag + end - 1
            channel.write(content.confirm(channel.number, tag, end - start > 1, is_ack))


class Publisher:
    def __init__(self, channel: Channel) -> None:
        self.transaction: Transaction | None = None
        self._channel = channel
        self._connection = channel.connection
        self._gateway = channel.gateway
        self._batch: _Batch | None = None
        self._unanswered = 0  # Batches.
        self._next_tag = 0
        self._checked: Publish | None = None  # An address that was found good during this read.
        self._checked_header = b""
        self._held_bytes = 0  # The size of the message that the channel waits to publish.

    @property
    def has_confirms(self) -> bool:
        return self._next_tag > 0

    @property
    def awaits_outcomes(self) -> bool:
        return self._unanswered > 0

    def start_confirms(self) -> None:
        self._next_tag = self._next_tag or 1

    def publish(self, address: Publish, properties: bytes, body: bytes) -> None:
        """Raises MeshMQError."""
        is_new = address is not self._checked
        if is_new:
            _check_address(address)
        header = self._header(properties)
        packed = envelope.pack(address.topic, header, body)
        if is_new or header != self._checked_header:
            self._check_rights(packed)
            self._checked_header = header
        if is_new and not self._is_ready_for(address):
            self._hold(address, properties, packed)
        else:
            self._checked = address
            self._add(address, properties, packed)

    def _check_rights(self, packed: bytes) -> None:
        """The gateway refuses only through the log, when an ack that follows has taken effect."""
        access, login = self._gateway.access, self._connection.login
        rights = access.rights(login)
        if problem := rights.restrictions.refuse(SEND) or rights.refuse_message(packed):
            self._gateway.publishers.counts.refused[problem.code] += 1
            raise Refused(access.refuse(login, problem))

    def _header(self, properties: bytes) -> bytes:
        incoming = message_mapping.read_properties(properties, self._channel.inbox)
        if incoming.user_id is not None and not self._connection.is_user(incoming.user_id):
            message = f"The user_id {quoted(incoming.user_id)} is not the user who logged in."
            raise violation(Reply.PRECONDITION_FAILED, message, "Correct it, or leave it out.")
        if incoming.wants_direct_reply and self._channel.inbox is None:
            message = f"The reply_to is {DIRECT_REPLY_QUEUE}, which this channel does not consume."
            raise violation(Reply.PRECONDITION_FAILED, message, "Consume it first.")
        return incoming.header

    def _is_ready_for(self, address: Publish) -> bool:
        """Whether a message can go to the log by what this node knows already."""
        if self._gateway.node_with_full_disk is not None:
            return False
        if not address.exchange:
            return self.transaction is None or not self._lacks_queue(address)
        settings = self._gateway.exchanges.settings(self._connection.login, address.exchange)
        return settings is not None and not settings.internal

    def _lacks_queue(self, address: Publish) -> bool:
        problem = self._gateway.queries.route_problem(self._connection.login.tenant, address.topic)
        return problem is not None and problem.code == returns.NO_QUEUE

    def _hold(self, address: Publish, properties: bytes, packed: bytes) -> None:
        """Wait for room on the disks, or catch up with what other nodes may have declared."""
        channel, connection = self._channel, self._connection
        self.submit()
        self._count_held(len(properties) + len(packed))

        def publish(_: None) -> None:
            self._count_held(0)
            if self.transaction is not None and self._lacks_queue(address):
                self.transaction.add_unroutable(returns.keep(address, properties, packed))
            else:
                self._add(address, properties, packed)
                self.submit()

        def found(settings: ExchangeSettings) -> None:
            if settings.internal:
                message = f"Exchange {quoted(address.exchange)} is internal."
                remedy = "Publish to one that is bound to it."
                raise violation(Reply.ACCESS_REFUSED, message, remedy, "exchange-protected")
            publish(None)

        def look(_: None) -> None:
            if address.exchange:
                exchanges = self._gateway.exchanges
                exchanges.find(connection.login, address.exchange, channel.waiting(found))
            else:
                self._gateway.flush(connection.login, channel.waiting(publish))

        if (node := self._gateway.node_with_full_disk) is None:
            look(None)
        else:
            unblocked = channel.waiting(look)
            reason = f"The disk of node {quoted(node)} is full."
            connection.block(channel.number, reason, lambda: unblocked(None))

    def _count_held(self, size: int) -> None:
        self._connection.partial_bytes += size - self._held_bytes
        self._connection.announced_bytes += size - self._held_bytes
        self._held_bytes = size

    def _add(self, address: Publish, properties: bytes, packed: bytes) -> None:
        if (batch := self._batch) is None:
            batch = self._batch = _Batch(self._channel, self._next_tag)
        if address.mandatory and (kept := returns.keep(address, properties, packed)) is not None:
            batch.mandatory[len(batch.envelopes)] = kept
        batch.envelopes.append(packed)

    def submit(self) -> None:
        batch, self._batch, self._checked = self._batch, None, None
        if batch is None:
            return
        if self.transaction is not None:
            self.transaction.add(batch.envelopes, batch.mandatory)
            return

        def answer(outcomes: list[Outcome] | Problem) -> None:
            batch.answer(outcomes)
            self._unanswered -= batch.is_answered

        connection, count = self._connection, len(batch.envelopes)
        self._next_tag += count if self._next_tag else 0
        self._unanswered += 1
        connection.has_used_log = True
        connection.unanswered += count
        self._gateway.publishers.publish(connection.login, batch.envelopes, answer)

    def stop(self) -> None:
        self._count_held(0)


def _check_address(address: Publish) -> None:
    if address.immediate:
        raise violation(Reply.NOT_IMPLEMENTED, "immediate=true")
    if address.problem is not None:
        raise Refused(address.problem)
