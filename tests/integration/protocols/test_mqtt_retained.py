"""Retained messages, in a site and between sites."""

import pytest

from tests.support import mqtt_packets as packets
from tests.support.admin import call, depth, far_site_reaches, put_queue
from tests.support.meshes import put_policy
from tests.support.mqtt import (
    AS_PUBLISHED,
    NO_RETAINED,
    RETAINED_IF_NEW,
    connected,
    mqtt_facts,
    retained_at,
)
from tests.support.mqtt_packets import PUBACK, PUBLISH, SUBACK
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def retain(site, topic, payload, **options):
    async with connected(site.nodes[-1], tenant=options.pop("tenant", "")) as client:
        await client.publish(topic, payload, retain=True, **options)
        await client.commit()


async def shows(site, text, wanted):
    async def has_come():
        assert await retained_at(site.nodes[0], text) == wanted
        return True

    await eventually(has_come)


@pytest.mark.parametrize("granted", [0, 1, 2])
async def test_a_new_subscription_gets_the_latest_of_each_topic(chain, name, granted):
    site = chain[2]
    for topic, payload, qos in (
        ("", b"old", 1),
        ("", b"0", 0),
        ("/1", b"1", 1),
        ("/2", b"2", 2),
        ("/x", b"x", 1),
        ("/x", b"", 0),
        ("x", b"x", 1),
    ):
        await retain(site, name + topic, payload, qos=qos)
    async with connected(site.nodes[0]) as client:
        client.send(packets.subscribe(5, 1, [(f"{name}/#", granted)], subscription_id=5))
        assert (await client.expect(SUBACK, PUBLISH)).kind == SUBACK
        for qos in range(3):
            message = await client.receive()
            assert (message.payload, message.qos) == (b"%d" % qos, min(qos, granted))
            assert message.retain and message.properties == {"subscription_id": [5]}
        await client.publish(name, b"live", retain=True)
        message = await client.receive()
        assert (message.payload, message.retain) == (b"live", False)


@pytest.mark.parametrize("qos", [0, 1])
async def test_options_say_when_it_is_sent_and_how_it_is_flagged(chain, name, qos):
    await retain(chain[0], f"{name}/kept", b"kept")
    async with connected(chain[0].nodes[0]) as client:
        for text, options, count in (
            (f"{name}/+", RETAINED_IF_NEW, 1),
            (f"{name}/+", RETAINED_IF_NEW, 0),
            (f"{name}/+", 0, 1),
            (f"$share/g/{name}/kept", 0, 0),
            (f"{name}/#", NO_RETAINED | AS_PUBLISHED, 0),
        ):
            await client.subscribe(text, options=qos | options)
            await client.publish(f"{name}/end", b"end")
            assert len(await client.receive_until()) == count
        await client.publish(name, b"flagged", retain=True)
        assert (await client.receive()).retain


@pytest.mark.parametrize("qos", [0, 1])
async def test_thousands_reach_a_subscriber_at_another_site(chain, name, qos):
    sent = {f"{name}/{number}": b"%d" % number for number in range(2500)}
    async with connected(chain[0].nodes[0]) as publisher:
        await publisher.publish_all(sent.items(), retain=True)
    async with connected(chain[2].nodes[1], receive_maximum=100) as client:
        await client.subscribe(f"{name}/+", options=qos)
        messages = [await client.receive() for _ in sent]
    assert {each.topic: each.payload for each in messages if each.retain} == sent


async def test_a_retained_message_expires_and_is_limited(chain, name):
    site = chain[0]
    await call(
        site, "PUT", f"tenants/{name}", {"retained_max_messages": 2, "retained_max_bytes": 500}
    )
    async with connected(site.nodes[0], tenant=name) as client:
        await client.publish_all([("a", b"1"), ("b", b"1"), ("b", b"22")], retain=True)
        for topic, size, setting in (("c", 1, "messages"), ("a", 500, "bytes")):
            client.send_publish(topic, bytes(size), retain=True)
            refusal = await client.expect(PUBACK)
            assert refusal.reason == 0x97
            assert f"retained_max_{setting}" in refusal.properties["reason_string"]
        await client.publish("a", b"brief", retain=True, message_expiry=1)

    async def has_expired():
        return (await mqtt_facts(site, name))["retained_messages"] == 1

    await eventually(has_expired)
    assert await retained_at(site.nodes[0], "+", tenant=name) == {"b": b"22"}


async def test_a_retained_message_crosses_only_once_a_site_wants_it_and_no_queue_gets_it_again(
    chain, name
):
    near, middle, far = chain
    await retain(near, f"{name}/a", b"before")
    await put_queue(far, name, f"{name}/>")
    held = [(await mqtt_facts(site))["retained_messages"] for site in (middle, far)]
    async with connected(far.nodes[0]) as client:
        await client.subscribe(f"{name}/+", options=0)
        message = await client.receive()
        assert (message.payload, message.retain) == (b"before", True)
        await retain(near, f"{name}/b", b"after")
        assert (await client.receive()).payload == b"after"
        await far_site_reaches(near, far.name, outbox_depth=0)
    assert [(await mqtt_facts(site))["retained_messages"] for site in (middle, far)] == [
        held[0],
        held[1] + 2,
    ]
    assert (await depth(far, name), await depth(far, "#DEAD_MSG_QUEUE")) == (1, 0)


async def test_the_latest_stamp_wins_at_both_ends_of_a_cut_link(chain, name):
    one, other = chain[:2]
    await retain(one, f"{name}/cleared", b"old")
    async with connected(one.nodes[0]) as watcher:
        one.cut_link()
        await far_site_reaches(one, other.name, reachable=False)
        await watcher.subscribe(f"{name}/late")
        for site, topic, payload in (
            (one, "a", b"first"),
            (other, "b", b"first"),
            (other, "a", b"second"),
            (other, "cleared", b""),
            (other, "late", b"late"),
            (one, "b", b"second"),
        ):
            await retain(site, f"{name}/{topic}", payload)
        one.heal_link()
        message = await watcher.receive()
        assert (message.payload, message.retain) == (b"late", True)
    for site in (one, other):
        await shows(
            site,
            f"{name}/+",
            {f"{name}/a": b"second", f"{name}/b": b"second", f"{name}/late": b"late"},
        )


async def test_an_export_list_keeps_a_message_in_its_site(chain, name):
    home, abroad = chain[:2]
    await put_policy(home, export=[f"!{name}/private"])
    for level in ("private", "public"):
        await retain(home, f"{name}/{level}", b"x")
    await shows(abroad, f"{name}/+", {f"{name}/public": b"x"})
