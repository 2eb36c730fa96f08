"""A client that declares and consumes queues through the gateway of a node in memory."""

from itertools import count

from meshmq import envelope
from meshmq.envelope import Header, body_start
from meshmq.errors import Problem
from meshmq.topics import QUEUE_PREFIX
from meshmq.wire import MessageDisposition
from meshmq_node.gateway.declarations import QueueRequest
from meshmq_node.statemachine.commands import Publish
from tests.support.memory_node import MemoryNode
from tests.support.state_machine import TENANT

_serials = count(1)


class Node(MemoryNode):
    @property
    def queues(self):
        return self.core.status.state.tenants[TENANT].queues

    def run(self, *commands):
        for command in commands:
            self.core.batcher.submit(command)
        self.settle()

    def wait(self, ms):
        self.clock.wall_ms += ms
        self.step(ms / 1000)
        self.settle()


class Sink:
    """A consumer. `held` has the epoch and sequence of each body that it has not settled."""

    def __init__(self, client):
        self.client, self.binding = client, None
        self.has_room, self.problem = True, None
        self.bodies, self.histories, self.held = [], [], {}

    def started(self):
        pass

    def epoch_changed(self, epoch):
        pass

    def deliver(self, runs, epoch, sequence, history):
        for at, each in enumerate((each for _, envelopes in runs for each in envelopes), sequence):
            self.bodies.append(body := each[body_start(each) :].decode())
            self.histories.append(history)
            self.held[body] = epoch, at

    def ended(self, problem):
        self.problem = problem.code

    def settle(self, body, disposition=MessageDisposition.ACK):
        epoch, at = self.held.pop(body)
        self.client.queues.settle(self.binding, epoch, disposition, [(at, at + 1)])
        self.client.node.settle()

    def cancel(self):
        assert self.client.call(self.client.queues.cancel, self.binding) is None

    def unbind(self):
        assert self.client.call(self.client.queues.unbind, self.binding) is None

    def get(self, no_ack=False):
        """Return the body and how many are left, or None, or the code of the problem."""
        left = self.client.call(self.client.queues.get, self.binding, no_ack)
        return (self.bodies[-1], left) if isinstance(left, int) else left


class Client:
    def __init__(self, node, user=""):
        self.node, self.connection = node, next(_serials).to_bytes(16)
        self.login = node.gateway.access.login_as(TENANT, user, self.connection.hex())
        self.queues, self.declarations = node.gateway.queues, node.gateway.declarations

    def answer(self, function, *arguments):
        answers = []
        function(*arguments, answers.append)
        self.node.settle()
        (answer,) = answers
        return answer

    def call(self, function, *arguments):
        """Return the answer, or the code of the problem."""
        answer = self.answer(function, *arguments)
        return answer.code if isinstance(answer, Problem) else answer

    def declare(self, name="q", arguments=None, durable=True, **flags):
        request = QueueRequest(name, durable=durable, arguments=arguments or {}, **flags)
        return self.call(self.declarations.declare, self.login, request, self.connection)

    def counts(self, name="q"):
        answer = self.declare(name, is_passive=True)
        return answer if isinstance(answer, str) else answer[1:]

    def purge(self, name="q"):
        return self.call(self.declarations.purge, self.login, name, self.connection)

    def delete(self, name="q", if_unused=False, if_empty=False):
        arguments = self.login, name, if_unused, if_empty, self.connection
        return self.call(self.declarations.delete, *arguments)

    def close(self):
        assert self.call(self.declarations.release, self.login, self.connection) is None

    def send(self, bodies, name="q", done=None, **header):
        """Submit one message for each body, and do not step the node."""
        head = (QUEUE_PREFIX + name).encode(), envelope.encode_header(Header(**header))
        envelopes = [envelope.pack(*head, each.encode()) for each in bodies]
        command = Publish(TENANT, "", self.login.client_id, envelopes)
        self.node.core.batcher.submit(command, done, source=self.login.client)

    def publish(self, bodies, name="q", **header):
        """Return each message's problem, or None."""
        result = self.answer(lambda done: self.send(bodies, name, done, **header))
        return [each.problem for each in result.outcomes for _ in range(each.count)]

    def consume(self, name="q", credit=100, has_room=True, **options):
        sink = Sink(self)
        sink.has_room = has_room
        sink.binding = self.queues.bind(
            self.login, name, credit, sink, owner=self.connection, **options
        )
        self.node.settle()
        return sink

    def getter(self, name="q"):
        sink = Sink(self)
        sink.binding = self.queues.getter(self.login, name, sink, owner=self.connection)
        return sink

    def drain(self, name="q"):
        sink = self.getter(name)
        while sink.get(no_ack=True) is not None:
            pass
        return sink.bodies
