"""Finds the sites that reach each other only through this one."""

from collections.abc import Collection
from functools import cache
from itertools import combinations

from meshmq_mesh.link_state import LinkStateDatabase


def dependent_pairs(link_state: LinkStateDatabase, sites: Collection[str]) -> list[tuple[str, str]]:
    """Return the pairs of `sites` that have a path now, and none on which only `sites` relay.

    Only links that are up count, and the lists of relays at both ends apply.
    """
    adverts, routes = link_state.adverts, link_state.routes
    neighbours: dict[str, set[str]] = {}
    for near in (adverts[node] for node in (link_state.own.node, *routes.reachable)):
        ends = filter(None, map(adverts.get, near.neighbours))
        linked = neighbours.setdefault(near.site, set())
        linked.update(far.site for far in ends if near.node in far.neighbours)

    @cache
    def reached(start: str, relays: frozenset[str]) -> set[str]:
        found, waiting = {start}, [start]
        while waiting:
            new = neighbours[waiting.pop()] - found
            found |= new
            waiting += new & relays
        return found

    everyone, staying = frozenset(neighbours), frozenset(sites)
    allowed = {
        site: everyone if head.relays is None else frozenset(head.relays)
        for site, head in routes.representatives.items()
    }
    pairs = []
    for one, other in combinations(sorted(staying & everyone), 2):
        relays = allowed[one] & allowed[other]
        if other in reached(one, relays) and other not in reached(one, relays & staying):
            pairs.append((one, other))
    return pairs
