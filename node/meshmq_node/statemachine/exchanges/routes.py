"""Adds the queues that bindings lead to, to the route that a topic has by its subscriptions."""

from collections.abc import Mapping
from typing import Final

from meshmq.topics import EXCHANGE_PREFIX
from meshmq_node.statemachine.exchanges import problems
from meshmq_node.statemachine.exchanges.candidates import Properties, Reach
from meshmq_node.statemachine.exchanges.table import Exchange, ExchangeTable
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.route import ROUTE_SIZE, MatchCost, Route, with_queues

_SIZE_MAX: Final = 2**21  # Counted in references.


class BoundRoutes:
    """A cache, which must be cleared when a queue's or an exchange's settings change."""

    def __init__(self) -> None:
        # A route is slow to hash, so its id stands for it. Keeping it keeps the id from reuse.
        self._routes: dict[tuple[int, Exchange, Reach], tuple[Route, Route]] = {}
        self._size = 0

    def clear(self) -> None:
        self._routes, self._size = {}, 0

    def extend(
        self,
        subscribed: Route,
        table: ExchangeTable,
        queues: Mapping[str, Queue],
        topic: str,
        properties: Properties | None,
    ) -> Route:
        if (exchange := table.entrance(topic)) is None:
            is_leaving = subscribed.sites and topic.startswith(EXCHANGE_PREFIX)
            return _local(subscribed) if is_leaving else subscribed
        reach = table.reach(exchange, topic, properties)
        key = id(subscribed), exchange, reach
        if (known := self._routes.get(key)) is not None:
            return known[1]
        if self._size > _SIZE_MAX:
            self.clear()
        route = _extended(subscribed, exchange, reach, queues)
        self._routes[key] = subscribed, route
        self._size += 2 * ROUTE_SIZE + 3 * len(route.queues)
        return route


def _local(route: Route) -> Route:
    return route._replace(sites=(), flags=(), barred=())


def _extended(route: Route, exchange: Exchange, reach: Reach, queues: Mapping[str, Queue]) -> Route:
    if reach.is_too_far:
        return Route(problem=problems.TOO_FAR, match_cost=MatchCost(reach.cost_ns))
    if not exchange.settings.mesh:
        route = _local(route)
    if exchange.settings.internal:
        # The queues stay on the route, for dead letters and for other sites' messages.
        route = route._replace(problem=problems.internal(exchange.name))
    names = sorted({*reach.queues, *[each.name for each in route.queues]})
    cost = MatchCost(route.match_cost.ns + reach.cost_ns)
    route = route._replace(match_cost=cost, needs_headers=reach.needs_headers)
    return with_queues(route, tuple([queues[name] for name in names]))
