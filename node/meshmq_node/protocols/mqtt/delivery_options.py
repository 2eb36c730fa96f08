"""Works out a message's QoS, retain flag and identifiers from the subscriptions it matches."""

from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple, TypeVar

from meshmq.matching import shortest_first_prefix
from meshmq_node.protocols.mqtt.fields import encode_properties
from meshmq_node.protocols.mqtt.packets import Property
from meshmq_node.statemachine.mqtt.commands import Subscription
from meshmq_node.statemachine.mqtt.filters import Filter

Key = TypeVar("Key")

SHAPES_MAX = 1000  # Each shape adds to the cost of matching a topic.
_SHAPE_NS = 500

# A filter's shape is its levels, with "" for each level that is not a wildcard.
_Shape = tuple[str, ...]


class Retain(IntEnum):  # An IntEnum is hashed far faster than an Enum.
    NEVER = auto()
    AS_PUBLISHED = auto()
    ALWAYS = auto()


class DeliveryOptions(NamedTuple):
    qos: int
    retain: Retain
    identifiers: bytes  # The subscription identifiers, encoded as properties.
    # Set if the message comes through a `$queue/` filter. The subscription's QoS then applies even
    # to a message that was published with a lower one.
    queue_filter: Filter | None = None


def options_of(*subscriptions: Subscription) -> DeliveryOptions:
    if len(subscriptions) == 1:
        only = subscriptions[0]
        return _options(only.qos, only.retain_as_published, (only.identifier,))
    return _options(
        max(each.qos for each in subscriptions),
        any(each.retain_as_published for each in subscriptions),
        tuple({each.identifier for each in subscriptions}),
    )


@lru_cache(maxsize=1024)
def _options(qos: int, is_as_published: bool, identifiers: tuple[int, ...]) -> DeliveryOptions:
    given = sorted(filter(None, identifiers))
    return DeliveryOptions(
        qos,
        Retain.AS_PUBLISHED if is_as_published else Retain.NEVER,
        encode_properties({Property.SUBSCRIPTION_ID: given}) if given else b"",
    )


class FilterTable:
    """A session's subscriptions that are not shared. However many match, one copy is sent.

    The filters of a session have few shapes, and only one filter of each shape can match a topic.
    Matching builds that filter's text and looks it up, so a filter needs no memory beyond its entry
    in a dictionary.
    """

    __slots__ = ("_by_options", "_shapes", "held", "loose_count", "uniform_options")

    def __init__(self) -> None:
        self.held: dict[str, Subscription] = {}
        self.loose_count = 0
        # The options for every message that the filters' patterns match, if no matching is needed.
        # A loose filter prevents that, because its native patterns match more topics than it does.
        self.uniform_options: DeliveryOptions | None = None
        self._shapes: dict[_Shape, int] = {}
        self._by_options: dict[DeliveryOptions, int] = {}  # How many subscriptions have each.

    @property
    def cost_ns(self) -> int:
        """The estimated cost of matching one topic."""
        return (2 + len(self._shapes)) * _SHAPE_NS

    def has_room_for(self, parsed: Filter) -> bool:
        return len(self._shapes) < SHAPES_MAX or _shape_of(parsed) in self._shapes

    def add(self, subscription: Subscription, parsed: Filter) -> None:
        self.held[subscription.filter] = subscription
        self._count(subscription, parsed, 1)

    def remove(self, parsed: Filter) -> None:
        self._count(self.held.pop(parsed.text), parsed, -1)

    def matching(self, topic: str) -> list[Subscription]:
        names = topic.split("/")
        found: list[Subscription] = []
        is_special = shortest_first_prefix(topic) > 0
        for shape in self._shapes:
            fits = len(names) >= len(shape) - 1 if shape[-1] == "#" else len(names) == len(shape)
            if fits and not (is_special and shape[0]):
                text = "/".join([level or names[at] for at, level in enumerate(shape)])
                if (subscription := self.held.get(text)) is not None:
                    found.append(subscription)
        # A topic with a level of "+" or "#" can spell one filter in several shapes.
        return found if len(found) < 2 else list({each.filter: each for each in found}.values())

    def options(self, topic: str, is_own: bool) -> DeliveryOptions | None:
        matched = self.matching(topic)
        if is_own:
            matched = [each for each in matched if not each.no_local]
        return self.uniform_options or options_of(*matched) if matched else None

    def _count(self, subscription: Subscription, parsed: Filter, by: int) -> None:
        self.loose_count += by * parsed.is_loose
        _tally(self._shapes, _shape_of(parsed), by)
        _tally(self._by_options, options_of(subscription), by)
        is_uniform = len(self._by_options) == 1 and not self.loose_count
        self.uniform_options = next(iter(self._by_options)) if is_uniform else None


def _tally(counts: dict[Key, int], key: Key, by: int) -> None:
    if count := counts.get(key, 0) + by:
        counts[key] = count
    else:
        del counts[key]


def _shape_of(parsed: Filter) -> _Shape:
    return tuple([level if level in ("+", "#") else "" for level in parsed.levels])
