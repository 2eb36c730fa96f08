"""The table of queue kinds, and the state machine's use of it."""

import pytest

from meshmq import topics
from meshmq.errors import InvalidInput
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.queue import Queue

NAMES = {
    "queue": "orders",
    "dead-letter": "#DEAD_MSG_QUEUE",
    "temporary": "#P2P/QTMP/mine",
    "topic-endpoint": "#ENDPOINT/red",
    "mqtt-session": "#MQTT/sensor",
    "mqtt-group": "#SHARE/workers%2Fjobs",
    "rule": "#RULE/shape",
    "pending-dead-letters": "#DLX/pending",
    "outbox": "#OUTBOX/us",
    "reserved": "#other",
}
MQTT = {"mqtt-session", "mqtt-group"}
KINDS_WITH_RULE = {
    "is_created_by_admin": {"queue", "topic-endpoint"},
    "is_created_by_binding": {"temporary", "topic-endpoint"},
    "is_deletable": NAMES.keys() - {"dead-letter", "pending-dead-letters", "outbox"},
    "is_read_only": {"pending-dead-letters", "outbox"},
    "is_browsable": NAMES.keys() - {"topic-endpoint"},
    "is_addressable": {"queue", "dead-letter", "temporary"},
    "is_dead_letter_target": {"queue", "dead-letter"},
    "has_own_consumer": {"temporary", "rule", "pending-dead-letters", "outbox", *MQTT},
    "is_mqtt": MQTT,
    "is_filled_by_client": {"temporary", "topic-endpoint", *MQTT},
    "is_shared_by_users": {"topic-endpoint", "mqtt-group"},
    "is_optional_destination": {"mqtt-session"},
    "has_metrics": NAMES.keys() - {"temporary", *MQTT},
}


@pytest.mark.parametrize(("label", "name"), NAMES.items())
def test_a_name_gives_its_kind(label, name):
    assert kind_of(name).label == label
    assert Queue("default", name, 1).kind is kind_of(name)


@pytest.mark.parametrize(("rule", "labels"), KINDS_WITH_RULE.items())
def test_each_rule_holds_for_these_kinds_only(rule, labels):
    assert {kind.label for kind in QueueKind if getattr(kind, rule)} == labels


def test_every_kind_and_rule_is_checked_here():
    rules = {name for name in vars(QueueKind.ORDINARY) if name.startswith(("is_", "has_"))}
    assert rules == KINDS_WITH_RULE.keys()
    assert [kind.label for kind in QueueKind] == list(NAMES)


@pytest.mark.parametrize("name", ["", "a/#MQTT/b", "MQTT/b", " #RULE/a"])
def test_only_a_leading_hash_makes_a_name_special(name):
    assert kind_of(name) is QueueKind.ORDINARY


@pytest.mark.parametrize("name", ["#", "#DEAD_MSG_QUEUE/a", "#MQTT", "#share/a", "#P2P/QUE/a"])
def test_a_near_miss_is_reserved_and_cannot_name_a_queue(name):
    assert kind_of(name) is QueueKind.RESERVED
    with pytest.raises(InvalidInput):
        topics.check_queue_name(name)


@pytest.mark.parametrize("label", [label for label in NAMES if label != "reserved"])
def test_the_client_accepts_a_name_of_every_real_kind(label):
    assert topics.queue_topic(NAMES[label]) == "#P2P/QUE/" + NAMES[label]


def test_a_short_name_and_a_queue_name_convert_both_ways():
    assert QueueKind.TOPIC_ENDPOINT.queue_name("red") == "#ENDPOINT/red"
    assert QueueKind.TOPIC_ENDPOINT.short_name("#ENDPOINT/red") == "red"
    assert QueueKind.TOPIC_ENDPOINT.short_name("orders") == "orders"
