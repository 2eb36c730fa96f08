"""Every protocol against every right, and against another tenant."""

import pytest
import pytest_asyncio

from tests.support import mqtt
from tests.support.admin import call, depth, put_queue
from tests.support.logs import checked_logs
from tests.support.users import (
    DENIED,
    LOGIN_FAILED,
    PASSWORD,
    PROTOCOLS,
    bodies_before_marker,
    guarded,
    outcome,
    publish_as_admin,
    put_user,
    try_login,
    visit,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)

ANN = {
    "publish": ["out/>", "!out/secret/>", "own/$client-username/>"],
    "subscribe": ["in/>", "!in/secret/>", "own/$client-username/>"],
    "queues": ["work*", "!work-secret", "$client-username"],
}
QUEUES = "work", "work-secret", "ann", "bob"

# What is tried, on what, and whether ann may. A user with no rights may do none of it.
TABLE = [
    ("publish", "out/a", True),
    ("publish", "out", False),
    ("publish", "out/secret/a", False),
    ("publish", "in/a", False),
    ("publish", "own/ann/a", True),
    ("publish", "own/bob/a", False),
    ("publish", "own/$client-username/a", False),
    ("listen", "in/a", True),
    ("listen", "in/*/b", True),
    ("listen", "in/>", True),
    ("listen", "in/secret/a", False),
    ("listen", "in/secret/>", False),
    ("listen", "out/a", False),
    ("listen", "own/ann/>", True),
    ("listen", "own/*/>", False),
    ("listen", "*/a", False),
    ("listen", ">", False),
    ("listen", "#share/g/in/a", True),
    ("listen", "#share/g/out/a", False),
    # She would take the secret messages from the group's other members.
    ("listen", "#share/g/in/>", False),
    *(
        (action, queue, queue in ("work", "ann"))
        for action in ("consume", "send_to")
        for queue in (*QUEUES, "missing")
    ),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def secured_mesh(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("rights"), eu=3) as mesh:
        yield mesh


@pytest.fixture
def eu(secured_mesh):
    with checked_logs(secured_mesh):
        yield secured_mesh.sites[0]


@pytest_asyncio.fixture(loop_scope="module")
async def ann(eu, name):
    """The login of the user ann, in a tenant of this test's own."""
    await call(eu, "PUT", f"tenants/{name}", {})
    return await put_user(eu, name, "ann", **ANN)


@each_protocol
async def test_what_is_not_granted_is_denied(eu, name, ann, protocol):
    nobody = await put_user(eu, name, "nobody", role="admin")
    for queue in QUEUES:
        await put_queue(eu, queue, tenant=name)
    for login in (ann, nobody):
        async with visit(protocol, eu.nodes[1], login) as visitor:
            found = [await outcome(getattr(visitor, action)(on)) for action, on, _ in TABLE]
        expected = ["ok" if may and login == ann else DENIED for *_, may in TABLE]
        assert list(zip(TABLE, found, strict=True)) == list(zip(TABLE, expected, strict=True))
    assert [await depth(eu, queue, name) for queue in QUEUES] == [1, 0, 1, 0]


@each_protocol
async def test_a_denied_message_reaches_nobody(eu, name, ann, protocol):
    await put_queue(eu, "all", ">", tenant=name)
    reader = await put_user(eu, name, "reader", subscribe=[">"], queues=["all"])
    async with (
        visit("native", eu.nodes[2], reader) as watcher,
        visit(protocol, eu.nodes[1], ann) as visitor,
    ):
        direct, queued = await watcher.listen(">"), await watcher.consume("all")
        for persistent in (True, False):
            await outcome(visitor.publish("out/secret/a", b"secret", persistent=persistent))
            await visitor.publish("out/a", b"fine", persistent=persistent)
        await visitor.publish("out/a", b"end")
        assert (
            await bodies_before_marker(direct)
            == await bodies_before_marker(queued)
            == [b"fine"] * 2
        )


@each_protocol
async def test_a_wildcard_brings_only_what_may_be_read(eu, name, ann, protocol):
    for persistent in (False, True):  # A direct subscription, and a queue of the client's own.
        async with visit(protocol, eu.nodes[1], ann) as visitor:
            read = await visitor.listen("in/>", persistent=persistent)
            await publish_as_admin(eu.nodes[0], name, "in/a", "in/secret/b", "in", "in/c", "in/end")
            assert await bodies_before_marker(read) == [b"a", b"c"]
            assert await outcome(visitor.listen("out/>", persistent=persistent)) == DENIED


@each_protocol
async def test_a_reply_address_cannot_aim_a_responder_at_a_forbidden_place(eu, ann, protocol):
    async with visit(protocol, eu.nodes[1], ann) as visitor:
        found = [
            await outcome(visitor.publish("out/a", reply_to=address))
            for address in ("in/a", "out/b", "doors/open", "in/secret/a")
        ]
    assert found == ["ok", "ok", DENIED, DENIED]


@each_protocol
async def test_a_user_is_nobody_in_another_tenant(eu, name, ann, protocol):
    node, other = eu.nodes[1], f"{name}-other"
    await call(eu, "PUT", f"tenants/{other}", {})
    for login in (f"ann@{other}", "ann", "ann@missing"):
        assert await try_login(protocol, node, login) == LOGIN_FAILED
    everything = {right: [">"] for right in ANN}
    namesake = await put_user(eu, other, "ann", password="her own", **everything)
    assert await try_login(protocol, node, namesake) == LOGIN_FAILED
    await put_queue(eu, "work", "out/>", tenant=name)
    async with visit(protocol, node, namesake, "her own") as stranger:
        for action in (stranger.consume, stranger.send_to):
            assert await outcome(action("work")) not in ("ok", DENIED)  # There is no such queue.
        await stranger.publish("out/a")
        read = await stranger.listen("in/>")
        await publish_as_admin(eu.nodes[0], name, "in/ours")
        await publish_as_admin(eu.nodes[0], other, "in/theirs", "in/end")
        assert await bodies_before_marker(read) == [b"theirs"]
    assert await depth(eu, "work", name) == 0


@each_protocol
async def test_a_change_reaches_open_connections_on_another_node(eu, name, ann, protocol):
    """The change is in force by the time that the API answers, so nothing here waits for it."""
    first, second, _ = eu.nodes
    await put_queue(eu, "work", tenant=name)
    async with visit(protocol, second, ann) as visitor, visit(protocol, second, ann) as worker:
        read, work = await visitor.listen("in/>"), await worker.consume("work")
        await visitor.publish("out/a")
        changes = {"publish": ["new/>"], "subscribe": ["in/end"], "queues": []}
        await put_user(first, name, "ann", "PATCH", **changes)
        assert await outcome(visitor.publish("out/a")) == DENIED
        await visitor.publish("new/a")
        await publish_as_admin(first, name, "in/a", "#P2P/QUE/work", "in/end")
        assert await bodies_before_marker(read) == []
        assert await outcome(work()) == DENIED
    assert await depth(eu, "work", name) == 1


@each_protocol
async def test_a_connection_ends_with_its_credentials(eu, name, ann, protocol):
    first, second, _ = eu.nodes
    ending = {"rest": "hung up", "mqtt": DENIED}.get(protocol, LOGIN_FAILED)
    for method, change in (
        ("PATCH", {"password": "a new one"}),
        ("PATCH", {"enabled": False}),
        ("DELETE", None),
    ):
        await put_user(first, name, "ann", **ANN)
        async with visit(protocol, second, ann) as visitor:
            read = await visitor.listen("in/>", persistent=True)
            await put_user(first, name, "ann", **ANN)  # The same password again ends nothing.
            await publish_as_admin(first, name, "in/a")
            assert await read() == b"a"
            await call(first, method, f"users/ann?tenant={name}", change)
            assert await outcome(read()) == ending
        assert await try_login(protocol, second, ann) == LOGIN_FAILED


@each_protocol
async def test_anonymous_clients_have_the_rights_that_are_set_for_them(eu, name, ann, protocol):
    node, login = eu.nodes[1], f"@{name}"
    assert await try_login(protocol, node, login, "") == LOGIN_FAILED
    await put_user(eu, name, "anonymous", publish=["out/>", "own/$client-username/>"])
    assert await try_login(protocol, node, ann, "") == LOGIN_FAILED
    async with visit(protocol, node, login, "") as visitor:
        await visitor.publish("out/a")
        for topic in ("in/a", "own/anonymous/a", "own//a"):
            assert await outcome(visitor.publish(topic)) == DENIED
        assert await outcome(visitor.listen("out/a")) == DENIED


async def test_a_profile_gives_its_topics_to_its_users_at_once(eu, name, ann):
    path = f"profiles/p?tenant={name}"
    await call(eu, "PUT", path, {"publish": ["a/$client-username"]})
    await put_user(eu, name, "ann", "PATCH", profile="p")
    async with visit("native", eu.nodes[1], ann) as visitor:
        await visitor.publish("a/ann")
        assert await outcome(visitor.publish("out/a")) == DENIED
        await call(eu, "PATCH", path, {"publish": ["b"]})
        assert await outcome(visitor.publish("a/ann")) == DENIED
    assert (await eu.nodes[0].request("DELETE", f"/api/v1/{path}"))[1]["code"] == "profile-in-use"


async def test_mqtt_3_has_no_way_to_refuse_a_message_but_to_hang_up(eu, name, ann):
    await put_queue(eu, "all", ">", tenant=name)
    async with mqtt.connected(eu.nodes[1], "old", 4, login=[ann, PASSWORD]) as client:
        assert (await client.subscribe("in/a", "out/a")).codes == b"\x01\x80"
        await client.publish("in/a", qos=0)
        await client.publish("out/a", qos=2)
        client.send_publish("in/a", qos=2)
        assert await client.until_closed() == []
    assert await depth(eu, "all", name) == 1
