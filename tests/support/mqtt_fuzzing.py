"""Turns any bytes into MQTT clients' behaviour, against a whole node that runs in memory.

The property tests and the fuzzer share these checks. Each `check_` function raises if an invariant
is broken.
"""

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.protocols.mqtt.decoding import Reader
from meshmq_node.protocols.mqtt.handler import MqttHandler
from meshmq_node.protocols.mqtt.packets import Acks, Publishes, Violation
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.settings import TenantSettings
from meshmq_node.statemachine.snapshot import state_snapshot
from tests.support import mqtt_packets as packets
from tests.support.memory_node import MemoryNode
from tests.support.mqtt_packets import PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL
from tests.support.sockets import UnlimitedSocket

TOPICS = "a", "a/b", "a/*", "/", "!a", "$x", "$queue/a", "$queue/b", "$queue/none", "x" * 300
FILTERS = (
    *("#", "+", "a", "a/#", "a/*", "+/+", "!a", "a/#/b", "$queue/a", "$queue/b", "$queue/none"),
    *("$share/g/#", "$share/g/a/*", "$share/h/a", "$queue/b/#"),
)
PROPERTIES = (
    *[{}] * 4,
    {"message_expiry": 1},
    {"message_expiry": 0},
    {"alias": 1},
    {"user": [("meshmq-priority", "9")]},
    {"user": [("meshmq-delay-ms", "900")], "correlation_data": b"\xff", "response_topic": "r"},
)


def read_all(pieces, packet_bytes_max=2**20):
    """Return the packets, one by one, and then the reason of any violation."""
    reader, found = Reader(packet_bytes_max), []
    try:
        for piece in pieces:
            reader.feed(piece)
            while (packet := reader.take()) is not None:
                found += _singly(packet)
    except Violation as error:
        found.append(error.reason)
    return found


def _singly(packet):
    if isinstance(packet, Acks):
        return [Acks(packet.kind, [each], packet.reason) for each in packet.ids]
    if not isinstance(packet, Publishes):
        return [packet]
    columns = packet.topics, packet.properties, packet.ids, packet.payloads
    return [(packet.qos, packet.retain, *each) for each in zip(*columns, strict=True)]


def check_splitting(data):
    """Where the input is cut makes no difference."""
    for opening in (b"", packets.connect(4, "a"), packets.connect(5, "a")):
        assert read_all([opening + data]) == read_all([opening, *(bytes([each]) for each in data)])


class Peer(UnlimitedSocket):
    """A socket and its client. It parses all that the node writes."""

    def __init__(self, node, version, receive_maximum=65_535, size_maximum=2**28):
        self.version, self.limits = version, (receive_maximum, size_maximum)
        self.owed = []  # The answers that it has yet to send.
        self.open_ids = set()
        self.is_closed = False
        self._parser = packets.Parser(version)
        self.handler = MqttHandler(node.gateway, self)

    def send(self, data):
        if not self.handler.is_over:
            self.handler.receive(data)

    def write(self, data):
        for packet in () if self.is_closed else self._parser.feed(data):
            if packet.kind == PUBLISH and self.version == 5:
                assert packet.size <= self.limits[1]
            if packet.kind == PUBLISH and packet.qos:
                assert packet.id not in self.open_ids
                self.open_ids.add(packet.id)
                assert self.version == 4 or len(self.open_ids) <= self.limits[0]
            answers = {PUBLISH: (0, PUBACK, PUBREC)[packet.qos], PUBREC: PUBREL, PUBREL: PUBCOMP}
            if answers.get(packet.kind) and not packet.reason:
                self.owed.append((answers[packet.kind], packet.id))

    def answer(self, at, reason):
        kind, packet_id = self.owed.pop(at % len(self.owed))
        reason = reason if self.version == 5 and kind in (PUBACK, PUBREC) else 0
        if reason or kind in (PUBACK, PUBCOMP):
            self.open_ids.discard(packet_id)
        self.send(packets.ack(kind, packet_id, reason))

    def close(self):
        self.is_closed = True


class _Unchecked(Peer):
    """A peer that parses nothing, since it may acknowledge anything or name another version."""

    def write(self, data):
        pass


def check_bytes(data):
    """Raw input, after a login or in place of one, harms nothing."""
    node = MemoryNode()
    listener = Peer(node, 5)
    listener.send(packets.connect(5, "listener", alias_maximum=2))
    listener.send(packets.subscribe(5, 1, [("#", 0), ("$share/g/#", 1), ("$queue/a", 1)]))
    node.settle()
    peers = [_Unchecked(node, 5) for _ in range(3)]
    for peer, opening in zip(
        peers, (b"", packets.connect(4, "a"), packets.connect(5, "b")), strict=True
    ):
        peer.send(opening + data)
        node.settle()
    _check_end(node, [listener, *peers])


def check_moves(data):
    """Each four bytes are a move by one of three connections, by time, or by an operator."""
    node = MemoryNode()
    limits = TenantSettings(4000, 5000, 1500, 4, 1000)
    node.core.batcher.submit(commands.PutTenant("default", limits))
    peers = [_connect(node, at, at * 5, 0) for at in range(3)]
    for move, who, first, second in zip(*(data[at::4] for at in range(4)), strict=False):
        peer, kind = peers[who % 3], move % 16
        if kind == 0 or (peer.is_closed and kind < 12):
            peer.handler.disconnected()
            peers[who % 3] = _connect(node, who // 3, first, second)
        elif kind < 12:
            _act(peer, kind, who // 3, first, second)
        elif kind == 12:
            _pass_time(node, first / 64)
            for each in (each for each in peers if not each.handler.is_over):
                each.handler.tick(is_reading=True)
        elif kind == 13:
            names = sorted(node.core.state.tenants["default"].queues)
            command = commands.Purge if second % 2 else commands.DeleteQueue
            node.core.batcher.submit(command("default", names[first % len(names)]))
        elif kind == 14:
            _check_snapshot(node.core.state)
        if move < 192:
            node.settle() if move < 128 else node.step()
    _check_end(node, peers)


def _connect(node, number, first, second):
    version = 4 + first % 2
    limits = (1, 3, 65_535, 65_535)[second % 4], (60, 2**20)[second & 28 > 0]
    peer, options = Peer(node, version, *limits), {"clean": first & 6 == 0}
    if first & 8:
        topic, delay_s = TOPICS[second % 8], second >> 7
        options["will"] = packets.will(version, topic, b"will", 1, first >= 128, will_delay=delay_s)
    options |= {"session_expiry": first >> 4 & 3, "alias_maximum": first >> 6 & 1}
    options |= {"receive_maximum": limits[0], "packet_size_maximum": limits[1]}
    peer.send(packets.connect(version, f"c{number % 3}", keep_alive=number >> 6, **options))
    return peer


def _act(peer, kind, extra, first, second):
    version, text = peer.version, FILTERS[first % len(FILTERS)]
    if kind <= 4:
        topic, payload = TOPICS[first % len(TOPICS)], b"x" * (0, 5, 200)[extra % 3]
        options = {"retain": first >= 160, **PROPERTIES[second // 3 % len(PROPERTIES)]}
        for packet_id in range(extra % 7 + 1, extra % 7 + 2 + kind // 3):
            peer.send(packets.publish(version, topic, payload, second % 3, packet_id, **options))
    elif kind <= 6:
        options = second % 3 | ((0, 4, 8, 16, 32, 0, 0)[second // 3 % 7] if version == 5 else 0)
        pairs = [(text, options), (FILTERS[extra % len(FILTERS)], extra % 3)][: kind - 4]
        peer.send(packets.subscribe(version, 1, pairs, subscription_id=first + 1))
    elif kind == 7:
        peer.send(packets.unsubscribe(version, 1, [text]))
    elif kind == 8 and first < 64:
        peer.send(
            packets.disconnect(version, first & 4, **({"session_expiry": 1} if first & 1 else {}))
        )
    else:
        for _ in range(min(len(peer.owed), extra)):
            peer.answer(first if kind == 9 else 0, 0x80 if second > 240 else 0)


def _pass_time(node, seconds):
    node.clock.wall_ms += int(seconds * 1000)
    node.step(seconds)
    node.settle()


def _check_snapshot(state):
    """A snapshot gives the same state, with all that it leaves out worked out again."""
    needs, parts = state_snapshot.capture(state)()
    restored = state_snapshot.restore(parts)
    again = state_snapshot.capture(restored)()
    assert (needs, list(map(bytes, parts))) == (again[0], list(map(bytes, again[1])))
    assert _derived(restored) == _derived(state)


def _derived(state):
    session_table = state.tenants["default"].mqtt
    return (
        {name: set(members) for name, members in session_table.members.items()},
        (
            session_table.retained_interest,
            session_table.filter_count,
            session_table.filter_levels,
            session_table.will_bytes,
        ),
        (set(session_table.abandoned), session_table.retained.count, session_table.retained.bytes),
        (state.session_timers.next_ms, state.retained_timers.next_ms),
        (sorted(state.interest()), [sorted(each.clients) for each in state.boots.values()]),
    )


def _check_end(node, peers):
    """Once every client has been away for long enough, nothing of any is left."""
    for peer in peers:
        peer.handler.disconnected()
    node.settle()
    core, tenant = node.core, node.core.state.tenants["default"]
    _check_snapshot(core.state)
    _pass_time(node, 8 * 86_400)
    assert not (tenant.mqtt.sessions or tenant.mqtt.members or core.state.due_wills)
    assert set(tenant.queues) <= {"a", "b", DEAD_MESSAGE_QUEUE}
    assert not (core.subscribers.count or core.consumers.bindings or core.state.interest())
    assert not any(pool.used for pool in core.memory.pools.values())
    assert not any(peer.held_bytes for peer in peers)
    session_table = tenant.mqtt
    assert not (
        session_table.filter_count
        or session_table.filter_levels
        or session_table.will_bytes
        or session_table.abandoned_bytes
    )


CHECKS = check_splitting, check_bytes, check_moves
