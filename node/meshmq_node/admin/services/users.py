"""Management of users and profiles, and reading the audit log. Methods raise MeshMQError."""

import asyncio
import re
from collections import Counter
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

from meshmq import topics
from meshmq.errors import MeshMQError, invalid, quoted
from meshmq.units import format_time
from meshmq_node.admin.services import restrictions
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.paging import WHOLE_LIST, Page
from meshmq_node.admin.services.user_passwords import Hashes, hashes_after
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.access.users import (
    ADMIN,
    ANONYMOUS,
    NAME_CHARACTERS_MAX,
    PATTERNS_MAX,
    AuditEntry,
    Profile,
    Role,
    User,
)
from meshmq_node.statemachine.apply import user_commands

Patterns = Annotated[tuple[str, ...], Meta(max_length=PATTERNS_MAX)]
Description = Annotated[str, Meta(max_length=1000)]

PASSWORD_CHARACTERS_MAX = 1024
_PASSWORD_FIELDS = "password", "old_password", "keep_old_password"
_FORBIDDEN_IN_NAME = re.compile(r"[*>]|^[!#]|^\.\.?$|^\s|\s$")


class ProfileChanges(Struct, frozen=True, forbid_unknown_fields=True):
    publish: Patterns | UnsetType = UNSET
    subscribe: Patterns | UnsetType = UNSET
    exchanges: Patterns | UnsetType = UNSET
    declare: Patterns | UnsetType = UNSET
    description: Description | UnsetType = UNSET
    local: bool | UnsetType = UNSET


class UserChanges(ProfileChanges, frozen=True, forbid_unknown_fields=True):
    password: str | UnsetType | None = UNSET  # None removes it. If omitted, it is kept.
    queues: Patterns | UnsetType = UNSET
    role: Role | UnsetType = UNSET
    enabled: bool | UnsetType = UNSET
    profile: str | UnsetType | None = UNSET
    old_password: str | UnsetType | None = UNSET  # This is accepted too. None retires it.
    keep_old_password: bool = False  # The password that this replaces becomes the old one.

    def other_fields(self) -> dict[str, Any]:
        """Return the fields that the request sets, apart from those about passwords."""
        given = given_fields(self)
        return {name: value for name, value in given.items() if name not in _PASSWORD_FIELDS}

    async def hashes_for(self, user: User | None) -> Hashes:
        if self.password is UNSET and self.old_password is UNSET and user is not None:
            return Hashes(user.password_hash, user.old_password_hash)
        given = user or User(), self.password, self.old_password
        return await asyncio.to_thread(hashes_after, *given, keep_old=self.keep_old_password)


class UserManagement:
    def __init__(self, management: Management, gateway: Gateway) -> None:
        self._management = management
        self._gateway = gateway
        self._status = management.status
        self._hashing = asyncio.Lock()  # Each hash takes a core and 19 MB.

    async def users(self, tenant: str, page: Page = WHOLE_LIST) -> Document:
        await self._management.catch_up()
        users = self._management.find_tenant(tenant).users
        return page.render("users", users, lambda name: self._describe_user(tenant, name))

    async def user(self, tenant: str, name: str) -> Document:
        await self._management.catch_up()
        return self._describe_user(tenant, name)

    async def put_user(
        self, tenant: str, name: str, changes: UserChanges, *, replace: bool
    ) -> Document:
        """Return once every node that is up has applied the change."""
        await self._change(await self.command_for(tenant, name, changes, replace=replace))
        return self._describe_user(tenant, name)

    async def command_for(
        self, tenant: str, name: str, changes: UserChanges, *, replace: bool
    ) -> commands.PutUser:
        """Check the changes and hash the password.

        An unchanged password keeps its hash, so that its clients are not disconnected.
        """
        check_user(name, changes)
        given, seen = changes.other_fields(), None
        if changes.old_password is not UNSET or changes.keep_old_password:
            await self._management.catch_up()
        if changes.password is not UNSET or changes.old_password is not UNSET:
            async with self._hashing:
                found = self._status.state.tenants.get(tenant)
                user = (found.users.get(name) if found else None) or User()
                hashes = await changes.hashes_for(user)
            if changes.password is not UNSET or hashes.old_password_hash != user.old_password_hash:
                given |= hashes._asdict()
                # A hash that is carried over must not undo a change that another request made.
                is_derived = changes.password is UNSET or hashes.old_password_hash is not None
                seen = user.password_hashes if is_derived else None
        only, keeps = None if replace else list(given), "password_hash" not in given
        return commands.PutUser(tenant, name, User(**given), only, keeps, seen)

    async def retire_old_password(self, tenant: str, name: str) -> Document:
        return await self.put_user(tenant, name, UserChanges(old_password=None), replace=False)

    async def delete_user(self, tenant: str, name: str) -> Document:
        check_name(name, "user")
        await self._change(commands.PutUser(tenant, name, None))
        return {"name": name}

    async def profiles(self, tenant: str, page: Page = WHOLE_LIST) -> Document:
        await self._management.catch_up()
        profiles = self._management.find_tenant(tenant).profiles
        return page.render("profiles", profiles, lambda name: self._describe_profile(tenant, name))

    async def profile(self, tenant: str, name: str) -> Document:
        await self._management.catch_up()
        return self._describe_profile(tenant, name)

    async def put_profile(
        self, tenant: str, name: str, changes: ProfileChanges, *, replace: bool
    ) -> Document:
        check_name(name, "profile")
        check_patterns(changes)
        given = given_fields(changes)
        await self._change(
            commands.PutProfile(tenant, name, Profile(**given), None if replace else list(given))
        )
        return self._describe_profile(tenant, name)

    async def delete_profile(self, tenant: str, name: str) -> Document:
        check_name(name, "profile")
        await self._change(commands.PutProfile(tenant, name, None))
        return {"name": name}

    async def audit(self, login: Login, page: Page = WHOLE_LIST) -> Document:
        """Return a page of the audit log, newest first."""
        self._gateway.access.auditor.step()
        await self._management.catch_up()
        scopes = (login.tenant, "") if login.is_operator else (login.tenant,)
        entries = [each for each in self._status.state.audit.entries() if each.tenant in scopes]
        # Pages are sorted by name, so each entry gets a name that sorts the newest first and does
        # not change when later entries are added.
        named, seen = {}, Counter[int]()
        for each in entries:
            seen[each.time_ms] += 1
            named[f"{2**62 - each.time_ms} {99_999 - seen[each.time_ms]}"] = each
        return page.render("audit", named, lambda name: _describe_entry(named[name]))

    async def whoami(self, login: Login) -> Document:
        role = "admin" if login.is_operator else self._gateway.access.rights(login).role
        return {
            "user": login.user or None,
            "tenant": login.tenant,
            "role": role,
            "operator": login.is_operator,
            "expires_at": format_time(login.expires_ms) if login.expires_ms else None,
        }

    async def _change(self, command: commands.PutUser | commands.PutProfile) -> None:
        await self._management.commit(command)
        await self._management.wait_for_nodes()

    def _describe_user(self, tenant: str, name: str) -> Document:
        if (user := self._management.find_tenant(tenant).users.get(name)) is None:
            raise MeshMQError(user_commands.user_not_found(name))
        notes = self._management.find_tenant(tenant).semp_notes
        restricted = restrictions.describe_user(notes, name, user)
        return describe_user(name, user) | {"restrictions": restricted}

    def _describe_profile(self, tenant: str, name: str) -> Document:
        if (profile := self._management.find_tenant(tenant).profiles.get(name)) is None:
            raise MeshMQError(user_commands.profile_not_found(name))
        restricted = restrictions.describe_profile(
            self._management.find_tenant(tenant).semp_notes, name
        )
        return {"name": name, **asdict(profile), "restrictions": restricted}


def describe_user(name: str, user: User) -> Document:
    document = {"name": name, **asdict(user)}
    for kind in ("password", "old_password"):
        document[f"has_{kind}"] = document.pop(f"{kind}_hash") is not None
    return document


def _describe_entry(entry: AuditEntry) -> Document:
    document = asdict(entry)
    return {"time": format_time(document.pop("time_ms"))} | document


def given_fields(changes: Struct) -> dict[str, Any]:
    return {name: value for name, value in asdict(changes).items() if value is not UNSET}


def check_name(name: str, subject: str) -> None:
    is_valid = 0 < len(name) <= NAME_CHARACTERS_MAX and name.isprintable()
    if not is_valid or _FORBIDDEN_IN_NAME.search(name):
        remedy = (
            f"Use 1 to {NAME_CHARACTERS_MAX} printable characters, "
            "with no * or >, no ! or # first, and no space at either end."
        )
        raise invalid(f"{subject}-name", f"{quoted(name)} cannot name a {subject}.", remedy)


def check_user(name: str, changes: UserChanges) -> None:
    check_name(name, "user")
    if name == ADMIN:
        message = "The user admin is the site's operator. Nothing was changed."
        raise invalid(
            "user-name", message, "Its password is MESHMQ_ADMIN_PASSWORD. Choose another name."
        )
    check_patterns(changes)
    for password in (changes.password, changes.old_password):
        if not isinstance(password, str):
            continue
        if name == ANONYMOUS:
            raise invalid("setting", "The user anonymous stands for clients with no password.")
        if not 0 < len(password) <= PASSWORD_CHARACTERS_MAX:
            message = f"A password must have 1 to {PASSWORD_CHARACTERS_MAX:,} characters."
            raise invalid("setting", message, "For a user with none, give null.")


def check_patterns(changes: ProfileChanges) -> None:
    queues = changes.queues if isinstance(changes, UserChanges) else UNSET
    lists = changes.publish, changes.subscribe, queues, changes.exchanges, changes.declare
    for pattern in (pattern for each in lists for pattern in each or ()):
        topics.check_subscription(pattern, on_queue=True)
        plain = pattern.removeprefix("!")
        if topics.pattern_of(plain) != plain:
            message = f"{quoted(pattern)} would not match what it seems to. Nothing was changed."
            raise invalid("subscription", message, "Write it with no prefix.")
