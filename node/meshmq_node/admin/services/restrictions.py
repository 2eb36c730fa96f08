"""The restrictions that only SEMP has attributes for, as definitions and the API show them.

These are stored in notes (statemachine/semp_notes.py), not in settings. There is one class for each
kind of object, such as `OfUser`, and its name is a schema's name in the OpenAPI document. Each
class has SEMP's names for its attributes, and its defaults restrict nothing. `of` reads the
restrictions from an object's note, and `merged_into` returns the note with these ones instead.
"""

from ipaddress import ip_network
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct

from meshmq.errors import invalid, quoted
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.access import restrictions
from meshmq_node.statemachine.access.restrictions import ADDRESSES, DENIED, SHARE_NAMES
from meshmq_node.statemachine.access.users import PATTERNS_MAX, User
from meshmq_node.statemachine.mqtt import filters
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.semp_notes import Attributes, SempNotes
from meshmq_node.statemachine.settings import CONSUMERS_PER_QUEUE_MAX, TenantSettings

DEFAULT_CLIENT_PROFILE = "default"
CLIENT_PROFILES_MAX = 1000

_Action = Literal["allow", "disallow"]
_Count = Annotated[int, Meta(ge=0, le=2**32 - 1)]
_Exceptions = Annotated[tuple[str, ...], Meta(max_length=PATTERNS_MAX)]
_NETWORKS, _SHARES = "_clientConnectExceptions", "_subscribeShareNameExceptions"


class Restrictions(
    Struct, frozen=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True
):
    @classmethod
    def of(cls, note: Attributes) -> Self:
        return msgspec.convert({key: note[key] for key in cls._keys() if key in note}, cls)

    @classmethod
    def _keys(cls) -> tuple[str, ...]:
        return cls.__struct_encode_fields__

    def document(self) -> Attributes:
        """Return the attributes that differ from their defaults, and so restrict something."""
        found: Attributes = msgspec.json.decode(msgspec.json.encode(self))
        return found

    def merged_into(self, note: Attributes) -> Attributes:
        return {key: note[key] for key in note if key not in self._keys()} | self.document()


class OfClientProfile(Restrictions, frozen=True):
    # SEMP turns these five off by default. Here they are on, because a user that was not made
    # through SEMP has no such restriction.
    allow_guaranteed_endpoint_create_enabled: bool = True
    allow_guaranteed_msg_receive_enabled: bool = True
    allow_guaranteed_msg_send_enabled: bool = True
    allow_shared_subscriptions_enabled: bool = True
    allow_transacted_sessions_enabled: bool = True
    allow_guaranteed_endpoint_create_durability: Literal["all", "durable", "non-durable"] = "all"
    # Only a count of 0 has an effect, which is the same as turning the matching switch off.
    max_egress_flow_count: _Count = 1000
    max_endpoint_count_per_client_username: _Count = 1000
    max_ingress_flow_count: _Count = 1000
    max_transacted_session_count: _Count = 10
    max_transaction_count: _Count = 5000
    reject_msg_to_sender_on_no_subscription_match_enabled: bool = False

    def denied(self) -> list[str]:
        durability = self.allow_guaranteed_endpoint_create_durability
        creates = (
            self.allow_guaranteed_endpoint_create_enabled
            and self.max_endpoint_count_per_client_username
        )
        allowed = {
            restrictions.SEND: self.allow_guaranteed_msg_send_enabled
            and self.max_ingress_flow_count,
            restrictions.RECEIVE: self.allow_guaranteed_msg_receive_enabled
            and self.max_egress_flow_count,
            restrictions.CREATE_DURABLE: creates and durability != "non-durable",
            restrictions.CREATE_TEMPORARY: creates and durability != "durable",
            restrictions.SHARE: self.allow_shared_subscriptions_enabled,
            restrictions.TRANSACT: self.allow_transacted_sessions_enabled
            and self.max_transacted_session_count
            and self.max_transaction_count,
            restrictions.PUBLISH_UNMATCHED: (
                not self.reject_msg_to_sender_on_no_subscription_match_enabled
            ),
        }
        return sorted(ability for ability, is_allowed in allowed.items() if not is_allowed)

    def merged_into(self, note: Attributes) -> Attributes:
        # A node of version 1 reads a switch that the note lacks as off.
        switches = {key: True for key in self._keys() if key.endswith("Enabled") and "allow" in key}
        found = switches | super().merged_into(note)
        found.pop(DENIED, None)
        return found | ({DENIED: denied} if (denied := self.denied()) else {})


class OfUser(Restrictions, frozen=True):
    client_profile_name: str = DEFAULT_CLIENT_PROFILE


class OfProfile(Restrictions, frozen=True):
    client_connect_default_action: _Action = "allow"
    client_connect_exceptions: _Exceptions = ()
    subscribe_share_name_default_action: _Action = "allow"
    subscribe_share_name_exceptions: _Exceptions = ()  # Each is a syntax, a comma and a pattern.

    @classmethod
    def of(cls, note: Attributes) -> Self:
        # A note from version 1 may say "disallow" without the `ADDRESSES` entry that enforces it.
        # Such a note never kept a client out, so it is read as "allow".
        allows, _ = note.get(ADDRESSES, (True, ()))
        return cls.asked(note | {"clientConnectDefaultAction": "allow" if allows else "disallow"})

    @classmethod
    def asked(cls, values: Attributes) -> Self:
        """Return the restrictions that a SEMP request has set in an ACL profile."""
        return cls(
            values["clientConnectDefaultAction"],
            tuple(sorted(values.get(_NETWORKS, ()))),
            values.get("subscribeShareNameDefaultAction", "allow"),
            tuple(sorted(values.get(_SHARES, ()))),
        )

    def merged_into(self, note: Attributes) -> Attributes:
        replaced = *self._keys(), _NETWORKS, _SHARES, ADDRESSES, SHARE_NAMES
        found = {key: note[key] for key in note if key not in replaced}
        for key, value in self.document().items():
            if isinstance(value, str):
                found[key] = value
            else:  # SEMP keeps the members of a collection in a hidden attribute.
                found[f"_{key}"] = {each: {} for each in value}
        allows = self.client_connect_default_action == "allow"
        if self.client_connect_exceptions or not allows:
            found[ADDRESSES] = [allows, list(self.client_connect_exceptions)]
        names = [one for each in self.subscribe_share_name_exceptions for one in patterns_of(each)]
        if self.subscribe_share_name_default_action == "disallow":
            found[SHARE_NAMES] = names
        elif names:
            found[SHARE_NAMES] = [">", *(f"!{each}" for each in names)]
        return found


class OfQueue(Restrictions, frozen=True):
    max_bind_count: Annotated[int, Meta(ge=0, le=10_000)] = CONSUMERS_PER_QUEUE_MAX


class OfEndpoint(OfQueue, frozen=True):
    # SEMP's other permissions map to the setting `open_to_all`.
    permission: Literal["consume"] | None = None

    @classmethod
    def of(cls, note: Attributes) -> Self:
        return super().of(note if _only_consumes(note) else note | {"permission": None})

    def merged_into(self, note: Attributes) -> Attributes:
        if "permission" not in note or _only_consumes(note):
            return super().merged_into(note)
        return {"permission": note["permission"]} | super().merged_into(note)


def _only_consumes(note: Attributes) -> bool:
    return note.get("permission") == "consume"


class OfReplayLog(Restrictions, frozen=True):
    egress_enabled: bool = True


def patterns_of(exception: str) -> tuple[str, ...]:
    """Raises InvalidInput."""
    syntax, _, topic = exception.partition(",")
    return filters.parse(topic).patterns if syntax == "mqtt" else (topic,)


def check_network(text: str) -> None:
    """Raises InvalidInput."""
    try:
        ip_network(text, strict=False)
    except ValueError:
        message = f"{quoted(text)} is not a network."
        raise invalid("setting", message, "Give one as in 192.0.2.0/24.") from None


def recheck_rights(tenant: str) -> commands.PutTenant:
    """Return a command that changes nothing, but has every node check its clients' rights again."""
    return commands.PutTenant(tenant, TenantSettings(), [])


def describe_user(notes: SempNotes, name: str, user: User) -> list[str]:
    profile = OfUser.of(notes.of("user").get(name, {})).client_profile_name
    found = [
        f"It may not {ability}, by SEMP's client profile {quoted(profile)}."
        for ability in notes.of("client-profile").get(profile, {}).get(DENIED, ())
    ]
    return found + describe_profile(notes, user.profile) if user.profile else found


def describe_profile(notes: SempNotes, name: str) -> list[str]:
    limits = OfProfile.of(notes.of("profile").get(name, {}))
    shares = [each.partition(",")[2] for each in limits.subscribe_share_name_exceptions]
    rules = [
        ("connect from", limits.client_connect_default_action, limits.client_connect_exceptions),
        ("share under", limits.subscribe_share_name_default_action, shares),
    ]
    found = []
    for (verb, action, exceptions), anything in zip(rules, ("address", "name"), strict=True):
        listed = ", ".join(exceptions)
        if action == "disallow":
            found.append(f"not {verb} any {anything}" + (f" but {listed}" if listed else ""))
        elif listed:
            found.append(f"not {verb} {listed}")
    return [f"It may {each}, by SEMP's ACL profile {quoted(name)}." for each in found]


def describe_queue(notes: SempNotes, queue: Queue) -> list[str]:
    limits, found = OfEndpoint.of(notes.of("queue").get(queue.name, {})), []
    if limits.max_bind_count < CONSUMERS_PER_QUEUE_MAX:
        found.append(f"SEMP's maxBindCount limits its clients to {limits.max_bind_count}.")
    if queue.kind is QueueKind.TOPIC_ENDPOINT and limits.permission and queue.settings.open_to_all:
        found.append("SEMP's permission does not let other users change its topic, or delete it.")
    return found
