"""A bounded cache for what a topic matches."""

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")

TOPICS_MAX = 16_384


class TopicCache(dict[bytes, Value]):
    """`cache[topic]` works the value out once. Clear it when the subscriptions change."""

    def __init__(self, work_out: Callable[[str], Value]) -> None:
        self._work_out = work_out

    def __missing__(self, topic: bytes) -> Value:
        if len(self) >= TOPICS_MAX:
            self.clear()  # Tracking recency would tax every hit, to spare a rare refill.
        value = self[topic] = self._work_out(topic.decode())
        return value
