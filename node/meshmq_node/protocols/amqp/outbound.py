"""A link on which the node sends: its credit, its drain, and the outcomes of its messages."""

from collections.abc import Callable

from meshmq.errors import Problem, Refused
from meshmq.wire import MessageDisposition
from meshmq_node.delivery.binding import Binding, Finished
from meshmq_node.delivery.unsettled import Run
from meshmq_node.protocols.amqp import message_mapping, sources
from meshmq_node.protocols.amqp.channel import Channel, Sender
from meshmq_node.protocols.amqp.conditions import unsupported
from meshmq_node.protocols.amqp.feeds import Feed, Message
from meshmq_node.protocols.amqp.link import Link
from meshmq_node.protocols.amqp.performatives import (
    SENDER,
    SERIAL,
    SETTLED,
    UNSETTLED,
    Accepted,
    Attach,
    Disposition,
    Flow,
    Modified,
    Outcome,
    Rejected,
    Released,
    Source,
    Target,
    ahead,
)

_OUTCOMES = tuple(f"amqp:{name}:list" for name in ("accepted", "rejected", "released", "modified"))
_CREDIT_MAX = 2**31 - 1
_MESSAGE_NS = 8000  # The cost of mapping one message to AMQP and framing it.
_NO_ACQUISITION = Problem(
    "unsupported-transactional-acquisition",
    "Transactional acquisition is not supported, so a flow cannot have a txn-id.",
    "Grant plain credit, and give each delivery its outcome in the transaction.",
)


class OutboundLink(Link):
    def __init__(self, channel: Channel, asked: Attach, forget: Callable[[Link], None]) -> None:
        super().__init__(channel, asked, forget)
        self.credit = 0
        self.is_settled = asked.snd_settle_mode == SETTLED  # Send messages pre-settled.
        self._feed = Feed(self)
        self._count = 0
        self._prefetch = 0  # The first credit that the client granted.
        self._is_draining = False
        self._drains = 0  # Numbers the requests to the feed, so that a stale answer is ignored.
        self._owes_flow = False
        self._message_bytes_max = asked.max_message_size
        self._mode = asked.snd_settle_mode, asked.rcv_settle_mode
        self._target = Target(asked.target.address if isinstance(asked.target, Target) else None)
        self.default_outcome: Outcome = Modified(delivery_failed=True)

    @property
    def binding(self) -> Binding | None:
        return self._feed.binding

    @property
    def has_room(self) -> bool:
        return self.credit > 0 and self.is_attached and self.channel.has_room

    @property
    def is_leaving(self) -> bool:
        return self.has_client_detached or self.channel.is_ending

    @property
    def is_flowing(self) -> bool:
        return self.credit > 0 and not self._is_draining

    def open(self, asked: Attach) -> None:
        if isinstance(asked.source, Source) and isinstance(asked.source.default_outcome, Released):
            self.default_outcome = Released()
        connection = self.connection
        if asked.source is None:
            connection.gateway.flush(connection.login, connection.awaiting(self._resume))
        elif isinstance(asked.source, Source):
            self._feed = sources.choose_feed(self, asked.source, asked.snd_settle_mode)
        else:
            raise unsupported("source", "The link's source is of an unknown kind.", "Use a source.")

    def _resume(self, _: Problem | None) -> None:
        try:
            if not self.is_stopped:
                self._feed = sources.resume_subscription(self)
        except Refused as error:  # This is a callback from the log, so no caller would catch it.
            self.fail(error.problem)

    def accept(self, source: Source) -> None:
        """Answer the client's attach, now that the feed that `source` describes has started."""
        if self.is_stopped:
            return
        self.is_settled |= self.binding is None and self._mode[0] != UNSETTLED
        source.default_outcome, source.outcomes = self.default_outcome, _OUTCOMES
        answer = Attach(self.name, self.handle, SENDER, *self._mode, source, self._target)
        answer.initial_delivery_count = 0
        self.attach(answer)
        self._update_feed()

    def flow(self, flow: Flow) -> None:
        if flow.properties and flow.properties.get("txn-id") is not None:
            self.fail(_NO_ACQUISITION)
            return
        if flow.link_credit is not None:
            unseen = max(ahead(self._count, flow.delivery_count or 0), 0)
            self.credit = min(max(flow.link_credit - unseen, 0), _CREDIT_MAX)
            self._prefetch = self._prefetch or flow.link_credit
            if (watch := self.channel.watch) is not None:
                watch.flowed(self, is_over_prefetch=flow.link_credit > self._prefetch)
        self._is_draining = flow.drain
        self._owes_flow |= flow.echo
        if self.is_attached:
            self._update_feed()

    def _update_feed(self) -> None:
        self._drains += 1
        drain = self._drains

        def drained() -> None:
            if drain == self._drains and self._is_draining and self.credit:
                self._count, self.credit = (self._count + self.credit) % SERIAL, 0
                self._owes_flow = True
                self._feed.set_credit(0, None)
                self._send_owed_flow()

        self._owes_flow |= self._is_draining and not self.credit
        self._feed.set_credit(self.credit, drained if self._is_draining and self.credit else None)
        self._send_owed_flow()

    def _send_owed_flow(self) -> None:
        """Send a flow that is owed, unless this link has messages waiting for the session's window.

        The flow's delivery count includes those messages, so it must not overtake them.
        """
        is_behind = self.channel.pending is not None and self.channel.pending.link is self
        if self._owes_flow and not is_behind and not self.is_stopped:
            self._owes_flow = False
            self.channel.send_flow(self.handle, self._count, self.credit, drain=self._is_draining)

    def tick(self) -> None:
        if self.is_attached and not self.is_stopped:
            self._feed.tick()

    def send(self, messages: list[Message], epoch: int = 0, sequence: int = 0) -> None:
        """Send messages. Call this only while `has_room`, and with no more than `credit`."""
        now_ms = self.connection.gateway.wall_ms
        encoded = [
            message_mapping.from_envelope(packed, stamp, history, now_ms)
            for packed, stamp, history in messages
        ]
        self.connection.gateway.count_delivery(len(encoded) * _MESSAGE_NS)
        limit = self._message_bytes_max
        too_large = [at for at, each in enumerate(encoded) if 0 < limit < len(each)]
        count = len(encoded)
        if too_large:
            # The link is about to end, so it gets no message for which it must give an outcome.
            count = too_large[0] if self.is_settled else 0
        if count:
            self._count, self.credit = (self._count + count) % SERIAL, self.credit - count
            self._owes_flow |= self._is_draining and not self.credit
            self.channel.dispatch(self, encoded[:count], epoch, sequence)
        if too_large:
            size = len(encoded[too_large[0]])
            unsent = sequence + count, sequence + len(encoded)
            self._feed.settle(epoch, MessageDisposition.RELEASE, unsent, None)
            text = f"A message of {size:,} bytes is over the link's max-message-size."
            self.fail(Problem("body-too-large", text, "Raise it. A queue keeps its message."))

    def sent(self, epoch: int, start: int, end: int) -> None:
        """Note that the messages from sequence `start` up to `end` have been written in full."""
        if self.is_settled and start < end:
            self._feed.settle(epoch, MessageDisposition.ACK, (start, end), None)
        self._send_owed_flow()

    def settle(self, run: Run[Sender], disposition: Disposition) -> None:
        outcome = (
            disposition.state if isinstance(disposition.state, Outcome) else self.default_outcome
        )
        if type(outcome) is Released and (watch := self.channel.watch) is not None:
            watch.released(self)

        def confirm(problem: Problem | None) -> None:
            if problem is not None and problem.code == "outcome-unknown":
                self.connection.fail(problem)
                return
            # If the queue refused the settlement, as after a change of epoch, the message now
            # belongs to another consumer. The answer is then `released`, whatever the client asked.
            state = Released() if problem else Rejected() if type(outcome) is Rejected else outcome
            self.channel.send_settled(run, state)

        done = None if disposition.settled else confirm
        self._feed.settle(run.epoch, disposition_of(outcome), run.sequences, done)

    def _release(self, done: Finished | None, *, is_closed: bool) -> None:
        if (pending := self.channel.pending) is not None and pending.link is self:
            unsent = pending.sequence, pending.sequence + len(pending.messages)
            self._feed.settle(pending.epoch, MessageDisposition.RELEASE, unsent, None)
            self.channel.drop_pending()
        self._feed.close(
            done,
            is_closed=is_closed,
            counts_as_failure=not isinstance(self.default_outcome, Released),
        )


def disposition_of(outcome: Outcome) -> MessageDisposition:
    match outcome:
        case Accepted():
            return MessageDisposition.ACK
        case Rejected() | Modified(undeliverable_here=True):
            return MessageDisposition.REJECT
        case Modified(delivery_failed=True):
            return MessageDisposition.NACK
    return MessageDisposition.RELEASE
