"""Native clients that send the frames of transactions at random, to a node that runs in memory."""

from random import Random

import pytest

from meshmq import envelope, wire
from meshmq.topics import QUEUE_PREFIX
from meshmq_node.protocols.native.handler import NativeHandler
from tests.support.invariants import unaccounted
from tests.support.memory_node import MemoryNode
from tests.support.sockets import UnlimitedSocket

NUMBERS = [0, 1, 2, 3, 5, 20_000, 2**40]
A, B, ABSENT = (f"{QUEUE_PREFIX}{name}".encode() for name in ("a", "b", "absent"))
GOOD = [envelope.pack(topic, b"", b"body") for topic in (A, B, b"nowhere")]
BAD = [b"", b"\xff", envelope.pack(b"a//", b"", b""), envelope.pack(ABSENT, b"", b"")]


class Peer(UnlimitedSocket):
    def __init__(self, node, random):
        self._reader, self._random = wire.reader(2**26), random
        self._sequence = self._staged = 0
        self._deliveries = [wire.Deliver(1, None, [], 0, 0)]
        self.handler = NativeHandler(node.gateway, self, 10.0, None)
        self.handler.receive(self._reader.preamble)
        self.send(wire.Hello("client", self._random.randbytes(16)))
        node.settle()
        self.send(wire.Consume(1, "a", 5))
        self.send(wire.Consume(2, "b", 5))

    def send(self, frame):
        self.handler.receive(wire.encode(frame))

    def some_frame(self):
        """Most frames are right, so that the wrong ones meet transactions that hold something."""
        random, last = self._random, self._deliveries[-1]
        if len(self._deliveries) > 1 and random.random() < 0.5:
            self._deliveries.pop()
        numbers, spans = [last.stream, last.epoch], [(last.sequence, last.sequence + 1)]
        envelopes = random.choices(GOOD, k=random.randint(1, 3))
        if random.random() < 0.15:
            numbers[random.randrange(2)] = random.choice(NUMBERS)
        if random.random() < 0.2:
            spans += [(random.choice(NUMBERS), random.choice(NUMBERS))]
        if random.random() < 0.1:
            envelopes.append(random.choice(BAD))
        match random.randrange(9):
            case 0 | 1:
                self._staged += len(envelopes)
                return wire.StageMessages(random.random() < 0.2, envelopes)
            case 2 | 3:
                return wire.StageAcks(*numbers, spans)
            case 4:
                self._staged = 0
                return wire.Rollback()
            case 5:
                return wire.Rewind(*numbers, spans[random.randrange(2) :])
            case 6:
                return wire.Settle(0, *numbers, random.choice(list(wire.MessageDisposition)), spans)
        sequence = random.choice(NUMBERS) if random.random() < 0.03 else self._sequence
        self._sequence, self._staged = sequence + max(self._staged, 1), 0
        return wire.Commit(sequence, max(sequence - 3, 0), 0)

    def write(self, data):
        self._reader.feed(data)
        while (payload := self._reader.take()) is not None:
            if isinstance(frame := wire.decode(wire.node_frames, payload), wire.Deliver):
                self._deliveries.append(frame)

    def close(self):
        pass


@pytest.mark.parametrize("seed", range(2))
def test_no_frames_stop_a_node_or_leave_anything_behind(seed):
    node, random, peers = MemoryNode(), Random(seed), []
    for _ in range(1200):
        peers = [each for each in peers if not each.handler.is_over]
        if len(peers) < 2:
            peers.append(Peer(node, random))
        peer = random.choice(peers)
        peer.send(peer.some_frame())
        if random.random() < 0.3:
            node.settle()
        if random.random() < 0.01:
            peer.handler.disconnected()
    for peer in peers:
        peer.handler.disconnected()
    node.settle()
    transactions, queues = node.gateway.transactions, list(node.core.state.queues())
    assert transactions.counts.committed and transactions.counts.refused
    assert any(queue.counters.acknowledged for queue in queues)
    assert not transactions.open_count and not node.core.memory.transactions.used
    assert not any(unaccounted(queue) or queue.in_flight for queue in queues)
