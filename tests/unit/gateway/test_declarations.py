"""Declaring, purging and deleting queues, and the queues that end by themselves."""

import re

import pytest

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.delivery.scanning.browsing import Query
from meshmq_node.gateway.declarations import QueueRequest
from meshmq_node.gateway.security import audit
from meshmq_node.protocols.amqp091.field_types import Timestamp
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.access.users import User
from meshmq_node.statemachine.apply import queue_commands
from meshmq_node.statemachine.settings import LOST_CLIENT_GRACE_MS, QueueChanges
from tests.support.declaring import Client, Node, Sink
from tests.support.state_machine import TENANT, put

QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def node():
    return Node()


@pytest.fixture
def client(node):
    return Client(node)


def refusal(client, name="q", durable=True, **fields):
    request = QueueRequest(name, durable=durable, **fields)
    return client.answer(client.declarations.declare, client.login, request, client.connection)


def lose(node):
    node.run(commands.NodeLost(node.core.me.id, node.core.batcher.boot))


def test_a_declaration_counts_waiting_messages_and_consumers(client):
    assert client.counts() == "queue-not-found"
    assert client.declare() == ("q", 0, 0)
    client.consume(credit=2)
    client.send("abcde")  # It shares an entry with the declaration.
    assert client.declare() == ("q", 3, 1)


@pytest.mark.parametrize(
    "name", ["celery@host.celery.pidbox", "A.B:C, D_e", "a/b c", "celeryev.1f-2e", "café|{1}"]
)
def test_the_names_that_applications_use_work(client, name):
    client.declare(name)
    client.publish("a", name)
    assert client.drain(name) == ["a"]


def test_the_broker_names_a_queue_and_keeps_such_names_to_itself(client):
    first, second = client.declare("").name, client.declare("").name
    assert re.fullmatch(r"amq\.gen-[\w-]{22}", first)
    assert first != second
    assert client.counts(first) == (0, 0)
    assert client.declare("amq.mine") == client.declare("#ENDPOINT/e") == "queue-protected"
    assert client.declare("a*") == "invalid-queue-name"
    assert client.delete(DEAD_MESSAGE_QUEUE) == "queue-protected"


def test_a_declaration_that_differs_is_refused_by_name(client, node):
    first = {"x-max-length": 5}
    client.declare(arguments=first)
    assert client.declare(arguments=first | {"x-queue-type": b"classic", "own": 1}) == ("q", 0, 0)
    for name, fields in {
        "x-max-length": {"arguments": {}},
        "x-overflow": {"arguments": first | {"x-overflow": "drop-head"}},
        "x-queue-type": {"arguments": first | QUORUM},
        "durable": {"arguments": first, "durable": False},
        "auto_delete": {"arguments": first, "auto_delete": True},
    }.items():
        problem = refusal(client, **fields)
        assert (problem.code, repr(name) in problem.message) == ("declared-otherwise", True)
    node.run(commands.PutQueue(TENANT, "q", QueueChanges(max_waiting_messages=9), False))
    assert client.declare(arguments=first) == ("q", 0, 0)
    assert node.queues["q"].settings.max_waiting_messages == 9


def test_an_administrators_queue_must_agree_only_with_what_is_spelt_out(client, node):
    node.run(put("q", ttl_ms=500, max_redeliveries=3))
    before = node.queues["q"].settings
    for arguments in ({}, QUORUM, {"x-message-ttl": 500}):
        assert client.declare(arguments=arguments) == ("q", 0, 0)
    assert client.declare(arguments={"x-message-ttl": 501}) == "declared-otherwise"
    assert client.declare(arguments={"x-max-length": 1}) == "declared-otherwise"
    assert client.declare(exclusive=True) == "queue-locked"
    assert node.queues["q"].settings == before


def test_an_argument_that_is_bad_or_not_honoured_is_refused_by_name(client, node):
    for name, value, others in [
        ("x-message-ttl", -1, {}),
        ("x-message-ttl", "5", {}),
        ("x-message-ttl", True, {}),
        ("x-message-ttl", Timestamp(5), {}),
        ("x-expires", 0, {}),
        ("x-max-length", 2**63, {}),
        ("x-max-priority", 256, {}),
        ("x-max-priority", 3, QUORUM),
        ("x-delivery-limit", 3, {}),
        ("x-overflow", "reject-publish-dlx", {}),
        ("x-queue-type", "stream", {}),
        ("x-single-active-consumer", 1, {}),
        ("x-dead-letter-routing-key", "k", {}),
        ("x-dead-letter-exchange", b"\xff", {}),
        ("x-dead-letter-exchange", "a\nb", {}),
        ("x-message-deduplication", True, {}),
    ]:
        problem = refusal(client, arguments={name: value} | others)
        assert (problem.code, name in problem.message) == ("invalid-argument", True)
    for flags in ({"durable": False}, {"exclusive": True}, {"auto_delete": True}, {"name": ""}):
        assert refusal(client, arguments=QUORUM, **flags).code == "invalid-argument"
    assert "q" not in node.queues
    assert client.declare(arguments={"x-queue-mode": "lazy", "x-ha-policy": "all"}) == ("q", 0, 0)


def test_a_purge_spares_what_consumers_hold(client):
    client.declare()
    client.publish("abcd")
    assert (client.purge(), client.counts()) == (4, (0, 0))
    consumer = client.consume(credit=2)
    client.publish("efghi")
    assert client.purge() == 3
    consumer.settle("e")
    consumer.unbind()
    assert client.drain() == ["f"]


def test_a_deletion_checks_its_conditions_and_tells_the_consumers(client):
    client.declare()
    consumer = client.consume(credit=1)
    client.publish("abc")
    assert client.delete(if_unused=True) == "queue-in-use"
    assert client.delete(if_empty=True) == "queue-not-empty"
    assert (client.delete(), consumer.problem) == (2, "queue-not-found")
    assert client.delete() == 0


def test_an_exclusive_queue_is_its_connections_and_ends_with_it(client, node):
    other = Client(node)
    client.declare(exclusive=True)
    assert other.publish("a") == [None]
    answers = other.declare(exclusive=True), other.counts(), other.purge(), other.delete()
    assert {*answers, other.consume().problem, other.getter().get()} == {"queue-locked"}
    assert other.call(other.queues.browse, other.login, "q", Query()) == "queue-locked"
    assert client.declare() == "queue-locked"
    assert client.declare(exclusive=True, durable=False) == ("q", 1, 0)
    other.close()
    assert client.consume().bodies == ["a"]
    client.close()
    assert "q" not in node.queues
    assert not node.core.status.state.owned_queues


def test_a_node_that_was_wrongly_presumed_lost_keeps_its_clients_queues(client, node):
    client.declare("own", exclusive=True)
    client.declare(auto_delete=True)
    consumer = client.consume()
    lose(node)
    node.wait(2 * LOST_CLIENT_GRACE_MS)
    assert client.publish("a") == client.publish("b", "own") == [None]
    assert consumer.bodies == ["a"]


def test_an_auto_delete_queue_ends_with_its_last_consumer(client, node):
    client.declare(auto_delete=True)
    client.publish("ab")
    getter = client.getter()
    assert getter.get() == ("a", 1)
    getter.unbind()
    first, second = client.consume(), client.consume()
    first.unbind()
    assert "q" in node.queues
    second.cancel()
    assert "q" not in node.queues


def test_a_declaration_just_behind_the_last_consumers_leaving_makes_a_new_queue(client, node):
    client.declare(auto_delete=True)
    client.publish("a")
    client.queues.unbind(client.consume().binding)
    assert client.declare(auto_delete=True) == ("q", 0, 0)
    assert "q" in node.queues


def test_a_consumer_that_comes_and_goes_late_does_not_end_an_auto_delete_queue(client, node):
    client.declare(auto_delete=True)
    client.queues.unbind(client.queues.bind(client.login, "q", 1, Sink(client)))
    node.wait(11_000)
    assert "q" in node.queues


def test_a_queue_expires_only_once_nothing_has_used_it(client, node):
    client.declare(arguments={"x-expires": 1000})
    for use in (client.counts, client.getter().get, client.consume):
        node.wait(900)
        used = use()
    node.wait(5000)
    used.cancel()
    node.wait(900)
    assert client.publish("a") == [None]
    node.wait(200)
    assert "q" not in node.queues


def test_only_changes_to_lasting_queues_are_audited(client, node):
    def actions():
        entries = node.core.status.state.audit.entries()
        return [each.action for each in entries if each.kind == "change"]

    client.declare()
    client.declare()
    client.purge()
    client.publish("a")
    client.purge()
    client.delete()
    client.delete()
    client.declare(auto_delete=True)
    client.delete()
    assert actions() == ["declare queue q", "purge queue q", "delete queue q"]


def test_a_flood_of_declarations_is_counted_but_a_loss_of_messages_always_has_its_entry(
    client, node, monkeypatch
):
    monkeypatch.setattr(audit, "_DECLARATIONS_AT_ONCE_MAX", 0.5)
    for name in "xyz":
        client.declare(name)
    client.publish("a", "z")
    client.delete("y")
    client.delete("z")
    node.wait(10_000)
    actions = {each.action for each in node.core.status.state.audit.entries()}
    assert actions == {"declare queue x", "delete queue z", "3 more declarations and deletions"}


def test_each_request_needs_its_right(node):
    node.run(commands.PutUser(TENANT, "ann", User(declare=("mine.*",), queues=("b",))))
    ann = Client(node, "ann")
    assert ann.declare("mine.1") == ("mine.1", 0, 0)
    assert (ann.counts("b"), ann.purge("b")) == ((0, 0), 0)
    refused = ann.declare("b"), ann.declare(""), ann.delete("b"), ann.purge("mine.1")
    assert {*refused, ann.counts("a")} == {"not-authorized"}
    assert ann.declare("mine.2", {"x-dead-letter-exchange": ""}) == "not-authorized"


def test_a_tenants_queues_are_limited(client, monkeypatch):
    monkeypatch.setattr(queue_commands.settings, "QUEUES_PER_TENANT_MAX", 3)
    assert [client.declare("x"), client.declare("y")] == [("x", 0, 0), "limit-reached"]
