"""SEMP's client usernames, stored as users, and client profiles, which restrict those users."""

from collections.abc import Collection

from msgspec.structs import fields

from meshmq.errors import quoted
from meshmq_node.admin.semp import errors, unsupported
from meshmq_node.admin.semp.acl_profiles import ALLOWS_ALL
from meshmq_node.admin.semp.attributes import (
    Attribute,
    Values,
    check_label,
    defaults_of,
    ignored,
    non_default,
    one_of,
    text,
)
from meshmq_node.admin.semp.kinds import DEFAULT, Change, Kind, Nested, ObjectRef
from meshmq_node.admin.services.restrictions import (
    CLIENT_PROFILES_MAX,
    OfClientProfile,
    recheck_rights,
)
from meshmq_node.admin.services.users import PASSWORD_CHARACTERS_MAX, UserChanges
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.access.users import User

_CLIENT_PROFILE = "clientProfileName"
_USERNAME = {
    "enabled": Attribute(False),
    "password": text(maximum=PASSWORD_CHARACTERS_MAX, is_secret=True),
    "aclProfileName": text(DEFAULT),
    _CLIENT_PROFILE: text(DEFAULT),
    **ignored(guaranteedEndpointPermissionOverrideEnabled=False, subscriptionManagerEnabled=False),
}


class ClientProfiles(Kind):
    collection = "clientProfiles"
    keys = (_CLIENT_PROFILE,)
    attributes = unsupported.CLIENT_PROFILE | {
        **{each.encode_name: Attribute(each.default) for each in fields(OfClientProfile)},
        "allowGuaranteedEndpointCreateDurability": one_of("all", "durable", "non-durable"),
    }

    def names(self, parent: ObjectRef) -> Collection[str]:
        return {DEFAULT, *parent.tenant.semp_notes.of("client-profile")}

    async def read(self, ref: ObjectRef) -> Values | None:
        unwritten: Values | None = {} if ref.name == DEFAULT else None
        note = ref.tenant.semp_notes.of("client-profile").get(ref.name, unwritten)
        return None if note is None else defaults_of(self.attributes) | note

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        check_label(_CLIENT_PROFILE, ref.name)
        if old is None and self.count(ref.parent) >= CLIENT_PROFILES_MAX:
            raise errors.not_allowed(f"A VPN takes {CLIENT_PROFILES_MAX:,} client profiles.")
        if (limits := OfClientProfile.of(new)).denied():
            ref.check_can_enforce("client profile")
        note = limits.merged_into(non_default(new, self.attributes))
        return Change([recheck_rights(ref.tenant.name)], [("client-profile", ref.name, note)])

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        if ref.name == DEFAULT:
            raise errors.not_allowed("The default client profile cannot be deleted.")
        for kind in ("user", "delivery-point"):
            for name, note in ref.tenant.semp_notes.of(kind).items():
                if note.get(_CLIENT_PROFILE) == ref.name:
                    raise errors.not_allowed(f"The client profile is in use, by {quoted(name)}.")
        return Change(notes=[("client-profile", ref.name, None)])


async def check_client_profile(vpn: ObjectRef, values: Values) -> None:
    """Raise MeshMQError unless the client profile that `values` names exists."""
    await vpn.inside(ClientProfiles(), values[_CLIENT_PROFILE]).values()


class _Attributes(Nested):
    """Labels on a username. Only certificate matching rules would act on them."""

    collection = "attributes"
    keys = "attributeName", "attributeValue"
    methods = "GET", "POST", "DELETE"
    maximum = 50

    def members(self, parent: ObjectRef) -> dict[str, Values]:
        return dict(parent.tenant.semp_notes.of("user").get(parent.name, {}).get(self.field(), {}))

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        text(maximum=321).check("attributeValue", ref.name)
        return await super().write(ref, old, new)


class ClientUsernames(Kind):
    collection = "clientUsernames"
    keys = ("clientUsername",)
    attributes = _USERNAME
    children = (_Attributes(),)

    def names(self, parent: ObjectRef) -> Collection[str]:
        return {DEFAULT, *parent.tenant.users}

    async def read(self, ref: ObjectRef) -> Values | None:
        tenant = ref.tenant
        unwritten = User(enabled=False, profile=DEFAULT) if ref.name == DEFAULT else None
        if (user := tenant.users.get(ref.name, unwritten)) is None:
            return None
        note = tenant.semp_notes.of("user").get(ref.name, {})
        plain = {"enabled": user.enabled, "aclProfileName": user.profile or ""}
        return defaults_of(_USERNAME) | note | plain

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        """A user's role and queues, which SEMP has no attributes for, stay as they are."""
        await check_client_profile(ref.parent, new)
        tenant, profile = ref.tenant, new["aclProfileName"] or None
        given: Values = {"password": new["password"] or None} if "password" in new else {}
        changes = UserChanges(enabled=new["enabled"], profile=profile, **given)
        needed: list[commands.Command] = []
        if profile == DEFAULT and DEFAULT not in tenant.profiles:
            needed.append(commands.PutProfile(tenant.name, DEFAULT, ALLOWS_ALL))
        command = await ref.services.users.command_for(
            tenant.name, ref.name, changes, replace=ref.name not in tenant.users
        )
        note = non_default(new, _USERNAME)
        for setting in ("enabled", "aclProfileName"):
            note.pop(setting, None)
        return Change([*needed, command], [("user", ref.name, note or None)])

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        if ref.name == DEFAULT:
            raise errors.not_allowed("The default client username cannot be deleted.")
        return Change([commands.PutUser(ref.tenant.name, ref.name, None)])
