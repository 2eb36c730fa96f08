"""Every other node's direct subscriptions, each set versioned by its owner."""

from dataclasses import dataclass, field

from mesh.frames import Interest, Subscription, Version
from meshmq.topics import NO_EXPORT_PREFIX, SubscriptionTree, pattern_of


@dataclass(slots=True)
class InterestSet:
    version: Version
    subscriptions: dict[Subscription, None] = field(default_factory=dict)

    def whole(self, node: str) -> Interest:
        return Interest(node, None, self.version, list(self.subscriptions), [])


class InterestTable:
    def __init__(self) -> None:
        self.sets: dict[str, InterestSet] = {}
        # By tenant. A target is a node, and whether its subscription reaches beyond its site.
        self._trees: dict[str, SubscriptionTree[tuple[str, bool]]] = {}

    def version(self, node: str) -> Version:
        return self.sets[node].version if node in self.sets else (0, 0)

    def apply(self, change: Interest) -> None:
        """Take a whole set, or a change whose base is the version held."""
        held = self.sets.setdefault(change.node, InterestSet(change.version))
        held.version = change.version
        removed = change.removed
        if change.base is None:
            kept = set(change.added)
            removed = [each for each in held.subscriptions if each not in kept]
        for tenant, subscription in removed:
            if (tenant, subscription) in held.subscriptions:
                del held.subscriptions[tenant, subscription]
                self._trees[tenant].remove(*_entry(change.node, subscription))
                if not self._trees[tenant]:
                    del self._trees[tenant]
        for tenant, subscription in change.added:
            if (tenant, subscription) not in held.subscriptions:
                held.subscriptions[tenant, subscription] = None
                if tenant not in self._trees:
                    self._trees[tenant] = SubscriptionTree()
                self._trees[tenant].add(*_entry(change.node, subscription))

    def forget(self, node: str) -> None:
        self.apply(Interest(node, None, (0, 0), [], []))
        del self.sets[node]

    def match(self, tenant: str, topic: str) -> list[tuple[str, bool]]:
        tree = self._trees.get(tenant)
        return tree.match(topic) if tree is not None else []


def _entry(node: str, subscription: str) -> tuple[str, tuple[str, bool]]:
    return pattern_of(subscription), (node, not subscription.startswith(NO_EXPORT_PREFIX))
