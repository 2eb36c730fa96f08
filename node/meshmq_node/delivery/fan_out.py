"""Offers direct messages to this node's subscribers: at once if possible, otherwise in slices."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Final

from meshmq.envelope import Stamp
from meshmq.envelope_bytes import by_topic, size_of, topic_of
from meshmq_node.base.fair_queue import FairQueue
from meshmq_node.base.memory import Pool
from meshmq_node.cluster.admission import ClientKey
from meshmq_node.delivery.subscribers import Subscribers, SubscriberSink, TenantSubscribers
from meshmq_node.statemachine.work import VISIT_NS

# The budget for immediate delivery between two steps, and also for each step.
SLICE_NS: Final = 10_000_000
OFFER_NS: Final = 3_000
MESSAGE_NS: Final = 100

_TURN_NS: Final = 2_000_000
_MEMBERS_TRIED_MAX: Final = 256  # The next message continues from the following member.
_DELIVERY_OVERHEAD_BYTES: Final = 400
_MESSAGE_OVERHEAD_BYTES: Final = 48


class _Delivery:
    """Messages that are being offered one run at a time.

    A run's messages have the same subscribers.
    """

    def __init__(self, stamp: Stamp, envelopes: list[bytes]) -> None:
        self.stamp = stamp
        self.envelopes = envelopes
        self.memory = 0
        self.end = 0  # The end of the current run.
        self.run = envelopes
        self.sinks: list[SubscriberSink] = []  # The subscribers that matched the run.
        self.offered = 0  # How many of them have been offered it.
        # The subscribers of the message after the run, if they were found in looking for its end.
        self.following: list[SubscriberSink] | None = None
        self.revision = 0  # The revision of the node's subscriptions by which both were matched.


class FanOut:
    def __init__(self, subscribers: Subscribers, memory: Pool) -> None:
        self.dropped = 0  # Messages dropped for one subscriber, because it was too far behind.
        self.shed = 0  # Messages dropped for all subscribers, because this node was too far behind.
        # A running total. A sink adds whatever its protocol costs beyond an ordinary offer.
        self.spent_ns = 0
        # Whether a tenant's output is already waiting to be written. More deliveries would only
        # pile up behind it.
        self.is_writing: Callable[[str], bool] = lambda tenant: False
        self.is_shared = False  # Whether the run that is being offered has several subscribers.
        self._subscribers = subscribers
        self._memory = memory
        self._limit_ns = SLICE_NS
        # Each tenant's deliveries stay in one order. Otherwise a subscriber's last message could be
        # older than the retained one.
        self._waiting: dict[str, deque[_Delivery]] = {}
        # How many waiting deliveries each publisher has.
        self._backlogs: Counter[ClientKey] = Counter()
        self._line: FairQueue[str] = FairQueue()

    def is_behind(self, source: ClientKey) -> bool:
        """Whether this publisher's messages are waiting. If so, stop reading from it."""
        return source in self._backlogs

    def deliver(self, tenant: str, stamp: Stamp, envelopes: list[bytes]) -> None:
        if tenant not in self._subscribers.tenants:
            return
        delivery = _Delivery(stamp, envelopes)
        if tenant not in self._waiting and self._advance(tenant, delivery, self._limit_ns):
            return
        if self._memory.room(tenant) <= 0 and not delivery.end:
            self.shed += len(envelopes)
            return
        overhead = len(envelopes) * _MESSAGE_OVERHEAD_BYTES + _DELIVERY_OVERHEAD_BYTES
        delivery.memory = size_of(envelopes) + overhead
        self._memory.add(tenant, delivery.memory)
        self._backlogs[tenant, stamp.client_id] += 1
        if tenant not in self._waiting:
            self._waiting[tenant] = deque()
            self._line.push(tenant, OFFER_NS)
        self._waiting[tenant].append(delivery)

    def deliver_shared(self, tenant: str, share: str, stamp: Stamp, envelopes: list[bytes]) -> None:
        """Offer messages to the next member of a shared subscription that has room."""
        held = self._subscribers.tenants.get(tenant)
        members = held.shares.get(share, deque()) if held else deque()
        for _ in range(min(len(members), _MEMBERS_TRIED_MAX)):
            members.rotate(-1)
            if members[-1].offer(stamp, envelopes):
                return
        self.dropped += len(envelopes)

    def step(self) -> bool:
        """Returns whether more waits."""
        limit_ns = self.spent_ns + SLICE_NS
        while len(self._line) and self.spent_ns < limit_ns:
            tenant, before_ns = self._line.pop(), self.spent_ns
            waiting = self._waiting[tenant]
            if self.is_writing(tenant):
                self.spent_ns += _TURN_NS
            while waiting and self._advance(tenant, waiting[0], before_ns + _TURN_NS):
                self._release(tenant, waiting.popleft())
            if waiting:
                self._line.push(tenant, self.spent_ns - before_ns)
            else:
                del self._waiting[tenant]
        self._limit_ns = self.spent_ns + SLICE_NS
        return len(self._line) > 0

    def _release(self, tenant: str, delivery: _Delivery) -> None:
        source = tenant, delivery.stamp.client_id
        self._memory.add(tenant, -delivery.memory)
        self._backlogs[source] -= 1
        if not self._backlogs[source]:
            del self._backlogs[source]

    def _advance(self, tenant: str, delivery: _Delivery, limit_ns: int) -> bool:
        """Offer messages until `limit_ns` is spent. Returns whether the delivery is finished."""
        held = self._subscribers.tenants.get(tenant)
        if held is None:
            return True
        is_stale = delivery.revision != self._subscribers.revision
        if is_stale and delivery.offered < len(delivery.sinks) and self.spent_ns < limit_ns:
            _drop_unsubscribed(held, delivery)
            delivery.following, delivery.revision = None, self._subscribers.revision
        while delivery.offered < len(delivery.sinks) or delivery.end < len(delivery.envelopes):
            if self.spent_ns >= limit_ns:
                return False
            if delivery.offered == len(delivery.sinks):
                self._start_run(held, delivery, limit_ns)
            run, sinks, stamp = delivery.run, delivery.sinks, delivery.stamp
            if sinks and stamp.index:  # A message that is in no log has no id to count.
                stamp = stamp.skip(delivery.end - len(run))
            self.is_shared = len(sinks) > 1
            while delivery.offered < len(sinks) and self.spent_ns < limit_ns:
                self.spent_ns += OFFER_NS + len(run) * MESSAGE_NS
                delivery.offered += 1
                if not sinks[delivery.offered - 1].offer(stamp, run):
                    self.dropped += len(run)
        return True

    def _start_run(self, held: TenantSubscribers, delivery: _Delivery, limit_ns: int) -> None:
        envelopes, start, automaton = delivery.envelopes, delivery.end, held.automaton
        first, visits = envelopes[start], automaton.visits
        sinks = delivery.following
        if sinks is None or delivery.revision != self._subscribers.revision:
            sinks = held.match(topic_of(first).decode())
        opening, end, delivery.following = first[: 3 + first[0]], start + 1, None
        while end < len(envelopes):
            if not (envelope := envelopes[end]).startswith(opening):
                if self.spent_ns + (automaton.visits - visits) * VISIT_NS > limit_ns:
                    break
                others = held.match(topic_of(envelope).decode())
                if others is not sinks and others != sinks:
                    delivery.following = others
                    break
                opening = envelope[: 3 + envelope[0]]
            end += 1
        self.spent_ns += (automaton.visits - visits) * VISIT_NS + MESSAGE_NS
        delivery.run, delivery.end = envelopes[start:end], end
        delivery.sinks, delivery.offered, delivery.revision = sinks, 0, self._subscribers.revision


def _drop_unsubscribed(held: TenantSubscribers, delivery: _Delivery) -> None:
    """Keep only the subscribers that are still to be offered the run, and still want all of it."""
    left = delivery.sinks[delivery.offered :]
    for sinks, _, _ in by_topic(delivery.run, held.match):
        present = set(sinks)
        left = [each for each in left if each in present]
    delivery.sinks, delivery.offered = left, 0
