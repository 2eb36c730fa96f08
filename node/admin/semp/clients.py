"""Client usernames, which are users, and client profiles, which limit nothing here."""

from collections.abc import Collection, Mapping

from meshmq.errors import quoted
from node.admin.semp import errors, unhonoured
from node.admin.semp.acl_profiles import ALLOWS_ALL
from node.admin.semp.attributes import (
    Attribute,
    InForce,
    Values,
    check_label,
    defaults_of,
    fixed,
    text,
)
from node.admin.semp.kinds import DEFAULT, Change, Kind, Place
from node.admin.users import PASSWORD_CHARACTERS_MAX, UserChanges
from node.broker import commands
from node.broker.users import User

_CLIENT_PROFILES_MAX = 1000
_CLIENT_PROFILE = "clientProfileName"
_USERNAME = {
    "enabled": Attribute(False),
    "password": text(most=PASSWORD_CHARACTERS_MAX, is_secret=True),
    "aclProfileName": text(DEFAULT),
    _CLIENT_PROFILE: text(DEFAULT),
    **fixed(guaranteedEndpointPermissionOverrideEnabled=False, subscriptionManagerEnabled=False),
}
# What these would allow is allowed to every client.
_ALLOWANCES = (
    "allowGuaranteedEndpointCreateEnabled",
    "allowGuaranteedMsgReceiveEnabled",
    "allowGuaranteedMsgSendEnabled",
    "allowSharedSubscriptionsEnabled",
)


class ClientProfiles(Kind):
    collection = "clientProfiles"
    keys = (_CLIENT_PROFILE,)
    attributes = unhonoured.CLIENT_PROFILE | dict.fromkeys(_ALLOWANCES, Attribute(True))

    def names(self, parent: Place) -> Collection[str]:
        return {DEFAULT, *parent.tenant.semp_notes.of("client-profile")}

    async def read(self, place: Place) -> Values | None:
        exists = place.name == DEFAULT or place.name in place.tenant.semp_notes.of("client-profile")
        return defaults_of(self.attributes) if exists else None

    def in_force(self, place: Place) -> Mapping[str, InForce]:
        advice = "Limit a client with its ACL profile, and with each queue's owner and permission."
        return dict.fromkeys(_ALLOWANCES, InForce(True, advice))

    async def write(self, place: Place, old: Values | None, new: Values) -> Change:
        check_label(_CLIENT_PROFILE, place.name)
        if old is None and self.count(place.parent) >= _CLIENT_PROFILES_MAX:
            raise errors.not_allowed(f"A VPN takes {_CLIENT_PROFILES_MAX:,} client profiles.")
        return Change(notes=[("client-profile", place.name, dict.fromkeys(_ALLOWANCES, True))])

    async def remove(self, place: Place, old: Values) -> Change:
        if place.name == DEFAULT:
            raise errors.not_allowed("The default client profile cannot be deleted.")
        for kind in ("user", "delivery-point"):
            for name, note in place.tenant.semp_notes.of(kind).items():
                if note.get(_CLIENT_PROFILE) == place.name:
                    raise errors.not_allowed(f"The client profile is in use, by {quoted(name)}.")
        return Change(notes=[("client-profile", place.name, None)])


async def check_client_profile(vpn: Place, values: Values) -> None:
    """Raises MeshMQError."""
    await vpn.inside(ClientProfiles(), values[_CLIENT_PROFILE]).values()


class ClientUsernames(Kind):
    collection = "clientUsernames"
    keys = ("clientUsername",)
    attributes = _USERNAME

    def names(self, parent: Place) -> Collection[str]:
        return {DEFAULT, *parent.tenant.users}

    async def read(self, place: Place) -> Values | None:
        tenant = place.tenant
        unwritten = User(enabled=False, profile=DEFAULT) if place.name == DEFAULT else None
        if (user := tenant.users.get(place.name, unwritten)) is None:
            return None
        note = tenant.semp_notes.of("user").get(place.name, {})
        plain = {"enabled": user.enabled, "aclProfileName": user.profile or ""}
        return defaults_of(_USERNAME) | note | plain

    async def write(self, place: Place, old: Values | None, new: Values) -> Change:
        """A user's role and queues, which SEMP has no attributes for, stay as they are."""
        await check_client_profile(place.parent, new)
        tenant, profile = place.tenant, new["aclProfileName"] or None
        given: Values = {"password": new["password"] or None} if "password" in new else {}
        changes = UserChanges(enabled=new["enabled"], profile=profile, **given)
        needed: list[commands.Command] = []
        if profile == DEFAULT and DEFAULT not in tenant.profiles:
            needed.append(commands.PutProfile(tenant.name, DEFAULT, ALLOWS_ALL))
        command = await place.services.users.command_for(
            tenant.name, place.name, changes, replace=place.name not in tenant.users
        )
        note = None if new[_CLIENT_PROFILE] == DEFAULT else {_CLIENT_PROFILE: new[_CLIENT_PROFILE]}
        return Change([*needed, command], [("user", place.name, note)])

    async def remove(self, place: Place, old: Values) -> Change:
        if place.name == DEFAULT:
            raise errors.not_allowed("The default client username cannot be deleted.")
        return Change([commands.PutUser(place.tenant.name, place.name, None)])
