"""Messages that are read, stored or sent together are each treated as if they were alone."""

import pytest
from msgspec.structs import replace

from meshmq import envelope
from meshmq_node.protocols.mqtt.packets import Reason
from meshmq_node.statemachine.access.users import ANONYMOUS, User
from meshmq_node.statemachine.commands import Publish, PutQueue, PutUser
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags
from tests.support import mqtt_packets as packets
from tests.support.memory_node import MemoryNode
from tests.support.mqtt_fuzzing import Peer
from tests.support.state_machine import far_interest, imported


class Client(Peer):
    def __init__(self, node, version, name):
        super().__init__(node, version)
        self.packets, self._recorder = [], packets.Parser(version)
        self.send(packets.connect(version, name))
        node.settle()

    def write(self, data):
        self.packets += self._recorder.feed(data)

    def received(self, kind):
        return [each for each in self.packets if each.kind == kind]


def stored_after(version, topics):
    """Publish in one read, and return the client and how many messages a queue for all has."""
    node = MemoryNode()
    node.core.batcher.submit(PutQueue("default", "all", QueueChanges(subscriptions=(">",)), True))
    client = Client(node, version, "c")
    sent = (packets.publish(version, topic, b"x", 1, id) for id, topic in enumerate(topics, 1))
    client.send(b"".join(sent))
    node.settle()
    return client, node.core.state.find_queue("default", "all").backlog.count


def test_mqtt_5_refuses_only_the_bad_message_of_a_read_and_answers_in_order():
    client, count = stored_after(5, ["a/1", "é/2", "a" * 251, "a/3"])
    answers = [(each.id, each.reason) for each in client.received(packets.PUBACK)]
    assert answers == [(1, 0), (2, 0), (3, Reason.TOPIC_INVALID), (4, 0)]
    assert (count, client.is_closed) == (3, False)


@pytest.mark.parametrize("bad", ["a" * 251, "a/+", "a\0"])
def test_mqtt_3_stores_what_came_before_a_bad_message_and_nothing_after(bad):
    client, count = stored_after(4, ["a/1", "a/2", bad, "a/3"])
    assert (count, client.is_closed) == (2, True)


@pytest.mark.parametrize("qos", [0, 1])
def test_a_reader_gets_in_order_only_what_it_may_read_of_many_publishers(qos):
    node = MemoryNode("password")
    user = User(publish=(">",), subscribe=("a/>", "!a/secret/>"))
    node.core.batcher.submit(PutUser("default", ANONYMOUS, user))
    node.settle()
    reader, writers = Client(node, 4, "reader"), [Client(node, 4, f"w{n}") for n in range(3)]
    reader.send(packets.subscribe(4, 1, [("a/#", qos)]))
    node.settle()
    topics = [f"a/{'secret' if number % 4 == 1 else 'open'}/{number}" for number in range(30)]
    for at, writer in enumerate(writers):
        some = enumerate(topics[10 * at : 10 * at + 10], 1)
        writer.send(b"".join(packets.publish(4, topic, b"x", qos, id) for id, topic in some))
    node.settle()
    got = [each.topic for each in reader.received(packets.PUBLISH)]
    assert got == [each for each in topics if "secret" not in each]


def test_each_message_of_a_delivery_keeps_its_own_publisher():
    node = MemoryNode()
    client = Client(node, 5, "me")
    client.send(packets.subscribe(5, 1, [("t", 1 | 4)]))  # No Local.
    node.settle()
    header = envelope.encode_header(envelope.Header(source_protocol="mqtt", source_flags=1))
    for name in ("one", "me", "two", "me", "three"):
        packed = envelope.pack(b"t", header, name.encode())
        node.core.batcher.submit(Publish("default", "", name, [packed]))
    node.settle()
    assert [each.payload for each in client.received(packets.PUBLISH)] == [b"one", b"two", b"three"]


def test_a_read_of_refused_messages_costs_the_log_one_command():
    node, entries = MemoryNode(), []
    client = Client(node, 5, "c")
    node.core.on_applied = lambda index, entry: entries.append(open_entry(entry)[1])
    client.send(b"".join(packets.publish(5, f"{id:251}", b"", 1, id) for id in range(1, 101)))
    node.settle()
    assert [each.id for each in client.received(packets.PUBACK)] == list(range(1, 101))
    assert sum(len(batch.commands) for batch in entries) == 1


def test_two_copies_of_another_site_s_retained_message_keep_their_own_qos():
    node = MemoryNode()
    flags = ForwardingFlags(is_retained=True, is_optional=True)
    node.core.batcher.submit(far_interest(1, "z"))
    node.core.batcher.submit(replace(imported(0, 1, "a/b"), note=flags))
    client = Client(node, 5, "c")
    client.send(packets.subscribe(5, 1, [("a/+", 1), ("a/#", 2)]))
    for _ in range(5):
        node.settle()
    assert [each.qos for each in client.received(packets.PUBLISH)] == [1, 2]
