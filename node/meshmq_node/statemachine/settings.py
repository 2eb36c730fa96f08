"""The settings of queues and tenants. The API decodes requests straight into the changes."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict, replace

from meshmq.envelope import TIME_MS_MAX
from meshmq.topics import DEAD_MESSAGE_QUEUE

REDELIVERIES_MAX = 65_000

Overflow = Literal["refuse", "drop-oldest"]
LastValue = Literal["none", "one", "per-key"]
Duration = Annotated[int, Meta(ge=1, le=TIME_MS_MAX)]
Redeliveries = Annotated[int, Meta(ge=0, le=REDELIVERIES_MAX)]
Access = Literal["exclusive", "non-exclusive"]
Limit = Annotated[int, Meta(ge=1, le=2**62)]
UserName = Annotated[str, Meta(min_length=1, max_length=200)]

SUBSCRIPTIONS_PER_TENANT_MAX = 250_000
SUBSCRIPTION_LEVELS_MAX = 1_500_000  # In a tenant's queues, and in a node's direct subscriptions.
QUEUES_PER_TENANT_MAX = 100_000
CONSUMERS_PER_QUEUE_MAX = 1000
TENANTS_MAX = 1000
LINKS_MAX = 256


class QueueSettings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The defaults are not stored, so changing one would change queues that exist."""

    access: Access = "exclusive"
    subscriptions: tuple[str, ...] = ()
    max_bytes: int | None = 5_000_000_000  # None: only the tenant's limit applies.
    max_messages: int | None = None
    selector: str | None = None  # Only what it matches arrives by subscription.
    overflow: Overflow = "refuse"
    order_by_key: bool = False
    last_value: LastValue = "none"
    publishing_paused: bool = False
    delivery_paused: bool = False
    ttl_ms: int | None = None
    max_redeliveries: int | None = None
    redelivery_delay_ms: int | None = None  # It doubles with each failure.
    redelivery_delay_max_ms: int = 64_000
    ack_timeout_ms: int | None = None
    dead_letter_queue: str | None = DEAD_MESSAGE_QUEUE  # None discards.
    owner: str | None = None  # This user may consume from it, as if its `queues` said so.
    open_to_all: bool = False  # So may every user of the tenant.
    local: bool = False  # Of this site alone: neither exported as a definition, nor pruned.

    @property
    def is_keyed(self) -> bool:
        return self.order_by_key or self.last_value == "per-key"


DEAD_QUEUE_SETTINGS = QueueSettings(max_bytes=None)


class QueueChanges(Struct, frozen=True, forbid_unknown_fields=True):
    access: Access | UnsetType = UNSET
    subscriptions: tuple[str, ...] | UnsetType = UNSET
    max_bytes: Limit | UnsetType | None = UNSET
    max_messages: Limit | UnsetType | None = UNSET
    add_subscriptions: tuple[str, ...] = ()
    remove_subscriptions: tuple[str, ...] = ()
    selector: str | UnsetType | None = UNSET
    overflow: Overflow | UnsetType = UNSET
    order_by_key: bool | UnsetType = UNSET
    last_value: LastValue | UnsetType = UNSET
    publishing_paused: bool | UnsetType = UNSET
    delivery_paused: bool | UnsetType = UNSET
    ttl_ms: Duration | UnsetType | None = UNSET
    max_redeliveries: Redeliveries | UnsetType | None = UNSET
    redelivery_delay_ms: Duration | UnsetType | None = UNSET
    redelivery_delay_max_ms: Duration | UnsetType = UNSET
    ack_timeout_ms: Duration | UnsetType | None = UNSET
    dead_letter_queue: str | UnsetType | None = UNSET
    owner: UserName | UnsetType | None = UNSET
    open_to_all: bool | UnsetType = UNSET
    local: bool | UnsetType = UNSET

    def applied_to(self, old: QueueSettings) -> QueueSettings:
        given = {name: value for name, value in asdict(self).items() if value is not UNSET}
        added, removed = given.pop("add_subscriptions"), set(given.pop("remove_subscriptions"))
        every = dict.fromkeys((*given.pop("subscriptions", old.subscriptions), *added))
        kept = tuple(subscription for subscription in every if subscription not in removed)
        if given.get("selector") == "":
            given["selector"] = None
        return replace(old, subscriptions=kept, **given)


class ReplayLogSettings(Struct, frozen=True, forbid_unknown_fields=True):
    SUBSCRIPTIONS_MAX: ClassVar = 1000

    max_bytes: Limit = 1_000_000_000
    max_age_ms: Duration | None = None
    subscriptions: tuple[str, ...] = ()  # With none, or only exceptions, it starts from everything.
    paused: bool = False  # It keeps what it has, and takes no more.
    local: bool = False


class OAuthSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Whose tokens a tenant takes. It has either a `jwks_url` or the `jwks` itself."""

    audience: str = ""
    issuer: str | None = None
    jwks_url: str | None = None
    jwks: dict[str, Any] | None = None
    username_claim: str = "sub"
    default_user: str | None = None  # Its rights go to a token that names no user.
    ca: Annotated[str, Meta(max_length=65_536)] | None = None  # In PEM, for the `jwks_url`.


class TenantSettings(Struct, frozen=True, forbid_unknown_fields=True):
    max_bytes: Limit | None = 20_000_000_000
    mqtt_session_expiry_ms: Duration = 7 * 86_400_000  # Also the most that a client may ask for.
    mqtt_session_max_bytes: Limit = 250_000_000
    retained_max_messages: Limit = 100_000
    retained_max_bytes: Limit = 1_000_000_000
    replay_max_bytes: Limit | None = None  # The most that its replay log may be set to keep.
    max_connections: Limit | None = None  # This and the rate hold on each node.
    max_publish_rate: Limit | None = None  # Messages a second.
    max_subscriptions: Limit | None = None
    oauth: OAuthSettings | None = None
    clients_paused: bool = False  # Only its users who have a role can log in.
    local: bool = False


class LinkSettings(Struct, frozen=True, forbid_unknown_fields=True):
    ADDRESSES_MAX: ClassVar = 16

    addresses: tuple[str, ...] = ()  # Nodes of one other site, unless it does the dialling.
    local: bool = False
