"""No feature lets a user bypass authorization."""

import asyncio
from urllib.parse import quote

import pytest
import pytest_asyncio

import meshmq
from meshmq import wire
from meshmq_node.protocols.amqp import performatives as amqp
from tests.support import mqtt_packets, raw
from tests.support.admin import call, depth, put_queue, queue_reaches
from tests.support.load import take
from tests.support.mqtt import LASTING, mqtt_facts
from tests.support.rest import post
from tests.support.users import (
    DENIED,
    LOGIN_FAILED,
    PASSWORD,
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

RIGHTS = {"publish": ["out/>"], "subscribe": ["in/>", "!in/secret"], "queues": ["mine*"]}
MIXED = "in/a", "in/secret", "in/end"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def secured_mesh(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("ways"), eu=1, us=1) as mesh:
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def far(secured_mesh, name):
    """The other site's node, which has this test's tenant too."""
    await call(secured_mesh.nodes[1], "PUT", f"tenants/{name}", {})
    return secured_mesh.nodes[1]


@pytest_asyncio.fixture(loop_scope="module")
async def ann(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    return await put_user(node, name, "ann", role="viewer", **RIGHTS)


async def read_as(login, node, path):
    status, answer = await node.request("GET", f"/api/v1/{path}", headers=basic(login))
    return answer if status == 200 else answer["code"]


async def test_a_topic_endpoint_needs_a_right_to_its_name_and_to_its_topics(node, name, ann):
    await call(node, "PUT", f"topic-endpoints/mine-set?tenant={name}", {"subscription": "out/>"})
    async with visit("native", node, ann) as visitor:
        endpoint = visitor.client.consume_endpoint
        for refused in (("theirs", "in/a"), ("mine", "out/>"), ("mine", "in/>"), ("mine-set",)):
            assert await outcome(endpoint(*refused).__aenter__()) == DENIED
        # The endpoint keeps the messages of its earlier subscription, but she must not get them.
        await publish_as_admin(node, name, "out/secret")
        async with endpoint("mine-set", "in/a") as consumer:
            await publish_as_admin(node, name, "in/a")
            assert [each.body for each in await take(consumer, 1)] == [b"a"]
        await queue_reaches(node, "#DEAD_MSG_QUEUE", name, depth=1)
        await put_user(node, name, "ann", "PATCH", queues=[">"])
        assert await outcome(visitor.consume("#DEAD_MSG_QUEUE")) == DENIED


async def test_a_durable_amqp_subscription_is_not_for_whoever_knows_its_name(node, name, ann):
    bob = await put_user(node, name, "bob", subscribe=["in/>"], queues=["$client-username/*"])
    source = amqp.Source("topic://in/a", 2, "never")
    async with visit("amqp", node, bob, container="bob") as visitor:
        await visitor.reader(source, "news")
        await visitor.client.detach(visitor.link.handle, closed=False)
    await publish_as_admin(node, name, "in/a")
    async with visit("amqp", node, ann, container="bob") as visitor:
        for asked in (source, None):
            assert await outcome(visitor.reader(asked, "news")) == DENIED
    assert await depth(node, "#ENDPOINT/bob/news", name) == 1


async def test_a_replay_brings_only_what_may_be_read(node, name, ann):
    await call(node, "PUT", f"replay-log?tenant={name}", {})
    await put_queue(node, "theirs", "in/>", tenant=name)
    await publish_as_admin(node, name, "out/a", *MIXED)
    logged = (await read_as(ann, node, "replay-log/messages"))["messages"]
    assert [each["topic"] for each in logged] == ["in/a", "in/end"]
    async with visit("native", node, ann) as visitor:
        client = visitor.client
        assert await outcome(client.consume("theirs", replay=True).__aenter__()) == DENIED
        assert await outcome(client.queue("theirs").replay()) == DENIED
    hello = wire.Hello("raw", bytes(16), "", ann, PASSWORD, 600_000)
    async with raw.dialled(node, node.port, raw.PREAMBLE + wire.encode(hello)) as peer:
        await peer.expect(wire.Welcome)
        asked = {"create": wire.QueueDeclaration(("in/>",)), "replay": wire.ReplayRequest()}
        peer.writer.write(wire.encode(wire.Consume(1, "#P2P/QTMP/x", 10, **asked)))
        bodies = []
        while b"end" not in bodies:
            envelopes = (await peer.expect(wire.Deliver)).envelopes
            bodies += [each[meshmq.envelope.body_start(each) :] for each in envelopes]
    assert bodies == [b"a", b"end"]


async def test_browsing_and_tracing_need_a_right_to_the_queue(node, name, ann):
    for queue in ("mine", "theirs"):
        await put_queue(node, queue, "out/>", tenant=name)
    async with visit("native", node, ann) as visitor:
        sent = (await visitor.client.publish("out/a", b"a")).id
        assert await outcome(anext(visitor.client.queue("theirs").browse())) == DENIED
        assert (await anext(visitor.client.queue("mine").browse())).body == b"a"
    async with visit("amqp", node, ann) as visitor:
        copies = [
            amqp.Source(f"queue://{each}", distribution_mode="copy") for each in ("theirs", "mine")
        ]
        assert await outcome(visitor.reader(copies[0])) == DENIED
        await visitor.attach(amqp.RECEIVER, source=copies[1])
    for path in ("queues/theirs/messages", f"queues/theirs/messages/{sent}", "routes/doors/open"):
        assert await read_as(ann, node, path) == DENIED
    places = (await read_as(ann, node, f"messages/{sent}"))["places"]
    assert [each["queue"] for each in places] == ["mine"]


async def test_a_will_needs_its_right_when_it_is_made_and_when_it_is_due(node, name, ann):
    await put_queue(node, "all", ">", tenant=name)
    for topic, more in (("in/a", {}), ("out/a", {"response_topic": "doors/open"})):
        will = mqtt_packets.will(5, topic, b"", **more)
        assert await try_login("mqtt", node, ann, will=will) == DENIED
    async with visit("mqtt", node, ann, will=mqtt_packets.will(5, "out/a", b"", retain=True)):
        await put_user(node, name, "ann", "PATCH", publish=["out/b"])
    async with visit("mqtt", node, ann, will=mqtt_packets.will(5, "out/b", b"")):
        pass

    async def topics():
        page = await call(node, "GET", f"queues/all/messages?tenant={name}")
        return [each["topic"] for each in page["messages"]]

    assert await eventually(topics) == ["out/b"]
    assert (await mqtt_facts(node, name))["retained_messages"] == 0


@pytest.mark.parametrize("persistent", [False, True])
async def test_retained_messages_are_neither_read_nor_replaced(node, name, ann, persistent):
    bob = await put_user(node, name, "bob", publish=[">"], subscribe=[">"])
    async with visit("mqtt", node, bob) as owner, visit("mqtt", node, ann) as visitor:
        for topic in ("in/a", "in/secret"):
            await owner.publish(topic, topic.encode(), retain=True)
        for body in (b"forged", b""):
            await outcome(visitor.publish("in/a", body, persistent=persistent, retain=True))
        read = await visitor.listen("in/>", persistent=persistent)
        first = await read()
        await owner.publish("in/end", b"end")
        assert [first, *await bodies_before_marker(read)] == [b"in/a"]


async def test_nobody_else_can_listen_on_a_reply_address(node, far, name, ann):
    wide = {"subscribe": [">", "#P2P/>", "$reply/>"]}
    spy = await put_user(far, name, "spy", **wide)
    await put_user(node, name, "spy", **wide)
    async with (
        visit("native", node, spy) as responder,
        visit("native", node, ann) as native,
        visit("mqtt", node, ann, request_response_information=1) as mqtt,
        visit("amqp", node, ann) as jms,
        visit("native", far, spy) as distant,
        responder.client.subscribe("out/ask") as requests,
    ):
        rest_headers = basic(ann) | {"Solace-Reply-Wait-Time-In-ms": "60000"}
        asked = asyncio.gather(
            native.client.request("out/ask", timeout=60),
            post(node, "/TOPIC/out/ask", b"", rest_headers),
        )
        addresses = [each.reply_to for each in await take(requests, 2)]
        addresses.append(mqtt.connack.properties["response_information"])
        reads = [await mqtt.listen(addresses[-1]), await jms.reader(amqp.Source(dynamic=True))]
        addresses.append(jms.link.source.address.removeprefix("topic://"))
        for address in addresses:
            for each in (responder, distant):
                assert await outcome(each.listen(address)) == DENIED
                assert await outcome(each.listen(address, persistent=True)) == DENIED
        # At another site, the name of the reply queue is free.
        twin = distant.client.consume_temporary(addresses[-1])
        twin.queue = addresses[-1]
        assert await outcome(twin.__aenter__()) == DENIED
        overheard = await responder.listen("#P2P/>")
        for address in addresses:
            await responder.publish(address, b"reply")  # A reply needs no right of its own.
        assert [each.body for each in await asked] == [b"reply"] * 2
        assert [await read() for read in reads] == [b"reply"] * 2
        await publish_as_admin(node, name, "#P2P/end")
        assert await bodies_before_marker(overheard) == []
    deaf = await put_user(node, name, "deaf", publish=["out/>"])
    async with visit("native", node, deaf) as visitor:
        assert await outcome(visitor.publish(addresses[0])) == DENIED


async def test_an_mqtt_reply_address_cannot_be_worked_out_but_lasts_with_its_session(node, ann):
    async def address(**options):
        options |= {"client_id": "device", "request_response_information": 1}
        async with visit("mqtt", node, ann, **options) as visitor:
            given = visitor.connack.properties["response_information"]
            await visitor.listen(f"{given}/>", persistent=True)
            return given

    first = await address(**LASTING)
    assert await address(**LASTING) == first != await address()


async def test_a_lapsed_login_lets_go_of_its_amqp_reply_queue(node, name, ann):
    async with visit("amqp", node, ann) as visitor:
        target = amqp.Target(dynamic=True)
        made = await visitor.attach(amqp.SENDER, target=target, initial_delivery_count=0)
        read = await visitor.reader(amqp.Source(made.target.address))
        await call(node, "DELETE", f"users/ann?tenant={name}")
        assert await outcome(read()) == LOGIN_FAILED

    async def is_gone():
        queues = (await call(node, "GET", f"queues?tenant={name}"))["queues"]
        return [each["name"] for each in queues] == ["#DEAD_MSG_QUEUE"]

    await eventually(is_gone)


async def test_a_member_that_loses_its_right_takes_no_share(node, far, name, ann):
    async with visit("native", node, ann) as member:
        read = await member.listen("#share/g/in/a")
        await until_routed(far, name, "in/a", "eu")
        await put_user(node, name, "ann", "PATCH", subscribe=[])
        await until_routed(far, name, "in/a", "eu", is_wanted=False)
        await put_user(node, name, "ann", "PATCH", subscribe=["in/>"])
        await until_routed(far, name, "in/a", "eu")
        await publish_as_admin(far, name, "in/a")
        assert await read() == b"a"
        await put_user(node, name, "ann", "PATCH", subscribe=["in/*/>"])
        pair = member.client.subscribe("#share/g/in/>", "#share/g/in/>/>")
        assert await outcome(pair.__aenter__()) == DENIED


async def test_what_a_member_of_an_mqtt_group_may_not_read_is_not_lost(node, name, ann):
    await put_user(node, name, "ann", "PATCH", subscribe=["in/>"])
    async with visit("mqtt", node, ann) as member:
        read = await member.listen("#share/g/in/>", persistent=True)
        # In MQTT, `in/#` takes `in` too.
        await publish_as_admin(node, name, "in", "in/a", "in/end")
        assert await bodies_before_marker(read) == [b"a"]
        await queue_reaches(node, "#DEAD_MSG_QUEUE", name, depth=1)


async def test_an_mqtt_session_is_its_own_users(node, name, ann):
    bob = await put_user(node, name, "bob", role="viewer", **RIGHTS | {"queues": [">"]})
    session = {"client_id": "device", **LASTING}
    async with visit("mqtt", node, ann, **session) as visitor:
        await visitor.listen("in/>", persistent=True)
        assert await try_login("mqtt", node, bob, client_id="device") == DENIED
        await visitor.client.disconnect()
    await publish_as_admin(node, name, *MIXED)
    assert await try_login("mqtt", node, bob, **session) == DENIED
    async with visit("native", node, bob) as visitor:
        assert await outcome(visitor.consume("#MQTT/device")) == DENIED
    assert await read_as(bob, node, f"queues/{quote('#MQTT/device', safe='')}/messages") == DENIED
    async with visit("mqtt", node, ann, **session) as visitor:
        assert await bodies_before_marker(visitor.read) == [b"a"]
