"""The link-state database: every node's neighbours and subscriptions, kept in step by flooding."""

from typing import Final

from msgspec.structs import replace

from meshmq.errors import Problem
from meshmq_mesh import codec, versions
from meshmq_mesh.codec import Opaque
from meshmq_mesh.frames import (
    Advert,
    Digest,
    Frame,
    Generations,
    Greeting,
    Interest,
    Subscription,
    Version,
)
from meshmq_mesh.generations import Generation, news_in
from meshmq_mesh.interest import InterestTable
from meshmq_mesh.network import Network, Plane
from meshmq_mesh.topology import Routes

_DIGEST_INTERVAL_S: Final = 5.0
_FORGET_AFTER_S: Final = 600.0
_MESH: Final = Plane.MESH


class LinkStateDatabase:
    def __init__(self, own: Advert, network: Network) -> None:
        self.own = own
        self.adverts = {own.node: own}
        self.interest = InterestTable()  # Includes this node's own subscriptions.
        self.interest.apply(Interest(own.node, None, own.version, [], []))
        self.revision = 0  # Rises with every change, so that caches know when they are stale.
        # Each site's latest. The object is replaced when it changes.
        self.generations: dict[str, Generation] = {}
        self._network = network
        self._routes: Routes | None = None
        # Subscription changes not yet announced: True if added, False if removed.
        self._changes: dict[Subscription, bool] = {}
        self._unreachable_since: dict[str, float] = {}
        self._digest_at = 0.0
        self._last_digests: dict[str, Digest] = {}  # By neighbour.
        self._last_routes: Routes | None = None
        self._versions: dict[str, int] = {}  # By neighbour.

    @property
    def routes(self) -> Routes:
        if self._routes is None:
            live = {
                node: advert
                for node, advert in self.adverts.items()
                if node == self.own.node or not self._is_superseded(advert.site, advert.incarnation)
            }
            self._routes = Routes(live, self.own.node)
        return self._routes

    @property
    def interest_version(self) -> Version:
        return self.interest.version(self.own.node)

    def advertise(self, **changes: object) -> None:
        """Change fields of this node's advert, and flood it if that made a difference."""
        if (changed := replace(self.own, **changes)) != self.own:
            boot, count = self.own.version
            self.own = replace(changed, version=(boot, count + 1))
            self._store_advert(self.own, None)

    def greet(self, peer: str, *, is_isolated: bool = False) -> None:
        """Open a link. It carries nothing until the other end's greeting has been checked."""
        sites, generations = (
            ({}, {}) if is_isolated else (self._reachable_sites(), self.generations)
        )
        supported = versions.OLDEST, versions.NEWEST
        self.send(peer, Greeting(sites, supported, is_isolated, generations))

    def learn_generations(self, heard: dict[str, Generation]) -> None:
        """Keep and flood those that are news. Routes then avoid the nodes of earlier ones."""
        if news := news_in(heard, self.generations):
            self.generations, self._routes = self.generations | news, None
            self.revision += 1
            for peer in self.own.neighbours:
                self._send_generations(peer, news)

    def _send_generations(self, peer: str, by_site: dict[str, Generation]) -> None:
        if by_site and self.version_of(peer) > 1:
            self.send(peer, Generations(by_site))

    def _is_superseded(self, site: str, incarnation: str) -> bool:
        return site in self.generations and incarnation in self.generations[site].incarnations[:-1]

    def check_greeting(self, greeting: Greeting) -> Problem | None:
        """Return a problem if the link would join two running sites of one name.

        Refusing the new link leaves the site that had the name first undisturbed.
        """
        for site, incarnation in self._reachable_sites().items():
            theirs = greeting.sites.get(site, incarnation)
            if theirs != incarnation and not self._is_superseded(site, theirs):
                message = f"The link would join two different running sites, both named {site!r}."
                remedy = "Stop one of them, or start it afresh with another --site name."
                return Problem("same-site", message, remedy)
        return None

    def set_version(self, peer: str, version: int) -> None:
        """Record which version's frames a neighbour can be sent, until it goes down."""
        self._versions[peer] = version

    def version_of(self, peer: str) -> int:
        return self._versions.get(peer, 1)

    def neighbour_up(self, peer: str) -> None:
        self.advertise(neighbours=tuple(sorted({*self.own.neighbours, peer})))
        self._send_generations(peer, self.generations)
        self.send(peer, self._digest())

    def neighbour_down(self, peer: str) -> None:
        self._last_digests.pop(peer, None)
        self._versions.pop(peer, None)
        self.advertise(
            neighbours=tuple(other for other in self.own.neighbours if other != peer),
            suspects=tuple(other for other in self.own.suspects if other != peer),
        )

    def set_suspect(self, peer: str, is_quiet: bool) -> None:
        if peer in self.own.neighbours:
            others = set(self.own.suspects) - {peer}
            self.advertise(suspects=tuple(sorted(others | {peer} if is_quiet else others)))

    def set_interest(self, subscription: Subscription, wanted: bool) -> None:
        self._changes[subscription] = wanted

    def step(self, now: float) -> None:
        self._announce()
        if (routes := self.routes) is not self._last_routes:
            # Earlier answers to digests left out the nodes that were unreachable then, so send
            # those that have returned.
            known = self._last_routes.reachable if self._last_routes else {}
            returned = [node for node in routes.reachable if node not in known]
            self._last_routes = routes
            for peer, digest in self._last_digests.items():
                self._send_newer(peer, digest, returned)
        if now >= self._digest_at:
            self._digest_at = now + _DIGEST_INTERVAL_S
            self._expire_unreachable(now)
            # A node may return after some nodes have expired it and others have not. The periodic
            # digest repairs that.
            self._flood(self._digest())

    def receive(self, peer: str, frame: Advert | Interest | Digest | Generations) -> None:
        if isinstance(frame, Generations):
            self.learn_generations(frame.by_site)
        elif isinstance(frame, Digest):
            self._last_digests[peer] = frame
            # If the peer is congested, our last answer may still be on its way, so wait for its
            # next digest.
            if not (self._network.is_congested(peer) and peer in self.routes.reachable):
                self._send_newer(peer, frame, [self.own.node, *self.routes.reachable])
        elif frame.node == self.own.node:
            return
        elif isinstance(frame, Interest):
            self._receive_interest(peer, frame)
        elif frame.node not in self.adverts or _rank(frame) > _rank(self.adverts[frame.node]):
            self._store_advert(frame, peer)

    def send(self, peer: str, frame: Frame | Opaque, *, urgent: bool = False) -> None:
        self._network.send(peer, _MESH, codec.encode(frame), urgent=urgent)

    def _reachable_sites(self) -> dict[str, str]:
        sites = {site: head.incarnation for site, head in self.routes.representatives.items()}
        return sites | {self.own.site: self.own.incarnation}

    def _announce(self) -> None:
        """Flood the changes to this node's subscriptions, as one delta."""
        if self._changes:
            changes, self._changes, base = self._changes, {}, self.interest_version
            added = [each for each, wanted in changes.items() if wanted]
            removed = [each for each, wanted in changes.items() if not wanted]
            change = Interest(self.own.node, base, (base[0], base[1] + 1), added, removed)
            self._take_interest(change, None)

    def _expire_unreachable(self, now: float) -> None:
        reachable = {self.own.node, *self.routes.reachable}
        absent = [node for node in [*self.adverts, *self.interest.sets] if node not in reachable]
        self._unreachable_since = {node: self._unreachable_since.get(node, now) for node in absent}
        for node, since in self._unreachable_since.items():
            if now - since > _FORGET_AFTER_S:
                self.adverts.pop(node, None)
                self.interest.forget(node)

    def _store_advert(self, advert: Advert, source: str | None) -> None:
        self.adverts[advert.node] = advert
        self._routes = None
        self.revision += 1
        # News of a broken link must not wait behind the data that is piling up because of it.
        self._flood(advert, source, urgent=bool(advert.suspects))

    def _receive_interest(self, peer: str, change: Interest) -> None:
        held = self.interest.version(change.node)
        if change.version <= held:
            return
        if change.base in (None, held):
            self._take_interest(change, peer)
        else:
            self.send(peer, self._digest())  # A change was missed. The digest asks for it.

    def _take_interest(self, change: Interest, source: str | None) -> None:
        self.interest.apply(change)
        self.revision += 1
        payload = codec.encode(change)
        for peer in self.own.neighbours:
            if peer != source and not self._is_told_within_its_site(peer, change.node):
                self._network.send(peer, _MESH, payload)

    def _is_told_within_its_site(self, peer: str, owner: str) -> bool:
        """Whether a neighbour at another site gets `owner`'s changes directly from `owner`.

        A change then need not cross a link back to its own site. Digests repair a wrong guess.
        """
        if peer == owner:
            return True
        advert, other = self.adverts.get(owner), self.adverts.get(peer)
        if advert is None or other is None:
            return False
        return other.site == advert.site != self.own.site and peer in advert.neighbours

    def _digest(self) -> Digest:
        interests = {node: each.version for node, each in self.interest.sets.items()}
        return Digest({node: advert.version for node, advert in self.adverts.items()}, interests)

    def _send_newer(self, peer: str, digest: Digest, nodes: list[str]) -> None:
        """Send what the digest lacks. Callers pass only reachable nodes, so the rest can expire."""
        for node in nodes:
            if self.adverts[node].version > digest.adverts.get(node, (0, 0)):
                self.send(peer, self.adverts[node])
            if self.interest.version(node) > (held := digest.interests.get(node, (0, 0))):
                for change in self.interest.sets[node].since(node, held):
                    self.send(peer, change)

    def _flood(self, frame: Frame, source: str | None = None, *, urgent: bool = False) -> None:
        payload = codec.encode(frame)
        for peer in self.own.neighbours:
            if peer != source:
                self._network.send(peer, _MESH, payload, urgent=urgent)


def _rank(advert: Advert) -> tuple[Version, bool, int]:
    """Order two adverts of one node. Of equal versions, the one with more fields wins.

    A relay at version 1 strips appended fields, and its copy may be the first to arrive.
    """
    return advert.version, advert.dials is not None, codec.appended_to(advert).count
