"""The part of /api/v1 that is about users, profiles and the audit log."""

from collections.abc import Awaitable, Callable

from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.parameters import (
    PAGING,
    SEARCHING,
    page_of,
    search_page_of,
)
from meshmq_node.admin.services import request_bodies
from meshmq_node.admin.services.management import Document
from meshmq_node.admin.services.paging import Page
from meshmq_node.admin.services.users import ProfileChanges, UserChanges, UserManagement

_Answer = Callable[[Call], Awaitable[Document]]

_FACTS = frozenset(("name", "restrictions", "has_password", "has_old_password"))


def routes(users: UserManagement) -> list[Route]:
    async def put_user(call: Call) -> Document:
        changes = request_bodies.parse(call.body, UserChanges, _FACTS)
        return await users.put_user(
            call.tenant, call.names[0], changes, replace=call.method == "PUT"
        )

    async def put_profile(call: Call) -> Document:
        changes = request_bodies.parse(call.body, ProfileChanges, _FACTS)
        return await users.put_profile(
            call.tenant, call.names[0], changes, replace=call.method == "PUT"
        )

    def listing(key: str, answer: _Answer, summary: str, shape: object) -> Route:
        parameters = PAGING if key == "audit" else SEARCHING
        return Route("GET", key, answer, summary, None, parameters, schemas.listing(key, shape))

    def paged(action: Callable[[str, Page], Awaitable[Document]]) -> _Answer:
        return lambda call: action(call.tenant, search_page_of(call.query))

    def named(action: Callable[[str, str], Awaitable[Document]]) -> _Answer:
        return lambda call: action(call.tenant, call.names[0])

    async def audit(call: Call) -> Document:
        return await users.audit(call.login, page_of(call.query))

    async def whoami(call: Call) -> Document:
        return await users.whoami(call.login)

    user, profile, gone = schemas.User, schemas.Profile, schemas.Named
    return [
        listing("users", paged(users.users), "List the users", user),
        Route("GET", "users/*", named(users.user), "Show a user", returns=user),
        Route("PUT", "users/*", put_user, "Make or replace a user", UserChanges, (), user),
        Route("PATCH", "users/*", put_user, "Change a user", UserChanges, (), user),
        Route("DELETE", "users/*", named(users.delete_user), "Delete a user", returns=gone),
        Route(
            "DELETE",
            "users/*/old-password",
            named(users.retire_old_password),
            "Retire a user's old password",
            returns=user,
        ),
        listing("profiles", paged(users.profiles), "List the profiles", profile),
        Route("GET", "profiles/*", named(users.profile), "Show a profile", returns=profile),
        Route("PUT", "profiles/*", put_profile, "Set a profile", ProfileChanges, (), profile),
        Route("PATCH", "profiles/*", put_profile, "Change a profile", ProfileChanges, (), profile),
        Route(
            "DELETE", "profiles/*", named(users.delete_profile), "Delete a profile", returns=gone
        ),
        listing("audit", audit, "Read the audit log, newest first", schemas.AuditEntry),
        Route("GET", "whoami", whoami, "Show the caller's login", returns=schemas.Login),
    ]
