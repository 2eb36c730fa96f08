"""Numbers what a channel delivers, and turns the client's acknowledgements into settlements.

A tag stands for a message in one epoch of one consumer. If the broker takes the message back, the
client cannot be told, so the tag stays good, and settling it does nothing.
"""

from collections import deque
from typing import Final

from meshmq.envelope import Stamp
from meshmq.wire import MessageDisposition
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.unsettled import Run, Unsettled
from meshmq_node.protocols.amqp091 import content, message_mapping
from meshmq_node.protocols.amqp091.channel import Channel
from meshmq_node.protocols.amqp091.content import Outgoing, Settlement
from meshmq_node.protocols.amqp091.errors import Reply, violation
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.queues.ranges import Range

_MESSAGE_NS: Final = 4000  # The cost of mapping one message and framing it.


class Recipient:
    """What the deliveries need to know of a consumer, or of a channel's gets from one queue."""

    binding: Binding

    def __init__(self, tag: str, *, needs_acks: bool, is_limited: bool) -> None:
        self.tag = tag.encode()
        self.needs_acks = needs_acks
        self.is_limited = is_limited  # Whether its messages count towards the channel's prefetch.
        self.unacked = 0

    def counts_deliveries(self) -> bool:
        """Whether a message that comes again says how often it has come."""
        return False

    def has_lost_queue(self) -> bool:
        return False

    def requeue_disposition(self) -> MessageDisposition:
        return MessageDisposition.RELEASE

    def emptied(self) -> None:
        """The client has settled the last of its messages."""


class Message:
    def __init__(
        self, packed: bytes, stamp: Stamp, history: DeliveryHistory, epoch: int, sequence: int
    ) -> None:
        self.packed = packed
        self.stamp = stamp
        self.history = history
        self.epoch = epoch
        self.sequence = sequence

    def mapped(self, recipient: Recipient, now_ms: int, is_open: bool) -> Outgoing:
        is_counted = self.history.redelivered and recipient.counts_deliveries()
        return message_mapping.from_envelope(
            self.packed, self.stamp, self.history, now_ms, is_counted, is_open
        )


class Deliveries:
    def __init__(self, channel: Channel) -> None:
        # The settlements that wait for a commit, or None unless the channel uses transactions.
        self.deferred: list[tuple[Run[Recipient], MessageDisposition]] | None = None
        self.prefetch = 0  # The limit for all the channel's consumers together, or 0 for none.
        self._channel = channel
        self._connection = channel.connection
        self._next_tag = 1
        self._unacked: Unsettled[Recipient] = Unsettled()
        self._unacked_count = self._limited_count = 0
        self._acked: list[Run[Recipient]] = []  # Gathered, so that a read makes few commands.
        # Queues know only each consumer's limit, so they may hand over more than `prefetch`.
        self._withheld: deque[tuple[Recipient, Message]] = deque()

    @property
    def is_full(self) -> bool:
        return 0 < self.prefetch <= self._limited_count

    def set_prefetch(self, count: int) -> None:
        self.prefetch = count
        self._send_withheld()

    def send(self, recipient: Recipient, messages: list[Message]) -> None:
        """Deliver messages whose sequences follow one another."""
        if self.prefetch and recipient.is_limited:
            room = max(self.prefetch - self._limited_count, 0)
            for message in messages[room:]:
                self._withheld.append((recipient, message))
                self._connection.socket.hold_output(len(message.packed))
            if not (messages := messages[:room]):
                return
        channel, most = self._channel, self._connection.frame_bytes_max
        tag, encoded = self._take_tags(recipient, messages[0], len(messages)), []
        now_ms, is_open = channel.gateway.wall_ms, channel.gateway.authenticator.is_open
        for each in messages:
            outgoing = each.mapped(recipient, now_ms, is_open)
            is_again = each.history.redelivered
            encoded.append(
                content.deliver(channel.number, recipient.tag, tag, is_again, outgoing, most)
            )
            tag += 1
        channel.write(b"".join(encoded))
        channel.gateway.count_delivery(len(messages) * _MESSAGE_NS)

    def send_got(self, recipient: Recipient, message: Message, remaining: int) -> None:
        channel, gateway = self._channel, self._channel.gateway
        tag, is_again = self._take_tags(recipient, message, 1), message.history.redelivered
        outgoing = message.mapped(recipient, gateway.wall_ms, gateway.authenticator.is_open)
        most = self._connection.frame_bytes_max
        channel.write(content.get_ok(channel.number, tag, is_again, outgoing, remaining, most))

    def _take_tags(self, recipient: Recipient, first: Message, count: int) -> int:
        tag = self._next_tag
        self._next_tag += count
        if recipient.needs_acks:
            self._unacked.add(tag, recipient, first.epoch, first.sequence, count)
            self._count(recipient, count)
        return tag

    def _count(self, recipient: Recipient, change: int) -> None:
        recipient.unacked += change
        self._unacked_count += change
        self._limited_count += change if recipient.is_limited else 0
        self._connection.unacked += change

    def _send_withheld(self) -> None:
        while self._withheld and not self.is_full:
            recipient, message = self._withheld.popleft()
            self._connection.socket.hold_output(-len(message.packed))
            self.send(recipient, [message])

    def release_withheld(self, recipient: Recipient) -> None:
        """Give the queue back what this consumer was handed, and the client has not seen."""
        if not self._withheld:
            return
        own = [message for each, message in self._withheld if each is recipient]
        self._withheld = deque([each for each in self._withheld if each[0] is not recipient])
        self._connection.socket.hold_output(-sum([len(each.packed) for each in own]))
        runs = [Run(0, 1, recipient, each.epoch, each.sequence) for each in own]
        self._pass_on(runs, MessageDisposition.RELEASE)

    def settle(self, settlement: Settlement) -> None:
        """Call `submit` before any other method takes effect, and at the end of a read."""
        runs = self._take(settlement.tag, settlement.multiple)
        disposition = MessageDisposition.ACK if settlement.is_ack else MessageDisposition.REJECT
        if settlement.requeue:
            disposition = MessageDisposition.NACK
        if self.deferred is not None:
            self.deferred += [(run, _refined(run.owner, disposition)) for run in runs]
        elif settlement.is_ack:
            self._acked += runs
        else:
            self._finish(runs, disposition)

    def _take(self, tag: int, is_multiple: bool) -> list[Run[Recipient]]:
        if is_multiple and not tag:
            return self._unacked.take(0, self._next_tag)
        if not (runs := self._unacked.take(tag, tag + 1)):
            remedy = "Settle each delivery once, on the channel that it came on."
            raise violation(Reply.PRECONDITION_FAILED, f"unknown delivery tag {tag}.", remedy)
        return self._unacked.take(0, tag) + runs if is_multiple else runs

    def submit(self) -> None:
        if runs := self._acked:
            self._acked = []
            self._finish(runs, MessageDisposition.ACK)

    def requeue_all(self) -> None:
        self._finish(self._unacked.take(0, self._next_tag), MessageDisposition.NACK)

    def undo_deferred(self) -> None:
        if self.deferred:
            self._unacked.put_back([run for run, _ in self.deferred])
            self.deferred = []

    def finish_deferred(self) -> None:
        if self.deferred:
            runs, self.deferred = [run for run, _ in self.deferred], []
            self._forget(runs)

    def _finish(self, runs: list[Run[Recipient]], disposition: MessageDisposition) -> None:
        self._pass_on(runs, disposition)
        self._forget(runs)

    def _pass_on(self, runs: list[Run[Recipient]], disposition: MessageDisposition) -> None:
        by_recipient: dict[Recipient, list[Range]] = {}
        for run in runs:
            if run.epoch == run.owner.binding.epoch:
                spans = by_recipient.setdefault(run.owner, [])
                start, end = run.sequences
                spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
        for recipient, spans in by_recipient.items():
            binding = recipient.binding
            refined = _refined(recipient, disposition)
            self._channel.gateway.queues.settle(binding, binding.epoch, refined, spans)

    def _forget(self, runs: list[Run[Recipient]]) -> None:
        for run in runs:
            self._count(run.owner, run.start - run.end)
            if not run.owner.unacked:
                run.owner.emptied()
        self._send_withheld()
        self._channel.gateway.wake()  # Consumers that had no room may have some now.

    def stop(self) -> None:
        """Call this once the consumers have ended, which gives their messages back."""
        self._connection.unacked -= self._unacked_count
        self._unacked, self._unacked_count, self._limited_count = Unsettled(), 0, 0


def _refined(recipient: Recipient, disposition: MessageDisposition) -> MessageDisposition:
    is_requeue = disposition is MessageDisposition.NACK
    return recipient.requeue_disposition() if is_requeue else disposition
