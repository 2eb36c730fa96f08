"""The types of the API's responses, for its OpenAPI document. A test checks real responses too."""

from functools import cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from meshmq_mesh.policy import Policy
from meshmq_node.admin.definitions import layout, restrictions
from meshmq_node.admin.definitions.kinds import Kind
from meshmq_node.cluster.site_frames import OpenTransactions
from meshmq_node.cluster.standby.standby import StandbyView
from meshmq_node.federation.remote_queues.frames import HomeStatus
from meshmq_node.statemachine import settings
from meshmq_node.statemachine.access import users
from meshmq_node.statemachine.exchanges.settings import ExchangeType

Time = Annotated[str, Meta(description="RFC 3339")]
JsonObject = dict[str, Any]


def shape(name: str, base: type[Struct] | None = None, /, **facts: Any) -> Any:
    """Return a struct with the fields of `base` and of `facts`. A type of None removes a field."""
    fields = msgspec.structs.fields(base) if base else ()
    every = {field.encode_name: field.type for field in fields} | facts
    return _struct(name, {key: kind for key, kind in every.items() if kind is not None})


def listing(key: str, item: Any, **facts: Any) -> Any:
    """Return the type of a list, which has a `next_cursor` if a page was asked for."""
    name = f"{key.title().replace('_', '')}Page"
    return _struct(name, {key: list[item], "next_cursor": str | None | UnsetType, **facts})


def _struct(name: str, fields: dict[str, Any]) -> Any:
    """The fields are numbered and then renamed, because a key such as `import` is a keyword."""
    listed = [
        (f"field{at}", kind, UNSET)
        if UnsetType in getattr(kind, "__args__", ())
        else (f"field{at}", kind)
        for at, kind in enumerate(fields.values())
    ]
    names = {field[0]: key for field, key in zip(listed, fields, strict=True)}
    return msgspec.defstruct(name, listed, rename=names, kw_only=True)


@cache
def definitions() -> Any:
    def sections(tenant: str) -> dict[str, Any]:
        return {kind.key: _section(kind) | UnsetType for kind in layout.kinds_of(tenant)}

    tenant: Any = _struct("TenantDefinitions", sections("any"))
    tenants = {layout.TENANTS: dict[str, tenant] | UnsetType}
    return _struct("Definitions", tenants | sections("any") | sections(layout.SITE))


@cache
def untagged(stored: type[Struct]) -> Any:
    """Return the struct without the tag that the log needs, which the API does not show."""
    if stored.__struct_config__.tag is None:
        return stored
    fields = [
        (each.name, each.type, msgspec.field(default=each.default))
        if each.default_factory is msgspec.NODEFAULT
        else (each.name, each.type, msgspec.field(default_factory=each.default_factory))
        for each in msgspec.structs.fields(stored)
    ]
    return msgspec.defstruct(f"{stored.__name__}Settings", fields, forbid_unknown_fields=True)


@cache  # Two equal structs would both be listed, each under a name with the module's path.
def _section(kind: Kind) -> Any:
    one: Any = untagged(kind.shape)
    if restricted := restrictions.RESTRICTED.get(kind.key):
        field = restrictions.KEY, restricted.shape | UnsetType, UNSET
        one = msgspec.defstruct(f"{kind.shape.__name__}InFile", [field], bases=(one,), frozen=True)
    if kind.is_list:
        one = list[one]
    return one if kind.is_single else dict[str, one]


Pending = list[str] | UnsetType
Error = shape("Error", code=str, message=str, remedy=str, messages=int | UnsetType)
Named = shape("Named", name=str)
Deleted = shape("Deleted", deleted_messages=int)
_Group: Any = shape(
    "DependentGroup", kind=str, names=list[str], count=int, blocks=bool, message=str
)
Dependents = shape("Dependents", dependents=list[_Group])

_Consumer = shape(
    "Consumer",
    client_id=str,
    node=str | None,
    site=str | None,
    active=bool,
    passive=bool,
    epoch=int,
    credit=int,
    in_flight=int,
    selector=str | None,
)
_Declared = shape("Declared", type=Literal["classic", "quorum"], durable=bool, arguments=JsonObject)
QUEUE_STATUS_FIELDS = {
    "name": str,
    "tenant": str,
    "kind": str,
    "depth": int,
    "bytes": int,
    "oldest_age_ms": int | None,
    "in_flight": int,
    "scheduled": int,
    "failing": int,
    "missed": int,
    "epoch": int,
    "rates": dict[str, float] | None,
    "counters": dict[str, int] | None,
    "replay_state": str,
    "replay": JsonObject | None,
    "exclusive": bool,
    "declared": _Declared | None,
    "restrictions": list[str],
    "consumers": list[_Consumer],  # type: ignore[valid-type]
    "home_status": HomeStatus | None,
    "home_problem": Error | None,
    "pending_sites": Pending,
}
Queue = shape("Queue", settings.QueueSettings, **QUEUE_STATUS_FIELDS)
Endpoint = shape(
    "TopicEndpoint",
    settings.QueueSettings,
    subscriptions=None,
    subscription=str,
    **QUEUE_STATUS_FIELDS,
)
Message = shape(
    "Message",
    id=str,
    ref=str,
    topic=str,
    properties=JsonObject,
    body=str,
    body_encoding=Literal["utf-8", "base64"],
    body_bytes=int,
    truncated=bool,
    time=Time,
    user=str,
    client_id=str,
    priority=int,
    **dict.fromkeys(("key", "reply_to", "correlation_id", "application_id"), str | None),
    **dict.fromkeys(("content_type", "content_encoding", "state"), str | None),
    **dict.fromkeys(("created_at", "deliver_at", "expires_at"), Time | None),
    redelivered=bool,
    failures=int,
    dead_letter=JsonObject | None,
)
Messages = listing("messages", Message)
ReplayStarted = shape(
    "ReplayStarted",
    deleted_messages=int,
    dead_lettered_messages=int | None,
    discarded_messages=int | None,
)
Moved = shape("Moved", id=str, to=str)
SentBack = shape("SentBack", sent_back=int, left=int, problem=str | None, more=bool, dry_run=bool)
ReplayLog = shape(
    "ReplayLog",
    settings.ReplayLogSettings,
    tenant=str,
    depth=int,
    bytes=int,
    oldest_time=Time | None,
    trimmed=int,
)

Tenant = shape("Tenant", settings.TenantSettings, name=str, bytes=int, queues=int, mqtt=JsonObject)
TenantDeleted = shape(
    "TenantDeleted",
    name=str,
    dry_run=bool,
    queues=int,
    users=int,
    mqtt_sessions=int,
    messages=dict[str, int],
    deleted_messages=int,
)
Site = shape(
    "Site",
    **dict.fromkeys(("name", "node", "version"), str),
    **dict.fromkeys(("incarnation", "leader", "waiting_for"), str | None),
    **dict.fromkeys(("term", "commit_index", "applied_index", "site_version", "generation"), int),
    upgrade_waits_for=list[str],
    skipped_entries=list[int],
    isolated=bool,
    stage=Literal["active", "retiring", "retired"],
    **dict.fromkeys(("memory_budget_bytes", "buffer_bytes"), int),
    stale=bool,
    nodes=list[JsonObject],
    standby=StandbyView,
)
NodeRemoved = shape("NodeRemoved", removed=str, nodes=list[str])
Mesh = shape(
    "Mesh",
    site=str,
    node=str,
    stale=bool,
    sites=list[JsonObject],
    links=list[JsonObject],
    counters=dict[str, int],
)
SitePolicy = shape("SitePolicy", Policy, pending_sites=Pending, warnings=Pending)
Forgotten = shape(
    "Forgotten", name=str, dead_lettered_messages=int, still_moving=int, discarded_messages=int
)
Resumed = shape("Resumed", name=str, was_isolated=bool)
Link = shape(
    "Link",
    settings.LinkSettings,
    name=str,
    has_secret=bool,
    has_old_secret=bool,
    connections=list[JsonObject],
)
User = shape(
    "User",
    users.User,
    name=str,
    password_hash=None,
    old_password_hash=None,
    has_password=bool,
    has_old_password=bool,
    restrictions=list[str],
)
Profile = shape("Profile", users.Profile, name=str, restrictions=list[str])
AuditEntry = shape("AuditEntry", users.AuditEntry, time_ms=None, time=Time)
Login = shape(
    "Login", user=str | None, tenant=str, role=users.Role, operator=bool, expires_at=Time | None
)
Client = shape(
    "Client",
    **dict.fromkeys(("id", "client_id", "tenant", "node", "address"), str),
    user=str | None,
    protocol=Literal["native", "mqtt", "amqp", "amqp091", "rest"],
    connected_at=Time,
    transactions=shape("OpenTransactions", OpenTransactions) | None,
)
Binding: Any = shape(
    "Binding", source=str, queue=str | None, exchange=str | None, key=str, arguments=JsonObject
)
_ExchangeStep: Any = shape(
    "ExchangeStep",
    name=str,
    type=ExchangeType,
    bindings=list[Binding],
    more_bindings=int,
    alternate=str | None,
)
Trace = shape(
    "Trace",
    id=str,
    stale=bool,
    exchanges=list[_ExchangeStep],
    places=list[JsonObject],
    kept_from=list[JsonObject],
    hidden=int,
    history_since=dict[str, Time | None],
    unanswered_sites=list[str],
    leaderless_sites=list[str],
)
Forecast = shape(
    "Forecast",
    topic=str,
    exchanges=list[_ExchangeStep],
    queues=list[JsonObject],
    subscribers=list[JsonObject],
    truncated=bool,
    refusal=str | None,
    stale=bool,
)
_Change = shape(
    "Change",
    action=Literal["create", "change", "delete"],
    kind=str,
    tenant=str | None,
    name=str | None,
    settings=dict[str, JsonObject],
    deleted_messages=int,
)
Applied = shape(
    "Applied",
    dry_run=bool,
    changes=list[_Change],  # type: ignore[valid-type]
    unchanged=int,
    deleted_messages=int,
    pending_sites=list[str],
    warnings=list[str],
    basis=str | None,
)
