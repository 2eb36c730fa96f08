"""Consumers of every kind, which call a node's gateway directly, as a protocol handler does."""

from meshmq.errors import Problem, Refused
from meshmq.wire import MessageDisposition
from meshmq_node.gateway.security.login import Credentials
from meshmq_node.statemachine.commands import Redeem
from tests.simulator.checks import name_in
from tests.simulator.operations.checks import WORK_QUEUES


def log_in(world, host, tenant, then):
    """Call `then` with a new client's login, if the node knows the tenant."""

    def checked(login):
        if not isinstance(login, Problem):
            then(login)

    def arrive(given):
        world.checks.login_arrived(given.client_id, host, tenant)
        host.gateway.log_in(given, checked)

    if host.is_up and tenant in host.core.state.tenants:
        client = f"client{len(world.checks.logins)}"
        world.checks.log_in(client, host, tenant)
        given = Credentials(tenant=tenant, client_id=client)
        host.now(host.life, host.feed, arrive, given)


class Connection:
    """One consumer at one node. This base class ignores what it is sent."""

    has_room = True

    def __init__(self, host, login, queue, **options):
        self.host, self.life, self.login = host, host.life, login
        self.is_open = True
        self._gateway, self._binding = host.gateway, None
        if self._gateway.access.enter(self, login, self.ended) is not None:
            self.is_open = False
            return
        try:
            self._binding = self._gateway.queues.bind(login, queue, 50, self, **options)
        except Refused as error:
            self.ended(error.problem)

    def close(self):
        self.host.now(self.life, self.host.feed, self.ended, None)

    def started(self):
        pass

    def epoch_changed(self, epoch):
        pass

    def deliver(self, runs, epoch, sequence, history):
        pass

    def ended(self, problem):
        if self.is_open:
            self.is_open = False
            self._gateway.access.leave(self)
            if self._binding is not None:
                self._gateway.queues.unbind(self._binding)


class QueueConsumer:
    """Keeps one queue consumed, through one connection after another."""

    def __init__(self, world, site, tenant, queue):
        self.site, self.tenant, self.queue = site, tenant, queue
        self.socket = None
        self.is_stalled = False
        self._world = world
        self._leave_at = 0
        world.events.after(0, self._watch)

    def leave(self):
        if self.socket is not None:
            self.socket.close()
            self.socket = None

    def _watch(self):
        events, socket = self._world.events, self.socket
        events.after(0.5, self._watch)
        if socket is not None:
            is_well = socket.is_open and socket.host.life == socket.life
            is_idle = self._world.is_closing and not self._has_work(socket.host)
            if is_well and (is_idle or self.is_stalled or events.now < self._leave_at):
                return
            self.leave()
        hosts = [host for host in self.site.hosts if host.is_up and self._has_work(host)]
        if hosts:
            host = events.random.choice(hosts)
            log_in(self._world, host, self.tenant, lambda login: self._connect(host, login))

    def _has_work(self, host):
        queue = host.core and host.core.state.find_queue(self.tenant, self.queue)
        return bool(queue and queue.backlog.count)

    def _connect(self, host, login):
        events = self._world.events
        pull = {"ticket": events.random.randbytes(8)}
        options = events.random.choice([{}, {}, {"is_metered": True}, {"selector": "1 = 1"}, pull])
        self._leave_at = events.now + (1 if options is pull else events.random.uniform(2, 9))
        self.socket = _ConsumerConnection(self._world, self, host, login, options)


class _ConsumerConnection(Connection):
    def __init__(self, world, consumer, host, login, options):
        self._world, self._consumer, self._options = world, consumer, options
        super().__init__(host, login, consumer.queue, **options)

    def started(self):
        if "is_metered" in self._options:
            self._gateway.queues.allow(self._binding, 50, None)

    def deliver(self, runs, epoch, sequence, history):
        delay = self._world.events.random.choice([0.01, 0.01, 0.4])
        names = [name_in(each) for _, envelopes in runs for each in envelopes]
        self.host.later(delay, self._settle, epoch, sequence, names)

    def _settle(self, epoch, start, names):
        consumer, random = self._consumer, self._world.events.random
        if not self.is_open:
            return
        if consumer.is_stalled:
            self.host.later(0.5, self._settle, epoch, start, names)
            return
        is_rejected = consumer.queue in WORK_QUEUES and random.random() < 0.05
        disposition = MessageDisposition.REJECT if is_rejected else MessageDisposition.ACK
        for place in () if is_rejected else enumerate(names, start):
            self._world.checks.acknowledged.add(
                (consumer.site, consumer.tenant, consumer.queue, *place)
            )
        if "ticket" not in self._options:
            spans = [(start, start + len(names))]
            self.host.feed(self._gateway.queues.settle, self._binding, epoch, disposition, spans)
            self.started()
            return
        host = random.choice([each for each in consumer.site.hosts if each.is_up])
        receipt = (
            consumer.tenant,
            self.host.core.me.id,
            self._binding.number,
            self._options["ticket"],
        )
        for sequence in range(start, start + len(names)):
            command = Redeem(*receipt, sequence, disposition)
            host.feed(host.gateway.queues.settle_pull, self.login, command, lambda result: None)
