"""How a file carries SEMP's restrictions: client profiles, and the key `semp` of other objects."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from meshmq.errors import MeshMQError, invalid, quoted
from meshmq_node.admin.semp.attributes import check_label
from meshmq_node.admin.services import request_bodies, restrictions
from meshmq_node.admin.services.restrictions import (
    CLIENT_PROFILES_MAX,
    DEFAULT_CLIENT_PROFILE,
    OfClientProfile,
    OfProfile,
    OfUser,
    Restrictions,
)
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.semp_notes import Attributes, SempNotes
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

KEY = "semp"
CLIENT_PROFILES = "client_profiles"


class _Noted(NamedTuple):
    shape: type[Restrictions]
    kind: str  # The kind under which the object's note is stored.
    queue_kind: QueueKind = QueueKind.ORDINARY

    def note_name(self, name: str) -> str:
        """A topic endpoint's note is stored under the full name of its queue."""
        return self.queue_kind.queue_name(name)


# The sections of a file whose objects may have the key `semp`.
RESTRICTED = {
    "queues": _Noted(restrictions.OfQueue, "queue"),
    "topic_endpoints": _Noted(restrictions.OfEndpoint, "queue", QueueKind.TOPIC_ENDPOINT),
    "replay_log": _Noted(restrictions.OfReplayLog, "replay-log"),
    "profiles": _Noted(OfProfile, "profile"),
    "users": _Noted(OfUser, "user"),
}
_NOTED = RESTRICTED | {CLIENT_PROFILES: _Noted(OfClientProfile, "client-profile")}


def client_profiles(tenant: Tenant) -> dict[str, OfClientProfile]:
    notes = tenant.semp_notes.of("client-profile")
    return {name: OfClientProfile.of(note) for name, note in notes.items()}


def check_client_profile(name: str, _: OfClientProfile) -> None:
    check_label("client profile's name", name)


def put_client_profile(tenant: str, name: str, new: OfClientProfile | None) -> commands.Noted:
    """Return the bare command. A plan uses `Notes`, which adds the revision and keeps the note."""
    note = None if new is None else new.merged_into({})
    return commands.Noted(tenant, 0, [], [("client-profile", name, note)])


class Notes:
    """A tenant's notes at one moment, and the changes that a plan has for them."""

    def __init__(self, state: State, tenant: str) -> None:
        found = state.tenants.get(tenant)
        self._tenant = tenant
        self._seen = found.semp_notes.capture() if found else SempNotes()
        self._client_profiles = {DEFAULT_CLIENT_PROFILE, *self._seen.of("client-profile")}
        self._holders = {
            (kind, name): OfUser.of(note).client_profile_name
            for kind in ("user", "delivery-point")
            for name, note in self._seen.of(kind).items()
        }

    def present(self, section: str, name: str) -> Restrictions:
        return _NOTED[section].shape.of(self._note(section, name))

    def _note(self, section: str, name: str) -> Attributes:
        return self._seen.of(_NOTED[section].kind).get(_NOTED[section].note_name(name), {})

    def shown(self, section: str, name: str) -> dict[str, Any]:
        """Return the `semp` key that an export adds to an object's settings, if it needs one."""
        document = self.present(section, name).document() if section in RESTRICTED else None
        return {KEY: document} if document else {}

    def checked(self, section: str, given: object) -> Restrictions:
        """Raises MeshMQError."""
        if not isinstance(given, dict):
            raise invalid("setting", "It must hold SEMP's attributes.", "Write {} for none.")
        new = request_bodies.convert(given, RESTRICTED[section].shape)
        if isinstance(new, OfUser) and new.client_profile_name not in self._client_profiles:
            message = f"There is no client profile {quoted(new.client_profile_name)}."
            raise invalid("setting", message, f"Add it to {CLIENT_PROFILES}.")
        if isinstance(new, OfProfile):
            from meshmq_node.admin.semp import acl_profiles  # An idle node loads little of SEMP.

            for network in new.client_connect_exceptions:
                restrictions.check_network(network)
            for share in new.subscribe_share_name_exceptions:
                acl_profiles.check_exception("subscribeShareName", share)
        # The round trip sorts the lists, so that they compare equal to stored ones.
        return new.of(new.merged_into({}))

    def put(self, section: str, name: str, new: Restrictions) -> commands.Noted:
        """Raises MeshMQError."""
        note = new.merged_into(self._note(section, name))
        if isinstance(new, OfUser):
            self._holders["user", name] = new.client_profile_name
        elif isinstance(new, OfClientProfile) and name not in self._client_profiles:
            if len(self._client_profiles) >= CLIENT_PROFILES_MAX:
                raise MeshMQError(problems.too_many("client profiles", CLIENT_PROFILES_MAX))
            self._client_profiles.add(name)
        entry = _NOTED[section].kind, _NOTED[section].note_name(name), note or None
        return commands.Noted(
            self._tenant, self._seen.revision, [restrictions.recheck_rights(self._tenant)], [entry]
        )

    def forget_user(self, name: str) -> None:
        self._holders.pop(("user", name), None)

    def deletions(self, named: set[str]) -> Iterator[tuple[str, commands.Noted]]:
        """Yield a deletion for each unused client profile that the file does not name.

        Profiles in use stay, so that pruning never gives a user more rights.
        """
        kept = {DEFAULT_CLIENT_PROFILE, *named, *self._holders.values()}
        for name in sorted(self._client_profiles - kept, reverse=True):
            command = put_client_profile(self._tenant, name, None)
            yield name, replace(command, revision=self._seen.revision)


def in_sequence(changes: Iterable[commands.Command]) -> Iterator[commands.Command]:
    """Adjust each command's expected revision, since every change to a tenant's notes raises it."""
    earlier = Counter[str]()
    for change in changes:
        if isinstance(change, commands.Noted):
            yield replace(change, revision=change.revision + earlier[change.tenant])
            earlier[change.tenant] += 1
        else:
            yield change
