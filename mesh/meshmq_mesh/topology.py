"""The map of the mesh, and one node's routes across it.

Routes run between *islands*: nodes of one site that can reach each other, so normally whole sites.
All the nodes of an island choose the same next island, and so one copy crosses each link.
"""

from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from meshmq_mesh.frames import Advert, Origin
from meshmq_mesh.policy import Policy
from meshmq_mesh.topic_list import TopicList

Island = tuple[str, str]  # Its site, and its first node. Of equal paths, the lowest is taken.


@dataclass(frozen=True, slots=True)
class SiteRoute:
    incarnation: str
    path: tuple[str, ...]  # The sites on the way, and then the destination.
    next_node: str  # The neighbour to send to.

    @property
    def hops(self) -> int:
        return len(self.path)


class _Graph:
    """The nodes that one node can reach. Unless `trusting`, suspect connections are left out."""

    def __init__(self, adverts: dict[str, Advert], own: str, *, trusting: bool) -> None:
        self._adverts = adverts
        self._own = own
        self._edges: dict[str, list[str]] = {}
        waiting = [own]
        while waiting:
            if (node := waiting.pop()) not in self._edges:
                others = sorted(adverts[node].neighbours)
                joined = [each for each in others if self._joins(node, each, trusting)]
                self._edges[node] = sorted(joined, key=lambda each: adverts[each].is_standby)
                waiting += self._edges[node]
        self.island_of: dict[str, Island] = {}
        self.members: dict[Island, list[str]] = {}
        for node in sorted(self._edges):
            if node not in self.island_of:
                island = adverts[node].site, node
                self.members[island] = list(self.walk_island(node))
                self.island_of |= dict.fromkeys(self.members[island], island)
        self._paths: dict[frozenset[str] | None, dict[Island, tuple[Island, ...]]] = {}
        self._exits: dict[Island, str] = {}
        for node, first in self.walk_island(own).items():
            for other in self._edges[node]:
                self._exits.setdefault(self.island_of[other], other if node == own else first)

    def _joins(self, node: str, other: str, trusting: bool) -> bool:
        # A dead node's last advert lingers, so a connection counts only if both ends name it.
        near, far = self._adverts[node], self._adverts.get(other)
        if far is None or node not in far.neighbours:
            return False
        return trusting or not (other in near.suspects or node in far.suspects)

    def walk_island(self, start: str) -> dict[str, str]:
        """Return the island's nodes, nearest first, each with the first step towards it."""
        home = self._adverts[start]
        firsts, waiting = {start: start}, deque([start])
        while waiting:
            node = waiting.popleft()
            for other in self._edges[node]:
                advert = self._adverts[other]
                is_home = (advert.site, advert.incarnation) == (home.site, home.incarnation)
                if is_home and other not in firsts:
                    firsts[other] = other if node == start else firsts[node]
                    waiting.append(other)
        return firsts

    def route(self, node: str, relays: frozenset[str] | None) -> SiteRoute | None:
        """Return the route to the island of a node, on which only these sites may relay."""
        if relays not in self._paths:
            self._paths[relays] = self._find_paths(relays)
        if not (path := self._paths[relays].get(self.island_of.get(node, ("", "")))):
            return None
        sites = tuple(site for site, _ in path)
        return SiteRoute(self._adverts[node].incarnation, sites, self._exits[path[0]])

    def _find_paths(self, relays: frozenset[str] | None) -> dict[Island, tuple[Island, ...]]:
        home = self.island_of[self._own]
        paths: dict[Island, tuple[Island, ...]] = {home: ()}
        waiting = deque([home])
        while waiting:
            island = waiting.popleft()
            if island == home or relays is None or island[0] in relays:
                edges = (self._edges[node] for node in self.members[island])
                for other in sorted({self.island_of[node] for each in edges for node in each}):
                    if other not in paths:
                        paths[other] = (*paths[island], other)
                        waiting.append(other)
        return paths


class Routes:
    """One node's routes to the other nodes and sites. They are rebuilt when an advert changes."""

    _ROUTES_MAX = 4096

    def __init__(self, adverts: dict[str, Advert], own: str) -> None:
        self._adverts = adverts = dict(adverts)
        self._own = me = adverts[own]
        whole = _Graph(adverts, own, trusting=True)
        self._graphs = [whole]
        if any(adverts[node].suspects for node in whole.island_of):
            self._graphs.insert(0, _Graph(adverts, own, trusting=False))
        self.reachable = dict.fromkeys(node for node in whole.island_of if node != own)
        # The neighbour towards each other node of this site. Such a path never leaves the site.
        self.nodes = {node: first for node, first in whole.walk_island(own).items() if node != own}
        # By reachable site: its leader, or else another node.
        self.representatives: dict[str, Advert] = {}
        self.contested: set[str] = set()  # Names that two reachable sites claim.
        for node, island in whole.island_of.items():
            advert, head = (
                adverts[node],
                self.representatives.setdefault(adverts[node].site, adverts[node]),
            )
            if head.incarnation != advert.incarnation:
                self.contested.add(advert.site)
            sizes = len(whole.members[island]), len(whole.members[whole.island_of[head.node]])
            if (advert.leads, sizes[0], advert.node) > (head.leads, sizes[1], head.node):
                self.representatives[advert.site] = advert
        self._imports: dict[str, TopicList] = {}
        self.origin = Origin(me.site, me.incarnation, me.relays)
        self._found: dict[tuple[str, Origin], SiteRoute | None] = {}
        routes = {site: self.towards(site, self.origin) for site in sorted(self.representatives)}
        self.sites = {site: route for site, route in routes.items() if route is not None}

    def is_led(self, site: str) -> bool:
        return site in self.representatives and self.representatives[site].leads != 0

    def is_quiet(self, node: str) -> bool:
        """Whether every path to a node crosses a connection that has fallen silent."""
        return node not in self._graphs[0].island_of

    def imports_of(self, site: str) -> TopicList:
        if site not in self._imports:
            self._imports[site] = TopicList(self.representatives[site].imports)
        return self._imports[site]

    def towards(self, site: str, origin: Origin) -> SiteRoute | None:
        """Return the path with the fewest links, through sites that both ends allow to relay."""
        if (site, origin) not in self._found:
            if len(self._found) >= self._ROUTES_MAX:
                self._found.clear()
            self._found[site, origin] = self._find(site, origin)
        return self._found[site, origin]

    def origin_of(self, topic: str, policy: Policy) -> Origin:
        """Return the origin for a topic's messages, naming only the sites that may relay them."""
        relays = policy.relays_for(topic, self._own.site, self.representatives)
        return self.origin if relays == self.origin.relays else replace(self.origin, relays=relays)

    def _find(self, site: str, origin: Origin) -> SiteRoute | None:
        head = self.representatives.get(site)
        # Sending to either of two sites with one name would mix up their numbering.
        if head is None or site == self._own.site or self.contested & {site, origin.site}:
            return None
        rules = [frozenset(each) for each in (origin.relays, head.relays) if each is not None]
        relays = frozenset.intersection(*rules) if rules else None
        return next(filter(None, (graph.route(head.node, relays) for graph in self._graphs)), None)
