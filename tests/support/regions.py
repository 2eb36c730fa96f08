"""Waiting for a site's standby."""

from tests.support.admin import call
from tests.support.waiting import eventually


async def standby_is(node, state):
    async def view():
        found = await call(node, "GET", "standby")
        return found if found["state"] == state else None

    return await eventually(view)
