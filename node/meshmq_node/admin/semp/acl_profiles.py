"""SEMP's ACL profiles, stored as profiles. A default action and its exceptions make one list."""

from collections.abc import Collection
from typing import NamedTuple

from meshmq.errors import InvalidInput, quoted
from meshmq.topics import QUEUE_PREFIX
from meshmq_node.admin.semp import errors
from meshmq_node.admin.semp.attributes import Translation, Values, check_label, one_of
from meshmq_node.admin.semp.kinds import DEFAULT, Change, Kind, Nested, ObjectRef, apply_difference
from meshmq_node.admin.services import users
from meshmq_node.admin.services.restrictions import OfProfile, check_network, patterns_of
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.access.users import PATTERNS_MAX, Profile
from meshmq_node.statemachine.mqtt import filters
from meshmq_node.statemachine.tenant import Tenant

_UNKNOWN_VARIABLES = "$client-id", "$client-username-hash"
_ACTION = one_of("disallow", "allow")
_CONNECT, _SHARE = "clientConnectDefaultAction", "subscribeShareNameDefaultAction"
_ATTRIBUTES = {
    "publishTopicDefaultAction": _ACTION,
    "subscribeTopicDefaultAction": _ACTION,
    _CONNECT: one_of("allow", "disallow"),
    _SHARE: one_of("allow", "disallow"),
}


class _List(NamedTuple):
    setting: str
    everything: tuple[str, ...]

    @property
    def action(self) -> str:
        return f"{self.setting}TopicDefaultAction"

    @property
    def exceptions(self) -> str:
        return f"_{self.setting}TopicExceptions"


# A first-level wildcard does not match a queue's topic, so publishing needs a second pattern.
_LISTS = _List("publish", (">", f"{QUEUE_PREFIX}>")), _List("subscribe", (">",))
ALLOWS_ALL = Profile(_LISTS[0].everything, _LISTS[1].everything)


def _to_settings(values: Values) -> Values:
    settings = {}
    for each in _LISTS:
        found = [one for name in values.get(each.exceptions, ()) for one in patterns_of(name)]
        if values[each.action] == "allow":
            found = [*each.everything, *(f"!{pattern}" for pattern in found)]
        settings[each.setting] = sorted(set(found))
    return settings


def _from_settings(settings: Values) -> Values:
    values: Values = {}
    for each in _LISTS:
        patterns = settings[each.setting]
        allows = ">" in patterns
        exceptions = (one.removeprefix("!") for one in patterns if one.startswith("!") == allows)
        values[each.action] = "allow" if allows else "disallow"
        values[each.exceptions] = {f"smf,{one}": {} for one in exceptions}
    return values


_TRANSLATION = Translation(_ATTRIBUTES, _to_settings, _from_settings)


def _profile(tenant: Tenant, name: str) -> Profile | None:
    """Return the profile. The default profile is stored only once it is changed or used."""
    return tenant.profiles.get(name, ALLOWS_ALL if name == DEFAULT else None)


def _values(ref: ObjectRef) -> Values | None:
    tenant = ref.tenant
    if (profile := _profile(tenant, ref.name)) is None:
        return None
    settings = {each.setting: sorted(set(getattr(profile, each.setting))) for each in _LISTS}
    values = _TRANSLATION.read(settings, tenant.semp_notes.of("profile").get(ref.name))
    return values | {_CONNECT: OfProfile.of(values).client_connect_default_action}


def check_exception(subject: str, exception: str) -> None:
    """Check an exception, which is a syntax, a comma and a pattern. Raises MeshMQError."""
    key, (syntax, _, topic) = f"{subject}Exception", exception.partition(",")
    if syntax not in ("smf", "mqtt"):
        raise errors.bad_value(f"{key}Syntax", 'Use "smf" or "mqtt".')
    if any(each in topic for each in _UNKNOWN_VARIABLES):
        raise errors.unsupported(key, "The only variable is $client-username.")
    parsed = filters.parse(topic) if syntax == "mqtt" else None
    if topic.startswith("!") or (parsed and (parsed.is_loose or parsed.queue)):
        raise errors.unsupported(key, f"No pattern matches just {quoted(topic)}.")
    users.check_patterns(users.ProfileChanges(subscribe=patterns_of(exception)))


class _Exceptions(Nested):
    methods = "GET", "POST", "DELETE"
    maximum = PATTERNS_MAX

    def members(self, parent: ObjectRef) -> dict[str, Values]:
        return dict((_values(parent) or {}).get(self.field(), {}))


class _AddressExceptions(_Exceptions):
    collection = "clientConnectExceptions"
    keys = ("clientConnectExceptionAddress",)

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        try:
            check_network(ref.name)
        except InvalidInput:
            raise errors.bad_value(self.keys[0], "Give a network, as in 192.0.2.0/24.") from None
        check_label(self.keys[0], ref.name)
        return await super().write(ref, old, new)


class _PatternExceptions(_Exceptions):
    def __init__(self, subject: str) -> None:
        self.collection = f"{subject}Exceptions"
        self.keys = f"{subject}ExceptionSyntax", f"{subject}Exception"
        self._subject = subject

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        check_exception(self._subject, ref.name)
        return await super().write(ref, old, new)


class _DeprecatedExceptions(_PatternExceptions):
    """The topic exceptions, under the names that they had before SEMP 2.14."""

    def __init__(self, setting: str) -> None:
        super().__init__(f"{setting}Topic")
        self.collection = f"{setting}Exceptions"
        self.keys = "topicSyntax", f"{setting}ExceptionTopic"

    def field(self) -> str:
        return f"_{self._subject}Exceptions"


class AclProfiles(Kind):
    collection = "aclProfiles"
    keys = ("aclProfileName",)
    attributes = _ATTRIBUTES
    children = (
        _AddressExceptions(),
        _PatternExceptions("publishTopic"),
        _PatternExceptions("subscribeTopic"),
        _PatternExceptions("subscribeShareName"),
        _DeprecatedExceptions("publish"),
        _DeprecatedExceptions("subscribe"),
    )

    def names(self, parent: ObjectRef) -> Collection[str]:
        return {DEFAULT, *parent.tenant.profiles}

    async def read(self, ref: ObjectRef) -> Values | None:
        return _values(ref)

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        """Change only the patterns that differ, and so keep those that SEMP cannot show.

        A profile made through /api/v1 may have exceptions to its exceptions, for example.
        """
        users.check_name(ref.name, "profile")
        tenant = ref.tenant
        present = _profile(tenant, ref.name) or Profile()
        before, lists = _to_settings(old) if old else {}, {}
        for name, after in _to_settings(new).items():
            lists[name] = apply_difference(getattr(present, name), before.get(name, ()), after)
            if len(lists[name]) > PATTERNS_MAX:
                raise errors.not_allowed(f"A profile's list takes {PATTERNS_MAX:,} patterns.")
        users.check_patterns(users.ProfileChanges(lists["publish"], lists["subscribe"]))
        only = list(lists) if ref.name in tenant.profiles else None
        profile = Profile(lists["publish"], lists["subscribe"])
        command = commands.PutProfile(tenant.name, ref.name, profile, only)
        if (limits := OfProfile.asked(new)) != OfProfile():
            ref.check_can_enforce("rule by address or by share name")
        note = limits.merged_into(_TRANSLATION.note(new) or {})
        return Change([command], [("profile", ref.name, note or None)])

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        if ref.name == DEFAULT:
            raise errors.not_allowed("The default ACL profile cannot be deleted.")
        return Change([commands.PutProfile(ref.tenant.name, ref.name, None)])
