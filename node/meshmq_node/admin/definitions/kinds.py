"""The kinds of object that `export` and `apply` move. To add one, add a row to `KINDS`:

    Kind("profiles", "profile", Profile, lambda tenant: tenant.profiles, commands.PutProfile)

Objects are made in the order of the rows, and pruned in the reverse order, so a kind goes below
those that it refers to. Its objects are frozen structs with a `local` field, kept in a mapping that
`_tenant` in statemachine/apply/dry_run.py copies. Its command is run on that stand-in first, so it
needs no second set of checks, and must return its `Problem`.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from meshmq import topics
from meshmq.errors import MeshMQError
from meshmq.topics import DEAD_MESSAGE_QUEUE, ENDPOINT_PREFIX
from meshmq_mesh.policy import Policy
from meshmq_node.admin.definitions import logins, restrictions, rules
from meshmq_node.admin.services import checks, users
from meshmq_node.admin.services.link_secrets import LinkRequest
from meshmq_node.admin.services.restrictions import OfClientProfile
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.settings import (
    DEAD_QUEUE_SETTINGS,
    QueueChanges,
    QueueSettings,
    ReplayLogSettings,
    TenantSettings,
)
from meshmq_node.statemachine.tenant import Tenant
from meshmq_node.transport.oauth import tokens

ONLY = ""  # The name of an object of which there is just one.

_PAUSES = "publishing_paused", "delivery_paused"


class Kind(NamedTuple):
    key: str  # In a file.
    noun: str
    shape: type[Struct]  # Of one object in a file. Every field has a default.
    read: Callable[[Any], Mapping[str, Any]]  # What a Tenant has, by name; or the State has.
    put: Callable[[str, str, Any], commands.Command]  # Of a tenant, a name, and None to delete.
    # Takes a name and a `shape`, and raises MeshMQError. If it returns something, that is kept.
    check: Callable[[str, Any], object] | None = None
    # For slow work, such as hashing: takes that and the present object or None, and returns what
    # is kept. It returns an equal object if nothing has changed.
    prepare: Callable[[Any, Any], Awaitable[Any]] | None = None
    # Keys, or dotted paths, that are never shown. One that a file leaves out stays as it is.
    secrets: tuple[str, ...] = ()
    # Settings that pause it or switch it off. One that a file leaves out stays as it is, too.
    switches: tuple[str, ...] = ()
    is_single: bool = False  # Its name is ONLY.
    is_of_site: bool = False
    is_for_operator: bool = False
    # For a kind whose secrets may be anywhere: it marks them in a document, in place of leaving
    # them out. `adopt` takes the new object, the present one and the caller, and puts them back.
    hide: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    adopt: Callable[[Any, Any, Login], Any] | None = None


class EndpointChanges(QueueChanges, frozen=True):
    subscription: str | UnsetType = UNSET

    def for_queue(self) -> QueueChanges:
        given = asdict(self)
        if (subscription := given.pop("subscription")) is not UNSET:
            given["subscriptions"] = (subscription,)
        return QueueChanges(**given)


def _queues(tenant: Tenant) -> dict[str, QueueSettings]:
    """Those whose names start with '#' belong to clients, or to the site."""
    found = {name: each.settings for name, each in tenant.queues.items() if name[0] != "#"}
    return found | {DEAD_MESSAGE_QUEUE: tenant.dead_queue.settings}


def _endpoints(tenant: Tenant) -> dict[str, QueueSettings]:
    queues = (each for each in tenant.queues.values() if each.is_endpoint)
    return {each.name.removeprefix(ENDPOINT_PREFIX): each.settings for each in queues}


def _check_queue(name: str, changes: QueueChanges) -> QueueSettings:
    topics.check_queue_name(name)
    if name.startswith("#") and name != DEAD_MESSAGE_QUEUE:
        raise MeshMQError(problems.queue_protected(name, "made by hand"))
    checks.queue(changes)
    return changes.applied_to(DEAD_QUEUE_SETTINGS if name[0] == "#" else QueueSettings())


def _check_endpoint(name: str, changes: EndpointChanges) -> QueueSettings:
    topics.check_queue_name(ENDPOINT_PREFIX + name)
    checks.queue(changes.for_queue())
    return changes.for_queue().applied_to(QueueSettings())


def _put_queue(tenant: str, name: str, settings: QueueSettings | None) -> commands.Command:
    if settings is None:
        return commands.DeleteQueue(tenant, name)
    return commands.PutQueue(tenant, name, QueueChanges(**asdict(settings)), True)


TENANT = Kind(
    "settings",
    "tenant",
    TenantSettings,
    lambda tenant: {ONLY: tenant.settings},
    lambda tenant, _, settings: commands.PutTenant(tenant, settings),
    lambda _, settings: tokens.check_settings(settings.oauth) if settings.oauth else None,
    switches=("clients_paused",),
    is_single=True,
    is_for_operator=True,
)
QUEUE = Kind("queues", "queue", QueueChanges, _queues, _put_queue, _check_queue, switches=_PAUSES)
ENDPOINT = Kind(
    "topic_endpoints",
    "topic endpoint",
    EndpointChanges,
    _endpoints,
    lambda tenant, name, settings: _put_queue(tenant, ENDPOINT_PREFIX + name, settings),
    _check_endpoint,
    switches=_PAUSES,
)
CLIENT_PROFILE = Kind(
    restrictions.CLIENT_PROFILES,
    "client profile",
    OfClientProfile,
    restrictions.client_profiles,
    restrictions.put_client_profile,
    restrictions.check_client_profile,
)
POLICY = Kind(
    "policy",
    "policy",
    Policy,
    lambda state: {ONLY: state.remote_sites.policy},
    lambda _, __, policy: commands.PutPolicy(policy),
    lambda _, policy: checks.policy(policy),
    is_single=True,
    is_of_site=True,
    is_for_operator=True,
)

KINDS = (
    TENANT,
    QUEUE,
    ENDPOINT,
    Kind(
        "replay_log",
        "replay log",
        ReplayLogSettings,
        lambda tenant: {ONLY: tenant.replay_log.settings} if tenant.replay_log else {},
        lambda tenant, _, settings: commands.PutReplayLog(tenant, settings),
        lambda _, settings: checks.replay_log(settings),
        switches=("paused",),
        is_single=True,
    ),
    CLIENT_PROFILE,
    Kind(
        "profiles",
        "profile",
        users.ProfileChanges,
        lambda tenant: tenant.profiles,
        commands.PutProfile,
        logins.check_profile,
    ),
    Kind(
        "users",
        "user",
        users.UserChanges,
        lambda tenant: tenant.users,
        commands.PutUser,
        users.check_user,
        logins.prepare_user,
        secrets=("password", "password_hash", "old_password", "old_password_hash"),
        switches=("enabled",),
    ),
    *(Kind(**rules.row(kind)) for kind in ("topic-template", "receiver", "rule", "event")),
    POLICY,
    Kind(
        "links",
        "link",
        LinkRequest,
        logins.links,
        logins.put_link,
        logins.check_link,
        logins.prepare_link,
        secrets=("secret", "old_secret", "secret_hash"),
        is_of_site=True,
        is_for_operator=True,
    ),
)
