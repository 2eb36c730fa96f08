"""Tenants share nothing, here or across a link, and each keeps to its limits."""

import asyncio

import pytest
import pytest_asyncio

import meshmq
from tests.support.admin import call, depth, put_queue, queue_reaches
from tests.support.logs import checked_logs
from tests.support.mqtt import LASTING
from tests.support.users import (
    LOGIN_FAILED,
    PROTOCOLS,
    basic,
    bodies_before_marker,
    guarded,
    outcome,
    publish_as_admin,
    put_user,
    try_login,
    until_routed,
    visit,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)

EVERYTHING = {"publish": [">"], "subscribe": [">"], "queues": [">"], "role": "admin"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def secured_mesh(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("tenants"), eu=1, us=1) as mesh:
        yield mesh


@pytest.fixture
def nodes(secured_mesh):
    with checked_logs(secured_mesh):
        yield secured_mesh.nodes


async def enrol(node, tenant, **settings):
    await call(node, "PUT", f"tenants/{tenant}", settings)
    return await put_user(node, tenant, "ann", **EVERYTHING)


async def test_tenants_share_no_topics_queues_users_or_statistics(nodes, name):
    (eu, us), ours, theirs = nodes, name, f"secret-{name}"
    for node in nodes:
        ann, rival = await enrol(node, ours), await enrol(node, theirs)
        await put_queue(node, "same", "t/>", tenant=ours)
    await put_queue(us, "same", "t/>", tenant=theirs)
    await put_queue(us, "secret-queue", ">", tenant=theirs)
    await put_user(eu, theirs, "secret-user")
    assert await try_login("native", eu, f"secret-user@{ours}") == LOGIN_FAILED
    assert await try_login("native", us, f"secret-user@{theirs}") == LOGIN_FAILED
    async with (
        visit("native", eu, ann) as near,
        visit("native", us, ann) as far,
        visit("mqtt", eu, rival, client_id="secret-client") as device,
    ):
        reads = [await near.listen(">"), await far.listen(">")]
        await until_routed(eu, ours, "t/a", "us")
        await device.publish("t/secret-topic", b"secret", retain=True)
        await device.publish("t/secret-topic", b"secret", persistent=False)
        async with meshmq.connect(f"{eu.url}/{theirs}") as client:
            sent = (await client.publish("t/secret-topic")).id
        await queue_reaches(us, "same", theirs, depth=3)
        assert [await depth(node, "same", ours) for node in nodes] == [0, 0]

        async def shown(path):
            status, answer = await eu.request("GET", path, headers=basic(ann))
            assert status == 200, answer
            return answer

        lists = "tenants queues users audit clients catalogue definitions mesh site routes/t/a"
        for path in (*(f"/api/v1/{each}" for each in lists.split()), "/SEMP/v2/monitor/msgVpns"):
            assert "secret-" not in str(await shown(path)), path
        assert (await shown(f"/api/v1/messages/{sent}"))["places"] == []
        mesh = await shown("/api/v1/mesh")
        assert (mesh["links"], mesh["counters"]) == ([], {})
        assert [(each["forwarded"], each["subscriptions"]) for each in mesh["sites"]] == [(0, 1)]
        await publish_as_admin(eu, ours, "t/end")
        assert [await bodies_before_marker(read) for read in reads] == [[], []]
    async with visit("mqtt", eu, ann, client_id="secret-client") as namesake:
        read = await namesake.listen("t/>", persistent=True)
        await publish_as_admin(eu, ours, "t/end")
        assert await bodies_before_marker(read) == []


async def test_a_user_named_like_a_login_of_another_tenant_shuts_nobody_out(nodes, name):
    eu, ann = nodes[0], await enrol(nodes[0], name)
    for user in (ann, "bo@mail.example"):
        await put_user(eu, "default", user, password="another")
    assert await try_login("mqtt", eu, ann) == "ok"
    for login in (f"{ann}@default", "bo@mail.example"):
        assert await try_login("mqtt", eu, login, "another") == "ok"


async def test_max_connections(nodes, name):
    eu = nodes[0]
    ann, other = await enrol(eu, name, max_connections=2), await enrol(eu, f"{name}b")

    async def listening(protocol, login=ann):
        async with visit(protocol, eu, login) as visitor:
            await visitor.listen("t")

    async def has_room():
        return await outcome(listening("mqtt")) == "ok"

    async with visit("amqp", eu, ann):
        async with visit("native", eu, ann):
            found = [await outcome(listening(each)) for each in PROTOCOLS]
            assert found == ["connection-failed", "limit-reached", "quota", "limit-reached"]
            assert await try_login("rest", eu, ann) == "ok"  # The tenant can still be managed.
            await listening("mqtt", other)
        await eventually(has_room)


@each_protocol
async def test_max_subscriptions(nodes, name, protocol):
    eu, ann = nodes[0], await enrol(nodes[0], name, max_subscriptions=2)
    over = "quota" if protocol == "mqtt" else "limit-reached"
    await put_queue(eu, "q", "a", tenant=name)
    async with visit(protocol, eu, ann) as visitor:
        await visitor.listen("b", persistent=True)
        for persistent in (False, True):
            if (protocol, persistent) != ("rest", True):
                assert await outcome(visitor.listen("c", persistent=persistent)) == over
        path, more = "/api/v1/queues/q", {"add_subscriptions": ["d", "e"]}
        _, error = await eu.request("PATCH", path, json=more, headers=basic(ann))
        assert error["code"] == "limit-reached"


async def test_reply_addresses_do_not_bypass_max_subscriptions(nodes, name):
    eu, ann = nodes[0], await enrol(nodes[0], name, max_subscriptions=1)
    async with visit("native", eu, ann) as visitor:
        await visitor.listen("a")
        prefix = visitor.client._session.welcome.inbox_prefix
        found = [await outcome(visitor.listen(f"{prefix}{number}")) for number in range(3)]
    assert found == ["ok", "ok", "limit-reached"]


@each_protocol
async def test_max_publish_rate(nodes, name, protocol):
    eu, ann = nodes[0], await enrol(nodes[0], name, max_publish_rate=1)
    await put_queue(eu, "q", "t", tenant=name)
    found = []
    async with visit(protocol, eu, ann) as visitor:

        async def is_refused():
            found.append(await outcome(visitor.publish("t")))
            return found[-1] != "ok"

        await eventually(is_refused)
    assert found[-1] == ("quota" if protocol == "mqtt" else "rate-limited")
    assert await depth(eu, "q", name) == len(found) - 1 > 0
    async with meshmq.connect(eu.url) as client:  # Another tenant is not held back.
        await asyncio.gather(*(client.publish("t") for _ in range(50)))


async def test_storage_limits_hold_whatever_the_tenants_admin_sets(nodes, name):
    eu, ann = nodes[0], await enrol(nodes[0], name, max_bytes=2500, replay_max_bytes=9000)
    async with visit("native", eu, ann) as visitor, visit("mqtt", eu, ann, **LASTING) as device:
        client = visitor.client
        await client.queue("q").create(subscriptions=["q"], max_bytes=None)
        await device.listen("session", persistent=True)
        await device.client.disconnect()
        found = [await outcome(client.publish(each, bytes(1000))) for each in ("q", "session") * 2]
        assert found == ["ok", "ok", "tenant-full", "ok"]  # The last ends the abandoned session.
        found = [await outcome(client.publish("q", bytes(1000))) for _ in range(2)]
        assert found == ["ok", "tenant-full"]
        found = [await outcome(client.replay_log().create(max_bytes=n)) for n in (9001, 9000)]
        assert found == ["limit-reached", "ok"]


async def test_a_tenant_that_is_made_again_inherits_nothing(nodes, name):
    eu = nodes[0]

    async def live(secret):
        ann = await enrol(eu, name)
        await put_queue(eu, secret, "t/>", tenant=name)
        for topic, headers in (("t/a", {"Idempotency-Key": "k"}), (f"t/{secret}", {})):
            headers |= basic(ann)
            status, receipt = await eu.request("POST", f"/TOPIC/{topic}", headers=headers)
            assert status == 200, receipt
        assert await depth(eu, secret, name) == 2
        await call(eu, "PATCH", f"queues/{secret}?tenant={name}", {})
        assert secret in str(await call(eu, "GET", f"audit?tenant={name}"))
        return ann, receipt["id"]

    _, old_id = await live("bygone")
    await call(eu, "DELETE", f"tenants/{name}?discard=2")
    ann, _ = await live("fresh")
    for path in ("audit", "catalogue", f"messages/{old_id}"):
        status, answer = await eu.request("GET", f"/api/v1/{path}", headers=basic(ann))
        assert status == 200 and "bygone" not in str(answer), path
    assert "bygone" in str(await call(eu, "GET", "audit"))
