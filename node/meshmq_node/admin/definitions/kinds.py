"""The kinds of object that `export` and `apply` move. To add one, add a row to `KINDS`:

    Kind("profiles", "profile", Profile, lambda tenant: tenant.profiles, commands.PutProfile)

Objects are made in the order of the rows, and pruned in the reverse order, so a kind goes below
those that it refers to. Its objects are frozen structs with a `local` field, kept in a mapping that
`_tenant` in statemachine/apply/dry_run.py copies. Its command is first run on that copy, as a dry
run, so it needs no second set of checks, and must return its `Problem`.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from meshmq import topics
from meshmq.errors import MeshMQError
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_mesh.policy import Policy
from meshmq_mesh.versions import OLDEST
from meshmq_node.admin.definitions import bindings, restrictions, rules, users_and_links
from meshmq_node.admin.services import checks, exchanges, users
from meshmq_node.admin.services.bindings import BindingRequest
from meshmq_node.admin.services.link_secrets import LinkRequest
from meshmq_node.admin.services.queues import EndpointChanges
from meshmq_node.admin.services.restrictions import OfClientProfile
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine import commands, formats, problems
from meshmq_node.statemachine.exchanges.commands import AddBinding, DeleteExchange, PutExchange
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.settings import (
    DEAD_QUEUE_SETTINGS,
    QUEUE_SETTINGS,
    QueueChanges,
    QueueSettings,
    ReplayLogSettings,
    TenantSettings,
)
from meshmq_node.statemachine.tenant import Tenant
from meshmq_node.transport.oauth import tokens

ONLY = ""  # The name of an object of which there is just one.

_PAUSES = tuple(each.name for each in QUEUE_SETTINGS if each.setting.is_pause)


class Kind(NamedTuple):
    key: str  # The name of its section in a file.
    noun: str
    shape: type[Struct]  # The type of one object in a file. Every field has a default.
    # Returns the present objects by name, from a Tenant or, if `is_of_site`, from the State.
    read: Callable[[Any], Mapping[str, Any]]
    # Takes a tenant, a name and the object, or None to delete it, and returns the command.
    put: Callable[[str, str, Any], commands.Command]
    # Takes a name and a `shape`, and raises MeshMQError. A result replaces the given object.
    check: Callable[[str, Any], object] | None = None
    # Does slow work, such as hashing. Takes the checked object and the present one or None, and
    # returns the object to store, which equals the present one if nothing has changed.
    prepare: Callable[[Any, Any], Awaitable[Any]] | None = None
    # Keys, or dotted paths, that are never shown. One that a file leaves out stays as it is.
    secrets: tuple[str, ...] = ()
    # Settings that pause or disable the object. Like secrets, they are kept if a file omits them.
    switches: tuple[str, ...] = ()
    is_single: bool = False  # There is at most one such object, and its name is ONLY.
    is_list: bool = False  # Each name has a list of objects, which have no names of their own.
    is_of_site: bool = False
    is_for_operator: bool = False
    # For a kind whose secrets may be in any key, `hide` replaces them with a placeholder. `adopt`
    # takes the new object, the present one and the caller, and puts the secrets back.
    hide: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    adopt: Callable[[Any, Any, Login], Any] | None = None


def _queues(tenant: Tenant) -> dict[str, QueueSettings]:
    """Queues of other kinds are made by clients or by the site, so a file does not list them."""
    queues = (each for each in tenant.queues.values() if each.kind is QueueKind.ORDINARY)
    found = {each.name: each.settings for each in queues}
    return found | {DEAD_MESSAGE_QUEUE: tenant.dead_queue.settings}


def _endpoints(tenant: Tenant) -> dict[str, QueueSettings]:
    queues = (each for each in tenant.queues.values() if each.kind is QueueKind.TOPIC_ENDPOINT)
    return {each.kind.short_name(each.name): each.settings for each in queues}


def _check_queue(name: str, changes: QueueChanges) -> QueueSettings:
    topics.check_queue_name(name)
    if (kind := kind_of(name)) not in (QueueKind.ORDINARY, QueueKind.DEAD_LETTER):
        raise MeshMQError(problems.queue_protected(name, "made by hand"))
    checks.queue(changes)
    return changes.applied_to(
        DEAD_QUEUE_SETTINGS if kind is QueueKind.DEAD_LETTER else QueueSettings()
    )


def _check_endpoint(name: str, changes: EndpointChanges) -> QueueSettings:
    topics.check_queue_name(QueueKind.TOPIC_ENDPOINT.queue_name(name))
    checks.queue(changes.for_queue())
    return changes.for_queue().applied_to(QueueSettings())


def _put_queue(tenant: str, name: str, settings: QueueSettings | None) -> commands.Command:
    if settings is None:
        return commands.DeleteQueue(tenant, name)
    # A site in the middle of an upgrade refuses a command that names a newer setting, so such a
    # setting is left out while it has its default. The command replaces all settings anyway.
    given, stored_by_all = asdict(settings), formats.fields_at("QueueChanges", OLDEST) or ()
    for declared in QUEUE_SETTINGS:
        if declared.name not in stored_by_all and given[declared.name] == declared.default:
            del given[declared.name]
    return commands.PutQueue(tenant, name, QueueChanges(**given), True)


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
    lambda tenant, name, settings: _put_queue(
        tenant, QueueKind.TOPIC_ENDPOINT.queue_name(name), settings
    ),
    _check_endpoint,
    switches=_PAUSES,
)
EXCHANGE = Kind(
    "exchanges",
    "exchange",
    exchanges.ExchangeChanges,
    lambda tenant: {name: each.settings for name, each in tenant.exchanges.by_name.items()},
    lambda tenant, name, settings: (
        DeleteExchange(tenant, name) if settings is None else PutExchange(tenant, name, settings)
    ),
    exchanges.checked,
)
BINDING = Kind(
    "bindings",
    "binding",
    BindingRequest,
    bindings.by_source,
    lambda tenant, _, binding: AddBinding(tenant, binding),
    lambda source, request: request.checked(source),
    is_list=True,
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
    EXCHANGE,
    BINDING,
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
        users_and_links.check_profile,
    ),
    Kind(
        "users",
        "user",
        users.UserChanges,
        lambda tenant: tenant.users,
        commands.PutUser,
        users.check_user,
        users_and_links.prepare_user,
        secrets=("password", "password_hash", "old_password", "old_password_hash"),
        switches=("enabled",),
    ),
    *(Kind(**rules.row(kind)) for kind in ("topic-template", "receiver", "rule", "event")),
    POLICY,
    Kind(
        "links",
        "link",
        LinkRequest,
        users_and_links.links,
        users_and_links.put_link,
        users_and_links.check_link,
        users_and_links.prepare_link,
        secrets=("secret", "old_secret", "secret_hash"),
        is_of_site=True,
        is_for_operator=True,
    ),
)
