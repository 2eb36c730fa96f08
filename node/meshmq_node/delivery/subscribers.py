"""The direct subscribers that are connected to this node."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from meshmq.cache import MATCHES_MAX, TOPICS_MAX, TopicCache
from meshmq.envelope import Stamp
from meshmq.topics import (
    INBOX_PREFIX,
    QUEUE_PREFIX,
    SubscriptionTree,
    level_count,
    pattern_of,
    share_of,
)
from meshmq_mesh.link_state import LinkStateDatabase

SUBSCRIPTIONS_MAX = 250_000


class SubscriberSink(Protocol):
    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        """Send direct messages. Returns False if the client is too far behind to take them.

        Other sinks are given the same list, which must therefore not be changed.
        """


@dataclass(frozen=True, slots=True, eq=False)
class Subscriber:
    """Several may have one sink, which gets a message once however many of them match it."""

    tenant: str
    subscriptions: tuple[str, ...]
    sink: SubscriberSink

    @property
    def is_inbox(self) -> bool:
        """A reply address says where it is, so nobody needs to be told of it."""
        return all(each.startswith(INBOX_PREFIX) for each in self.subscriptions)


class TenantSubscribers:
    def __init__(self) -> None:
        self.tree: SubscriptionTree[SubscriberSink] = SubscriptionTree()
        self.shares: dict[str, deque[SubscriberSink]] = {}  # Each one's members, in order of turn.
        self.counts: dict[str, int] = {}
        self.totals = [0, 0]  # Of ordinary subscriptions, and of those to reply addresses.
        self.matches = TopicCache(self._match, len)
        self.listed = 0  # Sinks that it has ever put in a list. With the tree's visits, its work.
        self._by_patterns: dict[tuple[str, ...], list[SubscriberSink]] = {}
        self._size = 0

    def forget_matches(self) -> None:
        self.matches.clear()
        self._by_patterns.clear()
        self._size = 0

    def _match(self, topic: str) -> list[SubscriberSink]:
        """Topics that match alike share a list, so a new one costs little however many want it."""
        patterns = () if topic.startswith(QUEUE_PREFIX) else self.tree.patterns(topic)
        if (sinks := self._by_patterns.get(patterns)) is None:
            if self._size >= MATCHES_MAX or len(self._by_patterns) >= TOPICS_MAX:
                self.forget_matches()
            sinks = self._by_patterns[patterns] = self.tree.targets(patterns)
            self._size += len(sinks) + len(patterns)
            self.listed += len(sinks)
        return sinks


class Subscribers:
    def __init__(self, link_state: LinkStateDatabase) -> None:
        self.count = 0  # Of subscriptions.
        self.levels = 0
        self.tenants: dict[str, TenantSubscribers] = {}
        self._link_state = link_state

    def counts_of(self, tenant: str) -> Sequence[int]:
        return self.tenants[tenant].totals if tenant in self.tenants else [0, 0]

    def add(self, subscriber: Subscriber) -> None:
        if subscriber.tenant not in self.tenants:
            self.tenants[subscriber.tenant] = TenantSubscribers()
        tenant = self.tenants[subscriber.tenant]
        for subscription in subscriber.subscriptions:
            if share := share_of(subscription):
                tenant.shares.setdefault(share, deque()).append(subscriber.sink)
            else:
                tenant.tree.add(pattern_of(subscription), subscriber.sink)
            tenant.counts[subscription] = tenant.counts.get(subscription, 0) + 1
            if tenant.counts[subscription] == 1:
                self._announce(subscriber.tenant, subscription, True)
        self._count(tenant, subscriber, 1)

    def remove(self, subscriber: Subscriber) -> None:
        """Give the same sink and subscriptions as were added."""
        tenant = self.tenants[subscriber.tenant]
        for subscription in subscriber.subscriptions:
            if share := share_of(subscription):
                tenant.shares[share].remove(subscriber.sink)
                if not tenant.shares[share]:
                    del tenant.shares[share]
            else:
                tenant.tree.remove(pattern_of(subscription), subscriber.sink)
            tenant.counts[subscription] -= 1
            if not tenant.counts[subscription]:
                del tenant.counts[subscription]
                self._announce(subscriber.tenant, subscription, False)
        self._count(tenant, subscriber, -1)
        if not tenant.counts:
            del self.tenants[subscriber.tenant]

    def _count(self, tenant: TenantSubscribers, subscriber: Subscriber, by: int) -> None:
        tenant.forget_matches()
        tenant.totals[subscriber.is_inbox] += by * len(subscriber.subscriptions)
        self.count += by * len(subscriber.subscriptions)
        self.levels += by * level_count(subscriber.subscriptions)

    def _announce(self, tenant: str, subscription: str, wanted: bool) -> None:
        if not subscription.startswith(INBOX_PREFIX):
            self._link_state.set_interest((tenant, subscription), wanted)
