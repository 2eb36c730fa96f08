"""Proton lets a commit pass messages that wait for credit, which must not commit half."""

from meshmq import transaction_limits
from meshmq_node.protocols.amqp import frames, inbound
from meshmq_node.protocols.amqp import performatives as amqp
from tests.support.amqp import WIDE, begin, cause, message, request
from tests.support.amqp_fuzzing import MemorySocket
from tests.unit.protocols.test_amqp_transactions import ACCEPTED, CONTROL, OUT, Worker, depths, fill


def credits(client, handle):
    return [each for each in client.bodies(amqp.Flow) if each.handle == handle]


def test_a_coordinator_raises_the_credit_of_the_senders_in_every_session(node):
    client = MemorySocket(node)
    client.send(amqp.Attach("out", OUT, amqp.SENDER, target=amqp.Target()))
    client.send(begin(WIDE), channel=1)
    client.send(amqp.Attach("control", CONTROL, amqp.SENDER, target=amqp.Coordinator()), channel=1)
    before, after = (each.link_credit for each in credits(client, OUT))
    assert before == inbound.CREDIT and after > transaction_limits.OPERATIONS_MAX


def test_a_sender_always_has_credit_for_more_than_a_transaction_holds(node):
    worker = Worker(node)
    state, payload = amqp.TransactionalState(worker.declare()), message(to="b")
    count = credits(worker, OUT)[0].link_credit // 2
    transfer = frames.encode(amqp.Transfer(OUT, 0, b"", state=state), payload=payload)
    for sent in count - 1, 1:
        worker.receive(transfer * sent)
        worker.sent += sent
        last = credits(worker, OUT)[-1]
        assert (
            last.delivery_count + last.link_credit - worker.sent > transaction_limits.OPERATIONS_MAX
        )


def test_a_commit_that_comes_with_the_attach_of_a_sender_is_refused(node):
    fill(node, 1)
    worker = Worker(node)
    worker.retire(id := worker.declare(), worker.take())
    attach = frames.encode(amqp.Attach("late", 3, amqp.SENDER, target=amqp.Target("b")))
    commit = frames.encode(amqp.Transfer(CONTROL, 99, b""), payload=request(amqp.Discharge(id)))
    worker.receive(attach + commit)
    assert depths(node) == [1, 0]
    refusal = worker.bodies(amqp.Disposition)[-1].state
    assert cause(refusal) == ("transaction:rollback", "invalid-commit")
    worker.retire(id := worker.declare(), worker.take())
    assert (worker.commit(id), depths(node)) == (ACCEPTED, [0, 0])
