"""Publishers, consumers and subscribers. They speak the native protocol to the real gateway."""

from functools import partial
from itertools import count

from meshmq import envelope, wire
from meshmq.client.producer import Producer
from meshmq.errors import OutcomeUnknown
from meshmq_node.protocols.native.handler import NativeHandler
from tests.simulator.checks import body_of, name_in
from tests.simulator.events import Violation
from tests.support.sockets import UnlimitedSocket

LATENCY_S = 0.0005


class Socket(UnlimitedSocket):
    """One connection, which lasts until either end closes it or the node's process stops."""

    def __init__(self, client, host):
        self.host = host
        self.life = host.life
        self.is_welcomed = False
        self._client = client
        self._reader = wire.reader(2**26)
        self._handler = NativeHandler(host.gateway, self, 10.0, None)
        self._send_bytes(self._reader.preamble)

    def send(self, *frames):
        if frames:
            self._send_bytes(b"".join(map(wire.encode, frames)))

    def hang_up(self):
        self._to_node(self._handler.disconnected)

    def write(self, data):
        self.host.events.after(LATENCY_S, self._arrive, data)

    def close(self):
        self.host.events.after(LATENCY_S, self._client.leave, self)

    def _send_bytes(self, data):
        self._to_node(self._handler.receive, data)

    def _to_node(self, *call):
        self.host.events.after(LATENCY_S, self.host.now, self.life, self.host.feed, *call)

    def _arrive(self, data):
        self._reader.feed(data)
        while self._client.socket is self and (payload := self._reader.take()) is not None:
            frame = wire.decode(wire.node_frames, payload)
            if isinstance(frame, wire.Welcome):
                self.is_welcomed = True
                self._client.welcomed()
            else:
                self._client.receive(frame)


class Client:
    tenant = ""

    def __init__(self, world, site, name):
        self.name = name
        self.socket = None
        self.is_stalled = False
        self._site = site
        self._events = world.events
        self._random = world.events.random
        self._checks = world.checks
        self._producer_id = self._random.randbytes(16)
        self._patience = 0
        self._events.after(0, self._watch)

    def leave(self, socket=None):
        if self.socket is not None and socket in (None, self.socket):
            self.socket.hang_up()
            self.socket = None
            self.left()

    def _watch(self):
        """Drop a dead connection and reconnect. Real heartbeats would be most of a run's work."""
        self._events.after(0.2, self._watch)
        if self.socket is not None:
            host = self.socket.host
            is_well = host.is_up and host.life == self.socket.life and host.core.status.has_quorum
            self._patience = self._random.randint(1, 20) if is_well else self._patience - 1
            if (self._patience <= 0 and not self.is_stalled) or host.life != self.socket.life:
                self.leave()
        if self.socket is None and (hosts := [host for host in self._site.hosts if host.is_up]):
            self.connect(self._random.choice(hosts))
            self._patience = 5

    def connect(self, host):
        self.socket = Socket(self, host)
        self.socket.send(wire.Hello(self.name, self._producer_id, self.tenant))


class Outcome:
    """Takes the place of the future that a real client returns."""

    def __init__(self, checks, name, on_answer=lambda name, fate, detail: None):
        self._checks = checks
        self._name = name
        self._on_answer = on_answer

    def done(self):
        return False

    def set_result(self, receipt):
        self._answer("accepted" if receipt.id else "direct", receipt.id)

    def set_exception(self, error):
        if isinstance(error, OutcomeUnknown):
            self._answer("unknown", str(error))
        else:
            self._answer("refused", error.code)

    def _answer(self, fate, detail):
        self._on_answer(self._name, fate, detail)
        self._checks.answered(self._name, fate, detail)


class Publisher(Client):
    def __init__(self, world, site, name, timeout):
        super().__init__(world, site, name)
        self.producer = Producer(10_000, 2**30)
        self.is_publishing = True
        self._timeout = timeout
        self._may_not_know = world.checks.may_not_know
        self._numbers = count()
        self._events.after(0, self._burst)

    def publish(self, topic, size, *, persistent=True):
        name = self.name, next(self._numbers)
        self._checks.published(name, topic, self._site)
        packed = envelope.pack(topic.encode(), b"", body_of(name, size))
        self._add(name, packed, persistent=persistent)
        return name

    def probe(self):
        """Publish messages that no queue can refuse, of both kinds. Returns their names."""
        kinds = ("orders/usual", False), ("orders/usual", True), ("orders/rare", False)
        names = [self.publish(topic, 9, persistent=persistent) for topic, persistent in kinds]
        self._send()
        return names

    def _add(self, name, packed, *, persistent=True):
        outcome = Outcome(self._checks, name, partial(self._answered, self._events.now))
        self.producer.add(packed, (persistent, False), outcome, self._events.now)

    def _answered(self, since, name, fate, detail):
        self._checks.connections[name] = self.socket
        # The site remembers a client for longer than any run, so it can always answer a resend.
        is_unknown = fate == "unknown" and not self._may_not_know(self._site, name, detail)
        is_given_up = is_unknown or detail == "not-sent"
        if is_given_up and self._events.now - since < self._timeout:
            raise Violation(f"{name} was answered {detail} before its time-out")

    def burst(self):
        random = self._random
        for _ in range(random.randint(3, 16)):
            topic = "orders/rare" if random.random() < 0.1 else "orders/usual"
            size = 600_000 if random.random() < 0.0005 else random.randint(0, 150)
            self.publish(topic, size, persistent=random.random() < 0.97)
        self._send()

    def _burst(self):
        self._events.after(self._random.uniform(0.05, 0.8), self._burst)
        self.producer.expire(self._events.now, self._timeout)
        if self.is_publishing and len(self.producer) < 40:
            self.burst()

    def _send(self):
        if self.socket is not None and self.socket.is_welcomed:
            self.socket.send(*self.producer.take_frames(10_000_000, self._events.now))

    def welcomed(self):
        self._send()

    def left(self):
        if self.producer.awaits_receipts:
            self._events.counts["resends through a new connection"] += 1
        self.producer.rewind()

    def receive(self, frame):
        if isinstance(frame, wire.Receipts):
            for outcome in frame.outcomes:
                self.producer.answer(outcome, self._events.now)


class Consumer(Client):
    """A consumer that settles some time after a delivery, even if it was replaced meanwhile."""

    def __init__(self, world, site, name, queue):
        super().__init__(world, site, name)
        self.queue = queue
        self._requests = count(2)
        self._asked = {}
        self._epoch = 0

    def welcomed(self):
        self.socket.send(wire.Consume(1, self.queue.name, self._random.choice([8, 40, 1000])))

    def left(self):
        self._asked.clear()
        self._epoch = 0

    def receive(self, frame):
        if isinstance(frame, wire.Activity):
            self._epoch = frame.epoch
            self._checks.activated(self.queue, frame.epoch)
        elif isinstance(frame, wire.Deliver):
            self._checks.delivered(self.queue, frame)
            self._events.after(self._random.uniform(0, 0.05), self._settle, self.socket, frame)
        elif isinstance(frame, wire.Done) and frame.request in self._asked:
            self._settled(*self._asked.pop(frame.request), frame.problem)
        elif isinstance(frame, wire.Done) and frame.problem is not None:
            raise Violation(f"{self.name} was turned away: {frame.problem}")

    def _settled(self, epoch, newest_epoch, had_ended, names, problem):
        if problem is None and had_ended:
            raise Violation(f"ownership: {self.queue} took epoch {epoch} after it ended")
        if problem is not None and problem.code == "stale-consumer-epoch" and epoch == self._epoch:
            raise Violation(f"ownership: {self.queue} refused epoch {epoch}, which has not ended")
        self._checks.settled(self.queue, epoch, newest_epoch, problem, names)

    def _settle(self, socket, frame):
        if socket is not self.socket:
            return
        if self.is_stalled:
            self._events.after(0.3, self._settle, socket, frame)
            return
        start, end = frame.sequence, frame.sequence + len(frame.envelopes)
        if self._random.random() < 0.05:
            socket.send(
                wire.Settle(0, 1, frame.epoch, wire.MessageDisposition.NACK, [(start, start + 1)])
            )
            start += 1
        request = next(self._requests)
        names = [name_in(packed) for packed in frame.envelopes[start - frame.sequence :]]
        newest_epoch = self._checks.acknowledging(self.queue, names)
        self._asked[request] = frame.epoch, newest_epoch, frame.epoch != self._epoch, names
        socket.send(
            wire.Settle(request, 1, frame.epoch, wire.MessageDisposition.ACK, [(start, end)])
        )


class Subscriber(Client):
    """A direct subscriber, whose name is its subscription."""

    is_subscribed = False

    @property
    def listener(self):
        """All the members of a shared subscription count as one.

        Any other subscription ends with its connection, so the next may be sent the same message.
        """
        return self.name if self.name[0] == "#" else self.socket

    def takes(self, topic, origin):
        if topic == "orders/rare" and origin.keeps_rare_from is self._site:
            return False
        return self.name == "orders/>" or self.name.endswith(topic)

    def welcomed(self):
        self.socket.send(wire.Subscribe(1, [self.name]))

    def left(self):
        self.is_subscribed = False

    def receive(self, frame):
        if isinstance(frame, wire.Deliver):
            for name in map(name_in, frame.envelopes):
                if not self.takes(*self._checks.topics[name]):
                    raise Violation(f"invention: {self.name} at {self._site.name} was sent {name}")
            self._checks.heard(self.listener, frame)
        elif isinstance(frame, wire.Done):
            if frame.problem is not None:
                raise Violation(f"{self.name} was turned away: {frame.problem}")
            self.is_subscribed = True
