"""How a message reaches a client, given the subscriptions that it matches."""

from enum import Enum, auto
from typing import NamedTuple

from meshmq.topics import SubscriptionTree
from node.broker.mqtt.commands import Subscription
from node.broker.mqtt.filters import Filter
from node.protocols.mqtt.fields import encode_properties
from node.protocols.mqtt.packets import Property

_FEW_FILTERS = 3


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

    __slots__ = ("_held", "_tree", "loose_count")

    def __init__(self) -> None:
        self.loose_count = 0
        self._held: dict[str, tuple[Subscription, Filter, Terms]] = {}
        self._tree: SubscriptionTree[str] | None = None  # A few filters are quicker without.

    def add(self, subscription: Subscription, parsed: Filter) -> None:
        self._held[parsed.text] = subscription, parsed, terms_of(subscription)
        self.loose_count += parsed.is_loose
        if self._tree is None and len(self._held) <= _FEW_FILTERS:
            return
        missing = [parsed] if self._tree is not None else [each[1] for each in self._held.values()]
        self._tree = self._tree or SubscriptionTree()
        for each in missing:
            for pattern in each.patterns:
                self._tree.add(pattern, each.text)

    def remove(self, parsed: Filter) -> None:
        del self._held[parsed.text]
        self.loose_count -= parsed.is_loose
        if self._tree is not None:
            for pattern in parsed.patterns:
                self._tree.remove(pattern, parsed.text)

    def has_only(self, parsed: Filter) -> bool:
        return len(self._held) == 1 and parsed.text in self._held

    def terms(self, topic: str, is_own: bool) -> Terms | None:
        matched = []
        for text in self._held if self._tree is None else self._tree.match(topic):
            subscription, parsed, terms = self._held[text]
            if parsed.matches(topic) and not (is_own and subscription.no_local):
                matched.append(subscription)
                only = terms
        if len(matched) > 1:
            return terms_of(*matched)
        return only if matched else None
