"""Where the messages of a topic go."""

from typing import NamedTuple

from meshmq.errors import Problem
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags

ROUTE_SIZE = 64  # The memory of a route with no queues, counted in references.


class MatchCost:
    """The cost of matching a topic, which depends on how this node's tree grew.

    All costs compare as equal. A run of messages ends where their routes differ, and every node
    must end its runs at the same places.
    """

    def __init__(self, ns: int = 0) -> None:
        self.ns = ns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MatchCost)

    def __hash__(self) -> int:
        return 0


class Route(NamedTuple):
    """The queues and sites that a topic's messages go to, or the reason why they are refused."""

    queues: tuple[Queue, ...] = ()
    sites: tuple[str, ...] = ()
    problem: Problem | None = None
    is_logged: bool = False
    is_selective: bool = False  # Some of the queues take only what their selectors match.
    flags: tuple[ForwardingFlags, ...] = ()  # One for each site.
    # True if one of the queues orders by key or keeps last values. Such a queue looks up the key of
    # each message instead of taking a whole run at once, so a message costs more.
    tracks_keys: bool = False
    # The next three estimate a message's cost: see cluster/costs.py.
    selector_ns: int = 0
    search_ns: int = 0  # For each byte of its topic and header.
    match_cost: MatchCost = MatchCost()
    # These two are for the history: see apply/exclusions.py.
    # Sites that subscribe to the topic, each with the list that forbids sending it there.
    barred: tuple[tuple[str, str], ...] = ()
    unselected: tuple[Queue, ...] = ()  # Queues whose selectors rejected this particular message.
    # The queues here of MQTT groups that get the message at another site, unless it is imported.
    passed_over: tuple[Queue, ...] = ()
    # A headers exchange decides, so each message has its own route, to some of these queues.
    needs_headers: bool = False

    @property
    def is_durable(self) -> bool:
        return bool(self.queues or self.sites)

    @property
    def has_last_values(self) -> bool:
        return self.tracks_keys and any(each.settings.last_value != "none" for each in self.queues)


def with_queues(route: Route, queues: tuple[Queue, ...]) -> Route:
    """Give a route its queues, and what follows from their selectors and keys."""
    selectors = [selector for queue in queues if (selector := queue.selector) is not None]
    return route._replace(
        queues=queues,
        is_selective=bool(selectors),
        selector_ns=sum([each.cost_ns for each in selectors]),
        search_ns=sum([each.search_ns for each in selectors]),
        tracks_keys=any(map(tracks_keys, queues)),
    )


def tracks_keys(queue: Queue) -> bool:
    return queue.settings.order_by_key or queue.settings.last_value != "none"
