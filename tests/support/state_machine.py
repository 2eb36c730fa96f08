"""A state machine that tests give commands to directly, and builders for those commands."""

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq_node.statemachine import commands, effects
from meshmq_node.statemachine.commands import Batch, Bind, ProducerSequence
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.mqtt import commands as mqtt
from meshmq_node.statemachine.mqtt import filters
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.statemachine.snapshot import state_snapshot
from meshmq_node.statemachine.state import State

TENANT = "default"
BYTES = 10  # The size of each envelope that `envelopes` makes.


class Site:
    """One node's state machine. The test gives it entries directly, in place of a log."""

    def __init__(self) -> None:
        self.machine = Machine(State(), "node", 1)
        self.state.begin("life", 1)
        self.index = 0
        self.now_ms = 1_000_000
        self.effects = []

    @property
    def state(self) -> State:
        return self.machine.state

    def apply(self, batch: Batch) -> None:
        self.index += 1
        self.effects = self.machine.apply(self.index, self.now_ms, batch)

    def run(self, command):
        boot = self.state.boots.get("node")
        self.apply(Batch("node", 1, boot.next_batch if boot else 0, [command]))
        (answered,) = self.made(effects.Answered)
        return answered.results[0]

    def made(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def handed(self) -> list[tuple[int, int, bool]]:
        """The consumer, sequence and redelivered flag of each message of the last checkout."""
        return [
            (run.consumer, run.sequence + offset, run.history.redelivered)
            for run in self.made(effects.CheckedOut)
            for offset in range(len(run.positions))
        ]

    def put(self, name, **settings):
        return self.run(put(name, **settings))

    def publish(self, count=1, topic="t", **options) -> list[str]:
        """Return each message's id, or the code of its problem."""
        result = self.run(publish(count, topic, **options))
        return [
            each.problem.code if each.problem else f"{each.index}-{each.ordinal + offset}"
            for each in result.outcomes
            for offset in range(each.count)
        ]

    def depth(self, name) -> int:
        return self.state.tenants[TENANT].queues[name].backlog.count

    def restore(self) -> None:
        self.machine = Machine(state_snapshot.restore(snapshot_of(self.state)), "node", 1)


def snapshot_of(state: State) -> list[bytes]:
    return [bytes(part) for part in state_snapshot.capture(state)()[1]]


def envelopes(count, topic="t"):
    return [envelope.pack(topic.encode(), b"", b"").ljust(BYTES, b".")] * count


def put(name, subscriptions=("t",), **settings):
    changes = QueueChanges(subscriptions=subscriptions, **settings)
    return commands.PutQueue(TENANT, name, changes, True)


def publish(count, topic="t", **options):
    return commands.Publish(TENANT, "", "client", envelopes(count, topic), **options)


def bind(consumer, name="q", credit=10):
    return Bind(consumer, TENANT, name, credit, "client")


def numbered(sequence, floor=0, since_ms=1_000_000):
    return ProducerSequence(bytes(16), sequence, floor, since_ms)


def far_interest(version, *subscriptions, base=0):
    added = [(TENANT, "far-queue", subscription) for subscription in subscriptions]
    return commands.SiteInterest("far", "far-life", base, version, added, [])


def imported(number, count, topic="t"):
    stamp = Stamp("far-life", 1, 0, 0, "", "")
    return commands.Import(
        TENANT, "far", "far-life", number, (0, 0), stamp, envelopes(count, topic)
    )


GROUP = filters.parse("$share/g/t/#").queue


def connect(site, client, *texts):
    site.run(mqtt.Open(client, TENANT, "", f"c{client}", site.now_ms, 0, False, 60_000, None))
    site.run(mqtt.Subscribe(client, [mqtt.Subscription(text, 1) for text in texts]))
