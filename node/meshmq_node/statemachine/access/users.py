"""A tenant's users and the profiles that they share, and the site's audit log."""

from collections import deque
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Role = Literal["none", "viewer", "admin"]

ADMIN = "admin"
ANONYMOUS = "anonymous"

NAME_CHARACTERS_MAX = 256  # OpenID Connect lets a subject have 255.
USERS_PER_TENANT_MAX = 100_000
PROFILES_PER_TENANT_MAX = 10_000
PATTERNS_MAX = 1000
CHANGES_KEPT = 10_000
# For each kind of refusal, so that a flood of one kind hides no other, and no change.
REFUSALS_KEPT = 2000


class Profile(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    publish: tuple[str, ...] = ()
    subscribe: tuple[str, ...] = ()
    description: str = ""
    local: bool = False  # If true, an export of definitions leaves it out.
    exchanges: tuple[str, ...] = ()
    declare: tuple[str, ...] = ()


class User(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    password_hash: str | None = None
    publish: tuple[str, ...] = ()
    subscribe: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()
    role: Role = "none"
    enabled: bool = True
    profile: str | None = None  # The profile's patterns then apply in place of the user's own.
    description: str = ""
    local: bool = False
    old_password_hash: str | None = None  # The old password also logs in, until it is retired.
    exchanges: tuple[str, ...] = ()
    declare: tuple[str, ...] = ()  # Names of queues and exchanges that it may make and delete.

    @property
    def password_hashes(self) -> tuple[str, ...]:
        return tuple(each for each in (self.password_hash, self.old_password_hash) if each)


class AuditEntry(Struct, frozen=True, array_like=True, gc=False, forbid_unknown_fields=True):
    time_ms: int
    node: str
    kind: str  # change, login, denial or omitted.
    tenant: str  # Empty if it is about the whole site.
    user: str
    source: str
    action: str
    outcome: str

    def for_operator(self) -> "AuditEntry":
        return replace(self, tenant="", user=f"{self.user}@{self.tenant}")


class AuditTrail:
    def __init__(self) -> None:
        self._changes: deque[AuditEntry] = deque(maxlen=CHANGES_KEPT)
        self._logins: deque[AuditEntry] = deque(maxlen=REFUSALS_KEPT)
        self._others: deque[AuditEntry] = deque(maxlen=REFUSALS_KEPT)

    def extend(self, entries: list[AuditEntry]) -> None:
        by_kind = {"change": self._changes, "login": self._logins}
        for entry in entries:
            by_kind.get(entry.kind, self._others).append(entry)

    def hand_to_operator(self, tenant: str) -> None:
        """Give a deleted tenant's entries to the operator, so no later tenant reads them."""
        for entries in (self._changes, self._logins, self._others):
            kept = [each.for_operator() if each.tenant == tenant else each for each in entries]
            entries.clear()
            entries.extend(kept)

    def entries(self) -> list[AuditEntry]:
        return [*self._changes, *self._logins, *self._others]
