"""How a message reaches a client, given the subscriptions that it matches."""

from enum import Enum, auto
from typing import NamedTuple

from meshmq.topics import SubscriptionTree
from node.broker.mqtt.commands import Subscription
from node.broker.mqtt.filters import Filter
from node.protocols.mqtt.fields import encode_properties
from node.protocols.mqtt.packets import Property

_CACHED_TOPICS_MAX = 256  # Each connection has a cache of its own.


class Retain(Enum):
    NEVER = auto()
    AS_PUBLISHED = auto()
    ALWAYS = auto()


class Terms(NamedTuple):
    qos: int
    retain: Retain
    identifiers: bytes  # As properties.
    filter: str  # Of several that match, the one that stands for all.
    is_binding: bool = False  # The QoS holds even for a message that was published with less.


def terms_of(*subscriptions: Subscription) -> Terms:
    identifiers = sorted({each.identifier for each in subscriptions} - {0})
    is_as_published = any(each.retain_as_published for each in subscriptions)
    return Terms(
        max(each.qos for each in subscriptions),
        Retain.AS_PUBLISHED if is_as_published else Retain.NEVER,
        encode_properties({Property.SUBSCRIPTION_ID: identifiers}) if identifiers else b"",
        min(each.filter for each in subscriptions),
    )


class Selection:
    """A session's subscriptions that are not shared. However many match, one copy is sent."""

    __slots__ = ("_cache", "_tree", "loose_count")

    def __init__(self) -> None:
        self.loose_count = 0
        self._tree: SubscriptionTree[tuple[Subscription, Filter]] = SubscriptionTree()
        self._cache: dict[tuple[str, bool], Terms | None] = {}

    def add(self, subscription: Subscription, parsed: Filter) -> None:
        for pattern in parsed.patterns:
            self._tree.add(pattern, (subscription, parsed))
        self.loose_count += parsed.is_loose
        self._cache.clear()

    def remove(self, subscription: Subscription, parsed: Filter) -> None:
        for pattern in parsed.patterns:
            self._tree.remove(pattern, (subscription, parsed))
        self.loose_count -= parsed.is_loose
        self._cache.clear()

    def terms(self, topic: str, is_own: bool) -> Terms | None:
        key = topic, is_own
        if key not in self._cache:
            if len(self._cache) >= _CACHED_TOPICS_MAX:
                self._cache.clear()
            matched = [
                subscription
                for subscription, parsed in self._tree.match(topic)
                if not (is_own and subscription.no_local)
                and (not parsed.is_loose or parsed.matches(topic))
            ]
            self._cache[key] = terms_of(*matched) if matched else None
        return self._cache[key]
