"""The limit on password guesses covers every protocol and the console's cookie."""

import asyncio
import time
from base64 import urlsafe_b64encode

import aiohttp
import pytest

from tests.support.semp import guarded, guarded_node  # noqa: F401
from tests.support.tenancy import new_tenant  # noqa: F401
from tests.support.users import LOGIN_FAILED, PROTOCOLS, try_login
from tests.support.waiting import eventually

shared = pytest.mark.asyncio(loop_scope="module")

AT_ONCE, PER_S = 5, 2


async def refused_at_first(attempts, meanwhile):
    """Start them all, and return how many more were told "wrong" than the time allows."""
    since, tasks = time.monotonic(), [asyncio.create_task(each) for each in attempts]

    def refused():
        return sum(each.done() and each.result() == LOGIN_FAILED for each in tasks)

    try:
        await eventually(lambda: refused() >= AT_ONCE + 2)
        await meanwhile()
        return refused() - AT_ONCE - PER_S * (time.monotonic() - since)
    finally:
        for each in tasks:
            each.cancel()
        await asyncio.wait(tasks)


@shared
async def test_all_protocols_and_connections_share_one_allowance(tenant):
    node, ann = tenant.node, await tenant.user("ann")
    assert await try_login("mqtt", node, ann, client_id="till") == "ok"

    async def till_returns():
        assert await try_login("mqtt", node, ann, client_id="till") == "ok"

    protocols = [each for each in PROTOCOLS if each != "mqtt"]
    guesses = [try_login(each, node, ann, f"{each} {at}") for at in range(20) for each in protocols]
    assert await refused_at_first(guesses, till_returns) <= 0


@shared
async def test_a_forged_cookie_counts_as_a_guess_where_the_site_has_no_secret(node):
    """This test comes last, since it uses up the operator's allowance of guesses."""
    claim = urlsafe_b64encode(b'["default","admin",0]').decode().rstrip("=")

    async def forge(number):
        headers = {"Cookie": f"meshmq-eu={claim}.{number}", "X-Requested-With": "MeshMQ"}
        async with aiohttp.ClientSession(headers=headers) as session:
            return (await (await session.get(f"{node.http_url}/api/v1/whoami")).json())["code"]

    assert await refused_at_first(map(forge, range(40)), lambda: asyncio.sleep(0)) <= 0
