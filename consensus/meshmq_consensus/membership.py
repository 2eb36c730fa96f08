"""Who belongs to a site, and the single steps by which that may change."""

from collections.abc import Container, Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

_REMOVED_REMEMBERED = 64


class Member(Struct, frozen=True, array_like=True):
    id: str
    name: str
    address: str
    # A learner is sent the log, but is not counted. A standby node with this set is counted among
    # the standby, and votes only in a promotion.
    voter: bool = True
    is_standby: bool = False


class Membership(Struct, frozen=True, array_like=True, dict=True):
    """A full configuration. It is in force from the moment that it is in a node's log."""

    members: tuple[Member, ...] = ()
    removed: tuple[str, ...] = ()  # So that a removed node which still runs cannot rejoin.
    is_async: bool = False  # Whether entries are committed without waiting for the standby.
    # Raft's joint consensus, while the voters and the standby swap roles. A node of either may
    # lead, and elections and commits need most of both.
    is_swapping: bool = False

    @cached_property
    def voters(self) -> list[str]:
        return [member.id for member in self.members if member.voter and not member.is_standby]

    @cached_property
    def standbys(self) -> list[str]:
        """The standby nodes that have caught up once, and so are counted."""
        return [member.id for member in self.members if member.voter and member.is_standby]

    @cached_property
    def electors(self) -> list[str]:
        return self.voters + self.standbys if self.is_swapping else self.voters

    @cached_property
    def awaits_standby(self) -> bool:
        """Whether an entry is committed only when most standby nodes have it too."""
        return bool(self.standbys) and (self.is_swapping or not self.is_async)

    @cached_property
    def by_id(self) -> dict[str | None, Member]:
        return {member.id: member for member in self.members}

    def find(self, node_id: str | None) -> Member | None:
        return self.by_id.get(node_id)

    def is_standby(self, node_id: str) -> bool:
        return node_id in self.by_id and self.by_id[node_id].is_standby

    def may_fall_behind(self, node_id: str) -> bool:
        """Whether this is a standby node for which the site never waits."""
        return self.is_standby(node_id) and not (self.awaits_standby and node_id in self.standbys)

    def would_elect(self, nodes: Container[str]) -> bool:
        has_standby = not self.is_swapping or is_majority(nodes, self.standbys)
        return has_standby and is_majority(nodes, self.voters)

    def with_member(self, member: Member) -> "Membership":
        others = [other for other in self.members if other.id != member.id]
        return replace(self, members=tuple(sorted([*others, member], key=lambda m: (m.name, m.id))))

    def without(self, node_id: str) -> "Membership":
        members = tuple(member for member in self.members if member.id != node_id)
        removed = (*self.removed, node_id)[-_REMOVED_REMEMBERED:]
        return replace(self, members=members, removed=removed)

    def swapped(self) -> "Membership":
        members = tuple(replace(each, is_standby=not each.is_standby) for each in self.members)
        return replace(self, members=members, is_swapping=False)

    def taken_over(self) -> "Membership":
        """The standby alone, as the voters."""
        swapped = self.swapped()
        members = tuple(each for each in swapped.members if not each.is_standby)
        return replace(swapped, members=members)


def is_majority(nodes: Container[str], group: Sequence[str]) -> bool:
    return sum(each in nodes for each in group) * 2 > len(group)


def held_by_most(last_indexes: list[int]) -> int:
    """Given how far each node of a group has the log, return how far a majority of them have it."""
    return sorted(last_indexes)[(len(last_indexes) - 1) // 2]
