"""How a declared queue limits, orders and hands out its messages."""

import pytest

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq.wire import MessageDisposition
from meshmq_node.statemachine import commands, problems
from tests.support.declaring import Client, Node
from tests.support.state_machine import TENANT, put

NACK = MessageDisposition.NACK
QUORUM = {"x-queue-type": "quorum"}
REJECTING = {"x-overflow": "reject-publish"}


@pytest.fixture
def node():
    return Node()


@pytest.fixture
def client(node):
    return Client(node)


def test_consumers_take_turns_and_those_of_a_higher_priority_come_first(client):
    client.declare()
    first, second = client.consume(), client.consume()
    client.publish("abcd")
    preferred = client.consume(credit=2, priority=5)
    client.publish("efg")
    assert (first.bodies, second.bodies, preferred.bodies) == ([*"acg"], [*"bd"], [*"ef"])


def test_credit_can_change(client, node):
    client.declare()
    client.publish("abcd")
    consumer = client.consume(credit=1)
    client.queues.set_credit(consumer.binding, 3)
    node.settle()
    assert consumer.bodies == [*"abc"]


def test_messages_are_acknowledged_as_they_are_sent_if_the_consumer_says_so(client, node):
    client.declare()
    consumer = client.consume(credit=2, is_auto_ack=True)
    client.publish("abcde")
    consumer.unbind()
    assert (consumer.bodies, node.queues["q"].backlog.count) == ([*"abcde"], 0)


def test_a_cancelled_consumer_settles_what_it_got_and_the_rest_returns_unmarked(client, node):
    client.declare()
    consumer = client.consume()
    client.publish("ab")
    consumer.has_room = False
    client.publish("cd")
    consumer.cancel()
    consumer.has_room = True
    assert client.counts() == (2, 0)
    other = client.consume()
    consumer.settle("a")
    consumer.settle("b", NACK)
    assert (consumer.bodies, other.bodies) == ([*"ab"], [*"cdb"])
    assert [each.redelivered for each in other.histories] == [False, False, True]
    assert len(node.queues["q"].consumers) == 1


def test_a_single_active_consumer_hands_over_when_it_is_cancelled(client):
    client.declare(arguments={"x-single-active-consumer": True})
    first, second = client.consume(), client.consume()
    client.publish("ab")
    first.cancel()
    client.publish("c")
    assert (first.bodies, second.bodies) == ([*"ab"], ["c"])
    assert client.consume(is_sole=True).problem == "queue-in-sole-use"


def test_an_administrators_exclusive_queue_still_has_one_holder_at_a_time(client):
    first, second, getter = client.consume("a", credit=1), client.consume("a"), client.getter("a")
    client.publish("xy", "a")
    first.cancel()
    assert (second.bodies, getter.get()) == ([], None)
    first.settle("x")
    assert second.bodies == ["y"]
    second.unbind()
    assert getter.get() == ("y", 0)
    client.publish("z", "a")
    assert (client.getter("a").get(), getter.get()) == (None, ("z", 0))


def test_an_exclusive_consumer_is_alone(client):
    client.declare()
    plain = client.consume()
    assert client.consume(is_sole=True).problem == "queue-in-sole-use"
    plain.cancel()
    sole = client.consume(is_sole=True)
    assert (sole.problem, client.consume().problem) == (None, "queue-in-sole-use")
    sole.cancel()
    assert client.consume().problem is None


def test_get_takes_one_message_and_says_how_many_are_left(client, node):
    getter = client.getter()
    assert getter.get() == "queue-not-found"
    client.declare()
    assert getter.get() is None
    client.send("abc")
    assert [getter.get(), getter.get(no_ack=True), client.counts()] == [("a", 2), ("b", 1), (1, 0)]
    getter.settle("a", NACK)
    assert not node.queues["q"].consumers
    assert (getter.get(), getter.histories[-1].redelivered) == (("a", 1), True)
    client.delete()
    client.declare()
    client.publish("d")
    assert (getter.get(), getter.problem) == (("d", 0), None)


def test_a_get_whose_message_is_taken_back_before_it_is_sent_is_still_answered(client, node):
    client.declare()
    client.publish("ab")
    getter, answers = client.getter(), []
    getter.has_room = False
    client.queues.get(getter.binding, False, answers.append)
    node.settle()
    node.run(commands.Remove(TENANT, "q", node.queues["q"].id, 0))
    node.run(commands.NodeLost(node.core.me.id, node.core.batcher.boot))
    getter.has_room = True
    node.settle()
    assert (answers, getter.bodies) == ([0], ["b"])


def test_a_classic_queue_redelivers_at_once_and_for_ever(client):
    client.declare()
    client.publish("a")
    consumer = client.consume()
    for _ in range(30):
        consumer.settle("a", NACK)
    assert consumer.histories[-1].failures == 30


@pytest.mark.parametrize(("limit", "deliveries"), [({}, 21), ({"x-delivery-limit": 1}, 2)])
def test_a_quorum_queue_has_a_delivery_limit(client, limit, deliveries):
    client.declare(arguments=QUORUM | limit)
    client.publish("a")
    consumer = client.consume()
    while consumer.held:
        consumer.settle("a", NACK)
    assert (len(consumer.bodies), client.drain(DEAD_MESSAGE_QUEUE)) == (deliveries, ["a"])


def test_with_no_time_to_live_a_message_is_delivered_at_once_or_not_at_all(client, node):
    client.declare(arguments={"x-message-ttl": 0})
    consumer = client.consume(credit=1)
    client.publish("ab")
    node.wait(5)
    consumer.settle("a")
    assert (consumer.bodies, client.drain(DEAD_MESSAGE_QUEUE)) == (["a"], ["b"])


def test_a_transient_queue_discards_what_expires(client, node):
    client.declare(durable=False)
    client.publish("a", ttl_ms=10)
    client.publish("b")
    node.wait(20)
    assert (client.drain(), client.drain(DEAD_MESSAGE_QUEUE)) == (["b"], [])


@pytest.mark.parametrize(
    ("arguments", "order"),
    [({}, "abcdef"), ({"x-max-priority": 5}, "defcba"), ({"x-max-priority": 255}, "fedcba")],
)
def test_priorities_count_only_up_to_the_queues_highest(client, arguments, order):
    client.declare(arguments=arguments)
    for body, priority in zip("abcdef", (None, 1, 4, 9, 10, 255), strict=True):
        high = priority if priority and priority > 9 else None
        client.publish(body, priority=9 if high else priority, high_priority=high)
    assert client.drain() == [*order]


def test_a_length_limit_drops_the_head_and_leaves_out_what_consumers_hold(client):
    client.declare(arguments={"x-max-length": 2})
    holder = client.consume(credit=2)
    client.publish("abcdef")
    holder.cancel()
    client.send("g")  # It shares an entry with the next consumer's arrival.
    assert (holder.bodies, client.consume().bodies) == ([*"ab"], [*"fg"])
    assert client.drain(DEAD_MESSAGE_QUEUE) == []


def test_a_dropped_head_goes_to_the_dead_letter_exchange(client, node):
    address = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "b"}
    client.declare(arguments={"x-max-length": 0} | address)
    client.publish("xy")
    node.wait(100)
    assert (client.drain(), client.drain("b")) == ([], [*"xy"])


def test_a_size_limit_counts_only_bodies(client):
    client.declare(arguments={"x-max-length-bytes": 6})
    client.publish(["held"], correlation_id="long" * 50)
    holder = client.getter()
    holder.get()
    client.publish(["aaa", "bb"], correlation_id="long" * 50)
    client.publish(["c", "ddd"])
    assert client.counts() == (3, 0)
    holder.settle("held", NACK)
    assert client.drain() == ["bb", "c", "ddd"]


def test_a_queue_that_rejects_takes_what_fits_and_what_a_consumer_has_room_for(client):
    client.declare(arguments={"x-max-length": 2} | REJECTING)
    client.consume(credit=3)
    *accepted, refused = client.publish("abcdef")
    assert (accepted, refused.code) == ([None] * 5, "queue-full")
    assert problems.is_declined_by_its_only_queue(refused)
    client.declare("r", {"x-max-length-bytes": 4} | REJECTING)
    outcomes = client.publish(["aa", "bbb", "cc", "d"], "r")
    assert [each is None for each in outcomes] == [True, False, True, False]


def test_a_message_that_one_queue_rejects_is_stored_in_none(client, node):
    node.run(put("full", max_waiting_messages=0), put("roomy"))
    submit = node.core.batcher.submit
    command = commands.Publish(TENANT, "", "c", [b"\1\0\0t"])
    (outcome,) = client.answer(submit, command).outcomes
    assert outcome.problem.code == "queue-full"
    assert not problems.is_declined_by_its_only_queue(outcome.problem)
    assert client.counts("roomy") == (0, 0)
