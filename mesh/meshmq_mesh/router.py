"""Forwards direct messages and site-to-site frames, by the routes of the link-state database."""

from collections import Counter
from collections.abc import Iterator
from typing import Final, Protocol

from msgspec.structs import replace

from meshmq.envelope import Stamp
from meshmq.envelope_bytes import by_topic
from meshmq.topics import INBOX_PREFIX
from meshmq_mesh.codec import Opaque
from meshmq_mesh.fan_out_set import NOBODY, FanOutSet, FanOutSets
from meshmq_mesh.frames import (
    HOPS_MAX,
    SUBJECTS_OF_VERSION_1,
    Direct,
    Origin,
    Pick,
    SiteToSite,
    Subject,
)
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.network import Network
from meshmq_mesh.policy import CLOSED, Policy

_TENANTS_MAX: Final = 1024  # The most tenants whose fan-out sets are kept.
_JOINABLE_MAX: Final = 16  # How many of the latest frames a run may join.
_GROUPS_MAX: Final = 16_384  # The most shared subscriptions whose turns are kept.


class Host(Protocol):
    """The node that a router belongs to."""

    def deliver_direct(self, tenant: str, stamp: Stamp, envelopes: list[bytes], share: str) -> None:
        """Deliver to one member of a shared subscription or, with "", to ordinary subscribers."""

    def deliver_site_to_site(self, frame: SiteToSite) -> None: ...


class Router:
    def __init__(self, link_state: LinkStateDatabase, network: Network, host: Host) -> None:
        self.link_state = link_state
        self.policy = CLOSED
        self.frames_to_peers = 0  # Frames of direct messages sent within the site.
        self.counters: Counter[str] = Counter()
        self._network = network
        self._host = host
        self._revision = -1
        self._fan_out_sets: dict[str, FanOutSets] = {}  # By tenant.
        self._turns: Counter[tuple[Pick, ...]] = Counter()

    def set_policy(self, policy: Policy) -> None:
        if policy is not self.policy:
            self.policy, self._revision = policy, -1
            self.link_state.advertise(imports=policy.imports, relays=policy.relays)

    def publish(self, tenant: str, stamp: Stamp, envelopes: list[bytes]) -> None:
        """Send messages to all who want them, apart from this node's ordinary subscribers."""
        for fan_out, start, run in _gather(stamp, envelopes, self._runs(tenant, envelopes)):
            origin, sites, nodes = fan_out.origin, fan_out.sites, fan_out.nodes
            origin = self.link_state.routes.origin if origin is None else origin
            if not fan_out.choices:
                self._forward(Direct(origin, tenant, stamp.skip(start), run, sites, nodes))
                continue
            for place, packed in enumerate(run, start):  # Members take turns, message by message.
                picks = tuple([self._choose(members) for members in fan_out.choices])
                self._forward(
                    Direct(origin, tenant, stamp.skip(place), [packed], sites, nodes, picks)
                )

    def send_to_site(
        self,
        site: str,
        subject: Subject,
        payload: bytes,
        *,
        urgent: bool,
        node: str = "",
        origin: Origin | None = None,
    ) -> None:
        """Send a frame to a node of another site, by default its leader. The frame may be lost.

        If the payload holds messages, pass the `origin` whose relays their topics allow.
        """
        origin = origin or self.link_state.routes.origin
        self._route_site_to_site(SiteToSite(origin, site, node, subject, urgent, payload))

    def is_jammed(self, site: str, origin: Origin | None = None) -> bool:
        route = self.link_state.routes.towards(site, origin or self.link_state.routes.origin)
        return route is None or self._network.is_jammed(route.next_node)

    def receive(self, frame: Direct | SiteToSite) -> None:
        if isinstance(frame, SiteToSite):
            self._route_site_to_site(frame)
            return
        own = self.link_state.own
        if own.site in frame.sites:
            # Only one copy crosses a link, so the node that receives it serves the rest of its
            # site.
            for admitted in self._admitted(frame):
                self._fan_out_in_site(admitted)
        if own.node in frame.nodes:
            self._host.deliver_direct(frame.tenant, frame.stamp, frame.envelopes, "")
        sites = tuple(site for site in frame.sites if site != own.site)
        nodes = tuple(node for node in frame.nodes if node != own.node)
        if sites or nodes or frame.picks:
            self._forward(replace(frame, sites=sites, nodes=nodes))

    def receive_unreadable(self, frame: Opaque | None) -> None:
        """Take a later release's frame, or None for one that does not say where it is going."""
        if frame is None:
            self.counters["unreadable_frames"] += 1
        else:
            self._route_site_to_site(frame)

    def _runs(self, tenant: str, envelopes: list[bytes]) -> list[tuple[FanOutSet, int, int]]:
        if self._revision != self.link_state.revision:
            self._revision, self._fan_out_sets = self.link_state.revision, {}
        if (sets := self._fan_out_sets.get(tenant)) is None:
            if len(self._fan_out_sets) >= _TENANTS_MAX:
                self._fan_out_sets.clear()
            sets = self._fan_out_sets[tenant] = FanOutSets(self.link_state, self.policy, tenant)
        return sets.runs(envelopes)

    def _choose(self, members: tuple[Pick, ...]) -> Pick:
        if len(self._turns) > _GROUPS_MAX:
            self._turns.clear()
        self._turns[members] += 1
        return members[self._turns[members] % len(members)]

    def _may_import(self, topic: str) -> bool:
        return topic.startswith(INBOX_PREFIX) or self.policy.may_import(topic)

    def _admitted(self, frame: Direct) -> Iterator[Direct]:
        """Yield the parts of a frame that this site's import list allows.

        The origin checks the list too, but may hold an old one.
        """
        if self.policy.imports is None or frame.origin.site == self.link_state.own.site:
            yield frame
            return
        for is_allowed, start, end in by_topic(frame.envelopes, self._may_import):
            if is_allowed:
                yield replace(
                    frame, stamp=frame.stamp.skip(start), envelopes=frame.envelopes[start:end]
                )

    def _fan_out_in_site(self, frame: Direct) -> None:
        self._host.deliver_direct(frame.tenant, frame.stamp, frame.envelopes, "")
        runs = self._runs(frame.tenant, frame.envelopes)
        for fan_out, start, run in _gather(frame.stamp, frame.envelopes, runs):
            if nodes := fan_out.nodes:
                stamp = frame.stamp.skip(start)
                self._forward(
                    replace(frame, stamp=stamp, envelopes=run, sites=(), nodes=nodes, picks=())
                )

    def _next_node(self, origin: Origin, site: str, node: str) -> str | None:
        if site == self.link_state.own.site:
            return self.link_state.routes.nodes.get(node)
        route = self.link_state.routes.towards(site, origin)
        return route.next_node if route else None

    def _forward(self, frame: Direct) -> None:
        own, origin = self.link_state.own, frame.origin
        by_next_node: dict[str | None, tuple[list[str], list[str], list[Pick]]] = {}
        for site in frame.sites:
            by_next_node.setdefault(self._next_node(origin, site, ""), ([], [], []))[0].append(site)
        for node in frame.nodes:
            by_next_node.setdefault(self._next_node(origin, own.site, node), ([], [], []))[
                1
            ].append(node)
        for pick in frame.picks:
            site, node, share = pick
            if node != own.node:
                by_next_node.setdefault(self._next_node(origin, site, node), ([], [], []))[
                    2
                ].append(pick)
                continue
            for admitted in self._admitted(frame):
                self._host.deliver_direct(frame.tenant, admitted.stamp, admitted.envelopes, share)
        for peer, targets in by_next_node.items():
            if peer is None or frame.hops >= HOPS_MAX or self._network.is_congested(peer):
                self._count("direct_dropped", peer, len(frame.envelopes))
                continue
            if self.link_state.adverts[peer].site != own.site:
                self._count("direct_sent", peer, len(frame.envelopes))
            else:
                self.frames_to_peers += 1
            sites, nodes, picks = tuple(targets[0]), tuple(targets[1]), tuple(targets[2])
            onward = replace(frame, sites=sites, nodes=nodes, picks=picks, hops=frame.hops + 1)
            self.link_state.send(peer, onward)

    def _count(self, what: str, peer: str | None, messages: int) -> None:
        self.counters[what] += messages
        if peer is not None:
            self._network.count(peer, what, messages)

    def _route_site_to_site(self, frame: SiteToSite | Opaque) -> None:
        own, node = self.link_state.own, frame.node
        if frame.site == own.site:
            head = self.link_state.routes.representatives[own.site]
            node = node or (head.node if head.leads else own.node)
            if node == own.node:
                if isinstance(frame, SiteToSite):
                    self._host.deliver_site_to_site(frame)
                else:
                    self.counters["unreadable_frames"] += 1
                return
        peer = self._next_node(frame.origin, frame.site, node)
        if peer is None or frame.hops >= HOPS_MAX:
            return
        is_of_version_1 = isinstance(frame, SiteToSite) and frame.subject in SUBJECTS_OF_VERSION_1
        if not is_of_version_1 and self.link_state.version_of(peer) == 1:
            self.counters["unreadable_frames"] += 1
        elif frame.urgent or not self._network.is_jammed(peer):
            self.link_state.send(peer, replace(frame, hops=frame.hops + 1), urgent=frame.urgent)


def _gather(
    stamp: Stamp, envelopes: list[bytes], runs: list[tuple[FanOutSet, int, int]]
) -> list[tuple[FanOutSet, int, list[bytes]]]:
    """Return the messages of each frame to be sent, with their fan-out set and their first index.

    A run joins an earlier one with the same fan-out set, unless that would change the order for any
    receiver. Messages with ids are never joined, since a frame numbers its messages consecutively.
    """
    frames: list[tuple[FanOutSet, int, list[bytes]]] = []
    for fan_out, start, end in runs:
        if fan_out is NOBODY:
            continue
        earlier = _joinable(frames, fan_out) if frames and not stamp.index else None
        if earlier is None:
            frames.append((fan_out, start, envelopes[start:end]))
        else:
            earlier += envelopes[start:end]
    return frames


def _joinable(
    frames: list[tuple[FanOutSet, int, list[bytes]]], fan_out: FanOutSet
) -> list[bytes] | None:
    for other, _, envelopes in reversed(frames[-_JOINABLE_MAX:]):
        if other == fan_out:
            return envelopes
        if fan_out.may_overlap(other):
            return None
    return None
