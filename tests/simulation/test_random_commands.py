"""Random commands, applied to a state machine and to a copy that is restored after each one."""

from hypothesis import given
from hypothesis import strategies as st

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq.wire import MessageDisposition
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.commands import Settle, Unbind
from tests.support.invariants import unaccounted
from tests.support.state_machine import (
    BYTES,
    TENANT,
    Site,
    bind,
    far_interest,
    imported,
    numbered,
    publish,
    put,
    snapshot_of,
)


def some_command(site: Site, random):
    name, topic = random.choice(["q", "r", DEAD_MESSAGE_QUEUE]), random.choice(["t", "u"])
    count, small = random.choice([1, 3, 700]), random.randrange(4)
    bound = list(site.state.boots["node"].consumers.values())
    sent = site.state.producers.by_id.get((TENANT, bytes(16)))
    choices = [
        put(
            name,
            tuple(random.sample(["t", "*", "!u"], 2)),
            access=random.choice(["exclusive", "non-exclusive"]),
            max_messages=random.choice([None, 900]),
        ),
        publish(count, topic),
        publish(
            count, topic, numbering=numbered(max(sent.next_sequence - small, 0) if sent else 0)
        ),
        bind(site.index, name, count),
        far_interest(site.index, topic),
        imported(small, count, topic),
        commands.Release("far", TENANT, "life", count),
        random.choice([commands.DeleteQueue(TENANT, name), commands.NodeLost("node", 1)]),
    ]
    for consumer in bound[:3]:
        start = next(iter(consumer.in_flight), (0, 0))[0] + small
        disposition = random.choice(list(MessageDisposition))
        choices.append(
            Settle(consumer.number, consumer.epoch, disposition, [(start, start + count)])
        )
    return random.choice(choices + [Unbind(each.number) for each in bound[-1:]])


@given(st.randoms(use_true_random=True))
def test_a_restored_machine_behaves_as_one_that_never_stopped_and_keeps_its_invariants(random):
    steady, restored = Site(), Site()
    command = put("q")
    for _ in range(40):
        assert steady.run(command) == restored.run(command)
        assert steady.effects == restored.effects
        assert snapshot_of(steady.state) == snapshot_of(restored.state)
        restored.restore()
        tenant = steady.state.tenants[TENANT]
        assert tenant.queued_bytes == BYTES * sum(map(steady.depth, tenant.queues))
        for each in tenant.queues.values():
            assert not unaccounted(each)
            assert all(one.in_flight.count <= one.credit for one in each.consumers)
            assert not each.is_exclusive or sum(bool(one.epoch) for one in each.consumers) <= 1
        command = some_command(steady, random)
