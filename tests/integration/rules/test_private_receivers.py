"""Only the operator can point a receiver at loopback or a private network."""

import pytest

from tests.support.admin import call, start_site
from tests.support.receivers import rule_reaches, serving
from tests.support.semp import ENVIRONMENT, ON, Semp, guarded, guarded_node  # noqa: F401
from tests.support.tenancy import Tenancy, new_tenant  # noqa: F401
from tests.support.users import PASSWORD, publish_as_admin

shared = pytest.mark.asyncio(loop_scope="module")

RULE = {"subscriptions": ["t/>"], "receiver": "hook"}


def oauth(token_url):
    return {"type": "oauth", "token_url": token_url, "client_id": "id", "client_secret": "s"}


async def is_held_up(tenant, rule="r"):
    await publish_as_admin(tenant.node, tenant.name, "t/1")
    found = await rule_reaches(tenant.node, rule, tenant.name, state="retrying", depth=1)
    return "it is private" in found["problem"]["message"]


@shared
async def test_an_address_is_refused_on_every_road(tenant):
    ann = await tenant.user("ann", "admin")
    async with serving() as server:
        hook, by_name = {"url": server.url}, f"http://localhost:{server.port}"
        for method, path, body in [
            ("PUT", "receivers/hook", hook),
            ("PUT", "receivers/hook", hook | {"allow_private": True}),
            ("PUT", "receivers/hook", {"url": by_name, "auth": oauth(server.url)}),
            ("POST", "definitions", {"receivers": {"hook": hook}}),
            ("POST", "rules/r/test", {"body": 1, "rule": RULE, "receiver": hook}),
        ]:
            status, error = await tenant.ask(method, path, body, ann)
            assert status == 403 and "it is private" in error["message"], (path, error)
        semp = Semp(tenant.node, tenant.name).by(ann, PASSWORD)
        await semp("PUT", "restDeliveryPoints/p")
        consumer = {"remoteHost": "127.0.0.1", "remotePort": server.port}
        status, words = await semp.refused("PUT", "restDeliveryPoints/p/restConsumers/c", consumer)
        assert status == "UNAUTHORIZED" and "it is private" in words
    assert (await tenant("GET", "receivers"))["receivers"] == []


@shared
@pytest.mark.parametrize("use", ["post", "token", "lookup"])
async def test_a_name_is_judged_by_the_address_that_it_has(tenant, use):
    """That the operator made the rule gives the receiver no access to private addresses."""
    ann = await tenant.user("ann", "admin")
    async with serving() as server:
        url = f"http://localhost:{server.port}"
        hook = {"url": url, "allow_private": True, "auth": oauth(url) if use == "token" else None}
        assert (await tenant.ask("PUT", "receivers/hook", hook, ann))[0] == 200
        await tenant("PUT", "receivers/sink", {"url": server.url})
        lookup = {"receiver": "sink", "lookup": {"receiver": "hook"}} if use == "lookup" else {}
        await tenant("PUT", "rules/r", RULE | lookup)
        assert await is_held_up(tenant)
        assert server.asked == []


@shared
async def test_the_operators_receiver_works_until_someone_else_moves_it(tenant):
    ann = await tenant.user("ann", "admin")
    async with serving() as server:
        url = f"http://localhost:{server.port}"
        await tenant("PUT", "receivers/hook", {"url": f"{url}/in", "retry_delay_max_ms": 50})
        for method, path, body in [
            ("PATCH", "receivers/hook", {"description": "edited"}),
            ("PUT", "rules/r", RULE),
        ]:
            assert (await tenant.ask(method, path, body, ann))[0] == 200
        await publish_as_admin(tenant.node, tenant.name, "t/0")
        await rule_reaches(tenant.node, "r", tenant.name, posted=1, depth=0)

        await tenant.ask("PATCH", "receivers/hook", {"url": f"{url}/other"}, ann)
        assert await is_held_up(tenant)
        # The operator does not vouch for a URL by editing something else, or by an export.
        await tenant("PATCH", "receivers/hook", {"description": "seen"})
        exported = await tenant("GET", "definitions")
        await tenant("POST", "definitions?prune=true&discard=1", {"queues": {}})
        await tenant("POST", "definitions", {"receivers": exported["receivers"]})
        assert (await tenant("GET", "receivers/hook"))["allow_private"] is False

        await tenant("PUT", "rules/r", RULE)
        assert await is_held_up(tenant)
        await tenant("PATCH", "receivers/hook", {"allow_private": True})
        assert [each.target for each in await server.has_taken(2)] == ["/in", "/other"]


@shared
async def test_a_rest_consumer_is_trusted_as_far_as_whoever_gave_its_host(tenant):
    operator = Semp(tenant.node, tenant.name)
    ann = operator.by(await tenant.user("ann", "admin"), PASSWORD)
    point, consumer = "restDeliveryPoints/p", "restDeliveryPoints/p/restConsumers/c"
    async with serving() as server:
        await ann("PUT", "queues/q", ON)
        await ann("POST", "queues/q/subscriptions", {"subscriptionTopic": "t/>"})
        await ann("PUT", point, {"enabled": True})
        await ann("PUT", f"{point}/queueBindings/q")
        await ann("PUT", consumer, {"remoteHost": "localhost", "remotePort": server.port})
        await operator("PATCH", consumer, {"enabled": True})
        assert await is_held_up(tenant, "semp:p:q")
        await operator("PATCH", consumer, {"enabled": False, "remoteHost": "127.0.0.1"})
        await ann("PATCH", consumer, {"enabled": True})
        assert (await server.has_taken(1))[0].body == b"1"
        await tenant("PATCH", "receivers/semp:p", {"allow_private": False})
        for is_enabled in False, True:
            await ann("PATCH", consumer, {"enabled": is_enabled})
        assert (await tenant("GET", "receivers/semp:p"))["allow_private"] is False


async def test_a_listed_network_is_open_to_tenants(mesh):
    flags = ["--receiver-network", "127.0.0.0/8"]
    node = (await start_site(mesh, 1, flags=flags, environment=ENVIRONMENT)).nodes[0]
    await call(node, "PUT", "tenants/shop", {})
    tenant = Tenancy(node, "shop")
    ann = await tenant.user("ann", "admin")
    async with serving() as server:
        file = {"receivers": {"hook": {"url": server.url}}, "rules": {"r": RULE}}
        assert (await tenant.ask("POST", "definitions", file, ann))[0] == 200
        await publish_as_admin(node, "shop", "t/1")
        assert (await server.has_taken(1))[0].body == b"1"
