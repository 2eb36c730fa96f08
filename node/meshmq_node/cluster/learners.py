"""The leader's side of joining: a new node is a learner, and votes once it has caught up."""

from collections import deque

from msgspec.structs import replace

from meshmq.errors import quoted
from meshmq_consensus.membership import Member, Membership
from meshmq_consensus.replica import Replica
from meshmq_mesh.network import Network, Peer
from meshmq_node.cluster import site_frames
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.site_frames import Declined

NODES_MAX = 5
STANDBY_NODES_MAX = 3
# A standby node may be this many rounds behind, since its round trip may be longer than one.
_STANDBY_ROUNDS = 4


class Learners:
    """Makes at most one membership change each round.

    A joining node repeats its request until it finds itself listed, so none need be remembered.
    """

    def __init__(
        self,
        me: Identity,
        address: str,
        connected: dict[str, Peer],
        admitted: dict[str, None],
        replica: Replica,
        network: Network,
    ) -> None:
        """`connected` and `admitted` belong to the membership manager, which keeps them current."""
        self.asking: dict[str, bool] = {}  # True for those that ask to join the standby.
        self._me = me
        self._address = address
        self._connected = connected
        self._admitted = admitted
        self._replica = replica
        self._network = network
        # The commit index of each recent round. To be counted, a learner must reach the last one.
        self._commit_indexes = deque([0], maxlen=_STANDBY_ROUNDS)

    def review(self) -> None:
        """Call once a round, while this node leads."""
        replica, me = self._replica, self._me
        membership, commit_indexes = replica.log.membership, list(self._commit_indexes)
        self._commit_indexes.append(replica.commit_index)
        asking, self.asking = self.asking, {}
        own = Peer(me.id, me.name, me.site, self._address, False)
        for peer in [own, *map(self._connected.__getitem__, asking)]:
            if new := self._with_learner(membership, peer, is_standby=asking.get(peer.id, False)):
                replica.change_membership(new)
                return
        for member in membership.members:
            if member.voter or member.id not in self._admitted or replica.leading is None:
                continue
            caught_up_index = commit_indexes[0 if member.is_standby else -1]
            if replica.leading.followers[member.id].match_index >= caught_up_index > 0:
                # A wiped node's old id is removed first. If both ids voted, the site would survive
                # one failure fewer.
                old = self._replaced_member(membership, member.id, member.name, member.address)
                if old and membership.awaits_standby and membership.standbys == [old.id]:
                    continue  # Only an operator may let the site go on without its standby.
                promoted = membership.with_member(replace(member, voter=True))
                replica.change_membership(membership.without(old.id) if old else promoted)
                return

    def _with_learner(
        self, membership: Membership, peer: Peer, *, is_standby: bool
    ) -> Membership | None:
        if (listed := membership.find(peer.id)) is not None:
            moved = replace(listed, name=peer.name, address=peer.address)
            return None if moved == listed else membership.with_member(moved)
        if peer.id in membership.removed:
            return None
        names = {member.name for member in membership.members}
        old = self._replaced_member(membership, peer.id, peer.name, peer.address)
        if old is not None and not old.voter:
            return membership.without(old.id)  # The node was wiped again before it had caught up.
        # The regions may have swapped roles since a wiped node's flags were written.
        is_standby = old.is_standby if old else is_standby
        group = {member.name for member in membership.members if member.is_standby == is_standby}
        if old is None and peer.name in names:
            reason = f"A running node is already named {quoted(peer.name)}. Choose another --name."
        elif old is None and is_standby and len(group) >= STANDBY_NODES_MAX:
            reason = f"The standby has {len(group)} nodes already. Remove one first."
        elif old is None and len(group) >= NODES_MAX:
            reason = f"The site has {NODES_MAX} nodes already. Remove one first."
        else:
            return membership.with_member(
                Member(peer.id, peer.name, peer.address, voter=False, is_standby=is_standby)
            )
        site_frames.send(self._network, peer.id, Declined(reason))
        return None

    def _replaced_member(
        self, membership: Membership, node: str, name: str, address: str
    ) -> Member | None:
        """Return the absent member, a learner first, whose name or address a node now has."""
        for member in sorted(membership.members, key=lambda each: each.voter):
            is_absent = member.id not in (node, self._me.id, *self._admitted)
            if is_absent and (member.name == name or member.address == address):
                return member
        return None
