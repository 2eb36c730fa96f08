"""A publisher is never told that a message was refused if salvage may yet bring it."""

import pytest

from meshmq_node.protocols.amqp import frames
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.statemachine.commands import PutQueue
from meshmq_node.statemachine.effects import Published
from meshmq_node.statemachine.salvage.forks import doubt_refusals
from meshmq_node.statemachine.settings import QueueChanges
from tests.support import mqtt_packets as packets
from tests.support.amqp import cause, message
from tests.support.amqp_fuzzing import MemorySocket
from tests.support.mqtt_in_memory import MemoryClient

pytestmark = pytest.mark.pure


@pytest.fixture
def doubting(node, monkeypatch):
    """A node whose queue `a` takes one message, and that doubts refusals as a promoted one does."""
    batcher, answer = node.core.batcher, node.core.batcher.answer
    batcher.submit(PutQueue("default", "a", QueueChanges(max_messages=1), False))
    node.settle()

    def answer_in_doubt(results, now):
        for each in results:
            if isinstance(each, Published):
                each.outcomes[:] = doubt_refusals(each.outcomes)
        answer(results, now)

    monkeypatch.setattr(batcher, "answer", answer_in_doubt)
    return node


@pytest.mark.parametrize(("qos", "kind"), [(1, packets.PUBACK), (2, packets.PUBREC)])
def test_mqtt_5_closes_the_connection_and_gives_no_reason_code(doubting, qos, kind):
    client = MemoryClient(doubting, "c")
    client.send(*(packets.publish(5, "$queue/a", b"x", qos, each) for each in (1, 2)))
    assert [(each.id, bool(each.reason)) for each in client.take(kind)] == [(1, False)]
    assert client.is_closed


def test_amqp_closes_the_connection_and_rejects_nothing(doubting):
    wire = MemorySocket(doubting)
    wire.send(amqp.Attach("in", 0, amqp.SENDER, target=amqp.Target("a")))
    transfers = (amqp.Transfer(0, each, b"") for each in range(2))
    wire.receive(b"".join(frames.encode(each, payload=message()) for each in transfers))
    doubting.settle()
    assert [each.first for each in wire.bodies(amqp.Disposition)] == [0]
    assert cause(*wire.bodies(amqp.Close)) == ("connection:forced", "outcome-unknown")
