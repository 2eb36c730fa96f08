"""The frames that Qpid JMS 2.9.0 sends after a failover, and in an application's own rollback."""

import pytest

from meshmq_node.protocols.amqp import performatives as amqp
from tests.support.amqp import WIDE, Delivery, bodies, cause, flow
from tests.unit.protocols.test_amqp_transactions import (
    ACCEPTED,
    CONTROL,
    IN,
    Worker,
    change,
    depths,
    fill,
)

NAME = "qpid-jms:coordinator:ID:1"
FULL, ROOMY = 3, 10  # Prefetches that the queue's three messages do and do not use up.
CLOSED = "connection:forced", "stale-prefetch"


def deliveries(worker):
    worker.node.settle()
    transfers = [each for each in worker.frames if type(each.body) is amqp.Transfer]
    return [Delivery(each.body.delivery_id, IN, False, each.payload) for each in transfers]


def grant(worker, credit, drain=False):
    seen = len(deliveries(worker))
    worker.send(flow(seen, WIDE, IN, seen, credit, drain))
    worker.node.settle()


def rolled_back(node, prefetch, name=NAME, drains=False):
    """Return a worker that has rolled back its first transaction, and released its prefetch."""
    fill(node, 3)
    worker = Worker(node, name=name)
    id = worker.declare()
    grant(worker, prefetch)
    worker.retire(id, deliveries(worker)[:1])
    if drains:
        grant(worker, prefetch - 3, drain=True)
    assert worker.roll_back(id) == ACCEPTED
    worker.dispose(deliveries(worker)[1:], amqp.Released())
    return worker


def commit_without_outcomes(worker):
    worker.post(id := worker.declare())
    return worker.commit(id)


@pytest.mark.parametrize("prefetch", [FULL, ROOMY])
@pytest.mark.parametrize("calls_rollback", [True, False])
def test_a_commit_of_stale_messages_closes_the_connection(node, prefetch, calls_rollback):
    worker = rolled_back(node, prefetch)
    if calls_rollback:
        worker.roll_back(worker.declare())
    grant(worker, prefetch if calls_rollback else prefetch + 1)
    assert commit_without_outcomes(worker) is None
    assert (cause(*worker.bodies(amqp.Close)), depths(node)) == (CLOSED, [3, 0])
    assert node.gateway.transactions.counts.refused == {"stale-prefetch": 1}


def test_the_close_counts_a_failure_only_for_the_oldest_message(node):
    change(node, "a", max_redeliveries=0)
    commit_without_outcomes(rolled_back(node, ROOMY))  # The rollback itself fails message 0.
    assert bodies(Worker(node).take()) == [b"2"]


def test_beside_another_transaction_commits_are_refused_until_the_stale_ones_are_gone(node):
    worker = rolled_back(node, ROOMY)
    worker.declare()
    for _ in range(2):
        assert cause(commit_without_outcomes(worker)) == CLOSED
    id = worker.declare()
    worker.retire(id, deliveries(worker)[-1:])  # Stale ones may have come before it.
    assert (cause(worker.commit(id)), depths(node)) == (CLOSED, [3, 0])
    assert (commit_without_outcomes(worker), worker.is_closed) == (ACCEPTED, False)


@pytest.mark.parametrize("prefetch", [FULL, ROOMY])
def test_an_applications_own_rollback_is_left_alone(node, prefetch):
    worker = rolled_back(node, prefetch, drains=prefetch == ROOMY)
    worker.send(flow(3, WIDE, IN, prefetch, prefetch))
    worker.roll_back(worker.declare())
    assert commit_without_outcomes(worker) == ACCEPTED


def test_a_consumer_that_was_closed_has_nothing_stale(node):
    worker = rolled_back(node, ROOMY)
    worker.send(amqp.Detach(IN, True))
    assert commit_without_outcomes(worker) == ACCEPTED


def test_another_library_is_left_alone(node):
    assert commit_without_outcomes(rolled_back(node, ROOMY, name="control")) == ACCEPTED


@pytest.mark.parametrize("forgotten", [0, 1])
def test_a_commit_that_passes_messages_from_before_the_first_declare_closes(node, forgotten):
    fill(node, 3)
    worker = Worker(node)
    worker.send(amqp.Detach(CONTROL, True))
    grant(worker, ROOMY)
    node.settle()
    worker.send(amqp.Attach(NAME, CONTROL, amqp.SENDER, target=amqp.Coordinator()))
    worker.retire(id := worker.declare(), deliveries(worker)[forgotten:])
    worker.commit(id)
    assert [cause(each) for each in worker.bodies(amqp.Close)] == [CLOSED] * forgotten
    assert depths(node) == [3 if forgotten else 0, 0]
