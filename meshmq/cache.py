"""A bounded cache for what a topic matches."""

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")

TOPICS_MAX = 16_384
# The limit for all of a cache's topics together, since each may match thousands of wildcards.
MATCHES_MAX = 2**20


class TopicCache(dict[bytes, Value]):
    """`cache[topic]` computes the value once. Clear the cache when the subscriptions change."""

    def __init__(
        self, compute: Callable[[str], Value], count: Callable[[Value], int] | None = None
    ) -> None:
        """`count` says how many matches a value holds, where that can be many."""
        self._compute = compute
        self._count = count
        self._matches = 0

    def __missing__(self, topic: bytes) -> Value:
        if len(self) >= TOPICS_MAX or self._matches >= MATCHES_MAX:
            self.clear()  # An LRU would slow every hit, only to avoid a rare refill.
        if not self:
            self._matches = 0
        value = self[topic] = self._compute(topic.decode())
        if self._count is not None:
            self._matches += self._count(value)
        return value
