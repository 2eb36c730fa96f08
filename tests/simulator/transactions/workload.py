"""The transaction workload: a feeder fills two queues, and workers turn those into invoices."""

from meshmq_node.statemachine import commands
from meshmq_node.statemachine.access.users import ANONYMOUS, User
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.settings import QueueChanges, ReplayLogSettings, TenantSettings
from tests.simulator.events import Violation
from tests.simulator.transactions.checks import (
    EXTRA,
    FORBIDDEN,
    INVOICE,
    NOTE,
    ORDER,
    RARE,
    RARE_MAX,
    TENANT,
    TopicsQueue,
    TransactionChecks,
)
from tests.simulator.transactions.clients import Feeder, Listener, Reader, Worker

_CLERK = User(publish=("in/>", "out/>"), subscribe=(">",), queues=(">",))


class TransactionWorkload:
    """To its clients, it stands in for the world."""

    def __init__(self, world):
        self.events = world.events
        self.checks = TransactionChecks(world)
        home, self._far = world.sites[:2]
        self.site = home
        self.inputs = [
            TopicsQueue(home, "orders", (ORDER,)),
            TopicsQueue(home, "extras", (EXTRA,), "non-exclusive"),
        ]
        self._outputs = [
            TopicsQueue(home, "journal", (INVOICE, NOTE, RARE, FORBIDDEN)),
            TopicsQueue(home, "small", (RARE,), max_messages=RARE_MAX),
            TopicsQueue(self._far, "invoices", (INVOICE,)),
        ]
        self._world = world
        self._workers = []

    def define(self):
        for site in (self.site, self._far):
            tenant = commands.PutTenant(TENANT, TenantSettings())
            self._submit(site, tenant, commands.PutUser(TENANT, ANONYMOUS, _CLERK))
        self._submit(self.site, commands.PutReplayLog(TENANT, ReplayLogSettings()))
        for queue in self.inputs:
            self._put(queue, ack_timeout_ms=self.events.random.choice([None, None, 400]))
        for queue in self._outputs:
            self._put(queue)

    def _put(self, queue, **settings):
        changes = QueueChanges(
            queue.access,
            queue.subscription,
            max_messages=queue.max_messages,
            redelivery_delay_max_ms=400,
            **settings,
        )
        self._submit(queue.site, commands.PutQueue(TENANT, queue.name, changes, True))

    def _submit(self, site, *listed):
        for command in listed:
            site.leader.feed(site.leader.core.batcher.submit, command)

    def open(self):
        """Add the clients to the world, so that its faults strike them too."""
        world, feeder = self._world, Feeder(self, "feeder")
        self._workers = [Worker(self, f"worker{number}") for number in range(2)]
        readers = [Reader(self, each.site, each.name, each) for each in self._outputs]
        listener = Listener(self, self.events.random.choice([self.site, self._far]), ">")
        world.publishers.append(feeder)
        world.consumers += self._workers
        world.clients += [feeder, *self._workers, *readers, listener]

    def until_drained(self):
        """Call only while the world is settled."""
        if any(worker.is_busy for worker in self._workers):
            return "a worker is busy"
        for site in (self.site, self._far):
            tenant = site.leader.core.state.tenants[TENANT]
            is_replaying = any(queue.is_replaying for queue in tenant.queues.values())
            if tenant.queued_bytes or tenant.outbox_bytes or is_replaying:
                return f"{site.name} still has messages of transactions"
        return None

    def replay(self):
        """Read the whole replay log through one more queue."""
        queue = TopicsQueue(self.site, "replayed", (ORDER, EXTRA, INVOICE, NOTE, RARE, FORBIDDEN))
        self._put(queue)
        self._submit(self.site, commands.StartReplay(TENANT, queue.name, ReplayPlan()))
        self._outputs.append(queue)
        self.events.run_for(0.5)  # Every node has then made the queue.
        Reader(self, self.site, queue.name, queue)

    def finish(self):
        self.checks.finish_transactions(self.inputs, self._outputs)
        for host in self.site.live_hosts:
            held = host.core.memory.transactions.used
            if held or host.gateway.transactions.open_count:
                raise Violation(f"bounds: {host} still holds {held} bytes for transactions")
        self._submit(self.site, commands.PutReplayLog(TENANT, None))
