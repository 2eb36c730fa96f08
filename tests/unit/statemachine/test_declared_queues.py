"""Declared queues when nodes are lost, commands are late, and the state is copied."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from meshmq import envelope
from meshmq.envelope import Header, Stamp
from meshmq.wire import MessageDisposition
from meshmq_node.gateway.queue_arguments import QueueRequest, translate
from meshmq_node.statemachine import commands, effects
from meshmq_node.statemachine.apply import timer_postponement
from meshmq_node.statemachine.commands import Batch
from meshmq_node.statemachine.declared import commands as declared
from meshmq_node.statemachine.rules.commands import PutPart
from meshmq_node.statemachine.rules.parts import Receiver, Rule
from meshmq_node.statemachine.salvage.commands import FromNode, Holder, LogPoint, Salvage
from meshmq_node.statemachine.settings import LOST_CLIENT_GRACE_MS, QueueChanges, TenantSettings
from tests.support import state_machine
from tests.support.invariants import miscounted_framing, unaccounted
from tests.support.state_machine import BYTES, TENANT, bind, publish, put, snapshot_of

OWN, OTHER = b"1" * 16, b"2" * 16
TO_Q = "#P2P/QUE/q"


class Site(state_machine.Site):
    def __init__(self):
        super().__init__()
        self.run(commands.RaiseVersion(2))

    @property
    def queues(self):
        return self.state.tenants[TENANT].queues

    def run_at(self, node, *batch, **knowledge):
        """Return the last command's result."""
        boot = self.state.boots.get(node)
        self.machine.node = node
        self.apply(Batch(node, 1, boot.next_batch if boot else 0, list(batch), **knowledge))
        self.machine.node = "node"
        return self.made(effects.Answered)[0].results[-1]

    def wait(self, ms):
        self.restore()
        self.now_ms += ms
        self.run(commands.Barrier())


def declare(connection=OWN, user="ann", tenant=TENANT, **fields):
    return declared.DeclareQueue(
        tenant, "q", connection, user, *translate(QueueRequest("q", **fields))
    )


@pytest.mark.parametrize("flag", ["exclusive", "auto_delete"])
def test_a_queue_waits_a_while_for_a_client_whose_node_was_lost(flag):
    site = Site()
    site.run_at("far", declare(**{flag: True}), replace(bind(1), owner=OWN))
    site.restore()
    site.run(commands.NodeLost("far", 1))
    site.wait(LOST_CLIENT_GRACE_MS - 1)
    assert "q" in site.queues
    site.wait(1)
    assert "q" not in site.queues
    assert not site.state.owned_queues


def test_only_the_same_user_takes_over_an_exclusive_queue_and_only_from_a_lost_node():
    site, again = Site(), declare(OTHER, exclusive=True)
    site.run_at("far", declare(exclusive=True), publish(2, TO_Q))
    assert site.run(again).code == "queue-locked"
    site.run(commands.NodeLost("far", 1))
    assert site.run(replace(again, user="bob")).code == "queue-locked"
    assert site.run(again).messages == 2
    site.run_at("far", declared.KeepQueues(OWN), declared.ReleaseQueues(OWN))
    site.wait(2 * LOST_CLIENT_GRACE_MS)
    assert site.queues["q"].connection == OTHER
    site.run(declared.ReleaseQueues(OTHER))
    assert "q" not in site.queues


def test_a_connections_many_queues_end_over_several_entries():
    site, own = Site(), declare(exclusive=True)
    site.run_at("node", *(replace(own, queue=f"q{each}") for each in range(300)))
    site.run(declared.ReleaseQueues(OWN))
    (left, *_) = site.state.owned_queues[OWN]
    assert site.run(declared.InspectQueue(TENANT, left.name, OTHER)).code == "queue-not-found"
    assert not site.state.owned_queues


@pytest.mark.parametrize(
    "late",
    [
        declared.PurgeWaiting(TENANT, "q", OWN),
        declared.DeleteDeclared(TENANT, "q", OWN, False, False),
    ],
)
def test_a_late_purge_or_deletion_spares_a_later_queue_of_the_name(late):
    site = Site()
    guard = commands.Guard(seen_index=site.index)
    site.run_at("node", declare(), publish(1, TO_Q))
    assert site.run_at("far", guard, late).code == "object-replaced"
    assert site.run_at("far", guard, declare()).messages == 1


def test_a_deleted_tenant_leaves_nothing_and_its_clients_do_not_reach_its_namesake():
    site, own = Site(), declare(tenant="t", exclusive=True, arguments={"x-expires": 10})
    site.run_at("node", commands.PutTenant("t", TenantSettings()), own)
    known = site.state.newest_tenant_index
    site.run(commands.DeleteTenant("t"))
    assert not (site.state.owned_queues or site.state.boots["node"].owners)
    site.run(commands.PutTenant("t", TenantSettings()))
    site.wait(20)
    for late in (own, declared.Get("t", "q", OWN, 1, "")):
        assert site.run_at("far", late, tenant_index=known).code == "tenant-not-found"


def test_a_dry_run_leaves_an_exclusive_queue_to_its_connection():
    site = Site()
    site.run_at("node", declare(exclusive=True), publish(3, TO_Q))
    assert site.machine.try_changes([commands.DeleteQueue(TENANT, "q")]) == [3]
    tighter = QueueChanges(max_waiting_messages=1, waiting_overflow="drop-head")
    assert site.machine.try_changes([commands.PutQueue(TENANT, "q", tighter, False)]) == [2]
    site.run(declared.ReleaseQueues(OWN))
    assert "q" not in site.queues


def test_a_queue_that_a_rule_consumes_does_not_end():
    site = Site()
    site.put("q", max_unused_ms=10)
    site.run(PutPart(TENANT, "hook", Receiver(url="http://receiver")))
    assert site.run(PutPart(TENANT, "r", Rule(queue="q", receiver="hook"))) is None
    site.wait(100)
    assert "q" in site.queues


def test_a_rule_cannot_take_a_connections_exclusive_queue():
    site = Site()
    site.run_at("node", declare(exclusive=True))
    site.run(PutPart(TENANT, "hook", Receiver(url="http://receiver")))
    refused = site.run(PutPart(TENANT, "r", Rule(queue="q", receiver="hook")))
    site.run(declared.ReleaseQueues(OWN))
    assert "q" not in site.queues
    assert refused.code == "queue-locked"


def test_an_end_that_is_due_can_be_postponed():
    site = Site()
    site.put("q", max_unused_ms=10)
    site.state.now_ms += 20
    timer_postponement.postpone_timers(site.state)
    site.wait(1000)
    assert "q" in site.queues


def test_settings_that_do_not_fit_are_refused():
    site = Site()
    assert site.put("#ENDPOINT/e", auto_delete=True).code == "invalid-setting"
    assert site.put("q", dead_letter_routing_key="k").code == "invalid-setting"
    site.put("q")
    site.publish()
    assert site.put("q", max_priority=3).code == "queue-in-use"


def test_queues_that_overflow_into_each_other_do_bounded_work_and_lose_nothing():
    site, limit = Site(), {"max_waiting_messages": 0, "waiting_overflow": "drop-head"}
    site.put("r")
    site.put("q", dead_letter_queue="r", **limit)
    site.put("r", subscriptions=(), dead_letter_queue="q", **limit)
    site.publish()
    assert site.depth("q") + site.depth("r") == 1


def test_a_get_waits_for_expiry_rather_than_call_a_queue_empty():
    site = Site()
    site.run(declare())
    site.run(commands.PutQueue(TENANT, "q", QueueChanges(ttl_ms=5), False))
    site.publish(10_000, TO_Q)
    site.run(commands.PutQueue(TENANT, "q", QueueChanges(ttl_ms=None), False))
    site.publish(1, TO_Q)
    site.now_ms += 10
    get = declared.Get(TENANT, "q", OWN, 1, "")
    assert (site.run(get) > 0, site.handed()) == (True, [])
    assert (site.run(get), site.handed()) == (0, [(1, 10_000, False)])


def test_a_transaction_counts_against_the_waiting_limit_as_a_whole():
    site, whole = Site(), commands.Transaction([], [])
    site.put("q", max_waiting_messages=2)
    assert (site.publish(3, transaction=whole), site.depth("q")) == (["queue-full"] * 3, 0)
    site.publish(2, transaction=whole)
    assert site.depth("q") == 2


def some_command(site, random):
    limits = {
        "max_waiting_messages": random.choice([None, 0, 4]),
        "max_waiting_bytes": random.choice([None, 0, 30]),
        "waiting_overflow": random.choice(["refuse", "drop-head"]),
        "max_unused_ms": random.choice([None, None, 30]),
        "auto_delete": random.random() < 0.2,
        "access": random.choice(["exclusive", "non-exclusive"]),
        "ack_timeout_ms": random.choice([None, 20]),
    }
    choices = [
        put("q", **limits),
        *[publish(random.randint(1, 6))] * 3,
        bind(site.index, credit=2),
        declared.Get(TENANT, "q", OWN, 10_000, ""),
        random.choice([declared.PurgeWaiting(TENANT, "q", OWN), commands.Purge(TENANT, "q")]),
    ]
    for consumer in site.state.boots["node"].consumers.values():
        number, held = consumer.number, list(consumer.in_flight)[:1]
        verdict = random.choice(list(MessageDisposition))
        leaving = declared.Cancel(number, consumer.epoch, held), commands.Unbind(number)
        choices += commands.Settle(number, consumer.epoch, verdict, held), random.choice(leaving)
    return random.choice(choices)


@settings(max_examples=25)
@given(st.randoms(use_true_random=True))
def test_waiting_limits_hold_through_random_commands_and_snapshots(random):
    steady, restored = Site(), Site()
    for _ in range(30):
        command = some_command(steady, random)
        steady.now_ms = restored.now_ms = steady.now_ms + random.randrange(10)
        assert steady.run(command) == restored.run(command)
        assert snapshot_of(steady.state) == snapshot_of(restored.state)
        restored.restore()
        queued_bytes = steady.state.tenants[TENANT].queued_bytes
        assert queued_bytes == BYTES * sum(map(steady.depth, steady.queues))
        if (queue := steady.queues.get("q")) is not None:
            assert not (unaccounted(queue) or miscounted_framing(queue))
            assert all(each.in_flight for each in queue.consumers if each.is_passive)
            limit = queue.settings.max_waiting_messages
            if queue.settings.waiting_overflow == "drop-head" and limit is not None:
                assert queue.waiting_count <= limit


def to_q(body=b"", **header):
    return envelope.pack(TO_Q.encode(), envelope.encode_header(Header(**header)), body)


def test_salvaged_messages_keep_their_priorities_and_count_only_their_bodies():
    site = Site()
    site.run(declare(arguments={"x-max-priority": 255, "x-max-length-bytes": 3}))
    sent = [to_q(b"x", priority=9, high_priority=each) for each in (10, 200)]
    sent.insert(1, to_q(b"x", priority=4))
    start, stamp = LogPoint("old", 1, 0, True), Stamp("old", 1, 0, 0, "", "")
    site.run(Salvage(TENANT, start, None, FromNode("n", 1, 0), stamp, [Holder("q")], sent))
    site.run(bind(1))
    assert [sequence for _, sequence, _ in site.handed()] == [2, 0, 1]


def test_a_direct_message_whose_body_fits_is_not_missed_for_a_larger_one():
    site = Site()
    site.run(declare(arguments={"x-max-length-bytes": 2, "x-overflow": "reject-publish"}))
    site.run(commands.Publish(TENANT, "", "c", [to_q(b"large"), to_q(b"x")], is_direct=True))
    assert (site.depth("q"), site.queues["q"].counters.missed) == (1, 1)


@pytest.mark.parametrize("key", [b"g", b"z"])
def test_a_header_key_that_version_1_did_not_know_may_hold_anything_in_its_log(key):
    site = state_machine.Site()
    site.put("q", selector="a = 1")
    header = b"\x82\xa1p\x91\x92\xa1a\x01\xa1" + key + b"\xa4text"
    site.run(commands.Publish(TENANT, "", "c", [envelope.pack(b"t", header, b"")]))
    assert site.depth("q") == 1


def test_many_priorities_come_in_order_and_leave_nothing_behind():
    site, ranks = Site(), [10 + each * 7 % 50 for each in range(100)]
    site.run(declare(arguments={"x-max-priority": 255}))
    sent = [to_q(priority=9, high_priority=each) for each in ranks]
    site.run(commands.Publish(TENANT, "", "c", sent))
    site.run(bind(1, credit=30))
    expected = sorted(range(100), key=lambda each: -ranks[each])
    assert [sequence for _, sequence, _ in site.handed()] == expected[:30]
    assert site.run(declared.PurgeWaiting(TENANT, "q", OWN)).messages == 70
    assert not (site.queues["q"].ready.count or unaccounted(site.queues["q"]))


def test_a_message_for_the_pending_dead_letters_is_refused_as_for_the_brokers_own_queue():
    site = Site()
    site.run(declare(arguments={"x-dead-letter-exchange": "x", "x-max-length": 0}))
    site.publish(1, TO_Q)
    assert site.publish(1, "#P2P/QUE/#DLX/pending") == ["queue-protected"]


@pytest.mark.parametrize("is_transaction", [False, True])
@pytest.mark.parametrize("limit", [{"max_waiting_bytes": 15}, {"max_waiting_messages": 1}])
def test_a_last_value_takes_the_room_of_one_that_waits_but_not_of_one_that_is_held(
    limit, is_transaction
):
    site = Site()
    site.put("q", last_value="per-key", **limit)

    def accepts(*keys):
        headers = [envelope.encode_header(Header(key=each)) for each in keys]
        packed = [envelope.pack(b"t", each, bytes(10)) for each in headers]
        transaction = commands.Transaction([], []) if is_transaction else None
        result = site.run(commands.Publish(TENANT, "", "", packed, transaction=transaction))
        return not any(each.problem for each in result.outcomes)

    assert accepts("a", "a") if is_transaction else accepts("a")
    assert [accepts("a"), accepts("b")] == [True, False]
    site.run(bind(1, credit=1))
    assert accepts("a")
    site.run(commands.Settle(1, 1, MessageDisposition.ACK, [(0, 10)]))
    assert (site.queues["q"].in_flight.count, site.queues["q"].waiting_count) == (1, 0)
    assert [accepts("b"), accepts("a")] == [True, False]
