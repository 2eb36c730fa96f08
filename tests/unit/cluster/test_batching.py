"""An acknowledgement is held back for batching only while nothing is waiting for it."""

from types import SimpleNamespace

import pytest

from meshmq import envelope
from meshmq.wire import MessageDisposition
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.commands import PutQueue
from meshmq_node.statemachine.settings import QueueChanges
from tests.support.memory_node import MemoryNode

LOGIN = Login("default", "", "", is_operator=True)


def ignore(*arguments):
    pass


def settled(*, credit=100, count=1, disposition=MessageDisposition.ACK, done=None, **settings):
    """Return a node whose consumer has just settled its first message, and that queue."""
    node = MemoryNode()
    changes = QueueChanges(subscriptions=("t",), **settings)
    node.core.batcher.submit(PutQueue("default", "q", changes, True))
    node.settle()
    sink = SimpleNamespace(has_room=True, started=ignore, epoch_changed=ignore, deliver=ignore)
    binding = node.gateway.queues.bind(LOGIN, "q", credit, sink)
    node.gateway.publishers.publish(LOGIN, [envelope.pack(b"t", b"", b"")] * count, ignore)
    node.settle()
    node.gateway.queues.settle(binding, binding.epoch, disposition, [(0, 1)], done)
    for _ in range(3):
        node.step()
    return node, node.core.state.find_queue("default", "q")


def test_an_acknowledgement_goes_within_its_time_and_the_node_knows_when():
    node, queue = settled()
    assert 0 in queue.backlog.held
    wait_s = node.core.due_at - node.clock.now
    assert wait_s <= 0.025
    node.step(wait_s + 1e-6)
    node.step()
    assert 0 not in queue.backlog.held


def test_an_acknowledgement_goes_ahead_of_whatever_follows_it():
    (node, queue), seen = settled(), []
    node.gateway.flush(LOGIN, lambda _: seen.append(0 in queue.backlog.held))
    node.step()
    node.step()
    assert seen == [False]


@pytest.mark.parametrize(
    "case",
    [
        {"credit": 1},
        {"count": 51},
        {"disposition": MessageDisposition.REJECT},
        {"done": ignore},
        {"order_by_key": True},
        {"ack_timeout_ms": 60_000},
        {"max_messages": 1},
        {"max_bytes": 7},
    ],
    ids=lambda case: next(iter(case)),
)
def test_an_acknowledgement_goes_at_once_if_something_may_wait_for_it(case):
    assert 0 not in settled(**case)[1].backlog.held
