"""The settings of queues, replay logs, tenants and links, and the fixed limits of a site.

Each queue setting is declared once, in `QueueSettings`. The API, OpenAPI, the command line,
definitions and the console's form are all derived from `QUEUE_SETTINGS`, which lists them.
"""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, defstruct
from msgspec.structs import asdict, replace

from meshmq.envelope import HIGH_PRIORITY_MAX, TIME_MS_MAX
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.statemachine.declarations import NUMBER_MAX, Setting, declarations_of

REDELIVERIES_MAX = 65_000

Access = Literal["exclusive", "non-exclusive"]
Duration = Annotated[int, Meta(ge=1, le=TIME_MS_MAX)]
Limit = Annotated[int, Meta(ge=1, le=NUMBER_MAX)]

SUBSCRIPTIONS_PER_TENANT_MAX = 250_000
SUBSCRIPTION_LEVELS_MAX = 1_500_000  # In a tenant's queues, and in a node's direct subscriptions.
QUEUES_PER_TENANT_MAX = 100_000
CONSUMERS_PER_QUEUE_MAX = 1000
# How long an exclusive or auto-delete queue waits for a client whose node was lost.
LOST_CLIENT_GRACE_MS = 60_000
TENANTS_MAX = 1000
LINKS_MAX = 256

_LIMITS = "Limits"
_RETRIES = "Retries and dead letters"
_OTHER = "Order, pauses and rights"
REMOTE_GROUP = "Other sites"
# The sections of the console's form, in order.
QUEUE_SETTING_GROUPS = _LIMITS, _RETRIES, _OTHER, REMOTE_GROUP


class QueueSettings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The settings of a queue or a topic endpoint.

    Add a new one at the end, and list it in formats.py. Defaults are not stored, so changing one
    would change queues that already exist.
    """

    access: Annotated[
        Access,
        Setting(
            "Access",
            "One active consumer at a time, or consumers that take turns.",
            choice_labels=("Exclusive", "Non-exclusive"),
        ),
    ] = "exclusive"
    subscriptions: Annotated[
        tuple[str, ...],
        Setting(
            "Subscriptions",
            "The topics that fill the queue.",
            example="orders/>",
            error_codes=("invalid-subscription", "unsupported-subscription"),
        ),
    ] = ()
    max_bytes: Annotated[
        int | None,
        Setting(
            "Size limit",
            "The queue is full at this size.",
            _LIMITS,
            if_none="only the tenant's limit applies",
        ),
    ] = 5_000_000_000
    max_messages: Annotated[
        int | None,
        Setting("Message limit", "The queue is full at this many messages.", _LIMITS),
    ] = None
    selector: Annotated[
        str | None,
        Setting(
            "Selector",
            "Subscriptions bring in only the messages that match this.",
            example="country = 'uk'",
            metavar="SELECTOR",
            error_codes=("invalid-selector",),
        ),
    ] = None
    overflow: Annotated[
        Literal["refuse", "drop-oldest"],
        Setting(
            "When full",
            "Whether a full queue refuses publishers, or drops its oldest messages.",
            _LIMITS,
            choice_labels=("Refuse new messages", "Drop the oldest"),
        ),
    ] = "refuse"
    order_by_key: Annotated[
        bool,
        Setting("Order by key", "Hand out one message of a key at a time, in order.", _OTHER),
    ] = False
    last_value: Annotated[
        Literal["none", "one", "per-key"],
        Setting(
            "Keeps",
            "Keep every message, only the newest, or the newest of each key.",
            _OTHER,
            choice_labels=("Every message", "The last value", "The last of each key"),
        ),
    ] = "none"
    publishing_paused: Annotated[
        bool,
        Setting("Publishing paused", "Take no new messages.", _OTHER, is_pause=True),
    ] = False
    delivery_paused: Annotated[
        bool,
        Setting("Delivery paused", "Hand consumers nothing more.", _OTHER, is_pause=True),
    ] = False
    ttl_ms: Annotated[
        int | None,
        Setting("Time to live", "Dead-letter a message after this long.", _LIMITS, example="1h30m"),
    ] = None
    max_redeliveries: Annotated[
        int | None,
        Setting(
            "Redelivery limit",
            "Dead-letter a message that still fails after this many redeliveries.",
            _RETRIES,
            minimum=0,
            maximum=REDELIVERIES_MAX,
        ),
    ] = None
    redelivery_delay_ms: Annotated[
        int | None,
        Setting(
            "First redelivery delay",
            "Wait this long after a failed attempt, and twice as long each time.",
            _RETRIES,
            if_none="the wait starts at 100ms, after the third",
            example="1s",
        ),
    ] = None
    redelivery_delay_max_ms: Annotated[
        int,
        Setting("Longest redelivery delay", "The redelivery delay stops doubling here.", _RETRIES),
    ] = 64_000
    ack_timeout_ms: Annotated[
        int | None,
        Setting(
            "Acknowledgement time-out",
            "Take messages back from a consumer that holds one this long.",
            _RETRIES,
            example="30s",
        ),
    ] = None
    dead_letter_queue: Annotated[
        str | None,
        Setting(
            "Dead-letter queue",
            "Where failed messages go.",
            _RETRIES,
            if_none="they are discarded",
            metavar="NAME",
            error_codes=("queue-not-found", "invalid-queue-name"),
        ),
    ] = DEAD_MESSAGE_QUEUE
    owner: Annotated[
        str | None,
        Setting(
            "Owner",
            "A user who may consume and browse the queue, though the user's rights do not list it.",
            _OTHER,
            minimum=1,
            maximum=200,
            metavar="USER",
            is_hidden_at_default=True,
        ),
    ] = None
    open_to_all: Annotated[
        bool,
        Setting(
            "Any user may consume it",
            "Let every user of the tenant consume and browse the queue.",
            _OTHER,
            is_hidden_at_default=True,
        ),
    ] = False
    local: Annotated[
        bool,
        Setting(
            "Local to this site",
            "Keep it out of exports and pruning.",
            _OTHER,
            is_hidden_at_default=True,
        ),
    ] = False
    home: Annotated[
        str | None,
        Setting(
            "Home site",
            "Make this a remote queue: a name for a queue of that site.",
            REMOTE_GROUP,
            metavar="SITE",
            error_codes=(
                "site-not-found",
                "site-not-listed",
                "site-unreachable",
                "invalid-site-name",
            ),
            is_hidden_at_default=True,
        ),
    ] = None
    home_queue: Annotated[
        str | None,
        Setting(
            "Name at the home site",
            "The name that a remote queue has at its home.",
            REMOTE_GROUP,
            if_none="it has the same name there",
            metavar="NAME",
            error_codes=("invalid-queue-name",),
            is_hidden_at_default=True,
        ),
    ] = None
    remote_sites: Annotated[
        tuple[str, ...],
        Setting(
            "Remote sites",
            "The sites that may use this queue as a remote queue.",
            REMOTE_GROUP,
            metavar="SITE",
            error_codes=("invalid-site-name",),
            is_hidden_at_default=True,
        ),
    ] = ()
    dead_letter_exchange: Annotated[
        str | None,
        Setting(
            "Dead-letter exchange",
            "Publish failed messages to this exchange. An empty name is the default exchange.",
            _RETRIES,
            if_none="they go to the dead-letter queue",
            metavar="NAME",
            error_codes=("invalid-exchange-name",),
            is_hidden_at_default=True,
        ),
    ] = None
    dead_letter_routing_key: Annotated[
        str | None,
        Setting(
            "Dead-letter routing key",
            "The key with which failed messages go to the dead-letter exchange.",
            _RETRIES,
            if_none="each keeps its own",
            maximum=255,
            metavar="KEY",
            is_hidden_at_default=True,
        ),
    ] = None
    redeliver_at_once: Annotated[
        bool,
        Setting(
            "Redeliver at once",
            "Never wait before a redelivery, unless a first delay is set.",
            _RETRIES,
            is_hidden_at_default=True,
        ),
    ] = False
    max_priority: Annotated[
        int | None,
        Setting(
            "Highest priority",
            "Lower each priority to this, and count a missing one as 0.",
            _OTHER,
            if_none="priorities run to 9, and a missing one is 4",
            minimum=0,
            maximum=HIGH_PRIORITY_MAX,
            is_hidden_at_default=True,
        ),
    ] = None
    max_waiting_messages: Annotated[
        int | None,
        Setting(
            "Waiting message limit",
            "At most this many messages wait. Those that consumers hold do not count.",
            _LIMITS,
            minimum=0,
            is_hidden_at_default=True,
        ),
    ] = None
    max_waiting_bytes: Annotated[
        int | None,
        Setting(
            "Waiting size limit",
            "The bodies of the waiting messages take at most this much.",
            _LIMITS,
            minimum=0,
            is_hidden_at_default=True,
        ),
    ] = None
    waiting_overflow: Annotated[
        Literal["refuse", "drop-head"],
        Setting(
            "When too much waits",
            "Whether a waiting limit refuses publishers, or drops the messages next in line.",
            _LIMITS,
            choice_labels=("Refuse new messages", "Drop the next in line"),
            is_hidden_at_default=True,
        ),
    ] = "refuse"
    auto_delete: Annotated[
        bool,
        Setting(
            "Delete with its last consumer",
            "Delete the queue and its messages when its last consumer leaves.",
            _LIMITS,
            is_hidden_at_default=True,
        ),
    ] = False
    max_unused_ms: Annotated[
        int | None,
        Setting(
            "Delete when unused for",
            "Delete the queue and its messages after this long with no consumer.",
            _LIMITS,
            example="1h",
            is_hidden_at_default=True,
        ),
    ] = None

    @property
    def is_keyed(self) -> bool:
        return self.order_by_key or self.last_value == "per-key"

    @property
    def keeps_dropped_heads(self) -> bool:
        """Whether what `drop-head` drops becomes a dead letter.

        The queue must name a place for it, or a ring buffer would fill the tenant's built-in one.
        """
        has_own_queue = self.dead_letter_queue not in (None, DEAD_MESSAGE_QUEUE)
        return has_own_queue or self.dead_letter_exchange is not None


QUEUE_SETTINGS = declarations_of(QueueSettings)
# All that a remote queue has. The rest describe messages and consumers, which only its home has.
LOCAL_SETTINGS = "home", "home_queue", "publishing_paused", "owner", "open_to_all", "local"
DEAD_QUEUE_SETTINGS = QueueSettings(max_bytes=None)


class _QueueChangesBase(Struct, frozen=True, forbid_unknown_fields=True):
    def applied_to(self, old: QueueSettings) -> QueueSettings:
        given = {name: value for name, value in asdict(self).items() if value is not UNSET}
        added, removed = given.pop("add_subscriptions"), set(given.pop("remove_subscriptions"))
        every = dict.fromkeys((*given.pop("subscriptions", old.subscriptions), *added))
        kept = tuple(subscription for subscription in every if subscription not in removed)
        if given.get("selector") == "":
            given["selector"] = None
        return replace(old, subscriptions=kept, **given)


def _queue_change_fields() -> list[tuple[str, Any, Any]]:
    """Return a field for each setting, and two that edit the list of subscriptions."""
    fields = [each.change_field() for each in QUEUE_SETTINGS]
    edits = [(name, tuple[str, ...], ()) for name in ("add_subscriptions", "remove_subscriptions")]
    return [*fields[:4], *edits, *fields[4:]]  # The order of stored fields is fixed.


if TYPE_CHECKING:
    # A type checker cannot follow `defstruct`, so it is told of the fields that code uses by name.
    # It reports a use of any other field, which then needs a line here.
    class QueueChanges(_QueueChangesBase, frozen=True):
        access: Access | UnsetType = UNSET
        subscriptions: tuple[str, ...] | UnsetType = UNSET
        add_subscriptions: tuple[str, ...] = ()
        remove_subscriptions: tuple[str, ...] = ()
        selector: str | UnsetType | None = UNSET
        dead_letter_queue: str | UnsetType | None = UNSET
        dead_letter_exchange: str | UnsetType | None = UNSET
        dead_letter_routing_key: str | UnsetType | None = UNSET
        home: str | UnsetType | None = UNSET
        home_queue: str | UnsetType | None = UNSET
        remote_sites: tuple[str, ...] | UnsetType = UNSET

else:
    # The body of an API request, and part of the `PutQueue` command in the log.
    QueueChanges = defstruct(
        "QueueChanges", _queue_change_fields(), bases=(_QueueChangesBase,), module=__name__
    )


class ReplayLogSettings(Struct, frozen=True, forbid_unknown_fields=True):
    SUBSCRIPTIONS_MAX: ClassVar = 1000

    max_bytes: Limit = 1_000_000_000
    max_age_ms: Duration | None = None
    subscriptions: tuple[str, ...] = ()  # With none, or only exceptions, all other topics match.
    paused: bool = False  # A paused log keeps its messages, and takes no more.
    local: bool = False


class OAuthSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Which tokens a tenant accepts. The keys come from either `jwks_url` or `jwks`."""

    audience: str = ""
    issuer: str | None = None
    jwks_url: str | None = None
    jwks: dict[str, Any] | None = None
    username_claim: str = "sub"
    default_user: str | None = None  # A token that names no user gets this user's rights.
    ca: Annotated[str, Meta(max_length=65_536)] | None = None  # In PEM, for the `jwks_url`.


class TenantSettings(Struct, frozen=True, forbid_unknown_fields=True):
    max_bytes: Limit | None = 20_000_000_000
    mqtt_session_expiry_ms: Duration = 7 * 86_400_000  # Also the most that a client may ask for.
    mqtt_session_max_bytes: Limit = 250_000_000
    retained_max_messages: Limit = 100_000
    retained_max_bytes: Limit = 1_000_000_000
    replay_max_bytes: Limit | None = None  # The most that its replay log may be set to keep.
    max_connections: Limit | None = None  # This limit and the next apply to each node.
    max_publish_rate: Limit | None = None  # Messages a second.
    max_subscriptions: Limit | None = None
    oauth: OAuthSettings | None = None
    clients_paused: bool = False  # If so, only users who have a role can log in.
    local: bool = False


class LinkSettings(Struct, frozen=True, forbid_unknown_fields=True):
    ADDRESSES_MAX: ClassVar = 16

    addresses: tuple[str, ...] = ()  # Nodes of one other site. Empty if that site dials this one.
    local: bool = False
