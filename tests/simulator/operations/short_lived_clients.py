"""Clients that connect to a node for one action each, whether or not that node is cut off."""

from functools import partial

from meshmq import envelope
from meshmq.errors import Problem
from meshmq.topics import ENDPOINT_PREFIX, TEMPORARY_PREFIX
from meshmq.wire import QueueDeclaration
from meshmq_node.gateway.security.login import Credentials
from meshmq_node.protocols.mqtt.handler import MqttHandler
from meshmq_node.statemachine.access.users import ANONYMOUS
from meshmq_node.statemachine.commands import ProducerSequence
from meshmq_node.statemachine.mqtt.commands import Sender
from tests.simulator.checks import body_of
from tests.simulator.events import Violation
from tests.simulator.operations.checks import WORK_QUEUES
from tests.simulator.operations.consumers import Connection, log_in
from tests.simulator.operations.random_commands import TENANTS
from tests.simulator.operations.requests import is_overdue
from tests.simulator.operations.view import SEEN
from tests.support import mqtt_packets as packets
from tests.support.sockets import UnlimitedSocket

_ENDPOINT = ENDPOINT_PREFIX + "quiet"
_LARGE_BYTES = 270_000


class ShortLivedClients:
    def __init__(self, world):
        self.is_publishing = False
        self.actions = {
            self.publish: 12,
            self.set_value: 3,
            self.publish_direct: 1,
            self.use_mqtt: 1.5,
            self.use_endpoint: 1,
            self.use_temporary_queue: 0.5,
            self.retire_endpoint: 1,
            self.fail_to_log_in: 0.5,
        }
        self._world = world
        self._events = world.events
        self._random = world.events.random
        self._checks = world.checks
        self._events.after(0, self._connect_next)

    def log_in_and_run(self, host, tenant, action):
        log_in(self._world, host, tenant, partial(action, host))

    def burst(self, action=None):
        if self.is_publishing and (hosts := [host for host in self._world.hosts if host.is_up]):
            tenant = self._random.choice(TENANTS)
            self.log_in_and_run(self._random.choice(hosts), tenant, action or self.publish)

    def _connect_next(self):
        self._events.after(self._random.uniform(0.05, 0.4), self._connect_next)
        self.burst(*self._random.choices(list(self.actions), list(self.actions.values())))

    def publish(self, host, login):
        random, queue = self._random, self._random.choice(WORK_QUEUES)
        count, size = (1, _LARGE_BYTES) if random.random() < 0.005 else (random.randint(3, 10), 5)
        names = [(login.client_id, number) for number in range(count)]
        self._checks.data.update(names)
        run = [_pack(f"data/{queue}", name, size) for name in names]
        sequence = ProducerSequence(random.randbytes(16), 0, 0, self._checks.log_ms(host.site))
        unanswered = iter(names)

        def answer(outcomes):
            for outcome in () if isinstance(outcomes, Problem) else outcomes:
                for name in [next(unanswered) for _ in range(outcome.count)]:
                    if outcome.problem is None:
                        facts = name, login.tenant, queue, outcome
                        self._events.after(0, self._checks.message_accepted, *facts)

        sequence = random.choice([sequence, None])
        host.gateway.publishers.publish(login, run, answer, producer_sequence=sequence)

    def set_value(self, host, login):
        """Publish to the queue that keeps a last value, sometimes as a retained message."""
        run = [_pack(f"value/{host.site.name}", (login.client_id, 0))]
        publishers, retain = host.gateway.publishers, self._random.random() < 0.6
        if self._random.random() < 0.5:
            publishers.publish_direct(login, run, retain=retain)
        else:
            sender = Sender(retain=True) if retain else None
            publishers.publish(login, run, lambda outcomes: None, sender=sender)

    def publish_direct(self, host, login):
        run = [_pack(SEEN + login.client_id, (login.client_id, 0))]
        host.gateway.publishers.publish_direct(login, run)

    def use_endpoint(self, host, login):
        self._stay(
            host, login, _ENDPOINT, QueueDeclaration((f"quiet/{self._random.randrange(2)}",))
        )

    def use_temporary_queue(self, host, login):
        self._stay(
            host, login, TEMPORARY_PREFIX + login.client_id, QueueDeclaration(("quiet/0",), 200)
        )

    def _stay(self, host, login, queue, declaration):
        connection = Connection(host, login, queue, owner=bytes(16), create=declaration)
        self._events.after(self._random.choice([0.1, 1]), connection.close)

    def retire_endpoint(self, host, login):
        core, asked = host.core, self._checks.logins[login.client_id]

        def done(problem):
            is_late = is_overdue(core.state.now_ms - asked.log_ms, self._events.now - asked.at)
            if problem is None and is_late:
                raise Violation(f"deadline: {login.client_id} retired an endpoint too late")

        host.gateway.queues.delete_endpoint(login, _ENDPOINT, done)

    def fail_to_log_in(self, host, login):
        given = Credentials(ANONYMOUS, "", login.tenant, login.client_id, login.client_id)
        host.gateway.log_in(given, lambda result: None)

    def use_mqtt(self, host, login):
        """Receive retained messages, publish at QoS 2, and leave without a DISCONNECT."""
        client, handler = login.client_id, MqttHandler(host.gateway, _DiscardingSocket())
        self._checks.data.update([(client, 0), (client, 1)])
        self._checks.wills.add((client, 0))
        will = packets.will(5, "data/a", body_of((client, 0), 5))
        user = [f"@{login.tenant}"]
        handler.receive(packets.connect(5, client, False, 0, will, user, session_expiry=1))
        script = [
            packets.subscribe(5, 1, [("value/+", 1)]),
            packets.publish(5, "data/a", body_of((client, 1), 5), 2, 2),
            packets.ack(packets.PUBREL, 2),
            packets.unsubscribe(5, 3, ["value/+"]),
        ]

        def act(action, *arguments):
            if not handler.is_over:
                host.feed(action, *arguments)

        for step, packet in enumerate(script, 1):
            host.later(0.15 * step, act, handler.receive, packet)
        host.later(self._random.choice([0.8, 2.5]), act, handler.disconnected)


def _pack(topic, name, size=5):
    return envelope.pack(topic.encode(), b"", body_of(name, size))


class _DiscardingSocket(UnlimitedSocket):
    """The socket of a client that reads nothing."""

    def write(self, data):
        pass

    def close(self):
        pass
