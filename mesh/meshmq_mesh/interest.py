"""The direct subscriptions of every node. Each node versions its own set."""

from collections import deque
from dataclasses import dataclass, field

from meshmq.topics import SubscriptionTree, pattern_of, share_of
from meshmq_mesh.codec import Appended, appended_to, with_appended
from meshmq_mesh.frames import Interest, Subscription, Version

_RECENT_CHANGES_MAX = 64
_RECENT_ITEMS_MAX = 5000

# A node's id, or the id and the subscription if that differs from its pattern, which is rare.
_Target = str | tuple[str, str]


@dataclass(slots=True)
class InterestSet:
    version: Version
    by_tenant: dict[str, dict[str, None]] = field(default_factory=dict)
    # An unbroken run of changes that ends at `version`.
    recent: deque[Interest] = field(default_factory=deque)
    recent_items: int = 0
    # A later release's extra fields, from the change that made `version`.
    appended: Appended = field(default_factory=Appended)

    @property
    def subscriptions(self) -> list[Subscription]:
        return [(tenant, each) for tenant, held in self.by_tenant.items() for each in held]

    def remember(self, change: Interest) -> None:
        self.recent.append(change)
        self.recent_items += len(change.added) + len(change.removed)
        while self.recent and (
            change.base is None
            or len(self.recent) > _RECENT_CHANGES_MAX
            or self.recent_items > _RECENT_ITEMS_MAX
        ):
            oldest = self.recent.popleft()
            self.recent_items -= len(oldest.added) + len(oldest.removed)

    def since(self, node: str, version: Version) -> list[Interest]:
        """Return the changes after a version, or the whole set if they are no longer kept.

        A digest often crosses a change on its way, and that must not cost a copy of the whole set.
        """
        for at, change in enumerate(self.recent):
            if change.base == version:
                return list(self.recent)[at:]
        return [self.whole(node)]

    def whole(self, node: str) -> Interest:
        whole = Interest(node, None, self.version, self.subscriptions, [])
        return with_appended(whole, self.appended)


class InterestTable:
    def __init__(self) -> None:
        self.sets: dict[str, InterestSet] = {}
        self.trees: dict[str, SubscriptionTree[_Target]] = {}  # By tenant.
        self._shared_count = 0  # Shared subscriptions, of all nodes and tenants.

    def version(self, node: str) -> Version:
        return self.sets[node].version if node in self.sets else (0, 0)

    def apply(self, change: Interest) -> None:
        """Take a whole set, or a change whose base is the version held."""
        held = self.sets.setdefault(change.node, InterestSet(change.version))
        held.version, held.appended = change.version, appended_to(change)
        removed = change.removed
        held.remember(change)
        if change.base is None:
            kept = set(change.added)
            removed = [each for each in held.subscriptions if each not in kept]
        for tenant, subscription in removed:
            if subscription in (subscriptions := held.by_tenant.get(tenant, {})):
                del subscriptions[subscription]
                self._shared_count -= bool(share_of(subscription))
                self.trees[tenant].remove(*_placed(change.node, subscription))
                if not subscriptions:
                    del held.by_tenant[tenant]
                if not self.trees[tenant]:
                    del self.trees[tenant]
        for tenant, subscription in change.added:
            if subscription not in (subscriptions := held.by_tenant.setdefault(tenant, {})):
                subscriptions[subscription] = None
                self._shared_count += bool(share_of(subscription))
                if tenant not in self.trees:
                    self.trees[tenant] = SubscriptionTree()
                self.trees[tenant].add(*_placed(change.node, subscription))

    def forget(self, node: str) -> None:
        self.apply(Interest(node, None, (0, 0), [], []))
        del self.sets[node]

    def needs_routing(self, tenant: str, own: str) -> bool:
        """False if only this node's ordinary subscribers can want a tenant's messages."""
        return self._shared_count > 0 or any(
            node != own and tenant in held.by_tenant for node, held in self.sets.items()
        )

    def match(self, tenant: str, topic: str) -> list[tuple[str, str]]:
        """Return each node and subscription that takes a topic."""
        tree = self.trees.get(tenant)
        return [] if tree is None else self.subscribed(tenant, tree.patterns(topic))

    def subscribed(self, tenant: str, patterns: tuple[str, ...]) -> list[tuple[str, str]]:
        """Return each node and subscription that has one of these patterns."""
        return [
            (target, pattern) if isinstance(target, str) else target
            for pattern in patterns
            for target in self.trees[tenant].targets((pattern,))
        ]


def _placed(node: str, subscription: str) -> tuple[str, _Target]:
    pattern = pattern_of(subscription)
    return pattern, node if pattern == subscription else (node, subscription)
