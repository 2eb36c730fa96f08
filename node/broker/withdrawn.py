"""Subscriptions that a tenant's queues have given up, for which messages may be on their way."""

from msgspec import Struct

from meshmq.topics import SubscriptionTree, pattern_of

_PATTERNS_MAX = 1000


class WithdrawnImage(Struct, array_like=True, forbid_unknown_fields=True):
    versions: dict[str, int]
    forgotten: int


class WithdrawnSubscriptions:
    def __init__(self, image: WithdrawnImage | None = None) -> None:
        # Each pattern, with the first version of the site's interest that lacked it. Oldest first.
        self._versions = image.versions if image else {}
        self._forgotten = image.forgotten if image else 0  # The last version that was evicted.
        self._tree: SubscriptionTree[str] = SubscriptionTree()
        for pattern in self._versions:
            self._tree.add(pattern, pattern)

    def capture(self) -> WithdrawnImage | None:
        return WithdrawnImage(dict(self._versions), self._forgotten) if self._versions else None

    def add(self, subscription: str, version: int) -> None:
        if self._versions.pop(pattern := pattern_of(subscription), None) is None:
            self._tree.add(pattern, pattern)
        self._versions[pattern] = version
        if len(self._versions) > _PATTERNS_MAX:
            oldest = next(iter(self._versions))
            self._forgotten = self._versions.pop(oldest)
            self._tree.remove(oldest, oldest)

    def may_have_wanted(self, topic: str, version: int | None) -> bool:
        """Whether one that has gone since this version matches. None is an unknown version."""
        if version is not None and version < self._forgotten:
            return True
        return any(self._versions[each] > (version or 0) for each in self._tree.match(topic))
