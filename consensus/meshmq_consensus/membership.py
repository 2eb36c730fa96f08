"""Who belongs to a site, and the single steps by which that may change."""

from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

_REMOVED_REMEMBERED = 64


class Member(Struct, frozen=True, array_like=True):
    id: str
    name: str
    address: str
    voter: bool = True  # A learner is sent the log, but is not counted.


class Membership(Struct, frozen=True, array_like=True, dict=True):
    """A full configuration. It is in force from the moment that it is in a node's log."""

    members: tuple[Member, ...] = ()
    removed: tuple[str, ...] = ()  # So that a removed node which still runs cannot rejoin.

    @cached_property
    def voters(self) -> list[str]:
        return [member.id for member in self.members if member.voter]

    @cached_property
    def by_id(self) -> dict[str | None, Member]:
        return {member.id: member for member in self.members}

    def find(self, node_id: str | None) -> Member | None:
        return self.by_id.get(node_id)

    def with_member(self, member: Member) -> "Membership":
        others = [other for other in self.members if other.id != member.id]
        return replace(self, members=tuple(sorted([*others, member], key=lambda m: (m.name, m.id))))

    def without(self, node_id: str) -> "Membership":
        return Membership(
            tuple(member for member in self.members if member.id != node_id),
            (*self.removed, node_id)[-_REMOVED_REMEMBERED:],
        )
