"""What one AMQP 0-9-1 connection may take of a node's time and memory, on a node in memory."""

from types import SimpleNamespace

import pytest

from meshmq_node.protocols.amqp091.handler import Amqp091Handler
from meshmq_node.transport.protocol_choice import ProtocolChoice
from meshmq_node.transport.protocol_handler import LOGIN_S_MAX, TICK_S
from tests.support import amqp091_wire as wire
from tests.support.amqp091 import message, method
from tests.support.memory_node import MemoryNode
from tests.support.sockets import UnlimitedSocket

CLOSING = {"reply_code": 200, "class_id": 0, "method_id": 0}


class MemorySocket(UnlimitedSocket):
    def __init__(self, node, heartbeat=0, *, opens=True):
        self.node, self.commands, self.heartbeats = node, [], 0
        self.is_held = self._is_deferred = False
        self._reader = wire.Reader()
        self.handler = Amqp091Handler(node.gateway, self)
        if opens:
            self.send(
                wire.PROTOCOL_HEADER
                + method("connection.startok", 0, client_properties={}, response="\0guest\0guest")
                + method("connection.tuneok", 0, heartbeat=heartbeat)
                + method("connection.open", 0)
                + method("channel.open")
            )

    def send(self, data):
        """Send, and let the node do all that follows. Returns the names of its answers."""
        self.commands = []
        self.handler.receive(data)
        self.node.settle()
        while self._is_deferred:
            self._is_deferred = False
            self.handler.resume()
            self.node.settle()
        return [each.name for each in self.commands]

    def wait(self, seconds, *, is_reading=True):
        for _ in range(round(seconds / TICK_S)):
            if not self.handler.is_over:
                self.handler.tick(is_reading=is_reading)

    def write(self, data):
        self.heartbeats += data == wire.frame(wire.HEARTBEAT, 0, b"")
        self.commands += self._reader.read(data)

    def defer(self):
        self._is_deferred = True

    def hold(self, is_held):
        self.is_held = is_held

    def close(self):
        pass

    @property
    def last_error(self):
        return self.commands[-1].fields["reply_code"], self.commands[-1].fields["reply_text"]


@pytest.fixture
def node():
    return MemoryNode()


def test_heartbeats_are_sent_and_twice_their_time_in_silence_closes_the_connection(node):
    socket, patient = MemorySocket(node, heartbeat=2), MemorySocket(node)
    socket.wait(30, is_reading=False)  # The node's own delay is not the client's silence.
    assert 29 <= socket.heartbeats <= 30
    socket.wait(4)
    socket.send(wire.frame(wire.HEARTBEAT, 0, b""))
    socket.wait(4)
    assert not socket.handler.is_over
    socket.wait(TICK_S)
    assert socket.last_error[0] == 320 and "silent for 4 s" in socket.last_error[1]
    patient.wait(1000)
    assert not patient.handler.is_over and not patient.heartbeats


def test_the_time_to_log_in_includes_the_wait_for_the_protocol_header(node):
    socket = MemorySocket(node, opens=False)
    handler = socket.handler
    socket.handler = ProtocolChoice({wire.PROTOCOL_HEADER: lambda _: handler}, None, socket)
    socket.wait(LOGIN_S_MAX - 1)
    assert socket.send(wire.PROTOCOL_HEADER) == ["connection.start"]
    socket.wait(2)
    assert "did not finish" in socket.last_error[1]


def test_reading_stops_while_much_waits_behind_a_method_but_not_for_a_little(node):
    socket, declare = MemorySocket(node), method("queue.declare", queue="q")
    socket.handler.receive(declare + message("q") + method("channel.open", 2))
    assert socket.commands[-1][:2] == (2, "channel.openok") and not socket.is_held
    socket.handler.receive(data := message("q", bytes(1000)) * 200)
    assert socket.is_held and socket.handler.input_bytes[0] >= len(data)
    socket.send(declare)
    assert socket.commands[-1].fields["message_count"] == 201
    assert not socket.is_held and socket.handler.input_bytes == (0, 0)


def test_room_is_reserved_for_unfinished_messages_up_to_a_limit(node):
    socket, size = MemorySocket(node), node.gateway.body_bytes_max
    count = 64 * 2**20 // size

    def begun(channel):
        header = wire.content_frames(channel, {}, bytes(size))[0]
        return method("channel.open", channel) + method("basic.publish", channel) + header

    socket.send(b"".join(map(begun, range(2, 2 + count))))
    assert socket.handler.input_bytes[1] >= count * size
    socket.send(begun(2000))
    assert socket.last_error[0] == 406 and "unfinished messages" in socket.last_error[1]
    socket.handler.disconnected()
    assert socket.handler.input_bytes == (0, 0)


def test_a_client_that_does_not_read_is_sent_nothing_more_even_with_no_ack(node):
    socket = MemorySocket(node)
    socket.unwritten_bytes = 2**20
    consume = method("basic.consume", queue="b", no_ack=True)
    assert socket.send(consume + message("b") * 3) == ["basic.consumeok"]
    assert node.core.state.find_queue("default", "b").backlog.count == 3
    socket.unwritten_bytes = 0
    assert socket.send(b"") == ["basic.deliver"] * 3
    socket.unwritten_bytes = 100 * 2**20
    socket.wait(TICK_S)
    assert "does not read" in socket.last_error[1]


def test_a_connection_has_a_limit_on_its_consumers(node, monkeypatch):
    monkeypatch.setattr("meshmq_node.protocols.amqp091.consuming._CONSUMERS_MAX", 2)
    socket, consume = MemorySocket(node), method("basic.consume", queue="b")
    cancelled = method("basic.consume", queue="b", consumer_tag="t")
    cancelled += method("basic.cancel", consumer_tag="t")
    assert socket.send(cancelled * 3 + consume * 3).count("basic.consumeok") == 5
    assert socket.last_error[0] == 530 and not node.core.consumers.bindings


@pytest.mark.parametrize("more", [method("channel.open", 9), method("basic.consume", queue="b")])
def test_channels_and_consumers_of_all_connections_share_a_part_of_the_budget(node, more):
    pool = node.gateway.memory.channels
    pool.limit = 100_000
    greedy = MemorySocket(node)
    greedy.send(b"".join(method("channel.open", each) for each in range(2, 34)))
    assert not greedy.handler.is_over and pool.room("default") < 2400
    plain = MemorySocket(node)
    usual = method("channel.open", 2) + method("basic.consume", 2, queue="b") * 2
    assert plain.send(usual) == ["channel.openok", "basic.consumeok", "basic.consumeok"]
    plain.send(more)
    assert plain.last_error[0] == 506 and "--memory-budget" in plain.last_error[1]
    closes = (method("channel.close", each, **CLOSING) for each in range(2, 20))
    assert greedy.send(b"".join(closes)).count("channel.closeok") == 18
    assert greedy.send(more)[0].endswith("ok")
    greedy.handler.disconnected()
    assert not pool.used


def test_a_transaction_holds_no_more_returns_than_it_could_messages(node, monkeypatch):
    monkeypatch.setattr("meshmq.transaction_limits.BYTES_MAX", 5000)
    socket, unroutable = MemorySocket(node), message("none", bytes(1000), mandatory=True)
    socket.send(method("tx.select") + unroutable * 4)
    assert socket.held_bytes > 4000
    assert socket.send(unroutable * 4 + method("tx.commit")) == ["channel.close"]
    assert "at most 5,000 bytes" in socket.last_error[1] and not socket.held_bytes


@pytest.mark.pure
def test_deliveries_wait_while_a_connection_holds_too_many(node, monkeypatch):
    for module in ("consumers", "consuming"):
        monkeypatch.setattr(f"meshmq_node.protocols.amqp091.{module}.UNACKED_MAX", 2)
    socket = MemorySocket(node)
    socket.send(method("basic.consume", queue="b"))
    assert [len(socket.send(message("b"))) for _ in range(3)] == [1, 1, 0]
    assert socket.send(method("basic.ack", delivery_tag=1)) == ["basic.deliver"]
    socket.send(method("basic.get", queue="a"))
    assert socket.last_error[0] == 406 and "unacknowledged" in socket.last_error[1]


def test_a_site_that_has_not_finished_its_upgrade_asks_clients_to_come_back(node):
    node.core.state.version = 1
    socket = MemorySocket(node, opens=False)
    socket.node = SimpleNamespace(settle=lambda: None)  # A step would finish the upgrade.
    socket.send(b"".join(wire.opening()))
    assert socket.last_error[0] == 320 and "AMQP 0-9-1" in socket.last_error[1]
