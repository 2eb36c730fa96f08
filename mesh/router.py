"""One node's part in the mesh: flooding what it knows, and passing frames towards their sites."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Protocol

import msgspec
from msgspec.structs import replace

from mesh.frames import (
    HOPS_MAX,
    Advert,
    Digest,
    Direct,
    Frame,
    Interest,
    Letter,
    Subscription,
    Version,
)
from mesh.interest import InterestSet, InterestTable
from mesh.network import Network, Plane
from mesh.topology import Routes, compute_routes
from meshmq.cache import TopicCache
from meshmq.envelope import Stamp, topic_of

_DIGEST_INTERVAL_S = 5.0
_FORGET_AFTER_S = 600.0

Destinations = tuple[tuple[str, ...], tuple[str, ...]]  # Other sites, and nodes of this one.


class Host(Protocol):
    """The node that a router belongs to."""

    @property
    def leader(self) -> str | None: ...

    def deliver_direct(self, tenant: str, stamp: Stamp, envelopes: list[bytes]) -> None: ...

    def deliver_letter(self, letter: Letter) -> None: ...


class Router:
    def __init__(self, own: Advert, network: Network, host: Host) -> None:
        self.own = own
        self.adverts = {own.node: own}
        self.interest = InterestTable()
        self.counters: Counter[str] = Counter()
        self._network = network
        self._host = host
        self._routes: Routes | None = None
        self._destinations: dict[str, TopicCache[Destinations]] = {}  # By tenant.
        self._wanted = InterestSet(own.version)
        self._changes: dict[Subscription, bool] = {}  # Not yet announced: wanted, or no longer.
        self._unreachable_since: dict[str, float] = {}
        self._digest_at = 0.0
        self._last_digests: dict[str, Digest] = {}  # By neighbour.
        self._last_routes = Routes()

    @property
    def routes(self) -> Routes:
        if self._routes is None:
            self._routes = compute_routes(self.adverts, self.own.node)
        return self._routes

    def set_incarnation(self, incarnation: str) -> None:
        """A node learns it on founding or joining a site, before it has any neighbour."""
        self.own = replace(self.own, incarnation=incarnation)
        self._advertise([])

    @property
    def interest_version(self) -> Version:
        return self._wanted.version

    def neighbour_up(self, peer: str) -> None:
        self._advertise(sorted({*self.own.neighbours, peer}))
        self._send(peer, self._digest())

    def neighbour_down(self, peer: str) -> None:
        self._last_digests.pop(peer, None)
        if peer in self.own.neighbours:
            self._advertise([other for other in self.own.neighbours if other != peer])

    def want(self, subscription: Subscription, wanted: bool) -> None:
        self._changes[subscription] = wanted

    def announce(self) -> None:
        """Flood the changes to this node's subscriptions, as one delta."""
        if not self._changes:
            return
        changes, self._changes, own = self._changes, {}, self._wanted
        added = [each for each, wanted in changes.items() if wanted]
        removed = [each for each, wanted in changes.items() if not wanted]
        base, own.version = own.version, (own.version[0], own.version[1] + 1)
        own.subscriptions.update(dict.fromkeys(added))
        for each in removed:
            own.subscriptions.pop(each, None)
        self._flood(Interest(self.own.node, base, own.version, added, removed))

    def tick(self, now: float) -> None:
        if self._last_routes is not self.routes:
            # The answers to digests left out those who were taken for dead at the time.
            returned = [node for node in self.routes.nodes if node not in self._last_routes.nodes]
            self._last_routes = self.routes
            for peer, digest in self._last_digests.items():
                self._send_newer(peer, digest, returned)
        if now < self._digest_at:
            return
        self._digest_at = now + _DIGEST_INTERVAL_S
        known = dict.fromkeys([*self.adverts, *self.interest.sets])
        absent = [node for node in known if node not in self.routes.nodes and node != self.own.node]
        self._unreachable_since = {node: self._unreachable_since.get(node, now) for node in absent}
        for node, since in self._unreachable_since.items():
            if now - since > _FORGET_AFTER_S:
                self.adverts.pop(node, None)
                self.interest.forget(node)
        # A node may return after some have forgotten it and others have not. This mends that.
        self._flood(self._digest())

    def publish(self, tenant: str, stamp: Stamp, envelopes: list[bytes]) -> None:
        """Send messages to the other nodes and sites that want them."""
        if self.interest.sets:
            self._fan_out(Direct(tenant, stamp, envelopes, (), ()), lambda found: found)

    def post(self, site: str, payload: bytes, *, urgent: bool) -> None:
        """Send a letter to another site's leader. It may be lost."""
        self._carry_letter(Letter(site, self.own.site, self.own.incarnation, urgent, payload))

    def is_congested(self, site: str) -> bool:
        route = self.routes.sites.get(site)
        return route is None or self._network.is_congested(route.next_node)

    def receive(self, peer: str, frame: Frame) -> None:
        match frame:
            case Direct():
                self._receive_direct(frame)
            case Letter():
                self._carry_letter(frame)
            case Advert() if frame.node != self.own.node:
                held = self.adverts.get(frame.node)
                if held is None or frame.version > held.version:
                    self._learn(frame, peer)
            case Interest() if frame.node != self.own.node:
                self._receive_interest(peer, frame)
            case Digest():
                self._answer_digest(peer, frame)

    def _advertise(self, neighbours: list[str]) -> None:
        boot, count = self.own.version
        self.own = replace(self.own, version=(boot, count + 1), neighbours=tuple(neighbours))
        self._learn(self.own, None)

    def _learn(self, advert: Advert, source: str | None) -> None:
        self.adverts[advert.node] = advert
        self._routes = None
        self._destinations.clear()
        self._flood(advert, source)

    def _receive_interest(self, peer: str, change: Interest) -> None:
        held = self.interest.version(change.node)
        if change.version <= held:
            return
        if change.base not in (None, held):
            self._send(peer, self._digest())  # A gap: this brings the whole set.
            return
        self.interest.apply(change)
        self._destinations.clear()
        self._flood(change, peer)

    def _digest(self) -> Digest:
        interests = {node: each.version for node, each in self.interest.sets.items()}
        interests[self.own.node] = self._wanted.version
        return Digest({node: advert.version for node, advert in self.adverts.items()}, interests)

    def _answer_digest(self, peer: str, digest: Digest) -> None:
        """Only the living are passed on, so that the dead can be forgotten."""
        self._last_digests[peer] = digest
        if self._network.is_congested(peer) and peer in self.routes.nodes:
            return  # The last answer may still be on its way. The next digest will tell.
        self._send_newer(peer, digest, [self.own.node, *self.routes.nodes])

    def _send_newer(self, peer: str, digest: Digest, nodes: list[str]) -> None:
        for node in nodes:
            if self.adverts[node].version > digest.adverts.get(node, (0, 0)):
                self._send(peer, self.adverts[node])
            held = self._wanted if node == self.own.node else self.interest.sets.get(node)
            if held is not None and held.version > digest.interests.get(node, (0, 0)):
                self._send(peer, held.whole(node))

    def _find_destinations(self, tenant: str, topic: str) -> Destinations:
        routes = self.routes
        sites, nodes = set(), set()
        for node, is_exported in self.interest.match(tenant, topic):
            if node not in routes.nodes:
                continue
            advert = self.adverts[node]
            if advert.incarnation == self.own.incarnation:
                nodes.add(node)
            elif is_exported and advert.site in routes.sites:
                sites.add(advert.site)
        return tuple(sorted(sites)), tuple(sorted(nodes))

    def _fan_out(self, frame: Direct, narrow: Callable[[Destinations], Destinations]) -> None:
        if frame.tenant not in self._destinations:
            self._destinations[frame.tenant] = TopicCache(
                partial(self._find_destinations, frame.tenant)
            )
        cache, start = self._destinations[frame.tenant], 0
        for found, run in groupby(frame.envelopes, lambda each: cache[topic_of(each)]):
            envelopes = list(run)
            sites, nodes = narrow(found)
            if sites or nodes:
                stamp = frame.stamp.skip(start)
                self._carry_direct(Direct(frame.tenant, stamp, envelopes, sites, nodes, frame.hops))
            start += len(envelopes)

    def _receive_direct(self, frame: Direct) -> None:
        own = self.own
        if own.site in frame.sites or own.node in frame.nodes:
            self._host.deliver_direct(frame.tenant, frame.stamp, frame.envelopes)
        if own.site in frame.sites:
            # One copy crossed the link. The node that it came in at serves the rest of the site.
            self._fan_out(frame, lambda found: ((), found[1]))
        sites = tuple(site for site in frame.sites if site != own.site)
        nodes = tuple(node for node in frame.nodes if node != own.node)
        if sites or nodes:
            self._carry_direct(replace(frame, sites=sites, nodes=nodes))

    def _carry_direct(self, frame: Direct) -> None:
        routes = self.routes
        ways: dict[str | None, tuple[list[str], list[str]]] = {}
        for site in frame.sites:
            route = routes.sites.get(site)
            ways.setdefault(route.next_node if route else None, ([], []))[0].append(site)
        for node in frame.nodes:
            ways.setdefault(routes.nodes.get(node), ([], []))[1].append(node)
        for peer, (sites, nodes) in ways.items():
            if peer is None or frame.hops >= HOPS_MAX or self._network.is_congested(peer):
                self.counters["direct_dropped"] += len(frame.envelopes)
                continue
            if self.adverts[peer].site != self.own.site:
                self.counters["direct_sent"] += len(frame.envelopes)
            self._send(
                peer, replace(frame, sites=tuple(sites), nodes=tuple(nodes), hops=frame.hops + 1)
            )

    def _carry_letter(self, letter: Letter) -> None:
        if letter.site != self.own.site:
            route = self.routes.sites.get(letter.site)
            peer = route.next_node if route else None
        elif self._host.leader == self.own.node:
            self._host.deliver_letter(letter)
            return
        else:
            peer = self.routes.nodes.get(self._host.leader or "")
        if peer is None or letter.hops >= HOPS_MAX:
            return
        if letter.urgent or not self._network.is_congested(peer):
            self._send(peer, replace(letter, hops=letter.hops + 1), urgent=letter.urgent)

    def _flood(self, frame: Frame, source: str | None = None) -> None:
        payload = msgspec.msgpack.encode(frame)
        for peer in self.own.neighbours:
            if peer != source:
                self._network.send(peer, Plane.MESH, payload)

    def _send(self, peer: str, frame: Frame, *, urgent: bool = False) -> None:
        self._network.send(peer, Plane.MESH, msgspec.msgpack.encode(frame), urgent=urgent)
