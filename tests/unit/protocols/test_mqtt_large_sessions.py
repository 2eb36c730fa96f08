"""A session with thousands of filters is dealt with in slices, so it holds up no other client."""

from itertools import pairwise

from meshmq_node.protocols.mqtt.handler import MqttHandler
from meshmq_node.statemachine.access.users import User
from meshmq_node.statemachine.commands import PutUser
from tests.support import mqtt_packets as packets
from tests.support.memory_node import MemoryNode
from tests.support.mqtt import payloads
from tests.support.mqtt_in_memory import MemoryClient
from tests.support.mqtt_packets import CONNACK, PUBLISH, SUBACK

SLICE = 1000
TOPICS = [f"sensor/{number}" for number in range(2 * SLICE + 500)]
HELLO = packets.connect(4, "home", clean=False)


class Unhurried(MemoryClient):
    """A client that leaves stepping the node to the test."""

    def __init__(self, node):
        self.node, self.version, self.received = node, 4, []
        self._parser = packets.Parser(4)
        self.handler = MqttHandler(node.gateway, self)
        self.handler.receive(HELLO)


def step_until(node, condition, after_each=lambda: None):
    """Return the count of direct subscriptions before each step, and after the last."""
    counts = [node.core.subscribers.count]
    while not condition():
        assert len(counts) < 100
        node.step()
        after_each()
        counts.append(node.core.subscribers.count)
    return counts


def largest_change(counts):
    return max(abs(after - before) for before, after in pairwise(counts))


def test_a_long_subscribe_is_taken_in_slices_and_answered_whole(node):
    home, texts = MemoryClient(node, "home", 4), [*TOPICS, "bad#", "last"]
    home.handler.receive(packets.subscribe(4, 7, [(each, 0) for each in texts]))
    assert largest_change(step_until(node, lambda: home.received)) == SLICE
    assert [(each.id, each.codes) for each in home.take(SUBACK)] == [
        (7, bytes(len(TOPICS)) + b"\x80\0")
    ]


def test_a_takeover_goes_in_slices_and_nothing_comes_before_the_connack(node):
    old, other = MemoryClient(node, "home", 4, HELLO), MemoryClient(node, "other")
    old.subscribe(*TOPICS, qos=0)
    old.subscribe("kept")
    new = Unhurried(node)
    other.handler.receive(packets.publish(5, "kept", b"queued", 1, 1))

    def publish():
        for topic in () if new.received else (TOPICS[0], TOPICS[-1]):
            other.handler.receive(packets.publish(5, topic, b"early"))

    counts = [len(TOPICS), *step_until(node, lambda: new.received, publish)]
    assert (largest_change(counts), counts[-1]) == (SLICE, len(TOPICS))
    other.send(packets.publish(5, TOPICS[-1], b"live"))
    assert [each.kind for each in new.received] == [CONNACK, PUBLISH, PUBLISH]
    assert (set(payloads(new.take())), old.take()) == ({b"queued", b"live"}, [])


def test_a_client_that_leaves_before_its_connack_leaves_no_subscription(node):
    home = MemoryClient(node, "home", 4, HELLO)
    home.subscribe(*TOPICS, qos=0)
    home.send(packets.disconnect(4))
    assert node.core.subscribers.count == 0
    brief = Unhurried(node)
    step_until(node, lambda: node.core.subscribers.count > SLICE)
    brief.handler.disconnected()
    node.settle()
    assert (node.core.subscribers.count, brief.received) == (0, [])
    assert MemoryClient(node, "home", 4, HELLO).connack.is_present


def test_filters_whose_right_has_gone_leave_the_session_in_few_commands():
    node = MemoryNode("the administrator's password")

    def allow(*patterns):
        node.core.batcher.submit(PutUser("default", "anonymous", User(subscribe=patterns)))
        node.settle()

    allow(">")
    home = MemoryClient(node, "home", 4, HELLO)
    home.subscribe(*TOPICS[:50], "kept")
    home.send(packets.disconnect(4))
    allow("kept")
    before_ns = node.core.work.done_ns
    MemoryClient(node, "home", 4, HELLO)
    assert list(node.core.state.tenants["default"].mqtt.sessions["home"].subscriptions) == ["kept"]
    assert node.core.work.done_ns - before_ns < 5_000_000  # A command for each costs 15 ms.


def test_a_session_s_groups_are_bounded(node):
    client, texts = MemoryClient(node, "c"), [f"$share/g/{each}" for each in TOPICS[: SLICE + 1]]
    assert client.subscribe(*texts[:-2], qos=0) == bytes(SLICE - 1)
    assert client.subscribe(*texts[-2:], texts[0], "plain", qos=0) == b"\0\x97\0\0"
    assert texts[-1] not in node.core.state.tenants["default"].mqtt.sessions["c"].subscriptions
