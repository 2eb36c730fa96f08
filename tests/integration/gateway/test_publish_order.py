"""A publisher's messages keep their order, whatever their QoS or delivery mode."""

import asyncio
import contextlib
import socket
import sys
import time
from random import Random

import pytest

from tests.support import amqp
from tests.support import mqtt_packets as packets
from tests.support.meshes import connect
from tests.support.mqtt import connected, payloads, retained_at
from tests.support.waiting import DEADLINE_S, eventually

shared = pytest.mark.asyncio(loop_scope="module")

# The order has every pair of QoS levels next to each other.
EVERY_PAIR = [0, 0, 1, 1, 2, 2, 0, 2, 1, 0]


async def subscribe_everywhere(stack, nodes, publisher, topic):
    """Return a subscriber of each QoS at each node, once the publisher's messages reach all."""
    subscribers = []
    for node in nodes:
        for qos in range(3):
            subscribers.append(await stack.enter_async_context(connected(node)))
            await subscribers[-1].subscribe(topic, options=qos)

    async def reaches_all():
        await publisher.publish(topic, b"probe", 0)
        await asyncio.gather(*(each.commit() for each in subscribers))
        return all(each.unread for each in subscribers)

    await eventually(reaches_all)
    await publisher.publish(topic, b"end", 0)
    for each in subscribers:
        await each.receive_until()
    return subscribers


@shared
@pytest.mark.parametrize(("version", "retain"), [(4, False), (5, True)])
async def test_every_subscriber_gets_a_mixed_stream_and_its_will_in_order(
    eu, us, name, version, retain
):
    levels = EVERY_PAIR + Random(0).choices(range(3), k=20)
    sent = [b"%d" % number for number in range(len(levels))]
    will = packets.will(version, name, b"gone", qos=0, retain=retain)
    async with contextlib.AsyncExitStack() as stack:
        publisher = await stack.enter_async_context(connected(eu.nodes[1], "", version, will=will))
        subscribers = await subscribe_everywhere(stack, [*eu.nodes, *us.nodes], publisher, name)
        for payload, qos in zip(sent, levels, strict=True):
            publisher.send_publish(name, payload, qos, retain=retain)
        publisher.writer.write_eof()
        receiving = (each.receive_until(b"gone") for each in subscribers)
        for messages in await asyncio.gather(*receiving):
            assert payloads(messages) == sent
    assert await retained_at(eu.nodes[0], name) == ({name: b"gone"} if retain else {})


@shared
async def test_a_will_follows_a_burst_from_any_node(eu, name):
    sent = [b"%d" % number + bytes(2000) for number in range(1000)]
    for node in eu.nodes:
        async with contextlib.AsyncExitStack() as stack:
            watchers = [await stack.enter_async_context(connected(each)) for each in eu.nodes]
            for each in watchers:
                await each.subscribe(name, options=0)
            async with connected(node, will=packets.will(5, name, b"end")) as publisher:
                publisher.send(*(packets.publish(5, name, each) for each in sent))
                publisher.writer.write_eof()
                for messages in await asyncio.gather(*(each.receive_until() for each in watchers)):
                    assert payloads(messages) == sent


@shared
async def test_the_native_client_s_direct_message_follows_its_persistent_one(eu, name):
    async with connect(eu) as client, connect(eu) as other, other.subscribe(name) as stream:
        sent = [b"%d" % number for number in range(20)]
        await asyncio.gather(
            *(client.publish_nowait(name, each, persistent=int(each) % 2 == 0) for each in sent)
        )
        async with asyncio.timeout(DEADLINE_S):
            assert [(await anext(stream)).body for _ in sent] == sent


@shared
async def test_an_amqp_client_s_direct_message_follows_its_durable_one(eu, name):
    async with amqp.opened(eu.nodes[0]) as client, connected(eu.nodes[1]) as watcher:
        await watcher.subscribe(name, options=0)
        sender = await client.sender(f"topic://{name}")
        sent = [b"%d" % number for number in range(20)]
        for each in sent:
            client.transfer(sender, amqp.message(each, durable=int(each) % 2 == 0), settled=True)
        assert [(await watcher.receive()).payload for _ in sent] == sent


@shared
async def test_the_wait_for_a_receipt_does_not_last_until_tcp_s_delayed_ack(eu, name):
    """Paho and Mosquitto leave Nagle's algorithm on, and Linux delays an ACK by 40 ms or more."""
    async with connected(eu.nodes[0]) as panel, connected(eu.nodes[0]) as lamp:
        panel.writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 0)
        await panel.subscribe(name, options=2)
        for qos in [2, 0] * 30:
            lamp.send_publish(name, b"", qos)
        waits_s = []
        for _ in range(30):
            started_at = time.monotonic()
            assert [(await panel.receive()).qos for _ in range(2)] == [2, 0]
            waits_s.append(time.monotonic() - started_at)
    assert sys.platform != "linux" or min(waits_s[-15:]) < 0.035


@pytest.mark.system
@shared
@pytest.mark.parametrize("granted", [0, 1, 2])
async def test_paho_passes_a_mixed_stream_to_the_application_in_order(eu, name, granted):
    from paho.mqtt import client as paho

    received, subscribed = [], []
    panel = paho.Client(paho.CallbackAPIVersion.VERSION2)
    panel.on_connect = lambda *_: panel.subscribe(name, granted)
    panel.on_subscribe = lambda *_: subscribed.append(True)
    panel.on_message = lambda _client, _data, message: received.append(message.payload)
    panel.connect(eu.nodes[0].host, eu.nodes[0].mqtt_port)
    panel.loop_start()
    try:
        await eventually(lambda: subscribed)
        async with connected(eu.nodes[1]) as lamp:
            for number, qos in enumerate(EVERY_PAIR):
                lamp.send_publish(name, b"%d" % number, qos)
            await eventually(lambda: len(received) == len(EVERY_PAIR))
    finally:
        panel.disconnect()
        panel.loop_stop()
    assert received == [b"%d" % number for number in range(len(EVERY_PAIR))]
