"""Clients that ask of the gateway what the handler of AMQP 0-9-1 does."""

from functools import partial
from itertools import count

from meshmq.envelope import header_of
from meshmq.errors import Problem
from meshmq.wire import MessageDisposition
from meshmq_node.gateway.queue_arguments import QueueRequest
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from tests.simulator.clients import LATENCY_S, Client
from tests.simulator.events import Violation
from tests.simulator.exchanges import choices
from tests.simulator.exchanges.letters import TENANT, Letter

_DEATHS_MAX = 2  # A rejection can multiply a message, so it is not repeated for ever.
_ACTIONS = {
    "publish": 40,
    "bind": 16,
    "unbind": 8,
    "declare_exchange": 5,
    "delete_exchange": 1,
    "share_exchange": 2,
    "declare_queue": 10,
    "inspect_queue": 1,
    "purge_queue": 1,
    "delete_queue": 1.5,
    "consume": 8,
    "get": 4,
    "change_consumer": 5,
    "leave": 1.5,
}


class Connection:
    """It lasts until the client hangs up or the node's process stops."""

    def __init__(self, host, name, secret):
        self.host, self.life, self.id = host, host.life, secret
        self.gateway = host.gateway
        self.login = host.gateway.access.login_as(TENANT, "", name)
        self.consumers = []
        self.unanswered = 0
        self.last_position = 0  # Of its accepted messages.

    def send(self, action, *arguments):
        host = self.host
        host.events.after(LATENCY_S, host.now, self.life, host.feed, action, *arguments)

    def ask(self, method, *arguments, then=lambda result: None):
        def answered(result):
            self.unanswered -= 1
            self.host.events.after(LATENCY_S, then, result)

        self.unanswered += 1
        self.send(method, self.login, *arguments, answered)

    def hang_up(self):
        for consumer in self.consumers[:]:
            consumer.close()
        self.send(self.gateway.declarations.release, self.login, self.id)


class Consumer:
    """A ConsumerSink, which settles some time after a delivery."""

    has_room = True

    def __init__(self, client, queue, *, is_getter=False):
        self.queue, self.is_getter = queue, is_getter
        self._client, self._connection = client, client.socket
        self._queues = client.socket.gateway.queues
        self._binding = None
        self._last = -1  # The sequence of its latest first delivery.
        self._connection.consumers.append(self)
        self._connection.send(self._open, client.random.choice([2, 10, 100]))

    def _open(self, credit):
        login, owner = self._connection.login, self._connection.id
        if self.is_getter:
            self._binding = self._queues.getter(login, self.queue, self, owner=owner)
        else:
            self._binding = self._queues.bind(login, self.queue, credit, self, owner=owner)

    def _tell(self, method, *arguments):
        self._connection.send(lambda: self._binding.is_closed or method(self._binding, *arguments))

    def get(self):
        self._tell(lambda binding: binding.got or self._queues.get(binding, False, lambda _: None))

    def set_credit(self, credit):
        self._tell(self._queues.set_credit, credit)

    def cancel(self):
        """What it has been sent is settled after the cancellation."""
        self._tell(self._queues.cancel, lambda _: self._client.events.after(0.1, self.close))

    def close(self):
        if self in self._connection.consumers:
            self._connection.consumers.remove(self)
            self._tell(self._queues.unbind)

    def started(self):
        pass

    def epoch_changed(self, epoch):
        pass

    def ended(self, problem):
        if self in self._connection.consumers:
            self._connection.consumers.remove(self)

    def deliver(self, runs, epoch, sequence, history):
        envelopes = [packed for _, some in runs for packed in some]
        self._client.events.after(LATENCY_S, self._receive, envelopes, epoch, sequence, history)

    def _receive(self, envelopes, epoch, first, history):
        client = self._client
        for sequence, packed in enumerate(envelopes, first):
            copy = client.model.copy_of(self.queue, sequence, packed)
            if not history.redelivered:
                if copy.is_delivered_unmarked:
                    raise Violation(f"duplicate: {self.queue} sent {copy.letter} again, unmarked")
                # What a cancelled consumer was never sent goes back to its place, unmarked.
                if sequence < self._last and not copy.queue.has_had_cancel:
                    raise Violation(f"order: {self.queue} delivered {copy.letter} late")
                copy.is_delivered_unmarked, self._last = True, sequence
            copy.is_delivered = True
        verdicts = [client.verdict_on(self.queue, each) for each in envelopes]
        client.events.after(client.random.uniform(0, 0.05), self._settle, epoch, first, verdicts)

    def _settle(self, epoch, first, verdicts):
        if self._client.is_stalled:
            self._client.events.after(0.3, self._settle, epoch, first, verdicts)
            return
        for verdict in dict.fromkeys(verdicts):
            ranges = [(at, at + 1) for at, each in enumerate(verdicts, first) if each is verdict]
            self._tell(self._queues.settle, epoch, verdict, ranges)


class Application(Client):
    """Does anything at any time. Like a client of AMQP 0-9-1, it never resends a message."""

    producer = ()  # The world waits until a publisher's is empty.

    def __init__(self, workload, site, name):
        super().__init__(workload, site, name)
        self.model, self.events, self.random = workload.models[site], self._events, self._random
        self.is_publishing = True
        self._numbers = count()
        self._own = [f"own-{name}-{number}" for number in range(2)]
        self._requests = {}  # Of its exclusive queues, by name.
        self._events.after(0, self._act)

    def connect(self, host):
        if host.gateway.site_version < 2:
            return  # The node has yet to catch up, and the handler would turn the client away.
        self.socket = Connection(host, self.name, self._random.randbytes(16))
        if self.is_publishing:
            if not self._requests:
                self._set_up()
            self.declare_queue(self._own[0])

    def left(self):
        pass

    def _set_up(self):
        for name in choices.EXCHANGES:
            self.declare_exchange(name)
        for name in choices.LASTING_QUEUES:
            self.declare_queue(name)
        for _ in range(12):
            self.bind()

    def _act(self):
        if self.is_publishing:
            self._events.after(self._random.uniform(0.01, 0.25), self._act)
            (action,) = self._random.choices(list(_ACTIONS), list(_ACTIONS.values()))
            if self.socket is not None and self.socket.unanswered < 40:
                getattr(self, action)()

    def burst(self):
        if self.socket is not None and self.is_publishing:
            self.publish()

    def _any_queue(self):
        """Mostly one that exists, and sometimes another connection's."""
        names = [name for name in self.model.queues.by_name if name[0] not in "#p"]
        return self._random.choice([*names, "auto-0"])

    def publish(self):
        connection, queues = self.socket, [self._any_queue()]
        envelopes = [
            choices.any_message(self._random, f"{self.name}-{next(self._numbers)}", queues)
            for _ in range(self._random.randint(1, 5))
        ]
        names = iter([Letter.published_as(each).name for each in envelopes])
        publish = partial(
            connection.gateway.publishers.publish, mandatory=self._random.random() < 0.2
        )

        def answer(outcomes):
            if not isinstance(outcomes, Problem):
                self._events.after(LATENCY_S, self._confirmed, connection, names, outcomes)

        connection.send(publish, connection.login, envelopes, answer)

    def _confirmed(self, connection, names, outcomes):
        for outcome in outcomes:
            for offset in range(outcome.count):
                name, position = next(names), None
                if outcome.problem is None:
                    position = (outcome.index << ORDINAL_BITS) + outcome.ordinal + offset
                    if position <= connection.last_position:
                        raise Violation(f"order: {name} was accepted before an earlier message")
                    connection.last_position = position
                    self._events.counts["messages accepted by exchanges"] += 1
                if self.model.accepted.get(name) != position:
                    raise Violation(f"loss: {name} was answered {outcome}, but the log differs")

    def declare_exchange(self, name=None):
        self.socket.ask(
            self.socket.gateway.exchanges.declare, *choices.any_exchange(self._random, name)
        )

    def delete_exchange(self):
        name, if_unused = choices.any_exchange(self._random)[0], self._random.random() < 0.4
        self.socket.ask(self.socket.gateway.exchanges.delete, name, if_unused)

    def share_exchange(self):
        command, gateway = (
            choices.any_sharing(self._random, self.model.routing.exchanges),
            self.socket.gateway,
        )
        self.socket.send(lambda: gateway.change_request().commit(command, lambda _: None))

    def bind(self, queue=None):
        queues = [queue] if queue else [*choices.LASTING_QUEUES, self._any_queue()]
        binding = choices.any_binding(self._random, queues)
        self.socket.ask(self.socket.gateway.exchanges.bind, binding, self.socket.id)

    def unbind(self):
        known = [*self.model.routing.bindings.values(), choices.any_binding(self._random, ["work"])]
        self.socket.ask(
            self.socket.gateway.exchanges.unbind, self._random.choice(known), self.socket.id
        )

    def declare_queue(self, name=None):
        random = self._random
        name = name or random.choice(
            [*choices.LASTING_QUEUES, *self._own * 2, *["auto-0", "auto-1"] * 2]
        )
        request = choices.any_queue(random, name)
        if name in self._own:  # Only the same declaration takes it over from a lost connection.
            request = self._requests.setdefault(name, request)
        self.socket.ask(self.socket.gateway.declarations.declare, request, self.socket.id)
        if name not in choices.LASTING_QUEUES:
            self.bind(name)
            self.consume(name)

    def inspect_queue(self):
        request = QueueRequest(self._any_queue(), is_passive=True)
        self.socket.ask(self.socket.gateway.declarations.declare, request, self.socket.id)

    def purge_queue(self):
        self.socket.ask(self.socket.gateway.declarations.purge, self._any_queue(), self.socket.id)

    def delete_queue(self):
        if (name := self._any_queue()) != "native":
            conditions = self._random.random() < 0.4, False
            self.socket.ask(
                self.socket.gateway.declarations.delete, name, *conditions, self.socket.id
            )

    def consume(self, name=None):
        if (name := name or self._any_queue()) != "retry":  # Its messages are left to expire.
            Consumer(self, name)

    def get(self):
        getters = [each for each in self.socket.consumers if each.is_getter]
        if not getters or self._random.random() < 0.3:
            getters = [Consumer(self, self._any_queue(), is_getter=True)]
        self._random.choice(getters).get()

    def change_consumer(self):
        if consumers := [each for each in self.socket.consumers if not each.is_getter]:
            each = self._random.choice(consumers)
            self._random.choice(
                [each.cancel, each.cancel, each.close, partial(each.set_credit, 5)]
            )()

    def verdict_on(self, queue, packed):
        deaths = sum(each.count for each in header_of(packed).deaths)
        if not self.is_publishing or deaths >= _DEATHS_MAX:
            return MessageDisposition.ACK
        verdicts = MessageDisposition.ACK, MessageDisposition.REJECT, MessageDisposition.NACK
        return self._random.choices(verdicts, [6, 3, 6 if queue == "quorum" else 1])[0]

    def sweep(self):
        """Consume every queue that has messages."""
        if self.socket is not None:
            consumed = [each.queue for each in self.socket.consumers]
            for name, queue in self.model.queues.by_name.items():
                if queue.held and name not in consumed:
                    Consumer(self, name)
