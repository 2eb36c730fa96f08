"""A publisher's messages keep their order, whatever their QoS or delivery mode."""

import asyncio
import contextlib
import socket
import sys
import time
from random import Random

import pytest

from meshmq.envelope import Stamp
from meshmq_node.base.memory import Pool
from meshmq_node.cluster.site_frames import CatchUp, CaughtUp
from meshmq_node.gateway.publish_order import PublishOrder
from tests.support import amqp
from tests.support import mqtt_packets as packets
from tests.support.amqp_fuzzing import MemoryNode
from tests.support.meshes import connect
from tests.support.mqtt import connected, payloads, retained_at
from tests.support.mqtt_in_memory import MemoryClient
from tests.support.mqtt_packets import PUBLISH, PUBREC, PUBREL
from tests.support.waiting import DEADLINE_S, eventually

shared = pytest.mark.asyncio(loop_scope="module")

EVERY_PAIR = [0, 0, 1, 1, 2, 2, 0, 2, 1, 0]  # Each QoS follows each.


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


def test_a_direct_message_waits_only_for_its_own_publisher():
    node = MemoryNode()
    watcher, lamp, other = (MemoryClient(node, each) for each in "abc")
    watcher.subscribe("t", qos=0)
    lamp.handler.receive(packets.publish(5, "t", b"on", 1, 1) + packets.publish(5, "t", b"off"))
    other.handler.receive(packets.publish(5, "t", b"other"))
    assert payloads(watcher.take()) == [b"other"]
    node.settle()
    lamp.handler.receive(packets.publish(5, "t", b"at once"))
    assert payloads(watcher.take()) == [b"on", b"off", b"at once"]
    assert node.core.memory.log.used == 0


@pytest.mark.pure
def test_a_will_leaves_from_its_client_s_node_without_the_leader_s_help(monkeypatch):
    node = MemoryNode()
    monkeypatch.setattr("meshmq_node.core.leader_tasks.Duties.step", lambda _: False)
    watcher = MemoryClient(node, "watcher")
    watcher.subscribe("t", qos=0)
    lamp = MemoryClient(node, "lamp", will=packets.will(5, "t", b"gone"))
    lamp.handler.receive(packets.publish(5, "t", b"on", 1, 1))
    lamp.handler.disconnected()
    node.settle()
    assert payloads(watcher.take()) == [b"on", b"gone"]


@pytest.mark.pure
@pytest.mark.parametrize("peer_then", ["catches up", "goes down", "stays silent"])
def test_the_leader_publishes_a_will_once_the_other_nodes_have_had_their_time(
    monkeypatch, peer_then
):
    node, sent = MemoryNode(), []
    watcher = MemoryClient(node, "watcher")
    watcher.subscribe("t", qos=0)
    will = packets.will(5, "t", b"gone", will_delay=1)
    MemoryClient(node, "lamp", will=will, session_expiry=60).handler.disconnected()
    node.settle()
    monkeypatch.setattr(
        "meshmq_node.cluster.site_frames.send", lambda _network, _peer, frame: sent.append(frame)
    )
    monkeypatch.setattr("meshmq_node.cluster.membership.Roster.step", lambda _: None)
    monkeypatch.setattr("meshmq_node.cluster.membership.Roster.full_disk", None)
    node.core.roster.admitted["peer"] = None
    node.clock.wall_ms += 1000
    node.step(1.0)
    node.settle()
    (question,) = [each for each in sent if isinstance(each, CatchUp)]
    assert (question.index, watcher.take()) == (node.core.replica.applied_index, [])
    if peer_then == "catches up":
        node.core.spreading.receive("peer", CaughtUp(question.token))
    elif peer_then == "goes down":
        node.core.spreading.peer_down("peer")
    else:
        node.step(3.0)
    node.settle()
    assert payloads(watcher.take()) == [b"gone"]


def test_held_messages_are_bounded_and_go_on_without_a_quorum():
    pool, sent, source = Pool(5000), [], ("default", "c")
    order = PublishOrder(pool, lambda _source, _stamp, envelopes: sent.extend(envelopes))
    order.submitted(source)
    stamp = Stamp("", 0, 0, 0, "", "c")
    assert [order.hold(source, stamp, [bytes(5000)]) for _ in range(3)] == [True, True, False]
    order.release_all()
    order.answered(source)
    assert (len(sent), pool.used, order.must_wait(source)) == (2, 0, False)


@pytest.mark.parametrize("is_answering", [True, False])
@pytest.mark.parametrize("clean", [True, False])
def test_a_lower_qos_waits_for_the_release_of_an_earlier_qos_2(is_answering, clean):
    node = MemoryNode()
    panel, lamp = MemoryClient(node, "panel", 4, clean=clean), MemoryClient(node, "lamp")
    panel.subscribe("t", qos=2)
    lamp.send(packets.publish(5, "t", b"on", 2, 1), packets.publish(5, "t", b"off"))
    (first,) = panel.take()
    if is_answering:
        panel.send(packets.ack(PUBREC, first.id))
    else:
        panel.stay_silent(1.5)
    expected = [(PUBREL, b"")] * is_answering + [(PUBLISH, b"off")]
    assert [(each.kind, each.payload) for each in panel.received] == expected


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
