"""Nodes' direct subscriptions, each set versioned by its owner."""

from collections import deque
from dataclasses import dataclass, field

from mesh.codec import Appended, appended_to, with_appended
from mesh.frames import Interest, Subscription, Version
from meshmq.topics import SubscriptionTree, pattern_of

_RECENT_CHANGES_MAX = 64
_RECENT_CHANGE_ITEMS_MAX = 2000


@dataclass(slots=True)
class InterestSet:
    version: Version
    subscriptions: dict[Subscription, None] = field(default_factory=dict)
    # An unbroken run of changes that ends at `version`.
    recent: deque[Interest] = field(default_factory=lambda: deque(maxlen=_RECENT_CHANGES_MAX))
    appended: Appended = field(default_factory=Appended)  # To the change that made `version`.

    def since(self, node: str, version: Version) -> list[Interest]:
        """A digest often crosses a change on its way, and that must not cost the whole set."""
        for at, change in enumerate(self.recent):
            if change.base == version:
                return list(self.recent)[at:]
        return [self.whole(node)]

    def whole(self, node: str) -> Interest:
        whole = Interest(node, None, self.version, list(self.subscriptions), [])
        return with_appended(whole, self.appended)


class InterestTable:
    def __init__(self) -> None:
        self.sets: dict[str, InterestSet] = {}
        self._trees: dict[str, SubscriptionTree[tuple[str, str]]] = {}  # By tenant.

    def version(self, node: str) -> Version:
        return self.sets[node].version if node in self.sets else (0, 0)

    def apply(self, change: Interest) -> None:
        """Take a whole set, or a change whose base is the version held."""
        held = self.sets.setdefault(change.node, InterestSet(change.version))
        held.version, held.appended = change.version, appended_to(change)
        removed = change.removed
        if change.base is None or len(change.added) + len(removed) > _RECENT_CHANGE_ITEMS_MAX:
            held.recent.clear()
        else:
            held.recent.append(change)
        if change.base is None:
            kept = set(change.added)
            removed = [each for each in held.subscriptions if each not in kept]
        for tenant, subscription in removed:
            if (tenant, subscription) in held.subscriptions:
                del held.subscriptions[tenant, subscription]
                self._trees[tenant].remove(pattern_of(subscription), (change.node, subscription))
                if not self._trees[tenant]:
                    del self._trees[tenant]
        for tenant, subscription in change.added:
            if (tenant, subscription) not in held.subscriptions:
                held.subscriptions[tenant, subscription] = None
                if tenant not in self._trees:
                    self._trees[tenant] = SubscriptionTree()
                self._trees[tenant].add(pattern_of(subscription), (change.node, subscription))

    def forget(self, node: str) -> None:
        self.apply(Interest(node, None, (0, 0), [], []))
        del self.sets[node]

    def match(self, tenant: str, topic: str) -> list[tuple[str, str]]:
        """Return each node and subscription that takes a topic."""
        tree = self._trees.get(tenant)
        return tree.match(topic) if tree is not None else []
