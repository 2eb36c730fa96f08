"""The settings of queues and tenants. The API decodes requests straight into the changes."""

from typing import Annotated, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict, replace

Access = Literal["exclusive", "non-exclusive"]
Limit = Annotated[int, Meta(ge=1, le=2**62)]

SUBSCRIPTIONS_PER_TENANT_MAX = 250_000
SUBSCRIPTION_LEVELS_MAX = 1_500_000  # In a tenant's queues, and in a node's direct subscriptions.
QUEUES_PER_TENANT_MAX = 100_000
CONSUMERS_PER_QUEUE_MAX = 1000
TENANTS_MAX = 1000
LINKS_MAX = 256


class QueueSettings(Struct, frozen=True):
    access: Access = "exclusive"
    subscriptions: tuple[str, ...] = ()
    max_bytes: int | None = 5_000_000_000  # None: only the tenant's limit applies.
    max_messages: int | None = None


class QueueChanges(Struct, frozen=True, forbid_unknown_fields=True):
    access: Access | UnsetType = UNSET
    subscriptions: tuple[str, ...] | UnsetType = UNSET
    max_bytes: Limit | UnsetType | None = UNSET
    max_messages: Limit | UnsetType | None = UNSET
    add_subscriptions: tuple[str, ...] = ()
    remove_subscriptions: tuple[str, ...] = ()

    def applied_to(self, old: QueueSettings) -> QueueSettings:
        given = {name: value for name, value in asdict(self).items() if value is not UNSET}
        added, removed = given.pop("add_subscriptions"), set(given.pop("remove_subscriptions"))
        every = dict.fromkeys((*given.pop("subscriptions", old.subscriptions), *added))
        kept = tuple(subscription for subscription in every if subscription not in removed)
        return replace(old, subscriptions=kept, **given)


class TenantSettings(Struct, frozen=True, forbid_unknown_fields=True):
    max_bytes: Limit | None = 20_000_000_000


class LinkSettings(Struct, frozen=True, forbid_unknown_fields=True):
    ADDRESSES_MAX: ClassVar = 16

    addresses: tuple[str, ...] = ()  # Nodes of one other site.
