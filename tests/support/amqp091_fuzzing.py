"""Holds fuzzed AMQP 0-9-1 conversations with a whole node that runs in memory.

The seeded tests and the fuzzer share `check_conversations`, which raises if a rule is broken.
"""

from collections import defaultdict, deque

from structlog.testing import capture_logs

from meshmq_node.protocols.amqp091.handler import Amqp091Handler
from tests.differential.operation import EXCHANGES, QUEUES
from tests.support import amqp091_conversations as conversations
from tests.support import amqp091_wire as wire
from tests.support.amqp091_conversations import CHANNELS, CLOSING, FRAME_BYTES, Choices, frames_of
from tests.support.invariants import unaccounted
from tests.support.memory_node import MemoryNode
from tests.support.sockets import UnlimitedSocket

# 541, an internal error, is in neither.
_CHANNEL_CODES = 311, 403, 404, 405, 406
_CONNECTION_CODES = 320, 403, 501, 502, 503, 504, 505, 506, 530, 540


class CheckedSocket(UnlimitedSocket):
    """A client's socket, which checks that all that the node writes follows the protocol."""

    def __init__(self, node):
        self.handler = Amqp091Handler(node.gateway, self)
        self.commands, self.is_closed, self.is_deferred = [], False, False
        self.held = defaultdict(list)  # By channel: the tags that have been delivered.
        self.closed_by_node, self.sent = set(), bytearray()
        self._last_tags = {}  # For each open channel.
        self._confirmed = defaultdict(int)
        self._reader = wire.Reader()

    def send(self, data):
        if data and not self.handler.is_over:
            self.sent += data
            self.handler.receive(data)

    def defer(self):
        self.is_deferred = True

    def write(self, data):
        assert not self.is_closed
        for command in self._reader.read(bytes(data)):
            assert not self.has_ended, f"{command} follows the connection's end"
            self._check(command)
            self.commands.append(command)

    @property
    def has_ended(self):
        return bool(self.commands) and self.commands[-1].name.startswith("connection.close")

    def _check(self, command):
        number, name, fields = command[:3]
        if name.endswith(".close"):
            assert fields["reply_code"] in (_CHANNEL_CODES if number else _CONNECTION_CODES), fields
            assert " - " in str(fields["reply_text"]), fields
        if name == "channel.openok":
            assert number not in self._last_tags, f"channel {number} is opened twice"
            self._last_tags[number] = self._confirmed[number] = 0
        elif name in ("channel.close", "channel.closeok"):
            assert self._last_tags.pop(number, None) is not None or name == "channel.closeok"
            self.held[number].clear()
            if name == "channel.close":
                self.closed_by_node.add(number)
        elif number:
            assert number in self._last_tags, f"{command} is on a channel that is not open"
        if name in ("basic.deliver", "basic.getok"):
            self._last_tags[number] += 1
            assert fields["delivery_tag"] == self._last_tags[number]
            self.held[number].append(fields["delivery_tag"])
        elif name in ("basic.ack", "basic.nack"):
            count = fields["delivery_tag"] - self._confirmed[number]
            assert count == 1 or (count > 1 and fields["multiple"]), "a confirm is out of turn"
            self._confirmed[number] += count

    def close(self):
        assert self.has_ended, "the node hung up without saying why"
        self.is_closed = True


class RandomClient:
    """Each channel has its own frames to send, so those of different channels interleave.

    One frame in `damage_odds` is damaged or overtaken. With 0, none is.
    """

    def __init__(self, node, choices, variant):
        self.socket, self._choices, self._variant = CheckedSocket(node), choices, variant
        self.damage_odds, self.is_sound = choices.pick(0, 0, 100, 40, 12), True
        self._unsent, self._open, self._output = defaultdict(deque), set(), b""
        header, *rest = wire.opening(frame_bytes=FRAME_BYTES)
        self.socket.send(header)
        for data in rest:
            self._write(data)
        setup = [conversations.declaration(1, each, variant) for each in QUEUES[:2]]
        setup += [conversations.exchange_declaration(1, each, variant) for each in EXCHANGES[:2]]
        for frames in setup:
            self._queue(1, frames)
        self.finish()

    def move(self):
        choices, socket = self._choices, self.socket
        number = choices.pick(*CHANNELS)
        if number in socket.closed_by_node and not self._unsent[number]:
            socket.closed_by_node.remove(number)
            if number in self._open:
                self._queue(number, frames_of(number, "channel.closeok"))
                self._open.remove(number)
        elif not self._unsent[number]:
            held = socket.held[number]
            self._queue(number, conversations.next_command(choices, number, held, self._variant))
        unsent = self._unsent[number]
        for _ in range(min(len(unsent), choices.pick(1, 9, 9, 9))):
            self._write(unsent.popleft(), unsent)
        size = choices.pick(0, 3, 30, *[len(self._output)] * 4)
        socket.send(self._output[:size])
        self._output = self._output[size:]

    def _queue(self, number, frames):
        if number not in self._open:
            self._open.add(number)
            self._unsent[number] += frames_of(number, "channel.open")
        self._unsent[number] += frames
        if frames == frames_of(number, "channel.close", **CLOSING):
            self._open.remove(number)

    def _write(self, frame, later=()):
        if self.damage_odds and self._choices.one_in(self.damage_odds):
            self.is_sound = False
            if later and self._choices.one_in(3):
                frame, later[0] = later[0], frame
            else:
                frame = conversations.damage(self._choices, frame)
        self._output += frame

    def finish(self):
        """Send all that has been begun."""
        for unsent in self._unsent.values():
            while unsent:
                self._output += unsent.popleft()
        self.socket.send(self._output)
        self._output = b""


def _run(node, sockets, seconds=None):
    """Step the node once, or with no `seconds` until it and its handlers are at rest."""
    for _ in range(1000):
        node.settle() if seconds is None else node.step(seconds)
        deferred = [each for each in sockets if each.is_deferred and not each.handler.is_over]
        for socket in deferred:
            socket.is_deferred = False
            socket.handler.resume()
        if seconds is not None or not deferred:
            return
    raise AssertionError("the handlers do not come to rest")


def check_conversations(data):
    """However clients behave and leave, the node answers properly and keeps nothing of them.

    Returns the clients' sockets.
    """
    with capture_logs() as logged:
        node, choices = MemoryNode(), Choices(data)
        sockets = _converse(node, choices)
        _check_nothing_is_kept(node, sockets)
        _check_it_still_serves(node)
    assert not [each for each in logged if each["log_level"] == "error" or "exc_info" in each]
    return sockets


def _converse(node, choices):
    variant = choices.byte()
    clients = [RandomClient(node, choices, variant) for _ in range(2)]
    sockets = [each.socket for each in clients]
    while choices.left:
        client = clients[place := choices.pick(0, 0, 1)]
        kind = choices.byte()
        if client.socket.handler.is_over:
            clients[place] = RandomClient(node, choices, variant)
            sockets.append(clients[place].socket)
        elif kind < 170:
            client.move()
        elif kind < 200:
            _run(node, sockets, 0.001)
        elif kind < 245:
            _run(node, sockets)
        elif kind < 250:
            node.clock.wall_ms += 400
            _run(node, sockets, 0.4)
            client.socket.handler.is_over or client.socket.handler.tick(is_reading=True)
        elif kind < 252:
            client.socket.handler.disconnected()
        elif kind < 254:
            client.finish()
            client.socket.send(wire.method_frame(0, "connection.close", **CLOSING))
            client.is_sound = False
        else:  # As when the node has lost its quorum for a while.
            node.core.consumers.rebind(everyone=True)
    for client in clients:
        if client.is_sound and not client.socket.handler.is_over:
            client.finish()
            client.socket.send(wire.method_frame(0, "connection.close", **CLOSING))
            _run(node, sockets)
            assert client.socket.is_closed, "a close has no answer"
    for socket in sockets:
        socket.handler.disconnected()
    _run(node, sockets)
    return sockets


def _check_nothing_is_kept(node, sockets):
    assert not node.core.consumers.bindings and not node.core.subscribers.count
    assert not node.gateway.transactions.open_count
    for name, queue in node.core.state.tenants["default"].queues.items():
        assert not (queue.declaration and queue.declaration.is_exclusive), f"{name} has no owner"
        assert not queue.consumers and not queue.in_flight.count and not unaccounted(queue)
    for socket in sockets:
        assert socket.held_bytes == 0 and socket.handler.input_bytes[0] == 0
        if kept := socket.handler._connection:
            assert (kept.consumers, kept.unacked, kept.waiting_channels) == (0, 0, 0)
            assert (kept.partial_bytes, kept.announced_bytes) == (0, 0)
    assert not any(pool.used for pool in node.core.memory.pools.values())


def _check_it_still_serves(node):
    socket = CheckedSocket(node)
    frames = wire.opening() + frames_of(1, "channel.open")
    frames += frames_of(1, "queue.declare", queue="afterwards")
    frames += frames_of(1, "basic.publish", routing_key="afterwards", body=b"still here")
    for frame in frames + frames_of(1, "basic.get", queue="afterwards"):
        socket.send(frame)
    _run(node, [socket])
    assert socket.commands[-1].body == b"still here"
