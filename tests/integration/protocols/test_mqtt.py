"""What MQTT clients can do, across the nodes of a site and across sites."""

import asyncio

import aiohttp
import pytest

from tests.support import mqtt_packets as packets
from tests.support.admin import (
    call,
    depth,
    far_site_reaches,
    get_queue,
    put_queue,
    queue_path,
    queue_reaches,
)
from tests.support.load import take
from tests.support.meshes import connect
from tests.support.mqtt import LASTING, NO_LOCAL, connected, mqtt_facts, payloads
from tests.support.mqtt_packets import CONNACK, PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

DEAD = "#DEAD_MSG_QUEUE"


async def facts_reach(site, tenant, **wanted):
    async def has_reached():
        facts = await mqtt_facts(site, tenant)
        assert {key: facts[key] for key in wanted} == wanted
        return True

    await eventually(has_reached)


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("granted", [0, 1, 2])
async def test_a_message_arrives_with_the_lower_of_two_qos(eu, us, name, version, granted):
    async with connected(eu.nodes[0], version=version) as subscriber:
        assert (await subscriber.subscribe(f"{name}/#", options=granted)).codes == bytes([granted])
        for node in (eu.nodes[0], eu.nodes[1], us.nodes[0]):
            async with connected(node, version=version) as publisher:
                for qos in range(3):
                    await publisher.publish(name, bytes([qos, 0, 255]), qos)
                    message = await subscriber.receive()
                    assert (message.topic, message.payload) == (name, bytes([qos, 0, 255]))
                    assert (message.qos, message.dup) == (min(qos, granted), False)


@pytest.mark.parametrize("qos", [0, 1])
async def test_native_wildcards_are_plain_characters(eu, name, qos):
    wanted = [f"{name}/*", f"{name}/b*", f"{name}/>", f"!{name}/x"]
    others = [f"{name}/b", f"{name}/*x", f"{name}/b*x", f"{name}/>/x", f"{name}/x"]
    async with connected(eu.nodes[0]) as subscriber, connected(eu.nodes[1]) as publisher:
        await subscriber.subscribe(*wanted, f"{name}/end", options=qos)
        await publisher.publish_all(
            [*((each, b"") for each in others + wanted), (f"{name}/end", b"end")]
        )
        assert [each.topic for each in await subscriber.receive_until()] == wanted


async def test_overlapping_filters_bring_one_copy_with_every_identifier(eu, name):
    async with connected(eu.nodes[0], name) as client, connected(eu.nodes[1]) as other:
        await client.subscribe(f"{name}/#", options=0, subscription_id=7)
        await client.subscribe(f"{name}/+", options=0, subscription_id=2**28 - 1)
        await client.subscribe(f"{name}/a", options=1 | NO_LOCAL, subscription_id=9)
        for publisher, qos, identifiers in (
            (client, 0, [7, 2**28 - 1]),
            (other, 1, [7, 9, 2**28 - 1]),
        ):
            await publisher.publish_all([(f"{name}/a", b"one"), (f"{name}/a", b"end")])
            (message,) = await client.receive_until()
            assert (message.qos, message.properties["subscription_id"]) == (qos, identifiers)
        assert (await client.unsubscribe(f"{name}/a", f"{name}/+", "other")).codes == b"\0\0\x11"
        await other.publish(f"{name}/a", b"last")
        assert (await client.receive()).properties == {"subscription_id": [7]}


async def test_properties_and_aliases_pass_both_ways(eu, name):
    extras = {
        "user": [("k", "é"), ("k", "")],
        "content_type": "text/plain",
        "payload_format": 1,
        "correlation_data": b"\xff\0",
    }
    async with (
        connected(eu.nodes[0], alias_maximum=1) as responder,
        connected(eu.nodes[1], request_response_information=1) as requester,
    ):
        extras["response_topic"] = reply_to = requester.connack.properties["response_information"]
        await responder.subscribe(f"{name}/+")
        await requester.subscribe(reply_to, options=0)
        for topic in (f"{name}/a", "", f"{name}/b", ""):
            await requester.publish(topic, b"?", alias=3, **extras)
        messages = [await responder.receive() for _ in range(4)]
        seen = [(each.topic, each.properties.pop("alias", None)) for each in messages]
        assert seen == [(f"{name}/a", 1), ("", 1), (f"{name}/b", None), (f"{name}/b", None)]
        assert all(each.properties == extras for each in messages)
        await responder.publish(reply_to, b"!", 0)
        assert (await requester.receive()).payload == b"!"


async def test_no_more_is_in_flight_or_larger_than_the_client_allows(eu, name):
    async with connected(eu.nodes[0], name, receive_maximum=2, packet_size_maximum=99) as client:
        await client.subscribe(name)
        await client.publish_all((name, each) for each in (b"0", bytes(99), b"1", b"2"))
        first, second = await client.expect(PUBLISH), await client.expect(PUBLISH)
        await client.commit()
        assert payloads([first, second, *client.unread]) == [b"0", b"1"]
        client.send(packets.ack(PUBACK, second.id))
        assert (await client.receive()).payload == b"2"
        assert (await get_queue(eu, f"#MQTT/{name}"))["counters"]["discarded"] == 1


async def test_packet_ids_wrap_and_order_holds(eu, name):
    sent = [b"%d" % number for number in range(33_500)]
    async with connected(eu.nodes[0], version=4) as subscriber, connected(eu.nodes[1]) as publisher:
        await subscriber.subscribe(name)
        publishing = publisher.publish_all((name, each) for each in (*sent, b"end"))
        _, messages = await asyncio.gather(publishing, subscriber.receive_until())
    assert payloads(messages) == sent


async def test_a_large_message_passes_and_is_retained(eu, us, name):
    body = bytes(range(256)) * 4000
    async with connected(eu.nodes[0]) as client, connected(us.nodes[0]) as far:
        await client.subscribe(name, options=2)
        await client.publish(name, body, 2, retain=True)
        await far.subscribe(name, options=0)
        assert (await client.receive()).payload == (await far.receive()).payload == body


@pytest.mark.parametrize("version", [4, 5])
async def test_a_session_is_taken_up_on_another_node(eu, name, version):
    async with connected(eu.nodes[0], name, version, **LASTING) as client:
        assert not client.connack.is_present
        await client.subscribe(f"{name}/kept")
        await client.subscribe(f"{name}/direct", options=0)
        await client.publish(f"{name}/kept", b"unanswered")
        first = await client.expect(PUBLISH)
    async with connected(eu.nodes[2]) as publisher:
        await publisher.publish(f"{name}/kept", b"meanwhile")
        async with connected(eu.nodes[1], name, version, **LASTING) as client:
            again, later = await client.receive(), await client.receive()
            assert client.connack.is_present and later.payload == b"meanwhile"
            assert (again.id, again.payload, again.dup) == (first.id, b"unanswered", True)
            await client.publish(f"{name}/direct", b"direct", 0)
            assert (await client.receive()).payload == b"direct"
    async with connected(eu.nodes[2], name, version) as client:
        assert not client.connack.is_present
        assert (await eu.nodes[0].request("GET", f"/api/v1/{queue_path(f'#MQTT/{name}')}"))[
            0
        ] == 404


async def test_a_message_expires_while_its_client_is_away(eu, name):
    async with connected(eu.nodes[0], name, **LASTING) as client:
        await client.subscribe(name)
        await client.disconnect()
    async with connected(eu.nodes[1]) as publisher:
        # In this order, so that it too is a second old by the time that the other has expired.
        await publisher.publish(name, b"lasting", message_expiry=1000)
        await publisher.publish(name, b"brief", message_expiry=1)
    await queue_reaches(eu, f"#MQTT/{name}", depth=1, kind="mqtt-session")
    async with connected(eu.nodes[2], name, **LASTING) as client:
        message = await client.receive()
        assert message.payload == b"lasting" and 0 < message.properties["message_expiry"] < 1000
        await client.publish(name, b"end")
        assert await client.receive_until() == []


async def test_a_repeat_at_qos_2_is_answered_and_stored_once(eu, name):
    await put_queue(eu, name, name)
    async with connected(eu.nodes[0]) as client:
        client.send(
            packets.publish(5, name, b"", 2, 9), packets.publish(5, name, b"", 2, 9, dup=True)
        )
        assert [(await client.expect(PUBREC)).id for _ in range(2)] == [9, 9]
        client.send(packets.ack(PUBREL, 9) * 2)
        assert [(await client.expect(PUBCOMP)).reason for _ in range(2)] == [0, 0x92]
        await client.publish(name, qos=2, id=9)
    assert await depth(eu, name) == 2


async def test_an_abandoned_session_expires_and_is_counted(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {"mqtt_session_expiry_ms": "1s"})
    async with connected(eu.nodes[0], "c", tenant=name, **LASTING) as client:
        assert client.connack.properties["session_expiry"] == 1
        await client.subscribe("t")
        await client.publish("t")
    await facts_reach(eu, name, sessions=0, expired=1, discarded_messages=1)
    async with connected(eu.nodes[1], "c", tenant=name, **LASTING) as client:
        assert not client.connack.is_present


@pytest.mark.parametrize("limit", [{"mqtt_session_max_bytes": 5000}, {"max_bytes": 10_000}])
@pytest.mark.parametrize("text", ["t", "$share/g/t"])
async def test_an_abandoned_session_never_blocks_publishers(eu, name, limit, text):
    await call(eu, "PUT", f"tenants/{name}", limit)
    async with connected(eu.nodes[0], "c", 4, name, clean=False) as client:
        await client.subscribe(text)
        await client.disconnect()
    await facts_reach(eu, name, connected=0)
    async with connected(eu.nodes[1], tenant=name) as publisher:
        for _ in range(12):
            await publisher.publish("t", bytes(1000))
    await facts_reach(eu, name, sessions=0, over_quota=1, dead_lettered_messages=5)


async def test_a_connected_session_that_is_full_loses_nothing(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {"mqtt_session_max_bytes": 1500})
    async with connected(eu.nodes[0], tenant=name) as client:
        await client.subscribe("t")
        await client.publish("t", bytes(1000))
        client.send_publish("t", bytes(1000))
        assert (await client.expect(PUBACK)).reason == 0x97
        await client.receive()
        await client.publish("t", bytes(1000))


async def test_only_deleting_a_session_s_queue_is_open_to_others(eu, name):
    queue = f"#MQTT/{name}"
    async with connected(eu.nodes[0], name, **LASTING) as client, connect(eu) as native:
        await client.subscribe(name)
        assert (await eu.nodes[1].request("PUT", f"/api/v1/{queue_path(queue)}", json={}))[0] == 403
        for attempt in (
            native.publish(f"#P2P/QUE/{queue}", b""),
            native.consume(queue).__aenter__(),
        ):
            with pytest.raises(Exception, match="belongs to MQTT sessions"):
                await attempt
        await call(eu, "DELETE", queue_path(queue))
        assert await client.farewell() == 0x98
    async with connected(eu.nodes[0], name, **LASTING) as client:
        assert not client.connack.is_present


async def test_a_will_is_published_unless_the_client_says_goodbye(eu, us, name):
    async with connected(us.nodes[0]) as watcher:
        await watcher.subscribe(name)
        for payload, reason in ((b"polite", 0), (b"asked for", 4)):
            async with connected(eu.nodes[0], will=packets.will(5, name, payload)) as client:
                await client.disconnect(reason)
        assert (await watcher.receive()).payload == b"asked for"
        async with connected(eu.nodes[1], version=4, will=packets.will(4, name, b"dropped")):
            pass
        assert (await watcher.receive()).payload == b"dropped"
        async with connected(
            eu.nodes[2], keep_alive=1, will=packets.will(5, name, b"silent")
        ) as client:
            assert await client.farewell() == 0x8D
        assert (await watcher.receive()).payload == b"silent"


async def test_a_delayed_will_is_called_off_by_coming_back(eu, name):
    async with connected(eu.nodes[0]) as watcher:
        await watcher.subscribe(name, options=0)
        for node, payload, delay_s in zip(
            eu.nodes[1:], (b"called off", b"due"), (3000, 1), strict=True
        ):
            will = packets.will(5, name, payload, will_delay=delay_s)
            async with connected(node, name, will=will, **LASTING):
                pass
        assert (await watcher.receive()).payload == b"due"
        will = packets.will(5, name, b"with its session", will_delay=3000)
        async with connected(eu.nodes[0], name, will=will):
            pass
        assert (await watcher.receive()).payload == b"with its session"


async def test_the_old_connection_s_will_comes_before_the_new_one_s_messages(eu, name):
    will = packets.will(5, name, b"offline")
    async with connected(eu.nodes[0]) as watcher:
        await watcher.subscribe(name)
        for node in eu.nodes:
            async with connected(eu.nodes[1], name, will=will) as old, connected(node, name) as new:
                await new.publish(name, b"end")
                assert await old.farewell() == 0x8E
                assert payloads(await watcher.receive_until()) == [b"offline"]


async def test_packets_that_were_sent_just_before_hanging_up_count(eu, name):
    async with connected(eu.nodes[0]) as watcher:
        await watcher.subscribe(name)
        _, writer = await asyncio.open_connection(eu.nodes[1].host, eu.nodes[1].mqtt_port)
        writer.write(packets.connect(4, name, will=packets.will(4, name, b"will")))
        writer.write(packets.publish(4, name, b"last words") + packets.disconnect(4))
        writer.write_eof()
        assert (await watcher.receive()).payload == b"last words"
        async with connected(eu.nodes[1], name) as again:
            await again.publish(name, b"end")
        assert await watcher.receive_until() == []
        writer.close()


async def test_a_group_shares_a_queue_that_ends_with_its_last_session(eu, name):
    text, queue = f"$share/g/{name}/+", f"#SHARE/g%2F{name}%2F+"
    async with (
        connected(eu.nodes[0], f"{name}a", receive_maximum=1, **LASTING) as first,
        connected(eu.nodes[1], f"{name}b", receive_maximum=1) as second,
    ):
        assert (await first.subscribe(text, options=2)).codes == b"\1"
        await second.subscribe(text)
        await first.publish_all([(f"{name}/x", b"0"), (f"{name}/x", b"1")])
        held = [await first.expect(PUBLISH), await second.receive()]
        assert sorted(payloads(held)) == [b"0", b"1"]
        await first.disconnect()
        assert (await second.receive()).payload == held[0].payload
        await second.unsubscribe(text)
        await second.publish(f"{name}/x", b"kept")
    await queue_reaches(eu, queue, depth=1, kind="mqtt-group", consumers=[])
    async with connected(eu.nodes[2], f"{name}a", **LASTING) as first:
        assert (await first.receive()).payload == b"kept"
        await first.disconnect(session_expiry=0)

    async def has_gone():
        return queue not in [each["name"] for each in (await call(eu, "GET", "queues"))["queues"]]

    await eventually(has_gone)


@pytest.mark.parametrize("qos", [0, 1])
async def test_a_group_at_two_sites_gets_each_message_once(eu, us, name, qos):
    text = f"$share/g/{name}"
    async with (
        connected(eu.nodes[0]) as near,
        connected(us.nodes[0]) as far,
        connected(eu.nodes[1]) as publisher,
    ):
        await put_queue(us, name, name)  # So that the message crosses in any case.
        for member in (near, far):
            await member.subscribe(text, options=qos)
        await publisher.publish(name, b"near")
        assert (await near.receive()).payload == b"near"
        await near.unsubscribe(text)

        async def reaches_far():
            await publisher.publish(name, b"far")
            await far.commit()
            return far.unread

        await eventually(reaches_far)
        assert (await far.receive()).payload == b"far"


async def test_a_group_of_mixed_qos_gets_each_message_once(eu, name):
    async with connected(eu.nodes[0]) as direct, connected(eu.nodes[0]) as queued:
        await direct.subscribe(f"$share/g/{name}", f"{name}/end", options=0)
        await queued.subscribe(f"$share/g/{name}")
        await queued.publish_all([(name, b"once"), (f"{name}/end", b"end")])
        assert (await queued.receive()).payload == b"once"
        assert await direct.receive_until() == []


async def test_a_subscription_can_change_its_qos(eu, name):
    async with connected(eu.nodes[0]) as client:
        for text in (name, f"$share/g/{name}"):
            for qos in (1, 0, 1):
                await client.subscribe(text, options=qos)
                await client.publish_all([(name, b"one"), (name, b"end")])
                assert [each.qos for each in await client.receive_until()] == [qos]
            await client.unsubscribe(text)


async def test_a_named_queue_is_published_to_and_consumed(eu, name):
    await put_queue(eu, name, f"{name}/>")
    async with connected(eu.nodes[0]) as client, connect(eu) as native:
        await client.publish(f"$queue/{name}", b"by name")
        async with native.consume(name) as consumer:
            (message,) = await take(consumer, 1)
            assert (message.body, message.topic) == (b"by name", f"#P2P/QUE/{name}")
        await client.publish(f"{name}/a", b"by topic", 0)
        assert (
            await client.subscribe(f"$queue/{name}", "$queue/none", options=2)
        ).codes == b"\1\x83"
        first, second = await client.receive(), await client.expect(PUBLISH)
        assert [(each.topic, each.qos) for each in (first, second)] == [
            (f"$queue/{name}", 1),
            (f"$queue/{name}", 1),
        ]
        assert second.properties["user"] == [("meshmq-topic", f"{name}/a")]
        dead = await depth(eu, DEAD)
        client.send(packets.ack(PUBACK, second.id, 0x80))
        await queue_reaches(eu, DEAD, depth=dead + 1)
        await call(eu, "DELETE", queue_path(name))
        assert await client.farewell() == 0x83


async def test_what_was_on_its_way_to_an_ended_session_is_no_dead_letter(eu, us, name):
    await far_site_reaches(eu, "us", outbox_depth=0)  # Other tests' messages have all crossed.
    dead = await depth(us, DEAD)
    async with connected(us.nodes[0]) as far, connected(eu.nodes[0]) as publisher:
        await far.subscribe(name)
        us.cut_link()
        try:
            await publisher.publish(name)
            await far.disconnect()
            await far_site_reaches(eu, "us", outbox_depth=1)
        finally:
            us.heal_link()
    await far_site_reaches(eu, "us", outbox_depth=0, reachable=True)
    assert await depth(us, DEAD) == dead


@pytest.mark.parametrize("path", ["/mqtt", "/"])
async def test_mqtt_is_spoken_over_websocket_with_packets_across_frames(eu, name, path):
    stream = packets.connect(5, "") + packets.subscribe(5, 1, [(name, 1)])
    stream += packets.publish(5, name, b"\xff", 1, 1)
    parser, found = packets.Parser(5), {}
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(eu.nodes[0].http_url + path, protocols=["mqtt"]) as socket,
    ):
        assert socket.protocol == "mqtt"
        for start in range(0, len(stream), 7):
            await socket.send_bytes(stream[start : start + 7])
        while PUBLISH not in found:
            found |= {
                each.kind: each for each in parser.feed(await socket.receive_bytes(timeout=60))
            }
    granted = found[CONNACK].properties
    assert granted["assigned_client_id"]
    assert found[PUBLISH].payload == b"\xff"
