"""A client's consumer of a remote queue, for one session: its epoch, credit and deliveries."""

from collections import deque

from meshmq.envelope import StampedRun
from meshmq.wire import NAME_CHARACTERS_MAX, MessageDisposition
from meshmq_node.delivery.binding import AtHome, Binding
from meshmq_node.federation.remote_queues import frames
from meshmq_node.federation.remote_queues.channel import Channel
from meshmq_node.statemachine.queues.ranges import Ranges


class RemoteConsumer:
    def __init__(self, binding: Binding, at_home: AtHome, channel: Channel, window: int) -> None:
        self.binding = binding
        self.at_home = at_home
        self._channel = channel
        # Deliveries that wait for the client, each with the weight that it came with.
        self._waiting: deque[tuple[frames.Deliver, int]] = deque()
        self._waiting_count = 0
        self._has_more = False
        # These totals count from the Bind, so that no grant is confused by what is in flight.
        self._freed_bytes, self._limit_bytes = 0, window
        self._spent = self._limit = 0
        # The numbers of the last drain that was asked of the home, and of the last that it did.
        self._asked = self._drained = 0
        self._wants_drain = binding.link_credit is not None and bool(binding.link_credit.drained)
        channel.post(
            frames.Bind(
                binding.number,
                binding.tenant,
                at_home.queue,
                binding.credit,
                binding.client_id[:NAME_CHARACTERS_MAX],
                binding.selector,
                binding.ticket,
                binding.link_credit is not None,
                window,
                at_home.last_epoch,
            )
        )

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def may_be_sent(self) -> bool:
        binding = self.binding
        is_allowed = binding.link_credit is None or binding.link_credit.allowance > 0
        is_wanted = is_allowed and not binding.is_cancelled
        return is_wanted and bool(self._waiting) and binding.sink.has_room

    def start(self) -> None:
        if not (self.binding.is_started or self.binding.is_closed):
            self.binding.is_started = True
            self.binding.sink.started()

    def enter(self, epoch: int) -> None:
        """Begin an epoch or, with 0, stand by."""
        binding = self.binding
        before = binding.epoch
        self.clear()
        binding.epoch = epoch
        if epoch:
            self.at_home.last_epoch = epoch
        if epoch != before:
            binding.sink.epoch_changed(epoch)

    def clear(self) -> None:
        while self._waiting:
            self._freed_bytes += self._waiting.pop()[1]
        self._spent += self._waiting_count
        self._waiting_count, self._has_more, self.at_home.is_sending = 0, False, False
        self.binding.epoch, self.binding.unsettled = 0, Ranges()

    def receive(self, delivery: frames.Deliver) -> None:
        self._waiting.append((delivery, frames.weight_of(delivery.runs)))
        self._waiting_count += _count(delivery.runs)
        self._has_more, self.at_home.is_sending = delivery.has_more, True

    def send_some(self) -> int:
        """Give the client the next delivery, or what it has credit for. Returns the weight."""
        binding, (delivery, weight) = self.binding, self._waiting[0]
        runs, sequence, count = delivery.runs, delivery.sequence, _count(delivery.runs)
        if (link_credit := binding.link_credit) is not None:
            count = min(count, link_credit.allowance)
            link_credit.allowance -= count
            runs, delivery.runs = _split(runs, count)
            delivery.sequence += count
        if link_credit is None or not delivery.runs:
            self._waiting.popleft()
            self._freed_bytes += weight
        else:
            weight = frames.weight_of(runs)
        self._spent += count
        self._waiting_count -= count
        self.at_home.is_sending = self._has_more or bool(self._waiting)
        binding.unsettled.add(sequence, sequence + count)
        binding.sink.deliver(runs, binding.epoch, sequence, delivery.history)
        if binding.is_auto_ack and (sent := binding.take_unsettled([(sequence, sequence + count)])):
            ack = MessageDisposition.ACK
            self._channel.post(frames.Settle(binding.number, binding.epoch, ack, sent, 0))
        return weight

    def credit_changed(self) -> None:
        self._wants_drain |= bool(self.binding.link_credit and self.binding.link_credit.drained)

    def home_drained(self, request: int) -> None:
        self._drained = request

    def regulate(self, window: int) -> None:
        """Call after sending. Tells the home what room and credit the consumer has."""
        number, link_credit = self.binding.number, self.binding.link_credit
        if self.binding.is_cancelled:
            self._release(self._waiting_count)
        if self._freed_bytes + window - self._limit_bytes >= window // 4:
            self._limit_bytes = self._freed_bytes + window
            self._channel.post(frames.Room(number, self._limit_bytes))
        if link_credit is None:
            return
        is_settled = self._drained == self._asked
        # Only after a drain is it certain that no message is in flight, which could overtake those
        # that are released.
        if is_settled and self._limit == self._spent + link_credit.allowance:
            self._release(self._waiting_count - link_credit.allowance)
        limit = self._spent + link_credit.allowance
        if limit != self._limit or self._wants_drain:
            # The home answers only the newest Allow, so that one must ask again.
            asks = self._wants_drain or limit < self._limit or not is_settled
            self._asked += asks
            self._limit, self._wants_drain = limit, False
            self._channel.post(frames.Allow(number, limit, self._asked * asks))
        if self._drained == self._asked and not self._waiting:
            self._finish_drain()

    def stop_waiting(self) -> None:
        """Answer the client as for an empty queue, because the home is out of reach."""
        self.start()
        self._finish_drain()

    def _finish_drain(self) -> None:
        if (link_credit := self.binding.link_credit) and (drained := link_credit.drained):
            link_credit.drained = None
            drained()

    def _release(self, count: int) -> None:
        """Give back the newest messages, because the client has withdrawn the credit for them."""
        ranges = []
        while count > 0:
            delivery, weight = self._waiting[-1]
            held = _count(delivery.runs)
            kept = max(held - count, 0)
            ranges.append((delivery.sequence + kept, delivery.sequence + held))
            delivery.runs = _split(delivery.runs, kept)[0]
            if not kept:
                self._waiting.pop()
                self._freed_bytes += weight
            count -= held - kept
            self._spent += held - kept
            self._waiting_count -= held - kept
        if ranges:
            binding, release = self.binding, MessageDisposition.RELEASE
            self._channel.post(frames.Settle(binding.number, binding.epoch, release, ranges, 0))


def _count(runs: list[StampedRun]) -> int:
    return sum([len(envelopes) for _, envelopes in runs])


def _split(runs: list[StampedRun], count: int) -> tuple[list[StampedRun], list[StampedRun]]:
    """Return the first `count` messages, and the rest."""
    for at, (stamp, envelopes) in enumerate(runs):
        if count < len(envelopes):
            head = [(stamp, envelopes[:count])] if count else []
            return runs[:at] + head, [(stamp.skip(count), envelopes[count:]), *runs[at + 1 :]]
        count -= len(envelopes)
    return runs, []
