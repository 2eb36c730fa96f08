"""The map of the mesh, and this node's routes across it."""

import heapq
from dataclasses import dataclass, field

from mesh.frames import Advert


@dataclass(frozen=True, slots=True)
class SiteRoute:
    incarnation: str
    hops: int  # Links between sites on the way.
    next_node: str  # The neighbour to send to.


@dataclass(frozen=True, slots=True)
class Routes:
    nodes: dict[str, str] = field(default_factory=dict)  # The neighbour towards each node.
    sites: dict[str, SiteRoute] = field(default_factory=dict)  # Other sites, by name.
    contested: frozenset[str] = frozenset()  # Names that two live sites claim.


def compute_routes(adverts: dict[str, Advert], origin: str) -> Routes:
    """Find the paths with the fewest links between sites, and then with the fewest nodes."""
    own = adverts[origin]
    nodes: dict[str, str] = {}
    sites: dict[str, SiteRoute] = {}
    contested = set()
    frontier = [(0, 0, origin, origin)]  # links, steps, the first step, the node reached
    while frontier:
        hops, steps, first, node = heapq.heappop(frontier)
        if node in nodes:
            continue
        nodes[node] = first
        advert = adverts[node]
        route = sites.setdefault(advert.site, SiteRoute(advert.incarnation, hops, first))
        if route.incarnation != advert.incarnation:
            contested.add(advert.site)
        for neighbour in advert.neighbours:
            other = adverts.get(neighbour)
            # A dead node's last advert lingers, so a connection counts only if both ends name it.
            if other is not None and neighbour not in nodes and node in other.neighbours:
                further = hops + (other.incarnation != advert.incarnation)
                heapq.heappush(
                    frontier, (further, steps + 1, first if steps else neighbour, neighbour)
                )
    del nodes[origin]
    # Sending to either of two sites with one name would mix up their numbering, so skip both.
    usable = {name: route for name, route in sites.items() if name not in (own.site, *contested)}
    return Routes(nodes, usable, frozenset(contested))
