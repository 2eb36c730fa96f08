"""What an MQTT client gets from `$queue/`, and of a message that expires at once."""

from urllib.parse import quote

import pytest
from msgspec.structs import replace

from tests.support import mqtt_packets as packets
from tests.support.admin import call, depth, get_queue, put_queue, queue_reaches
from tests.support.load import publish_all
from tests.support.logs import log_of
from tests.support.memory_node import MemoryNode
from tests.support.meshes import connect
from tests.support.mqtt import LASTING, connected, payloads, retained_at
from tests.support.mqtt_fuzzing import Peer
from tests.support.mqtt_packets import PUBACK, PUBLISH
from tests.support.receivers import messages_in
from tests.support.releases import Release
from tests.support.waiting import eventually

shared = pytest.mark.asyncio(loop_scope="module")


@shared
@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("suffix", ["", "/#"])
async def test_a_queue_delivers_on_a_topic_that_matches_the_filter(eu, name, version, suffix):
    queue = f"{name}/work"
    await put_queue(eu, queue, f"{name}/>")
    async with connected(eu.nodes[0], version=version) as client, connect(eu) as native:
        assert (await client.subscribe(f"$queue/{queue}{suffix}")).codes == b"\1"
        await native.publish(f"{name}/uk/1", b"", properties={"meshmq-topic": "forged", "n": 1})
        await native.publish(f"{name}/a+b", b"")
        await client.publish(f"$queue/{queue}")
        messages = [await client.receive() for _ in range(3)]
        await queue_reaches(eu, queue, depth=0)
    ends = [f"/{name}/uk/1", f"/{name}/a%2Bb", ""] if suffix else [""] * 3
    assert [each.topic for each in messages] == [f"$queue/{queue}{end}" for end in ends]
    if version == 5:
        assert [each.properties["user"] for each in messages] == [
            [("n", "1"), ("meshmq-topic", f"{name}/uk/1")],
            [("meshmq-topic", f"{name}/a%2Bb")],
            [("meshmq-topic", f"$queue/{queue}")],
        ]


@shared
async def test_a_session_resumes_its_queue_with_the_same_topics_and_aliases_follow_them(eu, name):
    await put_queue(eu, name, f"{name}/>")
    async with connected(eu.nodes[0], name, **LASTING) as client:
        await client.subscribe(f"$queue/{name}/#")
        await client.disconnect()
    async with connected(eu.nodes[1], name, alias_maximum=5, **LASTING) as client:
        await client.subscribe(f"{name}/a")
        await client.publish(f"{name}/a")
        messages = [await client.receive() for _ in range(2)]
    assert {each.topic for each in messages} == {f"{name}/a", f"$queue/{name}/{name}/a"}
    assert {each.properties["alias"] for each in messages} == {1, 2}


@shared
@pytest.mark.parametrize("version", [4, 5])
async def test_a_queue_is_refused_at_qos_0_and_keeps_its_messages(eu, name, version):
    await put_queue(eu, name)
    node = eu.nodes[0]
    async with connected(node, name, version) as client:
        await client.publish(f"$queue/{name}")
        answer = await client.subscribe(f"$queue/{name}", f"$queue/{name}/#", name, options=0)
        assert answer.codes == (b"\x83\x83\0" if version == 5 else b"\x80\x80\0")
        assert version == 4 or "QoS 1" in answer.properties["reason_string"]
        await client.commit()
        queue = await get_queue(eu, name)
        assert (queue["depth"], queue["consumers"]) == (1, [])
    (line,) = [each for each in log_of(node).splitlines() if f"$queue/{name}'" in each]
    assert "QoS 1" in line


@shared
@pytest.mark.parametrize("text", ["{}", "$share/g/{}", "$queue/{}"])
async def test_a_message_with_an_expiry_of_0_reaches_a_connected_subscriber(eu, us, name, text):
    if text.startswith("$queue"):
        await put_queue(eu, name, name)
    async with connected(eu.nodes[1], receive_maximum=1) as client:
        await client.subscribe(text.format(name))
        for node in eu.nodes[0], us.nodes[0]:
            async with connected(node) as publisher:
                await publisher.publish_all([(name, b"1"), (name, b"2")], message_expiry=0)
                await publisher.publish(name, b"end")
            messages = await client.receive_until()
            assert payloads(messages) == [b"1", b"2"]
            assert [each.properties["message_expiry"] for each in messages] == [0, 0]


@shared
async def test_a_short_time_to_live_of_another_protocol_reaches_a_connected_subscriber(eu, name):
    async with connected(eu.nodes[1]) as client, connect(eu) as native:
        await client.subscribe(name)
        await native.publish(name, b"brief", ttl_ms=1)
        await native.publish(name, b"end")
        assert payloads(await client.receive_until()) == [b"brief"]


@shared
async def test_a_message_with_an_expiry_of_0_waits_for_nobody(eu, name):
    node = eu.nodes[0]
    async with connected(node, name, **LASTING) as client:
        await client.subscribe(name)
        await client.disconnect()
    async with connected(node) as publisher:
        await publisher.publish(name, b"now or never", message_expiry=0, retain=True)
        await publisher.publish(name, b"end")
    async with connected(node, name, **LASTING) as client:
        assert await client.receive_until() == []
        await client.subscribe(name, options=0)
        await client.publish(name, b"end")
        assert await client.receive_until() == []
    assert await retained_at(node, name) == {}


@pytest.mark.system
async def test_sessions_that_the_first_release_stored_lose_nothing(mesh, tmp_path):
    site, old = mesh.add_site("eu", nodes=3), Release("0.1.0", tmp_path / "old")
    for node in site.nodes:
        old.install(node)
    await mesh.start()
    for qos in (0, 1):
        await put_queue(site, f"eu/q{qos}", "t")
        async with connected(site.nodes[0], f"c{qos}", **LASTING) as client:
            assert (await client.subscribe(f"$queue/eu/q{qos}", options=qos)).codes[0] == qos
            await client.disconnect()
    async with connect(site) as native:
        await native.publish("t", b"kept")

    async def upgrade(node):
        await node.stop()
        old.uninstall(node)
        await node.start()

    node = site.nodes[0]
    await upgrade(node)
    async with connected(node, "c0", **LASTING) as client:
        # The nodes that are not upgraded could not apply this subscription.
        refusal = await client.subscribe("$queue/eu/q0/#")
        assert "upgrade-unfinished" in refusal.properties["reason_string"]
        await client.commit()
        assert (await get_queue(site, "eu/q0"))["consumers"] == []
        assert not client.unread and "QoS 1" in log_of(node)
    async with connected(node, "c1", **LASTING) as client:
        message = await client.expect(PUBLISH)
        assert (message.topic, message.payload) == ("$queue/eu/q1", b"kept")
        client.send(packets.ack(PUBACK, message.id))
        await queue_reaches(site, "eu/q1", depth=0)
    for other in site.nodes[1:]:
        await upgrade(other)

    async def is_upgraded():
        return (await call(node, "GET", "site"))["site_version"] == 2

    await eventually(is_upgraded)
    assert await depth(site, "eu/q0") == 1
    async with connected(node, "c0", **LASTING) as client:
        await client.subscribe("$queue/eu/q0/#")
        assert (await client.receive()).topic == "$queue/eu/q0/t"


def test_a_pause_that_meets_a_returning_session_takes_none_of_its_subscriptions():
    node = MemoryNode()
    peer = Peer(node, 5)
    peer.send(packets.connect(5, "device", clean=False, session_expiry=60))
    peer.send(packets.subscribe(5, 1, [("$share/g/t", 1)]))
    node.settle()
    peer.handler.disconnected()
    node.settle()
    Peer(node, 5).send(packets.connect(5, "device", clean=False, session_expiry=60))
    tenant = node.core.state.tenants["default"]
    tenant.settings = replace(tenant.settings, clients_paused=True)
    node.settle()
    assert list(tenant.mqtt.sessions["device"].subscriptions) == ["$share/g/t"]


@shared
async def test_a_client_that_leaves_in_good_order_fails_only_its_oldest_message(eu, name):
    await put_queue(eu, name, name)
    async with connect(eu) as native:
        await publish_all(native, name, 3)
    async with connected(eu.nodes[0]) as client:
        await client.subscribe(f"$queue/{name}")
        for _ in range(3):
            await client.expect(PUBLISH)
        await client.disconnect()
    await queue_reaches(eu, name, in_flight=0)
    assert [each["failures"] for each in await messages_in(eu, name)] == [1, 0, 0]


@shared
async def test_deleting_a_group_counts_the_messages_of_the_sessions_that_end_with_it(eu, name):
    async with connected(eu.nodes[0], name, **LASTING) as client:
        await client.subscribe(name, f"$share/{name}/none")
        await client.disconnect()
    async with connect(eu) as native:
        await publish_all(native, name, 3)
    queues = (await call(eu, "GET", f"queues?search={name}"))["queues"]
    (group,) = (each["name"] for each in queues if each["name"].startswith("#SHARE/"))
    path = f"queues/{quote(group, safe='')}"
    assert (await eu.nodes[0].request("DELETE", f"/api/v1/{path}?discard=2"))[0] == 409
    assert name in str(await call(eu, "GET", f"{path}/dependents"))
    assert (await call(eu, "DELETE", f"{path}?discard=3"))["deleted_messages"] == 3
