"""Subscriptions that a tenant's queues have removed, for which messages may still be on the way."""

from msgspec import Struct

from meshmq.topics import SubscriptionTree, pattern_of

_PATTERNS_MAX = 1000
_CLOCK_SKEW_MS = 600_000  # Between two sites.


class WithdrawnSnapshot(Struct, array_like=True, forbid_unknown_fields=True):
    ends: dict[str, tuple[int, int]]
    forgotten: int


class WithdrawnSubscriptions:
    def __init__(self, snapshot: WithdrawnSnapshot | None = None) -> None:
        # By pattern, oldest first: the first version of our interest that lacked it, and the time.
        self._ends = snapshot.ends if snapshot else {}
        # The last version that was evicted.
        self._forgotten = snapshot.forgotten if snapshot else 0
        self._tree: SubscriptionTree[str] = SubscriptionTree()
        for pattern in self._ends:
            self._tree.add(pattern, pattern)

    def capture(self) -> WithdrawnSnapshot | None:
        return WithdrawnSnapshot(dict(self._ends), self._forgotten) if self._ends else None

    def add(self, subscription: str, version: int, now_ms: int) -> None:
        if self._ends.pop(pattern := pattern_of(subscription), None) is None:
            self._tree.add(pattern, pattern)
        self._ends[pattern] = version, now_ms
        if len(self._ends) > _PATTERNS_MAX:
            oldest = next(iter(self._ends))
            self._forgotten = self._ends.pop(oldest)[0]
            self._tree.remove(oldest, oldest)

    def may_have_been_wanted(self, topic: str, version: int) -> bool:
        """Return whether a subscription removed since this version matches, or may have matched."""
        return version < self._forgotten or any(
            self._ends[each][0] > version for each in self._tree.match(topic)
        )

    def was_wanted_at(self, topic: str, time_ms: int) -> bool:
        """Answer the same by time, for a site at version 1, which does not say how it routed."""
        since_ms = time_ms - _CLOCK_SKEW_MS
        return any(self._ends[each][1] >= since_ms for each in self._tree.match(topic))
