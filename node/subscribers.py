"""The direct subscribers that are connected to this node."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Protocol

from mesh.atlas import Atlas
from meshmq.cache import TopicCache
from meshmq.envelope import Stamp
from meshmq.layout import by_topic
from meshmq.topics import (
    INBOX_PREFIX,
    QUEUE_PREFIX,
    SubscriptionTree,
    level_count,
    pattern_of,
    share_of,
)

SUBSCRIPTIONS_MAX = 250_000


class SubscriberSink(Protocol):
    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        """Send direct messages. Returns False if the client is too far behind to take them."""


@dataclass(frozen=True, slots=True, eq=False)
class Subscriber:
    tenant: str
    subscriptions: tuple[str, ...]
    sink: SubscriberSink

    @property
    def is_inbox(self) -> bool:
        """A reply address says where it is, so nobody needs to be told of it."""
        return all(each.startswith(INBOX_PREFIX) for each in self.subscriptions)


class _TenantSubscribers:
    def __init__(self) -> None:
        self.tree: SubscriptionTree[Subscriber] = SubscriptionTree()
        self.shares: dict[str, deque[Subscriber]] = {}  # Each one's members, in order of turn.
        self.counts: Counter[str] = Counter()
        self.totals = [0, 0]  # Of ordinary subscriptions, and of those to reply addresses.
        self.matches = TopicCache(self._match, len)

    def _match(self, topic: str) -> list[Subscriber]:
        return [] if topic.startswith(QUEUE_PREFIX) else self.tree.match(topic)


class Subscribers:
    def __init__(self, atlas: Atlas) -> None:
        self.count = 0  # Of subscriptions.
        self.levels = 0
        self.dropped = 0
        self._atlas = atlas
        self._tenants: dict[str, _TenantSubscribers] = {}

    def counts_of(self, tenant: str) -> list[int]:
        return self._tenants[tenant].totals if tenant in self._tenants else [0, 0]

    def add(self, subscriber: Subscriber) -> None:
        if subscriber.tenant not in self._tenants:
            self._tenants[subscriber.tenant] = _TenantSubscribers()
        tenant = self._tenants[subscriber.tenant]
        for subscription in subscriber.subscriptions:
            if share := share_of(subscription):
                tenant.shares.setdefault(share, deque()).append(subscriber)
            else:
                tenant.tree.add(pattern_of(subscription), subscriber)
            tenant.counts[subscription] += 1
            if tenant.counts[subscription] == 1:
                self._announce(subscriber.tenant, subscription, True)
        tenant.matches.clear()
        tenant.totals[subscriber.is_inbox] += len(subscriber.subscriptions)
        self.count += len(subscriber.subscriptions)
        self.levels += level_count(subscriber.subscriptions)

    def remove(self, subscriber: Subscriber) -> None:
        tenant = self._tenants[subscriber.tenant]
        for subscription in subscriber.subscriptions:
            if share := share_of(subscription):
                tenant.shares[share].remove(subscriber)
                if not tenant.shares[share]:
                    del tenant.shares[share]
            else:
                tenant.tree.remove(pattern_of(subscription), subscriber)
            tenant.counts[subscription] -= 1
            if not tenant.counts[subscription]:
                del tenant.counts[subscription]
                self._announce(subscriber.tenant, subscription, False)
        tenant.matches.clear()
        tenant.totals[subscriber.is_inbox] -= len(subscriber.subscriptions)
        self.count -= len(subscriber.subscriptions)
        self.levels -= level_count(subscriber.subscriptions)
        if not tenant.counts:
            del self._tenants[subscriber.tenant]

    def _announce(self, tenant: str, subscription: str, wanted: bool) -> None:
        if not subscription.startswith(INBOX_PREFIX):
            self._atlas.want((tenant, subscription), wanted)

    def deliver_shared(self, tenant: str, share: str, stamp: Stamp, envelopes: list[bytes]) -> None:
        """To the next member that has room."""
        shares = self._tenants[tenant].shares if tenant in self._tenants else {}
        members = shares.get(share, deque())
        for _ in range(len(members)):
            members.rotate(-1)
            if members[-1].sink.offer(stamp, envelopes):
                return
        self.dropped += len(envelopes)

    def deliver(self, tenant: str, stamp: Stamp, envelopes: list[bytes]) -> None:
        if tenant not in self._tenants:
            return
        matches = self._tenants[tenant].matches
        for subscribers, start, end in by_topic(envelopes, matches.__getitem__):
            for subscriber in subscribers:
                if not subscriber.sink.offer(stamp.skip(start), envelopes[start:end]):
                    self.dropped += end - start
