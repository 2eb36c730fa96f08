"""How long an MQTT client may be silent."""

import socket

import pytest

from tests.support import mqtt_packets as packets
from tests.support.memory_node import MemoryNode
from tests.support.mqtt import payloads
from tests.support.mqtt_in_memory import MemoryClient
from tests.support.mqtt_packets import DISCONNECT, PUBACK

EXCLUSIVE, SHARED = "$queue/a", "$queue/b"


@pytest.mark.parametrize(("asked_s", "suggested_s"), [(60, None), (120, 60), (300, None)])
def test_a_client_is_held_only_to_the_keep_alive_that_it_asked_for(asked_s, suggested_s):
    client = MemoryClient(MemoryNode(), "c", keep_alive=asked_s)
    assert client.connack.properties.get("server_keep_alive") == suggested_s
    client.stay_silent(1.5 * asked_s)
    assert not client.is_closed
    client.stay_silent(1)
    assert client.take(DISCONNECT)[0].reason == 0x8D


def test_a_keep_alive_of_0_never_ends():
    client = MemoryClient(MemoryNode(), "c", keep_alive=0)
    client.stay_silent(1000)
    assert not client.is_closed and "server_keep_alive" not in client.connack.properties


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(("text", "keep_alive_s"), [(EXCLUSIVE, 3600), (EXCLUSIVE, 0), (SHARED, 0)])
def test_another_consumer_takes_over_from_one_that_holds_messages_in_silence(
    version, text, keep_alive_s
):
    node = MemoryNode()
    dead = MemoryClient(node, "dead", version, keep_alive=keep_alive_s)
    standby = MemoryClient(node, "standby")
    dead.subscribe(text)
    standby.send(packets.publish(5, text, b"first"))
    standby.subscribe(text)
    dead.stay_silent(89)
    assert payloads(dead.take()) == [b"first"] and standby.take() == []
    dead.stay_silent(2)
    assert dead.is_closed and payloads(standby.take()) == [b"first"]


def test_a_consumer_that_is_idle_or_pings_keeps_its_queue():
    node = MemoryNode()
    active, standby = (MemoryClient(node, each, keep_alive=3600) for each in "ab")
    active.subscribe(EXCLUSIVE)
    standby.subscribe(EXCLUSIVE)
    active.stay_silent(200)
    standby.send(packets.publish(5, EXCLUSIVE, b"slow work"))
    for _ in range(3):
        active.stay_silent(80)
        active.send(packets.PING)
    active.send(packets.ack(PUBACK, active.take()[0].id))
    active.stay_silent(200)
    assert not active.is_closed and standby.take() == []


@pytest.mark.parametrize(("text", "has_company"), [(EXCLUSIVE, False), (SHARED, True)])
def test_a_slow_consumer_that_nobody_stands_by_for_has_its_whole_keep_alive(text, has_company):
    node = MemoryNode()
    slow, other = (MemoryClient(node, each, keep_alive=600) for each in "ab")
    slow.subscribe(text)
    other.send(packets.publish(5, text, b""))
    if has_company:
        other.subscribe(text)
    slow.stay_silent(900)
    assert len(slow.take()) == 1 and not slow.is_closed


@pytest.mark.system
@pytest.mark.parametrize("keep_alive_s", [120, 300])
def test_paho_stays_connected_while_it_is_idle(keep_alive_s, monkeypatch):
    """Paho and the node share a clock that the test moves on, so ten minutes pass in a moment."""
    from paho.mqtt import client as paho

    now_s, (near, far) = 0, socket.socketpair()
    monkeypatch.setattr(paho, "time_func", lambda: now_s)
    real = paho.Client(paho.CallbackAPIVersion.VERSION2, "idle", protocol=paho.MQTTv5)
    monkeypatch.setattr(real, "_create_socket", lambda: near)
    with near, far:
        real.connect("127.0.0.1", keepalive=keep_alive_s)
        monkeypatch.setattr(MemoryClient, "write", _relaying_to(far))
        served = MemoryClient(MemoryNode(), "", hello=far.recv(4096))
        far.setblocking(False)
        pings = 0
        for now_s in range(0, 601, 10):  # noqa: B007
            real.loop(timeout=0)
            try:
                served.send(far.recv(4096))
                pings += 1
            except BlockingIOError:
                served.stay_silent(10)
        assert real.is_connected() and not served.is_closed
        assert 0 < pings <= 600 // keep_alive_s


def _relaying_to(far, write=MemoryClient.write):
    def relay(client, data):
        far.sendall(data)
        write(client, data)

    return relay
