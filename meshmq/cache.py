"""A bounded cache for what a topic matches."""

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")

TOPICS_MAX = 16_384
MATCHES_MAX = 2**20  # Of all its topics together. Each may match thousands of wildcards.


class TopicCache(dict[bytes, Value]):
    """`cache[topic]` works the value out once. Clear it when the subscriptions change."""

    def __init__(
        self, work_out: Callable[[str], Value], count: Callable[[Value], int] | None = None
    ) -> None:
        """`count` says how many matches a value holds, where that can be many."""
        self._work_out = work_out
        self._count = count
        self._matches = 0

    def __missing__(self, topic: bytes) -> Value:
        if len(self) >= TOPICS_MAX or self._matches >= MATCHES_MAX:
            self.clear()  # Tracking recency would tax every hit, to spare a rare refill.
        if not self:
            self._matches = 0
        value = self[topic] = self._work_out(topic.decode())
        if self._count is not None:
            self._matches += self._count(value)
        return value
