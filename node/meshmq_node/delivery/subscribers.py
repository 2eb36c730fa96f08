"""The direct subscribers that are connected to this node."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Protocol

from meshmq.automaton import Match, TopicAutomaton
from meshmq.envelope import Stamp
from meshmq.topics import (
    ADDRESSED_PREFIXES,
    INBOX_PREFIX,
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
    """Subscriptions for one sink.

    Several subscribers may share a sink, which gets a message once however many of them match it.
    """

    tenant: str
    subscriptions: tuple[str, ...]
    sink: SubscriberSink

    @property
    def is_inbox(self) -> bool:
        """Whether these are all reply addresses, which name their node and are not announced."""
        return all(each.startswith(INBOX_PREFIX) for each in self.subscriptions)


_NOBODY: Final[list[SubscriberSink]] = []


class TenantSubscribers:
    def __init__(self) -> None:
        self.tree: SubscriptionTree[SubscriberSink] = SubscriptionTree()
        # Each shared subscription's members, in turn order.
        self.shares: dict[str, deque[SubscriberSink]] = {}
        self.counts: dict[str, int] = {}
        self.totals = [0, 0]  # The counts of ordinary subscriptions and of reply addresses.
        self.automaton = TopicAutomaton(self.tree, self._sinks, len)

    def match(self, topic: str) -> list[SubscriberSink]:
        """Topics that match the same patterns share one list, which must not be changed."""
        return _NOBODY if topic.startswith(ADDRESSED_PREFIXES) else self.automaton.look_up(topic)

    def _sinks(self, match: Match) -> list[SubscriberSink]:
        return self.tree.targets(match.patterns)


class Subscribers:
    def __init__(self, link_state: LinkStateDatabase) -> None:
        self.count = 0  # The number of subscriptions.
        self.levels = 0
        self.revision = 0  # Rises with every change.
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
        """`subscriber` must have the same sink and subscriptions as when it was added."""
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
        tenant.automaton.clear()  # This lets go of a sink that has left.
        tenant.totals[subscriber.is_inbox] += by * len(subscriber.subscriptions)
        self.revision += 1
        self.count += by * len(subscriber.subscriptions)
        self.levels += by * level_count(subscriber.subscriptions)

    def _announce(self, tenant: str, subscription: str, wanted: bool) -> None:
        if not subscription.startswith(INBOX_PREFIX):
            self._link_state.set_interest((tenant, subscription), wanted)
