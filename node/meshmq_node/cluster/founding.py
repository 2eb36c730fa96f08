"""Gives a new node its site: that of a running peer, or one that it founds with its peers.

A site is founded only when every listed peer is empty, and all have stored the same list of ids. A
peer that does not answer therefore prevents founding.
"""

import hashlib
from dataclasses import dataclass
from typing import Final

import structlog

from meshmq.version import __version__
from meshmq_consensus.disk import Disk
from meshmq_consensus.membership import Member, Membership
from meshmq_mesh.network import Peer
from meshmq_node.base.context import Clock, Halt
from meshmq_node.cluster import identity
from meshmq_node.cluster.fencing import Fencing
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.site_frames import Presence

log = structlog.get_logger()

# A site that grew from one node has a first node with no --peer. If that node is wiped, it must
# give the others time to connect to it before it founds a site of its own.
_LISTEN_S: Final = 0.75
_NO_SITE_FOR_STANDBY: Final = "A standby joins a running site, and none has answered at {seeds}."
# A leader at version 1 would take a standby for a voter.
_TOO_OLD_FOR_STANDBY: Final = (
    "The site is at version 1, which has no standby. Finish its upgrade: start all of its nodes "
    f"on release {__version__}. This node then joins by itself."
)


@dataclass(frozen=True, slots=True)
class NodeAddresses:
    address: str  # Where peers reach this node.
    clients: str  # Where clients reach this node.
    seeds: tuple[str, ...]  # The configured peers.
    is_standby: bool = False  # Whether a new node joins the site's standby, and not its voters.


class Founding:
    def __init__(
        self,
        me: Identity,
        addresses: NodeAddresses,
        connected: dict[str, Peer],
        presences: dict[str, Presence],
        fencing: Fencing,
        disk: Disk,
        clock: Clock,
    ) -> None:
        """`connected` and `presences` are the membership manager's, which keeps them current."""
        self._me = me
        self._addresses = addresses
        self._connected = connected
        self._presences = presences
        self._fencing = fencing
        self._disk = disk
        self._clock = clock
        self._reached: dict[str, str] = {}  # The node at each seed address.
        self._alone_at = clock.now + _LISTEN_S

    def address_reached(self, address: str, node: str) -> None:
        if address in self._addresses.seeds:
            self._reached[address] = node

    def join_or_found(self) -> str:
        """Join the site of a configured peer, or else try to found one with those peers.

        Returns what it waits for, if that is worth saying. Any node with the secret could have
        dialled this one, so a peer that merely connected counts only if its site lists this node's
        name and address.
        """
        others = sorted(set(self._reached.values()) & set(self._presences))
        presences = [self._presences[peer] for peer in others]
        claimants = [each for each in self._presences.values() if self._lists_earlier_id(each)]
        if founded := next((each for each in presences + claimants if each.incarnation), None):
            is_founder = any(member.id == self._me.id for member in founded.founders)
            if self._addresses.is_standby and founded.site_version < 2:
                return _TOO_OLD_FOR_STANDBY
            self._me.generation = founded.generation
            self._save(founded.incarnation, founded.founders if is_founder else ())
            return ""
        seeds, is_listening = self._addresses.seeds, self._clock.now < self._alone_at
        if self._addresses.is_standby:
            return "" if is_listening else _NO_SITE_FOR_STANDBY.format(seeds=", ".join(seeds))
        if any(map(_was_promoted, self._presences.values())):
            return "The site lives on in its promoted standby. Add --standby, and --peer it."
        if is_listening and not seeds:
            return ""
        heard = {self._me.id, *others}
        if silent := [seed for seed in seeds if self._reached.get(seed) not in heard]:
            return f"To found the site, every peer must answer. Not yet: {', '.join(silent)}."
        return self._try_to_found(others)

    def _try_to_found(self, others: list[str]) -> str:
        others = [peer for peer in others if not self._presences[peer].is_standby]
        presences = [self._presences[peer] for peer in others]
        membership = Membership((Member(self._me.id, self._me.name, self._addresses.address),))
        for peer in map(self._connected.__getitem__, others):
            membership = membership.with_member(Member(peer.id, peer.name, peer.address))
        if membership.members != self._me.founders:
            self._save("", membership.members)
        if all(presence.founders == membership.members for presence in presences):
            self._found(membership.members)
        elif all(presence.founders for presence in presences):
            return "To found the site, all must list the same peers. Check each --peer list."
        return ""

    def _found(self, founders: tuple[Member, ...]) -> None:
        names = [member.name for member in founders]
        if len(set(names)) < len(names) or len(names) not in (1, 3, 5):
            raise Halt(
                f"A site cannot be founded by {', '.join(names)}. "
                "List 1, 3 or 5 nodes with --peer, and give each its own --name."
            )
        digest = hashlib.sha256(" ".join(member.id for member in founders).encode())
        self._save(digest.hexdigest()[:16], founders)

    def _save(self, incarnation: str, founders: tuple[Member, ...]) -> None:
        self._me.incarnation, self._me.founders = incarnation, founders
        others = [member.address for member in founders if member.id != self._me.id]
        self._me.peers = tuple(others) if founders else self._addresses.seeds
        identity.save(self._disk, self._me)
        if incarnation:
            log.info(
                "founded the site" if founders else "joining the site", incarnation=incarnation
            )

    def is_of_other_site(self, presence: Presence) -> bool:
        """Another generation of this same site does not count, and is left to the fencing."""
        if presence.incarnation in ("", self._me.incarnation) or not self._me.incarnation:
            return False
        theirs = presence.generation.incarnations if presence.generation else [presence.incarnation]
        return set(theirs).isdisjoint(self._fencing.generation.incarnations)

    def halt_if_mistaken(self, peer: str, presence: Presence, member_count: int) -> None:
        """Call if this node founded its site, and a peer is of another site of that name."""
        name = self._connected[peer].name
        is_alone = len(self._me.founders) == member_count == 1
        if is_alone and self._lists_earlier_id(presence):
            raise Halt(
                f"This node founded a site of its own, but {name} has it as a "
                "member of a running site. To rejoin that, empty its data folder and add --peer."
            )
        if self._addresses.is_standby and peer in self._reached.values():
            raise Halt(
                f"This node cannot be a standby for {name}: its data folder holds another site of "
                "the same name. Nothing was changed. Give it an empty folder."
            )
        if _was_promoted(presence):
            # The lost region's machines have come back with empty disks, and their old flags.
            raise Halt(
                f"This node founded a site of its own, but the site lives on at {name}, which was "
                "promoted. If it has accepted messages, no salvage can reach them: first run it "
                "at another address, and drain its queues. Then start it with an empty data "
                "folder, --standby and --peer."
            )

    def _lists_earlier_id(self, presence: Presence) -> bool:
        return any(
            (member.name, member.address) == (self._me.name, self._addresses.address)
            and member.id != self._me.id
            for member in presence.membership.members
        )


def _was_promoted(presence: Presence) -> bool:
    return presence.is_established and bool(presence.generation and presence.generation.heirs)
