"""AMQP's local transactions, against a node that runs in memory."""

import pytest

from meshmq import envelope, transaction_limits
from meshmq.errors import outcome_unknown
from meshmq_node.protocols.amqp import composites, coordinator, frames, sections
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.protocols.amqp.value_types import Map, Symbol
from meshmq_node.statemachine.access import restrictions
from meshmq_node.statemachine.commands import Publish, PutQueue
from meshmq_node.statemachine.settings import QueueChanges
from tests.support.amqp import WIDE, Delivery, begin, bodies, cause, flow, message, request
from tests.support.amqp_fuzzing import MemorySocket

ACCEPTED, FAILED = amqp.Accepted(), amqp.Modified(True)
CONTROL, OUT, IN = range(3)


class Worker(MemorySocket):
    """A client that consumes from the queue `a`, and publishes wherever each message says."""

    def __init__(self, node, source="a", outcomes=(), name="control", **options):
        super().__init__(node, window=WIDE, frame_bytes=65_536)
        self.node, self.sent, self.seen = node, 0, 0
        control = amqp.Source(outcomes=outcomes), amqp.Coordinator()
        self.send(amqp.Attach(name, CONTROL, amqp.SENDER, 0, 0, *control))
        self.send(amqp.Attach("out", OUT, amqp.SENDER, target=amqp.Target()))
        asked = amqp.Source(source, **options)
        self.send(amqp.Attach("in", IN, amqp.RECEIVER, amqp.UNSETTLED, source=asked))
        node.settle()

    def transfer(self, handle, payload, channel=0, **fields):
        """Return the outcome, if there is one once the node has come to rest."""
        start, self.sent = len(self.frames), self.sent + 1
        self.send(amqp.Transfer(handle, self.sent, b"", **fields), payload, channel)
        self.node.settle()
        answers = [each.body for each in self.frames[start:] if type(each.body) is amqp.Disposition]
        return next((each.state for each in answers if each.role == amqp.RECEIVER), None)

    def declare(self):
        return self.transfer(CONTROL, request(amqp.Declare())).txn_id

    def commit(self, id):
        return self.transfer(CONTROL, request(amqp.Discharge(id)))

    def roll_back(self, id):
        return self.transfer(CONTROL, request(amqp.Discharge(id, True)))

    def post(self, id, body=b"", to="b", **fields):
        return self.transfer(OUT, message(body, to=to), state=amqp.TransactionalState(id), **fields)

    def take(self, count=100):
        """Return what the queue has for this client now, and leave the link without credit."""
        start = len(self.frames)
        self.send(flow(len(self.bodies(amqp.Transfer)), WIDE, IN, self.seen, count, drain=True))
        self.node.settle()
        self.seen += count
        transfers = [each for each in self.frames[start:] if type(each.body) is amqp.Transfer]
        return [Delivery(each.body.delivery_id, IN, False, each.payload) for each in transfers]

    def retire(self, id, deliveries, outcome=ACCEPTED, settled=True):
        self.dispose(deliveries, amqp.TransactionalState(id, outcome), settled)

    def dispose(self, deliveries, state, settled=True):
        first, last = deliveries[0].id, deliveries[-1].id
        self.send(amqp.Disposition(amqp.RECEIVER, first, last, settled, state))

    def settled_by_node(self):
        own = [each for each in self.bodies(amqp.Disposition) if each.role == amqp.SENDER]
        return [(each.first, each.last, each.state) for each in own]


def fill(node, count):
    packed = [envelope.pack(b"#P2P/QUE/a", b"", b"%d" % each) for each in range(count)]
    node.core.batcher.submit(Publish("default", "", "filler", packed))
    node.settle()


def change(node, queue, **settings):
    node.core.batcher.submit(PutQueue("default", queue, QueueChanges(**settings), False))
    node.settle()


def depths(node):
    node.settle()
    return [node.core.state.find_queue("default", name).backlog.count for name in "ab"]


def counted(deliveries):
    return [(int(each.body), each.sections.header.delivery_count) for each in deliveries]


@pytest.fixture
def worker(node):
    fill(node, 3)
    return Worker(node)


@pytest.mark.parametrize("settled", [True, False])
def test_nothing_happens_until_the_commit_and_then_everything(node, worker, settled):
    assert "amqp:multi-ssns-per-txn" in worker.bodies(amqp.Attach)[0].target.capabilities
    id = worker.declare()
    worker.retire(id, worker.take(2), settled=settled)
    # A message that is settled and not durable would be direct, outside a transaction.
    promise = None if settled else amqp.TransactionalState(id, ACCEPTED)
    assert worker.post(id, settled=settled) == promise
    assert (depths(node), worker.settled_by_node()) == ([3, 0], [])
    assert worker.commit(id) == ACCEPTED
    assert (depths(node), node.gateway.publishers.counts.persistent) == ([1, 1], 1)
    assert worker.settled_by_node() == ([] if settled else [(0, 1, ACCEPTED)])


def test_each_outcome_takes_effect_with_the_commit(node):
    fill(node, 4)
    worker, dead = Worker(node), node.core.state.tenants["default"].dead_queue.backlog
    id, outcomes = worker.declare(), [ACCEPTED, amqp.Rejected(), amqp.Released(), FAILED]
    for each, outcome in zip(worker.take(), outcomes, strict=True):
        worker.retire(id, [each], outcome, settled=False)
    assert (worker.take(), dead.count) == ([], 0)
    assert worker.commit(id) == ACCEPTED
    assert (counted(worker.take()), dead.count) == ([(2, 0), (3, 1)], 1)
    assert [state for *_, state in worker.settled_by_node()] == outcomes


@pytest.mark.parametrize(("default", "count"), [(None, 1), (amqp.Released(), 0)])
def test_a_rollback_gives_settled_deliveries_the_default_outcome(node, default, count):
    fill(node, 3)
    worker = Worker(node, default_outcome=default)
    id, held = worker.declare(), worker.take()
    worker.retire(id, held[:2])
    worker.post(id)
    assert worker.roll_back(id) == ACCEPTED
    worker.dispose(held[2:], amqp.Released())  # As JMS does with what it had prefetched.
    assert (counted(worker.take()), depths(node)) == ([(0, count), (1, count), (2, 0)], [3, 0])


def test_a_message_that_was_about_to_be_sent_does_not_overtake_those_of_a_rollback(node):
    fill(node, 2)
    worker = Worker(node)
    id = worker.declare()
    worker.retire(id, worker.take(1))
    worker.send(flow(1, 0, IN, 1, 1))  # The site hands over a message that the window holds up.
    node.settle()
    worker.send(flow(1, WIDE, IN, 1, 0))
    assert worker.roll_back(id) == ACCEPTED
    assert bodies(worker.take()) == [b"0", b"1"]


def test_unsettled_deliveries_stay_with_the_client_after_a_rollback(node, worker):
    first, held = worker.declare(), worker.take()
    worker.retire(first, held, settled=False)
    assert (worker.roll_back(first), worker.take()) == (ACCEPTED, [])
    second = worker.declare()
    worker.retire(second, held[:2], settled=False)
    worker.retire(first, held[2:])  # Settling with the old state applies the default outcome.
    assert worker.commit(second) == ACCEPTED
    assert (counted(worker.take()), depths(node)) == ([(2, 1)], [1, 0])


@pytest.mark.parametrize("is_commit", [True, False])
def test_a_delivery_may_be_settled_after_its_outcome_with_or_without_a_state(worker, is_commit):
    id, held = worker.declare(), worker.take()
    worker.retire(id, held, settled=False)
    worker.retire(id, held[:1])
    worker.retire(id, held[1:2], None)
    worker.dispose(held[2:], None)
    assert worker.take() == []
    assert (worker.commit if is_commit else worker.roll_back)(id) == ACCEPTED
    assert counted(worker.take()) == ([] if is_commit else [(0, 1), (1, 1), (2, 1)])


def test_a_full_queue_refuses_the_commit_and_makes_no_dead_letter(node, worker):
    change(node, "a", max_redeliveries=0)
    change(node, "b", max_messages=1)
    for _ in range(2):
        id, held = worker.declare(), worker.take()
        assert counted(held) == [(0, 0), (1, 0), (2, 0)]
        worker.retire(id, held)
        worker.post(id), worker.post(id)
        refusal = worker.commit(id)
        assert cause(refusal) == ("transaction:rollback", "queue-full")
        assert "'b'" in refusal.error.description and depths(node) == [3, 0]


@pytest.mark.parametrize("settled", [True, False])
def test_a_malformed_message_refuses_its_whole_transaction(node, worker, settled):
    id = worker.declare()
    worker.post(id)
    answer = worker.transfer(OUT, b"junk", state=amqp.TransactionalState(id), settled=settled)
    assert answer is None if settled else cause(answer.outcome)[0] == "decode-error"
    assert cause(worker.commit(id)) == ("transaction:rollback", "invalid-encoding")
    assert depths(node) == [3, 0] and not worker.bodies(amqp.Detach)


def test_a_message_that_is_lost_with_its_link_refuses_its_transaction(node, worker):
    first, second = worker.declare(), worker.declare()
    worker.post(first, bytes(60_000), more=True)
    for _ in range(4):
        worker.send(amqp.Transfer(OUT, more=True), bytes(60_000))
    worker.post(second)
    assert [cause(worker.commit(each))[1] for each in (first, second)] == [
        "body-too-large",
        "link-ended",
    ]


def test_a_commit_before_the_end_of_a_message_detaches_the_coordinator(node, worker):
    first, second = worker.declare(), worker.declare()
    worker.post(first, more=True)
    worker.send(amqp.Transfer(OUT, aborted=True))
    worker.post(second, more=True)
    assert (worker.commit(first), worker.commit(second)) == (ACCEPTED, None)
    assert cause(*worker.bodies(amqp.Detach)) == ("transaction:rollback", "message-unfinished")
    worker.send(amqp.Transfer(OUT))
    assert depths(node) == [3, 0]


def test_a_second_outcome_for_a_delivery_refuses_the_transaction(node, worker):
    changed, overtaken, held = worker.declare(), worker.declare(), worker.take()
    worker.retire(changed, held[:1], settled=False)
    worker.retire(changed, held[:1], amqp.Rejected())
    worker.retire(overtaken, held[1:2], settled=False)
    worker.dispose(held[1:2], amqp.Released())
    assert bodies(worker.take()) == [b"1"]
    assert {cause(worker.commit(each))[1] for each in (changed, overtaken)} == {"already-settled"}
    assert depths(node) == [3, 0]


def test_a_consumer_that_closes_or_is_replaced_before_the_commit_refuses_it(node, worker):
    stale, closed = worker.declare(), worker.declare()
    worker.retire(stale, worker.take(1))
    node.core.consumers.rebind(everyone=True)
    node.settle()
    assert cause(worker.commit(stale)) == ("transaction:rollback", "stale-consumer-epoch")
    worker.retire(closed, worker.take(1))
    worker.post(closed)
    worker.send(amqp.Detach(IN, True))
    assert cause(worker.commit(closed)) == ("transaction:rollback", "consumer-closed")
    assert bodies(Worker(node).take()) == [b"0", b"1", b"2"] and depths(node) == [3, 0]


@pytest.mark.parametrize("ending", [amqp.Detach(CONTROL, True), amqp.End(), amqp.Close(), None])
def test_the_end_of_the_coordinators_link_rolls_back(node, worker, ending):
    id = worker.declare()
    worker.retire(id, worker.take(2))
    worker.post(id)
    worker.handler.disconnected() if ending is None else worker.send(ending)
    node.settle()
    assert node.gateway.transactions.open_count == node.core.memory.transactions.used == 0
    if type(ending) is amqp.Detach:
        assert cause(worker.post(id)) == ("transaction:unknown-id", "unknown-transaction")
    else:
        worker = Worker(node)
    assert (counted(worker.take()), depths(node)) == ([(0, 1), (1, 1), (2, 0)], [3, 0])


def test_transactions_are_independent_and_span_the_sessions_of_one_connection(node, worker):
    kept, dropped = worker.declare(), worker.declare()
    worker.send(begin(), channel=1)
    worker.send(amqp.Attach("other", OUT, amqp.SENDER, target=amqp.Target("b")), channel=1)
    states = [amqp.TransactionalState(each) for each in (kept, dropped, kept)] + [None]
    transfers = [amqp.Transfer(OUT, at, b"", state=each) for at, each in enumerate(states)]
    worker.receive(b"".join(frames.encode(each, 1, payload=message()) for each in transfers))
    worker.send(amqp.End(), channel=1)
    assert cause(Worker(node).commit(kept))[0] == "transaction:unknown-id"
    assert (worker.roll_back(dropped), depths(node)) == (ACCEPTED, [3, 1])
    assert (worker.commit(kept), depths(node)) == (ACCEPTED, [3, 3])
    assert cause(worker.commit(kept))[0] == "transaction:unknown-id"


def test_a_transaction_that_has_failed_keeps_its_messages_only_until_it_expires(node, worker):
    id = worker.declare()
    worker.transfer(OUT, b"junk", state=amqp.TransactionalState(id))
    worker.retire(id, worker.take())
    assert worker.take() == []
    node.step(transaction_limits.OPEN_S_MAX + 1)
    assert (len(worker.take()), worker.roll_back(id)) == (3, ACCEPTED)


def test_a_connection_has_a_bounded_number_open(worker):
    declares = (amqp.Transfer(CONTROL, at, b"") for at in range(coordinator.TRANSACTIONS_MAX + 1))
    payload = request(amqp.Declare())
    worker.receive(b"".join(frames.encode(each, payload=payload) for each in declares))
    *_, last, refusal = (each.state for each in worker.bodies(amqp.Disposition))
    assert cause(refusal) == ("resource-limit-exceeded", "limit-reached")
    assert worker.commit(last.txn_id) == ACCEPTED and worker.declare()


def test_the_time_limit_runs_from_the_first_work_and_then_the_messages_come_again(node, worker):
    id = worker.declare()
    node.step(transaction_limits.OPEN_S_MAX + 1)
    held = worker.take()
    worker.retire(id, held[:1])
    worker.retire(id, held[1:], settled=False)
    assert worker.post(id).outcome == ACCEPTED
    node.step(transaction_limits.OPEN_S_MAX + 1)
    held = worker.take()
    assert counted(held) == [(0, 1), (1, 1), (2, 1)]
    assert worker.settled_by_node() == [(1, 2, FAILED)]
    worker.retire(id, held)
    assert cause(worker.commit(id)) == ("transaction:timeout", "transaction-expired")
    assert (counted(worker.take()), depths(node)) == (counted(held), [3, 0])


def test_one_consumer_can_fill_a_transaction_and_no_more(node):
    most = transaction_limits.OPERATIONS_MAX
    fill(node, most + 1)
    worker = Worker(node)
    id = worker.declare()
    held = worker.take(most + 1)
    worker.retire(id, held, settled=False)
    assert cause(worker.commit(id)) == ("transaction:rollback", "transaction-too-large")
    worker.retire(id := worker.declare(), held[:most])
    assert (worker.commit(id), depths(node)) == (ACCEPTED, [1, 0])


def test_a_browsers_deliveries_are_settled_at_once_and_change_nothing(node):
    fill(node, 2)
    worker = Worker(node, distribution_mode="copy")
    worker.retire(id := worker.declare(), worker.take(), settled=False)
    assert worker.settled_by_node() == [(0, 1, ACCEPTED)]
    assert (worker.commit(id), depths(node)) == (ACCEPTED, [2, 0])


def test_a_source_without_the_rejected_outcome_is_told_by_a_detach(node):
    worker = Worker(node, outcomes=("amqp:accepted:list",))
    worker.post(id := worker.declare(), to="missing")
    assert worker.commit(id) is None
    assert cause(*worker.bodies(amqp.Detach)) == ("transaction:rollback", "queue-not-found")


def test_qpid_jms_gets_the_condition_of_the_cause_which_it_reports_as_a_rollback(node):
    worker = Worker(node, name="qpid-jms:coordinator:ID:1")
    worker.post(id := worker.declare(), to="missing")
    assert cause(worker.commit(id)) == ("not-found", "queue-not-found")


@pytest.mark.pure
def test_an_unknown_outcome_closes_the_connection_and_answers_nothing(node, worker, monkeypatch):
    worker.post(id := worker.declare())
    unknown = outcome_unknown("The node was cut off")
    answer = node.core.batcher.answer
    monkeypatch.setattr(
        node.core.batcher, "answer", lambda results, now: answer([unknown] * len(results), now)
    )
    assert worker.commit(id) is None
    assert cause(*worker.bodies(amqp.Close)) == ("connection:forced", "outcome-unknown")


@pytest.mark.pure
def test_a_user_who_may_not_use_transactions_is_told_at_the_declare(worker, monkeypatch):
    monkeypatch.setattr(restrictions.NONE, "_denied", frozenset([restrictions.TRANSACT]))
    refusal = worker.transfer(CONTROL, request(amqp.Declare()))
    assert cause(refusal) == ("unauthorized-access", "not-authorized")


@pytest.mark.parametrize("version", [1, 2])
def test_a_declare_waits_to_learn_the_sites_version(node, worker, version):
    node.core.state.version = 1
    worker.send(amqp.Transfer(CONTROL, 0, b""), request(amqp.Declare()))
    assert not worker.bodies(amqp.Disposition)
    node.core.state.version = version
    node.settle()
    (answer,) = worker.bodies(amqp.Disposition)
    if version == 1:
        assert cause(answer.state) == ("precondition-failed", "upgrade-unfinished")
    else:
        assert type(answer.state) is amqp.Declared


@pytest.mark.parametrize(
    ("payload", "condition", "words"),
    [
        (request(amqp.Declare(b"xid")), "not-implemented", "global-id"),
        (request(amqp.Discharge(b"other")), "transaction:unknown-id", "No transaction"),
        (request(amqp.Accepted()), "invalid-field", "a declare or a discharge"),
        (request(amqp.Discharge(bytes(5000))), "invalid-field", "4,096 bytes"),
        (request(amqp.Declare())[:-1], "decode-error", ""),
        (request(amqp.Declare()).replace(b"\x31", b"\x32"), "invalid-field", "txn-id"),
        (message(b"declare"), "invalid-field", "a declare or a discharge"),
        (composites.encode(sections.Header()), "invalid-field", "a declare or a discharge"),
    ],
    ids=range(8),
)
def test_a_bad_request_is_rejected_by_name_and_changes_nothing(worker, payload, condition, words):
    worker.post(id := worker.declare())
    refusal = worker.transfer(CONTROL, payload)
    assert cause(refusal)[0] == condition and words in refusal.error.description
    assert (worker.commit(id), depths(worker.node)) == (ACCEPTED, [3, 1])


def test_what_cannot_be_rejected_ends_its_link(node, worker):
    worker.retire(b"other", worker.take(), settled=False)
    worker.post(b"other", settled=True)
    worker.transfer(CONTROL, request(amqp.Declare()), settled=True)
    assert [(each.handle, cause(each)[0]) for each in worker.bodies(amqp.Detach)] == [
        (IN, "transaction:unknown-id"),
        (OUT, "transaction:unknown-id"),
        (CONTROL, "illegal-state"),
    ]
    assert depths(node) == [3, 0]


def test_transactional_acquisition_is_refused_by_name(worker):
    asked = flow(0, WIDE, IN, 0, 1)
    asked.properties = Map([(Symbol("txn-id"), worker.declare())])
    worker.send(asked)
    refusal = cause(*worker.bodies(amqp.Detach))
    assert refusal == ("not-implemented", "unsupported-transactional-acquisition")


def test_a_delivery_cannot_change_its_transaction_midway(worker):
    worker.post(worker.declare(), more=True)
    worker.send(amqp.Transfer(OUT, state=amqp.TransactionalState(worker.declare())))
    assert cause(*worker.bodies(amqp.Close))[0] == "illegal-state"
