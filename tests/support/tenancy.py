"""One node that needs logins, shared by a module, with a tenant of its own for each test."""

import pytest_asyncio

from tests.support.admin import call
from tests.support.users import basic, put_user


class Tenancy:
    """Calls the API about one tenant. Paths are under /api/v1."""

    def __init__(self, node, name):
        self.node, self.name = node, name

    def path(self, path):
        return f"{path}{'&' if '?' in path else '?'}tenant={self.name}"

    async def __call__(self, method, path, body=None):
        """Make a request as the operator, and assert that it succeeds."""
        return await call(self.node, method, self.path(path), body)

    async def ask(self, method, path, body=None, login=None):
        """Returns the status and the answer. With no login, it is the operator who asks."""
        headers = basic(login) if login else {}
        target = f"/api/v1/{self.path(path)}"
        return await self.node.request(method, target, json=body, headers=headers)

    async def user(self, name, role="none"):
        """Returns the login of a user who has every right to topics and queues."""
        rights = {"publish": [">"], "subscribe": [">"], "queues": [">"]}
        return await put_user(self.node, self.name, name, role=role, **rights)


@pytest_asyncio.fixture(loop_scope="module", name="tenant")
async def new_tenant(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    return Tenancy(node, name)
