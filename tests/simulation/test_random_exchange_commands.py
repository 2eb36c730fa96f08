"""Random commands of exchanges and declared queues, checked against the simulator's model.

A second state machine is restored from its snapshot after each one, and must behave the same.
"""

from collections import Counter
from random import Random

from meshmq.wire import MessageDisposition
from meshmq_node.delivery.dead_letters import readdressed
from meshmq_node.gateway import queue_arguments
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.declared import commands as declared
from meshmq_node.statemachine.exchanges.commands import (
    AddBinding,
    DeleteExchange,
    PutExchange,
    RemoveBinding,
)
from meshmq_node.statemachine.exchanges.dead_letters import PENDING_QUEUE
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from tests.simulator.exchanges import choices
from tests.simulator.exchanges.letters import TENANT
from tests.simulator.exchanges.model import SiteModel
from tests.support.invariants import members, unaccounted
from tests.support.state_machine import Site, snapshot_of

QUEUES = [*choices.LASTING_QUEUES, "own", "auto"]
CONNECTIONS = [b"a" * 16] * 4 + [b"b" * 16]


class Trial:
    def __init__(self, seed, counts):
        self.random = Random(seed)
        self.steady, self.restored = Site(), Site()
        self.model = SiteModel("here", counts)
        self.stored = {}  # By position.
        self.republished = []

    def run(self, command):
        steady, restored = self.steady, self.restored
        result = steady.run(command)
        assert (restored.run(command), restored.effects) == (result, steady.effects)
        assert snapshot_of(steady.state) == snapshot_of(restored.state)
        restored.restore()
        self.stored |= enumerate(getattr(command, "envelopes", ()), steady.index << ORDINAL_BITS)
        batch = commands.Batch("node", 1, 0, [command])
        self.model.apply(steady.index, batch, [result], steady.state)
        if (tenant := steady.state.tenants.get(TENANT)) is not None:
            assert tenant.queued_bytes == sum(x.backlog.bytes for x in tenant.queues.values())
            assert not any(map(unaccounted, tenant.queues.values()))

    def pass_time(self):
        step_ms = self.random.choices([0, 100, 40_000], [70, 25, 5])[0]
        self.steady.now_ms = self.restored.now_ms = self.steady.now_ms + step_ms

    def declaration(self, name):
        request = choices.any_queue(self.random, name)
        who = self.random.choice(CONNECTIONS), "user"
        return declared.DeclareQueue(TENANT, name, *who, *queue_arguments.translate(request))

    def any_command(self):
        random, routing, number = self.random, self.model.routing, self.steady.index
        name, connection = random.choice(QUEUES), random.choice(CONNECTIONS)
        exchange, settings = choices.any_exchange(random)
        binding, on_queue = choices.any_binding(random, QUEUES), (TENANT, name, connection)
        bound = random.choice([binding, *routing.bindings.values()])
        envelopes = [choices.any_message(random, f"{number}-{n}", QUEUES) for n in range(4)]
        is_so = random.random() < 0.3
        weighted = [
            (12, commands.Publish(TENANT, "", "client", envelopes, mandatory=is_so)),
            (12, AddBinding(TENANT, binding, connection)),
            (3, RemoveBinding(TENANT, bound, connection)),
            (3, PutExchange(TENANT, exchange, settings, random.random() < 0.8)),
            (1, choices.any_sharing(random, routing.exchanges)),
            (1, DeleteExchange(TENANT, exchange, is_so)),
            (6, self.declaration(name)),
            (1, declared.InspectQueue(*on_queue)),
            (1, declared.PurgeWaiting(*on_queue)),
            (2, declared.DeleteDeclared(*on_queue, is_so, False)),
            (2, declared.Get(*on_queue, number, "client")),
            (4, commands.Bind(number, TENANT, name, 3, "client", owner=connection)),
            (1, random.choice([declared.ReleaseQueues, declared.KeepQueues])(connection)),
            (1, commands.NodeLost("node", 1)),
            *self._consumers_commands(),
            *self._dead_letter_commands(),
        ]
        weights, listed = zip(*weighted, strict=True)
        return random.choices(listed, weights)[0]

    def _consumers_commands(self):
        if consumers := list(self.steady.state.boots["node"].consumers.values()):
            each = self.random.choice(consumers)
            verdict = self.random.choice([MessageDisposition.REJECT, *MessageDisposition])
            yield 10, commands.Settle(each.number, each.epoch, verdict, list(each.in_flight))
            yield 1, declared.Cancel(each.number)
            yield 1, declared.SetCredit(each.number, 5)
            yield 2, commands.Unbind(each.number, is_interrupted=self.random.random() < 0.5)

    def _dead_letter_commands(self):
        """The leader publishes the first pending dead letter, or an old command comes again."""
        tenant = self.steady.state.tenants[TENANT]
        if self.republished:
            yield 2, self.random.choice(self.republished)
        if (pending := tenant.queues.get(PENDING_QUEUE)) and pending.backlog.count:
            backlog, first = pending.backlog, members(pending.backlog.held)[0]
            address = tenant.exchanges.former_addresses.find(tenant.queues, pending, first)
            packed = self.stored[backlog.position(first)]
            packed = readdressed(packed, backlog.dead_letter(first), address, self.steady.now_ms)
            refusal = None if packed else problems.no_match("")
            command = commands.Publish(TENANT, "", "", [packed], refusal=refusal)
            command.dead_letters = first
            self.republished.append(command)
            yield 20, command


def test_a_machine_follows_the_model_and_a_restored_one_behaves_the_same():
    counts = Counter()
    for seed in range(3):
        trial = Trial(seed, counts)
        made = [PutExchange(TENANT, *each) for each in choices.EXCHANGES.items()]
        made += map(trial.declaration, QUEUES)
        for command in [commands.RaiseVersion(2), *choices.definitions(), *made]:
            trial.run(command)
        for _ in range(200):
            trial.pass_time()
            trial.run(trial.any_command())
    reasons = [f"dead letters published: {each}" for each in ("expired", "rejected", "maxlen")]
    for event in (*reasons, "messages passed to an alternate", "auto-delete queues that ended"):
        assert counts[event], event
