"""Habits of real devices and applications, which Mosquitto serves."""

import pytest

from meshmq_node.statemachine.commands import PutTenant
from meshmq_node.statemachine.mqtt import commands
from meshmq_node.statemachine.settings import TenantSettings
from tests.support import mqtt_packets as packets
from tests.support.mqtt import payloads
from tests.support.mqtt_in_memory import MemoryClient
from tests.support.mqtt_packets import PUBACK, PUBCOMP, PUBREL, SUBACK, UNSUBACK, counted


def resent(packet):
    return bytes([packet[0] | 0x08]) + packet[1:]


def test_mqtt_3_1_has_a_lasting_session_and_resends_with_the_dup_flag(node):
    old = MemoryClient(node, "meter", 3, clean=False)
    old.send(resent(packets.subscribe(3, 1, [("t", 1), ("u", 1)])))
    old.send(resent(packets.unsubscribe(3, 2, ["u"])))
    old.send(packets.publish(3, "t", b"kept", 2, 3), resent(packets.ack(PUBREL, 3)))
    assert [len(old.take(kind)) for kind in (SUBACK, UNSUBACK, PUBCOMP)] == [1, 1, 1]
    again = MemoryClient(node, "meter", 3, clean=False)
    assert (again.connack.reason, again.connack.is_present) == (0, False)  # 3.1 has no such flag.
    assert payloads(again.take()) == [b"kept"]


@pytest.mark.parametrize(("flags", "rest"), [(0x2B, b""), (0xC2, b""), (0xC2, counted("user"))])
def test_mqtt_3_1_may_set_flags_that_it_does_not_use(node, flags, rest):
    hello = counted("MQIsdp") + bytes([3, flags, 0, 60]) + counted("meter") + rest
    assert MemoryClient(node, "", 3, packets.packet(0x10, hello)).connack.reason == 0


@pytest.mark.parametrize("version", [3, 4])
def test_stray_flags_of_old_firmware_are_ignored(node, version):
    client = MemoryClient(node, "c", version)
    client.subscribe("t")
    client.send(packets.publish(version, "t", b"0", dup=True), packets.publish(4, "t", b"1", 1, 1))
    messages = client.take()
    client.send(b"\x42\2" + messages[1].id.to_bytes(2))
    assert payloads(messages) == [b"0", b"1"]
    assert node.core.state.find_queue("default", "#MQTT/c").backlog.count == 0


def test_a_will_may_be_as_large_as_mqtt_allows(node):
    watcher = MemoryClient(node, "watcher")
    watcher.subscribe("t")
    MemoryClient(node, "c", will=packets.will(5, "t", bytes(65_535))).handler.disconnected()
    node.settle()
    assert payloads(watcher.take()) == [bytes(65_535)]


@pytest.mark.parametrize("level", [0x83, 0x84])
@pytest.mark.parametrize("qos", [0, 1])
def test_a_bridge_gets_no_echo_and_the_retain_flag(node, level, qos):
    bridge, other = MemoryClient(node, "edge", level), MemoryClient(node, "other")
    assert bridge.subscribe("#", "$share/g/shared", qos=qos) == bytes([qos, qos])
    bridge.send(packets.publish(level, "t", b"own", 1, 1, retain=True))
    other.send(packets.publish(5, "t", b"state", retain=True), packets.publish(5, "t", b"event"))
    assert [(each.payload, each.retain) for each in bridge.take()] == [
        (b"state", True),
        (b"event", False),
    ]


@pytest.mark.parametrize(
    ("client_id", "options", "lasts"),
    [
        ("edge", {"clean": False}, True),
        ("edge", {"clean": True}, False),
        ("edge", {"clean": False, "session_expiry": 0}, False),
        ("no-bridge", {"clean": False}, False),
    ],
)
def test_a_bridge_over_mqtt_5_need_not_ask_for_an_expiry(node, client_id, options, lasts):
    will = packets.will(5, "$SYS/broker/connection/edge/state", b"0")
    bridge = MemoryClient(node, client_id, will=will, **options)
    assert bridge.connack.properties.get("session_expiry") == (7 * 86_400 if lasts else None)
    bridge.send(packets.disconnect(5))
    assert MemoryClient(node, client_id, clean=False).connack.is_present == lasts


@pytest.mark.parametrize("start", ["é" * 256, "a" * 65_534], ids=["wide", "long"])
def test_long_client_ids_have_sessions_of_their_own(node, start):
    first = MemoryClient(node, start + "1", 4, clean=False)
    first.subscribe("t")
    second = MemoryClient(node, start + "2", 4, clean=False)
    second.send(packets.publish(4, "t", b"kept", 1, 1))
    assert not (second.connack.is_present or first.is_closed)
    assert payloads(MemoryClient(node, start + "1", 4, clean=False).take()) == [b"kept"]


@pytest.mark.parametrize("client_id", ["", "a b", "a/b#+", "*", "..", "$x", "AA:BB:CC", "\t", "灯"])
@pytest.mark.parametrize("login", [(), ("",), ("DVES_USER", "DVES_PASS"), ("me@example.com", "")])
def test_odd_client_ids_and_default_logins_are_served(node, client_id, login):
    client = MemoryClient(node, client_id, 4, login=login)
    client.subscribe("t")
    client.send(packets.publish(4, "t", b"1", 1, 1))
    assert payloads(client.take()) == [b"1"]


@pytest.mark.parametrize("qos", [0, 1])
def test_odd_topics_are_delivered_and_retained_as_they_are(node, qos):
    topics = ["/", "//", "/a", "a/", "a//b", " a ", "Living room/lamp", "*", ">", "!", "a/>/b"]
    topics += ["$aws/things/a", "homie/a/$state", "spBv1.0/g/NBIRTH/n", "a%2Fb", "$SYS/own", "$"]
    live, late = MemoryClient(node, "live"), MemoryClient(node, "late")
    assert live.subscribe(*topics, qos=qos) == bytes([qos] * len(topics))
    live.send(*(packets.publish(5, each, b"1", 1, at, True) for at, each in enumerate(topics, 1)))
    late.subscribe(*topics, qos=qos)
    assert [each.topic for each in live.take()] == topics
    assert sorted(each.topic for each in late.take()) == sorted(topics)


@pytest.mark.parametrize("qos", [0, 1])
def test_one_session_has_a_filter_for_each_of_thousands_of_entities(node, qos):
    home = MemoryClient(node, "home", 4, clean=False)
    for start in range(0, 3000, 500):
        topics = [f"sensor/{number}/state" for number in range(start, start + 500)]
        assert home.subscribe(*topics, qos=qos) == bytes([qos] * 500)
    home.send(packets.unsubscribe(4, 1, ["sensor/2998/state"]))
    home = MemoryClient(node, "home", 4, clean=False)
    home.send(*(packets.publish(4, f"sensor/{each}/state", b"") for each in (0, 2998, 2999)))
    assert [each.topic for each in home.take()] == ["sensor/0/state", "sensor/2999/state"]


def test_a_site_at_version_1_still_takes_a_thousand_filters(node):
    node.core.state.version, results = 1, []
    MemoryClient(node, "home")
    (client,) = node.core.state.boots[node.core.me.id].clients
    wanted = [commands.Subscription(str(number), 0) for number in range(1001)]
    node.core.batcher.submit(commands.Subscribe(client, wanted), results.append)
    node.settle()
    assert [each and each.code for each in results[0].refusals] == [None] * 1000 + ["limit-reached"]


def test_a_session_s_arrangements_of_wildcards_are_bounded(node):
    texts = ["/".join(f"{each:010b}").replace("1", "+") for each in range(1001)]
    client = MemoryClient(node, "c")
    assert client.subscribe(*texts, qos=0) == bytes(1000) + b"\x97"
    assert client.subscribe(texts[1].replace("0", "a"), qos=0) == b"\0"


def test_a_burst_of_qos_1_may_pass_the_receive_maximum(node):
    client = MemoryClient(node, "paho")
    ids = range(1, 2 * client.connack.properties["receive_maximum"])
    client.send(*(packets.publish(5, "t", b"", 1, each) for each in ids))
    assert [(each.id, each.reason) for each in client.take(PUBACK)] == [(each, 0) for each in ids]


@pytest.mark.parametrize("extras", [{"subscription_id": [1, 2]}, {"response_topic": ""}])
def test_properties_that_mean_nothing_are_left_out(node, extras):
    client = MemoryClient(node, "c")
    client.subscribe("t")
    client.send(packets.publish(5, "t", b"1", 1, 1, content_type="a/b", **extras))
    assert [each.properties for each in client.take()] == [{"content_type": "a/b"}]


def test_statistics_come_at_once_and_then_every_ten_seconds(node):
    node.core.batcher.submit(PutTenant("other", TenantSettings()))
    MemoryClient(node, "stranger", login=["@other"])
    everything, monitor = MemoryClient(node, "all"), MemoryClient(node, "monitor")
    everything.subscribe("#")
    monitor.subscribe("$SYS/broker/clients/+", "$SYS/broker/uptime")
    first = {each.topic.removeprefix("$SYS/broker/"): each for each in monitor.take()}
    assert first.pop("uptime").payload == b"%d seconds" % node.core.sessions.uptime_s
    assert {name: (each.payload, each.retain) for name, each in first.items()} == {
        "clients/total": (b"2", True),
        "clients/connected": (b"2", True),
    }
    for each in (monitor, everything):
        each.stay_silent(19)
    assert [each.retain for each in monitor.take()] == [False] * 3 and everything.take() == []
