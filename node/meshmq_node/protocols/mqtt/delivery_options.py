"""Works out a message's QoS, retain flag and identifiers from the subscriptions it matches."""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from meshmq_node.protocols.mqtt.fields import encode_properties
from meshmq_node.protocols.mqtt.packets import Property
from meshmq_node.statemachine.mqtt.commands import Subscription
from meshmq_node.statemachine.mqtt.filters import Filter

SHAPES_MAX = 1000  # Each shape adds to the cost of matching a topic.
_SHAPE_NS = 500

# A filter's shape is its levels, with "" for each level that is not a wildcard.
_Shape = tuple[str, ...]


class Retain(Enum):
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

    __slots__ = ("_shapes", "held", "loose_count")

    def __init__(self) -> None:
        self.held: dict[str, Subscription] = {}
        self.loose_count = 0
        self._shapes: dict[_Shape, int] = {}

    @property
    def cost_ns(self) -> int:
        """The estimated cost of matching one topic."""
        return (2 + len(self._shapes)) * _SHAPE_NS

    def has_room_for(self, parsed: Filter) -> bool:
        return len(self._shapes) < SHAPES_MAX or _shape_of(parsed) in self._shapes

    def add(self, subscription: Subscription, parsed: Filter) -> None:
        self.held[subscription.filter] = subscription
        self._count(parsed, 1)

    def remove(self, parsed: Filter) -> None:
        del self.held[parsed.text]
        self._count(parsed, -1)

    def sole_options(self) -> DeliveryOptions | None:
        """Return the options for all messages if there is just one filter, and else None.

        A loose filter does not qualify, because its native patterns match more topics than it does.
        """
        is_sole = len(self.held) == 1 and not self.loose_count
        return options_of(next(iter(self.held.values()))) if is_sole else None

    def matching(self, topic: str) -> list[Subscription]:
        names, found = topic.split("/"), {}
        is_special = topic.startswith(("$", "#P2P"))
        for shape in self._shapes:
            fits = len(names) >= len(shape) - 1 if shape[-1] == "#" else len(names) == len(shape)
            if fits and not (is_special and shape[0]):
                text = "/".join([level or names[at] for at, level in enumerate(shape)])
                if (subscription := self.held.get(text)) is not None:
                    found[text] = subscription
        return list(found.values())

    def options(self, topic: str, is_own: bool) -> DeliveryOptions | None:
        matched = [each for each in self.matching(topic) if not (is_own and each.no_local)]
        return options_of(*matched) if matched else None

    def _count(self, parsed: Filter, by: int) -> None:
        self.loose_count += by * parsed.is_loose
        shape = _shape_of(parsed)
        if count := self._shapes.get(shape, 0) + by:
            self._shapes[shape] = count
        else:
            del self._shapes[shape]


def _shape_of(parsed: Filter) -> _Shape:
    return tuple([level if level in ("+", "#") else "" for level in parsed.levels])
