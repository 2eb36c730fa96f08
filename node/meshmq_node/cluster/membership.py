"""Tracks which peers belong to this node's site, asks to be listed in it, and removes nodes.

founding.py chooses a new node's site, and learners.py has the leader's side of joining.
"""

import contextlib
from typing import Final, Protocol

import structlog
from msgspec.structs import replace

from meshmq.version import __version__
from meshmq_consensus.disk import DiskFull
from meshmq_consensus.membership import Membership, is_majority
from meshmq_consensus.replica import Replica
from meshmq_mesh.network import Network, Peer
from meshmq_mesh.versions import NEWEST, OLDEST
from meshmq_node.base.context import Clock, Halt
from meshmq_node.cluster import identity, site_frames
from meshmq_node.cluster.fencing import Fencing
from meshmq_node.cluster.founding import Founding, NodeAddresses
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.learners import Learners
from meshmq_node.cluster.site_frames import Declined, Join, Presence, Remove

log = structlog.get_logger()

_ASK_INTERVAL_S: Final = 0.25


class Removed(Halt):
    """The site no longer lists this node, so the node stops without having failed."""


class Host(Protocol):
    """What the membership manager needs from the node's core."""

    def skipped_entries(self) -> tuple[int, ...]: ...

    def site_version(self) -> int: ...

    def why_refused(self, name: str, presence: Presence) -> str:
        """Why a peer of this site cannot share its log, or "" if it can."""

    def peer_admitted(self, peer: str, presence: Presence) -> None: ...

    def peer_dismissed(self, peer: str) -> None: ...


class MembershipManager:
    """This node's dealings with its peers about who belongs to the site.

    The list of members itself is the log's `Membership`. A connected peer is "admitted" once its
    `Presence` shows that it has the same incarnation of the site and can share its log.
    """

    def __init__(
        self,
        me: Identity,
        addresses: NodeAddresses,
        replica: Replica,
        network: Network,
        clock: Clock,
        fencing: Fencing,
        host: Host,
    ) -> None:
        self.me = me
        self.connected: dict[str, Peer] = {}
        self.admitted: dict[str, None] = {}  # The connected peers that share this site's log.
        self.refused: dict[str, str] = {}  # The peers that cannot share it, with the reason.
        self.waiting_for = ""  # Why this node is not yet a voter.
        self.is_removed = False
        self._address = addresses.address
        self._clients = addresses.clients
        self._seeds = addresses.seeds
        self._is_standby = addresses.is_standby
        self._fencing = fencing
        self._replica = replica
        self._network = network
        self._clock = clock
        self._host = host
        self._presences: dict[str, Presence] = {}
        self._announced: Presence | None = None
        self._learners = Learners(
            me, addresses.address, self.connected, self.admitted, replica, network
        )
        self._ask_at = 0.0
        self.founding = Founding(
            me, addresses, self.connected, self._presences, fencing, replica.store.disk, clock
        )

    @property
    def membership(self) -> Membership:
        return self._replica.log.membership_at(self._replica.applied_index)

    @property
    def full_disk(self) -> str | None:
        """The name of a running member whose disk is full.

        One such member is enough to matter, because every node stores every message.
        """
        if self._replica.space.is_full:
            return self.me.name
        for peer in self.admitted:
            if self._presences[peer].is_disk_full and self._is_awaited(peer):
                return self.connected[peer].name
        return None

    def _is_awaited(self, peer: str) -> bool:
        is_listed = self.membership.find(peer) is not None
        return is_listed and not self._replica.log.membership.may_fall_behind(peer)

    @property
    def is_counted(self) -> bool:
        """Whether this node is no learner, both in the applied membership and in the log's latest.

        The applied membership is certain, but the latest is the one in force.
        """
        memberships = self.membership, self._replica.log.membership
        return all(self.me.id in each.voters + each.standbys for each in memberships)

    def is_reachable(self, node: str) -> bool:
        return node == self.me.id or node in self.admitted

    def presence_of(self, node: str) -> Presence | None:
        return self._presence() if node == self.me.id else self._presences.get(node)

    def survives_without(self, node: str) -> bool:
        """Whether the remaining nodes that are up could commit, if `node` were removed."""
        left, up = self._replica.log.membership.without(node), {self.me.id, *self.admitted}
        has_standby = not left.awaits_standby or is_majority(up, left.standbys)
        return has_standby and is_majority(up, left.voters)

    def addresses(self) -> set[str]:
        """Return the addresses that this node should dial."""
        members = self._replica.log.membership.members
        if not self._replica.log.membership.find(self.me.id):
            reported = [self._presences[peer].membership for peer in self.admitted]
            members += tuple(member for membership in reported for member in membership.members)
        found = {member.address for member in members if member.id != self.me.id}
        if self._replica.store.damage:
            found.update(self.me.peers)
        # A restored node is listed with no address until it has told the site.
        return (found - {self._address, ""}) | set(self._seeds)

    def peer_up(self, peer: Peer) -> None:
        self.connected[peer.id] = peer
        site_frames.send(self._network, peer.id, self._presence())

    def peer_down(self, peer: str) -> None:
        tables = self.connected, self.admitted, self.refused, self._presences, self._learners.asking
        for table in tables:
            table.pop(peer, None)

    def receive_presence(self, peer: str, presence: Presence) -> None:
        before = self._presences.get(peer)
        self._presences[peer] = presence
        self._review_peers()
        is_news = before is None or before.incarnation != presence.incarnation
        if is_news and self.founding.is_of_other_site(presence):
            log.warning(
                "a peer belongs to another site of the same name, and is ignored",
                peer=self.connected[peer].name,
                remedy="Correct --peer, or empty that node's data folder to let it join.",
            )

    def _review_peers(self) -> None:
        for peer, presence in self._presences.items():
            if presence.generation is not None:
                self._fencing.hear(presence.generation, is_established=presence.is_established)
            if self.me.founders and self.founding.is_of_other_site(presence):
                self.founding.halt_if_mistaken(peer, presence, len(self.membership.members))
        self._admit()

    def receive(self, peer: str, frame: Join | Declined | Remove) -> None:
        match frame:
            case Join() if self._replica.leading:
                self._learners.asking[peer] = frame.is_standby
            case Declined():
                self._wait(frame.reason)
            case Remove() if self._replica.leading:
                self.remove(frame.node)

    def remove(self, node: str) -> None:
        """Take one step towards removing a node. Repeat it until the node is no longer listed."""
        replica = self._replica
        if not replica.leading:
            if replica.leader is not None:
                site_frames.send(self._network, replica.leader, Remove(node))
        elif node == self.me.id:
            replica.transfer_leadership()
        elif replica.log.membership.find(node) and self.survives_without(node):
            replica.change_membership(replica.log.membership.without(node))

    def step(self) -> None:
        if not self.me.incarnation:
            self._join_or_found()
        store = self._replica.store
        if self.me.incarnation and self.me.founders and not (store.header or store.damage):
            self._replica.found(Membership(self.me.founders))
        if (presence := self._presence()) != self._announced:
            self._announce(presence)
            self._admit()
        if self._clock.now >= self._ask_at:
            self._ask_at = self._clock.now + _ASK_INTERVAL_S
            self._review_peers()  # Applying the log may have made a peer one that is refused.
            self._stay_listed()
            if self._replica.leading:
                self._learners.review()

    def _join_or_found(self) -> None:
        try:
            reason = self.founding.join_or_found()
        except Halt:
            self._announce(self._presence())  # So that the peers stop too, and do not wait.
            raise
        if reason:
            self._wait(reason)
        elif self.me.incarnation:
            self.waiting_for = ""

    def _announce(self, presence: Presence) -> None:
        self._announced = presence
        for peer in self.connected:
            site_frames.send(self._network, peer, presence)

    def _presence(self) -> Presence:
        me, replica = self.me, self._replica
        # A node that is catching up is sent no new messages, so its full disk stops no publisher.
        is_full = replica.space.is_full and not replica.is_catching_up
        return Presence(
            me.incarnation,
            me.founders,
            self.membership,
            self._clients,
            is_full,
            __version__,
            (OLDEST, NEWEST),
            self._host.skipped_entries(),
            self._host.site_version(),
            self._is_standby,
            me.generation,
            me.generation is not None and self._fencing.is_established,
        )

    def _admit(self) -> None:
        for peer, presence in self._presences.items():
            if not presence.incarnation == self.me.incarnation != "":
                self._dismiss(peer)  # One of the two has entered a new generation.
            elif reason := self._host.why_refused(self.connected[peer].name, presence):
                self._refuse(peer, reason)
            elif peer not in self.admitted:
                self.refused.pop(peer, None)
                self.admitted[peer] = None
                self._host.peer_admitted(peer, presence)

    def _refuse(self, peer: str, reason: str) -> None:
        if self.refused.get(peer) == reason:
            return
        self.refused[peer] = reason
        log.warning("refused a peer", reason=reason)
        site_frames.send(self._network, peer, Declined(reason))
        self._dismiss(peer)

    def _dismiss(self, peer: str) -> None:
        if peer in self.admitted:
            self._host.peer_dismissed(peer)
            del self.admitted[peer]
            self._learners.asking.pop(peer, None)

    def _wait(self, reason: str) -> None:
        if reason != self.waiting_for:
            self.waiting_for = reason
            log.info("waiting", reason=reason)

    def _stay_listed(self) -> None:
        reported = [self._presences[peer].membership for peer in self.admitted]
        if any(self.me.id in membership.removed for membership in [self.membership, *reported]):
            self.is_removed = True
            return
        self._remember_peers()
        # Use the applied membership, because a leader that then lost its term may have listed this
        # node in an entry that is never committed.
        listed = self.membership.find(self.me.id)
        if listed is None or listed.address != self._address:
            request = Join(self._is_standby or self._fencing.is_left_behind)
            for peer in self.admitted:
                site_frames.send(self._network, peer, request)
        elif listed.voter and self._replica.leader is not None:
            self.waiting_for = ""

    def _remember_peers(self) -> None:
        members = self.membership.members
        peers = tuple(member.address for member in members if member.id != self.me.id)
        if members and peers != self.me.peers:
            with contextlib.suppress(DiskFull):  # The next round tries again.
                identity.save(self._replica.store.disk, replace(self.me, peers=peers))
                self.me.peers = peers
