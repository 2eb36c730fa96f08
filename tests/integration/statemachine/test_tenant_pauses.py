"""A tenant's pause stops all its messaging, and no pause is lifted by a file that ignores it."""

import pytest

import meshmq
from tests.support.admin import call, put_queue, queue_reaches
from tests.support.receivers import rule_reaches, serving
from tests.support.semp import PASSWORD as OPERATORS
from tests.support.semp import guarded, guarded_node  # noqa: F401
from tests.support.tenancy import new_tenant  # noqa: F401
from tests.support.users import (
    DENIED,
    PASSWORD,
    PROTOCOLS,
    outcome,
    publish_as_admin,
    url_for,
    visit,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def pause(tenant, is_paused=True):
    await call(tenant.node, "PATCH", f"tenants/{tenant.name}", {"clients_paused": is_paused})


async def test_nobody_sends_or_receives_while_clients_are_paused(tenant):
    node = tenant.node
    logins = {await tenant.user(f"a-{role}", role): PASSWORD for role in ("viewer", "admin")}
    logins[f"admin@{tenant.name}"] = OPERATORS
    await put_queue(node, "q", "t", tenant=tenant.name)
    await pause(tenant)

    async def attempt(protocol, login, action, target):
        async with visit(protocol, node, login, logins[login]) as visitor:
            await getattr(visitor, action)(target)

    for login, password in logins.items():
        for protocol in PROTOCOLS:
            for action in (("publish", "t"), ("listen", "t"), ("consume", "q")):
                found = await outcome(attempt(protocol, login, *action))
                assert found == DENIED, (login, protocol, action)
        async with meshmq.connect(url_for(node, login, password)) as client:
            assert (await client.queue("q").describe())["depth"] == 0
    await pause(tenant, False)
    assert await outcome(attempt("mqtt", login, "publish", "t")) == "ok"


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_pause_ends_the_consumers_that_there_are_and_loses_nothing(tenant, protocol):
    node, ann = tenant.node, await tenant.user("ann", "admin")
    await put_queue(node, "q", "t/>", tenant=tenant.name, delivery_paused=True)
    await publish_as_admin(node, tenant.name, "t/1")
    async with visit(protocol, node, ann) as visitor:
        read = await visitor.consume("q")
        await pause(tenant)
        await tenant("PATCH", "queues/q", {"delivery_paused": False})
        assert await outcome(read()) in (DENIED, "hung up")
    await queue_reaches(node, "q", tenant.name, depth=1, consumers=[])


async def test_rules_wait_out_a_pause(tenant):
    async with serving() as server:
        await put_queue(tenant.node, "q", "t/>", tenant=tenant.name)
        await publish_as_admin(tenant.node, tenant.name, "t/1")
        await pause(tenant)
        await tenant("PUT", "receivers/hook", {"url": server.url})
        rule = await tenant("PUT", "rules/r", {"queue": "q", "receiver": "hook"})
        assert (rule["state"], rule["depth"]) == ("not-authorized", 1)
        assert "paused" in rule["problem"]["message"]
        await pause(tenant, False)
        await rule_reaches(tenant.node, "r", tenant.name, posted=1, depth=0)


async def test_a_file_lifts_only_the_pauses_that_it_names(tenant):
    file = {
        "settings": {},
        "queues": {"q": {}},
        "topic_endpoints": {"e": {"subscription": "t"}},
        "replay_log": {},
        "users": {"ann": {}},
        "topic_templates": {"t": {"levels": [{"text": "out"}]}},
        "rules": {"r": {"subscriptions": ["in"], "topic_template": "t"}},
    }
    by_hand = [
        ("PATCH", f"tenants/{tenant.name}", {"clients_paused": True}),
        ("PATCH", "queues/q", {"publishing_paused": True, "delivery_paused": True}),
        ("PATCH", "topic-endpoints/e", {"delivery_paused": True}),
        ("PUT", "replay-log", {"paused": True}),
        ("PATCH", "users/ann", {"enabled": False}),
        ("PATCH", "rules/r", {"enabled": False}),
    ]
    await tenant("POST", "definitions", file)
    for each in by_hand:
        await tenant(*each)
    assert (await tenant("POST", "definitions", file))["changes"] == []

    file["queues"]["q"] = {"max_messages": 5, "publishing_paused": False}
    (change,) = (await tenant("POST", "definitions", file))["changes"]
    assert change["settings"].keys() == {"max_messages", "publishing_paused"}
    assert (await tenant("GET", "queues/q"))["delivery_paused"]
