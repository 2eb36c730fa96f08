"""What release 0.1.0 stored, and this one would refuse, after an upgrade."""

import pytest
from aiohttp import web

from tests.support.admin import call, depth
from tests.support.receivers import rule_reaches, serving
from tests.support.releases import Release
from tests.support.semp import ENVIRONMENT, Semp
from tests.support.tenancy import Tenancy
from tests.support.users import publish_as_admin
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

ODD = ["a/#/b", "a/b "]
PATTERNS = {
    "queues": {"q": {"subscriptions": ODD}},
    "topic_endpoints": {"e": {"subscription": ODD[0]}},
    "replay_log": {"subscriptions": ODD},
    "profiles": {"p": {"publish": ODD}},
    "users": {"bob": {"subscribe": ODD}},
    "topic_templates": {"t": {"levels": [{"text": "out"}]}},
    "rules": {"odd": {"subscriptions": ODD, "topic_template": "t"}},
    "policy": {"export": ODD},
}


async def upgrade(old, node):
    async def has_risen():
        return (await call(node, "GET", "site"))["site_version"] > 1

    await node.stop()
    old.uninstall(node)
    await node.start()
    await eventually(has_risen)


@pytest.fixture
async def released(mesh, tmp_path):
    old = Release("0.1.0", tmp_path / "old")
    node = mesh.add_site("eu", nodes=1, environment=ENVIRONMENT).nodes[0]
    old.install(node)
    await mesh.start()
    return old, node


async def test_stored_patterns_go_on_working_and_can_be_edited_and_applied(released):
    _, node = released
    tenant, semp = Tenancy(node, "default"), Semp(node, "default")
    await tenant("POST", "definitions", PATTERNS)
    await upgrade(*released)

    await publish_as_admin(node, "default", *ODD)
    assert await depth(node, "q") == 2
    exported = await call(node, "GET", "definitions")
    assert (await call(node, "POST", "definitions", exported))["changes"] == []
    for path in ("queues/q", "replay-log", "profiles/p", "users/bob", "rules/odd", "mesh/policy"):
        assert (await tenant("PUT", path, await tenant("GET", path) | {"local": True}))["local"]
    await semp("PATCH", "aclProfiles/p", {"publishTopicDefaultAction": "allow"})
    async with semp.connect() as client, client.consume_endpoint("e", ODD[0]) as consumer:
        assert (await anext(consumer)).topic == ODD[0]
    assert (await tenant.ask("PATCH", "queues/q", {"add_subscriptions": ["b/#"]}))[0] == 400
    left = await tenant("PATCH", "queues/q", {"remove_subscriptions": ODD})
    assert left["subscriptions"] == []


async def test_a_stored_receiver_is_trusted_as_far_as_its_rules_owner(released):
    _, node = released
    tenant, semp = Tenancy(node, "default"), Semp(node, "default")
    await tenant.user("ann", "admin")
    await semp("PUT", "aclProfiles/p", {"clientConnectDefaultAction": "disallow"})
    async with serving() as server:
        await tenant("PUT", "receivers/hook", {"url": server.url})
        for owner in ("admin", "ann"):
            rule = {"subscriptions": ["t"], "receiver": "hook", "path": f"/{owner}", "owner": owner}
            await tenant("PUT", f"rules/{owner}", rule)
        await upgrade(*released)

        await semp.shows("aclProfiles/p", clientConnectDefaultAction="allow")
        await publish_as_admin(node, "default", "t")
        await rule_reaches(node, "admin", posted=1, depth=0)
        await rule_reaches(node, "ann", state="retrying", depth=1)
        assert [each.target for each in server.asked] == ["/admin"]
        await tenant("PATCH", "receivers/hook", {"allow_private": True})
        await rule_reaches(node, "ann", posted=1, depth=0)


async def test_a_stored_receiver_keeps_its_statuses_and_its_signature_is_verified(released):
    from standardwebhooks import Webhook

    async def answer(post):
        return web.Response(status=400) if len(server.asked) == 1 else None

    _, node = released
    secret = "c2VjcmV0IGtleQ"
    async with serving() as server:
        server.answer = answer
        await call(node, "PUT", "receivers/hook", {"url": server.url, "signing_secret": secret})
        await call(node, "PUT", "rules/r", {"subscriptions": ["t"], "receiver": "hook"})
        await upgrade(*released)

        assert (await call(node, "GET", "receivers/hook"))["dead_letter_statuses"] == []
        await publish_as_admin(node, "default", "t")
        await rule_reaches(node, "r", posted=1, failed_requests=1, dead_lettered=0)
    for key in (secret, secret.encode()):
        Webhook(key).verify(server.taken[0].body, dict(server.taken[0].headers), json_parse=False)
