"""The direct subscribers that are connected to this node."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from mesh.router import Router
from meshmq.cache import TopicCache
from meshmq.envelope import Stamp, topic_of
from meshmq.topics import QUEUE_PREFIX, SubscriptionTree, pattern_of

SUBSCRIPTIONS_MAX = 250_000


class SubscriberSink(Protocol):
    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        """Send direct messages. Returns False if the client is too far behind to take them."""


@dataclass(frozen=True, slots=True, eq=False)
class Subscriber:
    tenant: str
    subscriptions: tuple[str, ...]
    sink: SubscriberSink


class _TenantSubscribers:
    def __init__(self) -> None:
        self.tree: SubscriptionTree[Subscriber] = SubscriptionTree()
        self.counts: Counter[str] = Counter()
        self.matches = TopicCache(self._match)

    def _match(self, topic: str) -> list[Subscriber]:
        return [] if topic.startswith(QUEUE_PREFIX) else self.tree.match(topic)


class Subscribers:
    def __init__(self, router: Router) -> None:
        self.count = 0  # Of subscriptions.
        self.dropped = 0
        self._router = router
        self._tenants: dict[str, _TenantSubscribers] = {}

    def add(self, subscriber: Subscriber) -> None:
        if subscriber.tenant not in self._tenants:
            self._tenants[subscriber.tenant] = _TenantSubscribers()
        tenant = self._tenants[subscriber.tenant]
        for subscription in subscriber.subscriptions:
            tenant.tree.add(pattern_of(subscription), subscriber)
            tenant.counts[subscription] += 1
            if tenant.counts[subscription] == 1:
                self._router.want((subscriber.tenant, subscription), True)
        tenant.matches.clear()
        self.count += len(subscriber.subscriptions)

    def remove(self, subscriber: Subscriber) -> None:
        tenant = self._tenants[subscriber.tenant]
        for subscription in subscriber.subscriptions:
            tenant.tree.remove(pattern_of(subscription), subscriber)
            tenant.counts[subscription] -= 1
            if not tenant.counts[subscription]:
                del tenant.counts[subscription]
                self._router.want((subscriber.tenant, subscription), False)
        tenant.matches.clear()
        self.count -= len(subscriber.subscriptions)
        if not tenant.counts:
            del self._tenants[subscriber.tenant]

    def deliver(self, tenant: str, stamp: Stamp, envelopes: list[bytes]) -> None:
        if tenant not in self._tenants:
            return
        matches, start = self._tenants[tenant].matches, 0
        for subscribers, run in groupby(envelopes, lambda each: matches[topic_of(each)]):
            matched = list(run)
            for subscriber in subscribers:
                if not subscriber.sink.offer(stamp.skip(start), matched):
                    self.dropped += len(matched)
            start += len(matched)
