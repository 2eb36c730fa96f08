"""A transaction, which the client gathers by itself and sends to the site when it is committed."""

import asyncio
from functools import partial
from typing import Self, Unpack

from meshmq import envelope, futures, transaction_limits, wire
from meshmq.client.commit import Commit, Receipt
from meshmq.client.consumer import Consumer
from meshmq.client.encoding import Body, PublishOptions, compose
from meshmq.client.message import Message
from meshmq.client.session import Session
from meshmq.client.topic_template import TopicTemplate, encode_topic
from meshmq.errors import InvalidInput, Problem, error_for, invalid, stale_epoch
from meshmq.spans import joined
from meshmq.wire import MessageDisposition

_ENDED = Problem(
    "invalid-transaction",
    "The transaction has been committed or rolled back already.",
    "Start another with client.transaction().",
)
_NODE_TOO_OLD = Problem(
    "upgrade-unfinished",
    "The node runs a release that has no transactions.",
    "Start every node of the site on the new release.",
)


class Transaction:
    """Messages to publish and to acknowledge, of which all take effect or none does.

    Get one from `Client.transaction`. Leaving its `async with` block commits it, and an exception
    rolls it back.
    """

    def __init__(self, session: Session) -> None:
        self.receipts: list[Receipt] = []
        """Once the transaction is committed, a receipt for each message that it published."""
        self._session = session
        self._envelopes: list[bytes] = []
        self._mandatory: list[bool] = []
        self._bytes = 0
        self._operations = 0
        # The messages to acknowledge, by their consumer and epoch.
        self._acks: dict[tuple[Consumer, int], set[Message]] = {}
        self._why_ended: Problem | None = None
        self._timer = session.loop.call_later(transaction_limits.OPEN_S_MAX, self._expire)

    async def __aenter__(self) -> Self:
        self._check_open()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None:
            await self.rollback()
        elif self._why_ended is not _ENDED:
            await self.commit()

    def publish(
        self,
        topic: str | TopicTemplate,
        body: Body = b"",
        *,
        mandatory: bool = False,
        **options: Unpack[PublishOptions],
    ) -> None:
        """Add a persistent message. The arguments are those of `Client.publish`.

        Raises InvalidInput, and then leaves the transaction as it was.
        """
        header = b""
        if options or not isinstance(body, bytes):
            header, body = compose(body, options)
        self._session.outgoing.check_body(body)
        packed = envelope.pack(encode_topic(topic, header, body), header, body)
        self._check_open()
        if problem := transaction_limits.excess(self._operations + 1, self._bytes + len(packed)):
            raise InvalidInput(problem)
        self._operations += 1
        self._bytes += len(packed)
        self._envelopes.append(packed)
        self._mandatory.append(bool(mandatory))

    def ack(self, message: Message) -> None:
        """Add the acknowledgement of a message that this client received from a queue.

        Call it before you work on the message, so that a rollback gives the message back.
        Raises InvalidInput for any other message, and then leaves the transaction as it was.
        """
        consumer = message._stream if isinstance(message, Message) else None
        if not isinstance(consumer, Consumer) or consumer._session is not self._session:
            text = "A transaction acknowledges only what its own client received from a queue."
            raise invalid("transaction", text, "Get the message from client.consume().")
        if self._why_ended is _ENDED:
            raise error_for(_ENDED)
        messages = self._acks.setdefault((consumer, message._delivery.epoch), set())
        self._operations += message not in messages
        messages.add(message)
        # This message goes back with the others, or later ones would overtake it.
        if problem := self._why_ended or transaction_limits.excess(self._operations, self._bytes):
            self._roll_back(problem, MessageDisposition.NACK)
            raise error_for(problem)

    async def commit(self) -> list[Receipt]:
        """Wait until most of the site's nodes have it all on disk, and return the receipts.

        Raises Refused if nothing was done, and the messages to acknowledge then come again. Raises
        OutcomeUnknown after the time-out: then all was done, or nothing. So too if it is cancelled.
        """
        session = self._session
        try:
            while session.producer.is_full:
                await session.progressed()
        except asyncio.CancelledError:
            if self._why_ended is None:
                self._roll_back(_ENDED, MessageDisposition.RELEASE)
            raise
        session.check_open()
        self._check_open()
        self._end(_ENDED)
        if not self._operations:
            return []
        if problem := self._refusal():
            self._roll_back(_ENDED, MessageDisposition.RELEASE)
            raise error_for(transaction_limits.refused(problem))
        answer: asyncio.Future[list[Receipt]] = session.loop.create_future()
        self._mark(MessageDisposition.ACK)
        done = partial(self._answered, answer)
        session.outgoing.commit(Commit(self._envelopes, self._mandatory, self._ack_frames(), done))
        self._envelopes = []
        return await answer

    async def rollback(self) -> None:
        """Publish nothing, and return the messages to their queues, as a failed attempt.

        Does nothing if the transaction has ended.
        """
        if self._why_ended is None:
            self._roll_back(_ENDED, MessageDisposition.NACK)

    def _check_open(self) -> None:
        if self._why_ended is not None:
            raise error_for(self._why_ended)

    def _end(self, why: Problem) -> None:
        self._why_ended = why
        self._timer.cancel()

    def _expire(self) -> None:
        self._roll_back(transaction_limits.EXPIRED, MessageDisposition.NACK)

    def _roll_back(self, why: Problem, how: MessageDisposition) -> None:
        self._end(why)
        self._envelopes = []
        self._give_back(how)
        if self._node_has_transactions():
            self._session.outgoing.send(wire.Rollback())  # The node counts it.

    def _refusal(self) -> Problem | None:
        """Return what the client itself can tell of why the commit would be refused."""
        if not self._node_has_transactions():
            return _NODE_TOO_OLD
        for (consumer, _), messages in self._acks.items():
            if any(each._settled is not None for each in messages):
                return transaction_limits.already_settled(consumer.queue)
        return self._stale_epoch()

    def _stale_epoch(self) -> Problem | None:
        for consumer, epoch in self._acks:
            if consumer.epoch != epoch:
                return stale_epoch(consumer.queue, epoch)
        return None

    def _node_has_transactions(self) -> bool:
        return self._session.welcome is not None and self._session.welcome.has_transactions

    def _ack_frames(self) -> list[wire.StageAcks]:
        frames = []
        for (consumer, epoch), messages in self._acks.items():
            spans = joined(sorted([each._sequence for each in messages]))
            for at in range(0, len(spans), wire.RANGES_PER_FRAME_MAX):
                some = spans[at : at + wire.RANGES_PER_FRAME_MAX]
                frames.append(wire.StageAcks(consumer._number, epoch, some))
        return frames

    def _mark(self, settled: MessageDisposition | None) -> None:
        for messages in self._acks.values():
            for each in messages:
                each._settled = settled

    def _answered(
        self, answer: "asyncio.Future[list[Receipt]]", result: list[Receipt] | Problem
    ) -> None:
        """This runs even if the task that committed has been cancelled."""
        if not isinstance(result, Problem):
            for (consumer, epoch), messages in self._acks.items():
                consumer._forget(epoch, [each._sequence for each in messages])
            self.receipts, self._acks = result, {}
            futures.resolve(answer, result)
            return
        # A node that is sent the commit again does not know the earlier connection's queues.
        if result.code == "stale-consumer-epoch" and (stale := self._stale_epoch()):
            result = transaction_limits.refused(stale)
        # If the outcome is unknown and the commit did apply, giving back changes nothing.
        self._mark(None)
        has_failed = transaction_limits.would_recur(result)
        self._give_back(MessageDisposition.NACK if has_failed else MessageDisposition.RELEASE)
        futures.fail(answer, error_for(result))

    def _give_back(self, how: MessageDisposition) -> None:
        acks, self._acks = self._acks, {}
        for messages in acks.values():
            for each in sorted(messages, key=lambda each: each._sequence):
                each._send(how, False)
        for consumer, epoch in acks if self._node_has_transactions() else ():
            consumer._rewind(epoch)
