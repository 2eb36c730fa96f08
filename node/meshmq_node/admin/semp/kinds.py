"""The base classes for SEMP's kinds of object, such as a queue or a queue's subscription."""

import heapq
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Self

from meshmq.errors import MeshMQError
from meshmq_node.admin.semp import errors
from meshmq_node.admin.semp.attributes import (
    Attributes,
    EffectiveValue,
    Values,
    checked,
    defaults_of,
)
from meshmq_node.admin.services.management import Management
from meshmq_node.admin.services.messages import MessageManagement
from meshmq_node.admin.services.queues import QueueManagement
from meshmq_node.admin.services.replays import ReplayManagement
from meshmq_node.admin.services.rules import RuleManagement
from meshmq_node.admin.services.users import UserManagement
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.statemachine.commands import Command
from meshmq_node.statemachine.semp_notes import Entry
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

VPN_NAME = "msgVpnName"
DEFAULT = "default"  # Every VPN has a client username and profiles of this name.


class Services(NamedTuple):
    gateway: Gateway
    management: Management
    queues: QueueManagement
    messages: MessageManagement
    replays: ReplayManagement
    users: UserManagement
    rules: RuleManagement


class ObjectRef(NamedTuple):
    """A reference to an object, which may not exist, together with the caller's login."""

    services: Services
    login: Login
    api: str  # config, monitor or action.
    kind: "Kind"
    name: str = ""
    above: "ObjectRef | None" = None

    def inside(self, kind: "Kind", name: str) -> Self:
        return self._replace(kind=kind, name=name, above=self)

    @property
    def parent(self) -> "ObjectRef":
        return self.above or self

    @property
    def identity(self) -> Values:
        """The identifying attributes of this object and of its parents."""
        own = zip(self.kind.keys, self.name.split(",", len(self.kind.keys) - 1), strict=False)
        return (self.above.identity if self.above else {}) | dict(own)

    @property
    def state(self) -> State:
        return self.services.management.status.state

    @property
    def tenant(self) -> Tenant:
        return self.services.management.find_tenant(self.identity[VPN_NAME])

    def check_can_enforce(self, subject: str) -> None:
        """Raise MeshMQError if the site is at version 1, whose nodes ignore restrictions."""
        gateway = self.services.gateway
        if gateway.site_version < 2:
            raise MeshMQError(gateway.upgrade_unfinished(f"way to enforce this {subject}"))

    async def values(self) -> Values:
        """Return the object's attributes. Raises MeshMQError if it does not exist."""
        if (values := await self.kind.read(self)) is None:
            raise errors.not_found(",".join(self.kind.keys), self.name)
        return values


class Change(NamedTuple):
    commands: Sequence[Command] = ()
    notes: Sequence[Entry] = ()


class Action(NamedTuple):
    run: Callable[[ObjectRef, Values], Awaitable[object]]
    attributes: Attributes = MappingProxyType({})


Row = tuple[str, Values | None]  # A name and its values. None means that they are read when needed.


class Kind:
    """One kind of object. A method that takes `parent` is about the whole collection."""

    collection = ""
    keys: tuple[str, ...] = ()
    attributes: Attributes = MappingProxyType({})
    children: tuple["Kind", ...] = ()
    actions: Mapping[str, Action] = MappingProxyType({})
    monitor_attributes: tuple[str, ...] = ()  # The attributes that only the monitor API shows.
    apis: tuple[str, ...] = ("config", "monitor", "action")
    methods: tuple[str, ...] = ("GET", "POST", "PUT", "PATCH", "DELETE")

    def names(self, parent: ObjectRef) -> Collection[str]:
        return ()

    def count(self, parent: ObjectRef) -> int:
        return len(self.names(parent))

    async def page(self, parent: ObjectRef, after: str, limit: int) -> tuple[Iterable[Row], bool]:
        """Return the rows after this name, and whether more follow."""
        found = heapq.nsmallest(limit + 1, (each for each in self.names(parent) if each > after))
        rows: list[Row] = [(name, None if self.attributes else {}) for name in found[:limit]]
        return rows, len(found) > limit

    async def read(self, ref: ObjectRef) -> Values | None:
        """Return the object's attributes, or None if there is no such object."""
        return {} if ref.name in self.names(ref.parent) else None

    def effective_values(self, ref: ObjectRef) -> Mapping[str, EffectiveValue]:
        """Return the attributes that no request can change. The object need not exist yet.

        These override a note, since one from version 1 may hold other values.
        """
        return {}

    def monitor_values(self, ref: ObjectRef) -> Values:
        return {}

    def given(self, document: Values, identity: Values) -> Values:
        """Return the attributes that a request's body sets. Raises MeshMQError."""
        return checked(document, self.attributes, identity)

    def merged(self, old: Values, kept: Values, given: Values) -> Values:
        """Return the object's new attributes. `kept` is the part of `old` that stays.

        Raises MeshMQError.
        """
        return defaults_of(self.attributes) | kept | given

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        """Return the change for the caller to commit, as `remove` does. Raises MeshMQError."""
        raise errors.bad_method("changes", ["GET"])

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        raise errors.bad_method("DELETE", ["GET"])


class Nested(Kind):
    """Objects that are stored in a hidden attribute of their parent, and written through it."""

    maximum = 1000

    def field(self) -> str:
        return f"_{self.collection}"

    def members(self, parent: ObjectRef) -> dict[str, Values]:
        raise NotImplementedError

    def names(self, parent: ObjectRef) -> Collection[str]:
        return self.members(parent)

    async def read(self, ref: ObjectRef) -> Values | None:
        found = self.members(ref.parent).get(ref.name)
        return None if found is None else defaults_of(self.attributes) | found

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        members = self.members(ref.parent) | {ref.name: new}
        if old is None and len(members) > self.maximum:
            raise errors.not_allowed(
                f"There can be at most {self.maximum:,} {self.collection} here."
            )
        return await self._replace(ref.parent, members)

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        members = dict(self.members(ref.parent))
        del members[ref.name]
        return await self._replace(ref.parent, members)

    async def _replace(self, parent: ObjectRef, members: dict[str, Values]) -> Change:
        old = await parent.values()
        return await parent.kind.write(parent, old, old | {self.field(): members})


class UnsupportedCollection(Kind):
    """A collection that is always empty, because MeshMQ has no such thing."""

    def __init__(self, collection: str, keys: tuple[str, ...], advice: str) -> None:
        self.collection, self.keys, self._advice = collection, keys, advice

    def given(self, document: Values, identity: Values) -> Values:
        raise errors.absent(self.collection, self._advice)


def apply_difference(
    present: Iterable[str], old: Iterable[str], new: Iterable[str]
) -> tuple[str, ...]:
    """Apply the difference between `old` and `new` to `present`, keeping its other items."""
    gone, before = set(old) - set(new), set(old)
    kept = (each for each in present if each not in gone)
    return tuple(dict.fromkeys((*kept, *(each for each in new if each not in before))))
