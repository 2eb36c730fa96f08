"""Turns any bytes into an AMQP client's behaviour, against a whole node that runs in memory.

The property tests and the fuzzer share these checks. Each `check_` function raises if an invariant
is broken.
"""

import contextlib

from meshmq import envelope, transaction_limits
from meshmq.errors import InvalidInput
from meshmq_node.protocols.amqp import frames, message_mapping, sections, value_types, values
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.protocols.amqp.handler import AmqpHandler
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.transport import websocket_frames
from tests.support.amqp import begin, flow, message, request, selector
from tests.support.memory_node import STAMP, MemoryNode
from tests.support.sockets import UnlimitedSocket


class MemorySocket(UnlimitedSocket):
    """An AMQP client's socket. It parses what the node writes, so every test checks that too."""

    def __init__(self, node, *, opened=True, frame_bytes=512, window=1000):
        self.handler = AmqpHandler(node.gateway, self, 10.0)
        self.is_closed, self.frames, self.headers = False, [], []
        self._reader = frames.Reader()
        if opened:
            self.handler.receive(frames.AMQP_HEADER)
            self.send(amqp.Open("client", max_frame_size=frame_bytes))
            self.send(begin(window))

    def send(self, body, payload=b"", channel=0):
        self.receive(frames.encode(body, channel, payload=payload))

    def receive(self, data):
        if not self.handler.is_over:
            self.handler.receive(data)

    def write(self, data):
        assert not self.is_closed
        if data in (frames.AMQP_HEADER, frames.SASL_HEADER):
            self.headers.append(data)
            return
        self._reader.feed(data)
        self.frames += iter(self._reader.take, None)

    def bodies(self, kind):
        return [each.body for each in self.frames if isinstance(each.body, kind)]

    def close(self):
        self.is_closed = True


def check_value(data):
    with contextlib.suppress(InvalidInput):
        value, end = values.decode(data)
        with refusing_nothing():
            assert isinstance(value, value_types.Described) or values.span(data, 0)[1] == end
            encoded = values.encode(value)
            assert values.encode(values.decode(encoded)[0]) == encoded


def check_message(data):
    """What is accepted passes the node's own check, and comes back with its bare message."""
    with contextlib.suppress(InvalidInput):
        packed, _ = message_mapping.to_envelope(data, "t" if len(data) % 2 else None, 100_000)
        with refusing_nothing():
            assert not envelope.faults([packed], 100_000)
            out = message_mapping.from_envelope(packed, STAMP, DeliveryHistory(), STAMP.time_ms)
            assert out[sections.split(out).bare_start :] == data[sections.split(data).bare_start :]


def check_envelope(data):
    """Whatever another protocol has stored, even forged source data, maps to a valid message."""
    forged = envelope.encode_header(envelope.Header(source_protocol="amqp", source_data=data))
    for header in (data, forged):
        if not envelope.faults([packed := envelope.pack(b"t", header, b"body")], 100):
            sections.split(
                message_mapping.from_envelope(packed, STAMP, DeliveryHistory(), STAMP.time_ms)
            )


def parts_of(frame):
    return frame.type, frame.channel, frame.body, frame.payload


def check_frames(data):
    """However the input is cut, the same frames come of it, and then the same refusal."""

    def read(step):
        reader, found = frames.Reader(), []
        try:
            for at in range(0, len(data), step):
                reader.feed(data[at : at + step])
                found += [repr(parts_of(each)) for each in iter(reader.take, None)]
        except InvalidInput as error:
            found.append(error.code)
        return found

    assert read(3) == read(len(data) + 1)


def check_websocket(data):
    def read(step):
        reader, pieces = websocket_frames.Reader(), []
        with contextlib.suppress(websocket_frames.Malformed):
            for at in range(0, len(data), step):
                for code, piece in reader.read(data[at : at + step]):
                    pieces += [(code, byte) for byte in piece]
        return pieces

    assert read(1) == read(len(data) + 1)


@contextlib.contextmanager
def refusing_nothing():
    try:
        yield
    except InvalidInput as error:
        raise AssertionError(error) from error


SOURCES = [
    None,
    *(amqp.Source(each) for each in ("a", "b", "b", "missing", "topic://t", "topic://#share/g/t")),
    amqp.Source("b", filter=selector("n < 128")),
    amqp.Source("b", distribution_mode="copy"),
    amqp.Source("topic://t", 2, "never"),
    amqp.Source(dynamic=True),
]
TARGETS = [
    *(amqp.Target(each) for each in (None, "a", "b", "b", "missing", "topic://t")),
    amqp.Target(dynamic=True),
]
COORDINATOR_SOURCES = [None, None, amqp.Source(outcomes=("amqp:accepted:list",))]
COORDINATOR = 4  # Its handle. The other links have those below.
STATES = [None, amqp.Accepted(), amqp.Rejected(), amqp.Released(), amqp.Modified(True)]


class RandomClient:
    """A client that turns three bytes into one action, which always follows the protocol."""

    def __init__(self, node):
        self.node, self.socket = node, MemorySocket(node, window=4)
        self.links, self.sent = {}, 0

    def move(self, kind, x, y):
        socket, handle = self.socket, x % 4
        if kind == 0 and handle not in self.links:
            self._attach(handle, x // 4, y)
        elif kind == 1 and self.links.pop(handle, None):
            socket.send(amqp.Detach(handle, bool(y % 2)))
        elif kind in (2, 3) and self.links.get(handle) == "sender":
            body = message(bytes(y * 4), properties={"n": y}, to="b", durable=bool(y % 2))
            first = amqp.Transfer(handle, self.sent, b"", 0, x > 200, x % 7 == 0)
            first.state = self._enlisted(y // 8, None)
            socket.send(first, body[: -1 if y == 7 else None])
            if x % 7 == 0:
                self._control(y, x) if y % 4 == 0 else None
                socket.send(amqp.Transfer(handle, aborted=y > 200))
            self.sent += 1
        elif kind in (4, 5) and self.links.get(handle) == "receiver":
            frames_seen = len(socket.bodies(amqp.Transfer))
            socket.send(flow(frames_seen, x // 32, handle, self._count(handle), y % 8, y > 160))
        elif kind == 6:
            state = self._enlisted(x // 16, STATES[y % 5])
            ids = [each.delivery_id for each in socket.bodies(amqp.Transfer)]
            first = ids[-1 - x % min(len(ids), 6)] if ids and y % 8 else x % 16
            socket.send(amqp.Disposition(True, first, first + y % 4, y < 160, state))
        elif kind == 7:
            self.node.step()
        elif kind == 8:
            self.node.settle()
            socket.handler.is_over or socket.handler.tick(is_reading=True)
        elif kind == 9 and x < 16:  # As when the node has lost its quorum for a while.
            self.node.core.consumers.rebind(everyone=True)
        elif kind == 9 and x > 240:
            socket.send(amqp.End())
            socket.send(begin(4))
            self.links.clear()
        elif kind == 9 and x < 24 and self.node.gateway.transactions.open_count:
            self.node.step(transaction_limits.OPEN_S_MAX)
        elif kind == 9:
            self._control(x, y)

    def _control(self, x, y):
        """Declare or discharge a transaction, or else attach or detach the coordinator's link."""
        socket = self.socket
        if COORDINATOR not in self.links:
            self.links[COORDINATOR], source = "coordinator", COORDINATOR_SOURCES[y % 3]
            socket.send(amqp.Attach("c", COORDINATOR, False, 2, 0, source, amqp.Coordinator()))
        elif y < 16:
            del self.links[COORDINATOR]
            socket.send(amqp.Detach(COORDINATOR, True))
            return
        bodies = [amqp.Declare(b"global" if y == 16 else None)]
        if ids := self._transaction_ids():
            bodies.insert(0, amqp.Discharge(ids[-1 if y % 8 else x % len(ids)], y % 3 == 0))
        for body in bodies[x % 4 == 0 :]:
            socket.send(amqp.Transfer(COORDINATOR, self.sent, b"", 0, y == 17), request(body))
            self.sent += 1

    def check_nothing_is_stranded(self):
        """Once its transactions have ended, a client can settle all that its consumers hold."""
        if self.links.pop(COORDINATOR, None):
            self.socket.send(amqp.Detach(COORDINATOR, True))
        self.node.settle()
        sent = len(self.socket.bodies(amqp.Transfer))
        self.socket.send(amqp.Disposition(True, 0, sent, True, amqp.Accepted()))
        kept = self.socket.handler._connection
        assert kept.blocked_bytes or not any(each.unsettled for each in kept.bindings)

    def _transaction_ids(self):
        states = (each.state for each in self.socket.bodies(amqp.Disposition))
        return [each.txn_id for each in states if isinstance(each, amqp.Declared)][-3:]

    def _enlisted(self, choice, outcome):
        """Return the outcome as it is, or in a transaction that is most often the latest."""
        if choice % 2 or not (ids := self._transaction_ids()):
            return outcome
        return amqp.TransactionalState(ids[-1 if choice % 8 else 0], outcome)

    def _attach(self, handle, choice, y):
        self.links[handle] = "sender" if y % 2 else "receiver"
        if y % 2:
            asked = amqp.Attach(f"{handle}", handle, False, target=TARGETS[choice % len(TARGETS)])
        else:
            made = [each.target for each in self.socket.bodies(amqp.Attach)]
            made = [each for each in made if isinstance(each, amqp.Target)]
            sources = SOURCES + [amqp.Source(each.address) for each in made if each.dynamic][-1:]
            asked = amqp.Attach(f"{handle}", handle, True, y % 3, 0, sources[choice % len(sources)])
        self.socket.send(asked)

    def _count(self, handle):
        count = 0
        for frame in self.socket.frames:
            if getattr(frame.body, "handle", None) == handle:
                if isinstance(frame.body, amqp.Transfer):
                    count += not frame.body.more
                else:
                    count = getattr(frame.body, "delivery_count", 0)
        return count


def busy_worker(random):
    """Return moves that keep to a sender and a receiver of one queue, so that transactions fill."""
    moves = [(0, 8, 1), (0, 9, 2), (9, 100, 99)]
    for _ in range(60):
        kind, x, y = random.randbytes(3)
        sending, credit = (2, x // 4 * 4, y), (4, 225, y)
        usual = [sending, credit, (6, x, y), (6, x, y), (8, 0, 0), (8, 0, 0), (9, x, y)]
        moves += random.sample([*usual, (kind, x, y)], 3)
    return b"".join(map(bytes, moves))


def check_connection(data):
    """However a client behaves and leaves, the node keeps nothing of it but its messages."""
    node = MemoryNode()
    moves, _, raw = data.partition(b"\xff\xff")
    clients = RandomClient(node), RandomClient(node)
    for at in range(0, len(moves) - 2, 3):
        clients[moves[at] // 200].move(moves[at] % 10, moves[at + 1], moves[at + 2])
    clients[len(moves) % 2].check_nothing_is_stranded()
    unopened = MemorySocket(node, opened=False)
    for socket in (clients[0].socket, unopened):
        socket.receive(raw)
    node.settle()
    for binding in node.core.consumers.bindings.values():
        waiting = sum(len(each.positions) for each in binding.unsent) - binding.offset
        assert waiting <= binding.link_credit.allowance, "a link holds more than it has credit for"
        assert waiting or binding.link_credit.drained is None, "a drain has no answer"
    for socket in (*(each.socket for each in clients), unopened):
        socket.handler.disconnected()
    node.settle()
    assert not node.core.consumers.bindings and not node.core.subscribers.count
    for queue in node.core.state.tenants["default"].queues.values():
        assert queue.lease is None and not queue.consumers and not queue.in_flight.count
    for socket in (each.socket for each in clients):
        kept = socket.handler._connection
        counts = kept.links, kept.consumers, kept.partial_bytes, kept.blocked_bytes
        assert (*counts, kept.direct_bytes, socket.held_bytes) == (0, 0, 0, 0, 0, 0)
        assert not kept.pending_answers and not socket.handler._publisher.transactions
    assert not node.gateway.transactions.open_count
    assert not any(pool.used for pool in node.core.memory.pools.values())


CODEC_CHECKS = check_value, check_message, check_envelope, check_websocket, check_frames
