"""The part of /api/v1 that is about users, profiles and the audit log."""

from node.admin import documents, paging
from node.admin.calls import Call, Route
from node.admin.paging import Page
from node.admin.service import Document
from node.admin.users import ProfileChanges, UserChanges, UserManagement

_FACTS = frozenset(("name", "has_password"))


def routes(users: UserManagement) -> list[Route]:
    async def put_user(call: Call) -> Document:
        changes = documents.parse(call.body, UserChanges, _FACTS)
        return await users.put_user(
            call.tenant, call.names[0], changes, replace=call.method == "PUT"
        )

    async def put_profile(call: Call) -> Document:
        changes = documents.parse(call.body, ProfileChanges, _FACTS)
        return await users.put_profile(
            call.tenant, call.names[0], changes, replace=call.method == "PUT"
        )

    paged = paging.PARAMETERS
    return [
        Route(
            "GET",
            "users",
            lambda call: users.users(call.tenant, Page.of(call.query)),
            "List the users",
            parameters=paged,
        ),
        Route("GET", "users/*", lambda call: users.user(call.tenant, call.names[0]), "Show a user"),
        Route("PUT", "users/*", put_user, "Make a user, or replace its rights", UserChanges),
        Route("PATCH", "users/*", put_user, "Change a user", UserChanges),
        Route(
            "DELETE",
            "users/*",
            lambda call: users.delete_user(call.tenant, call.names[0]),
            "Delete a user",
        ),
        Route(
            "GET",
            "profiles",
            lambda call: users.profiles(call.tenant, Page.of(call.query)),
            "List the profiles",
            parameters=paged,
        ),
        Route(
            "GET",
            "profiles/*",
            lambda call: users.profile(call.tenant, call.names[0]),
            "Show a profile",
        ),
        Route("PUT", "profiles/*", put_profile, "Make or replace a profile", ProfileChanges),
        Route("PATCH", "profiles/*", put_profile, "Change a profile", ProfileChanges),
        Route(
            "DELETE",
            "profiles/*",
            lambda call: users.delete_profile(call.tenant, call.names[0]),
            "Delete a profile",
        ),
        Route(
            "GET",
            "audit",
            lambda call: users.audit(call.login, Page.of(call.query)),
            "Read the audit log, newest first",
            parameters=paged,
        ),
        Route("GET", "whoami", lambda call: users.whoami(call.login), "Show the caller's login"),
    ]
