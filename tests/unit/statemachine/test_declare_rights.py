"""The rights to exchanges, and to declare, delete and bind."""

from itertools import product

import pytest

from meshmq_node.base.exchange_topics import topic_for
from meshmq_node.statemachine.access import declaring
from meshmq_node.statemachine.access.rights import EVERYTHING, Rights
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding

ALL = (">",)


def missing(problem):
    """Return the setting that a refusal tells the administrator to change."""
    return problem and problem.remedy.split("`")[1]


def test_the_widest_rights_of_an_earlier_release_reach_no_exchange():
    rights = Rights("ann", "h", (">", "#P2P/>"), (">", "#P2P/>"), (">", "#*"), "viewer")
    for topic in (topic_for("orders", "new"), topic_for("amq.topic", "$x"), "#P2P/EXC//orders"):
        assert not rights.may_publish(topic)
        assert not rights.may_read(topic)
    assert missing(declaring.refuse_queue(rights, "q", None, None)) == "declare"
    assert missing(declaring.refuse_exchange(rights, "x", None)) == "declare"
    assert missing(declaring.refuse_binding(rights, ExchangeBinding("amq.topic", "q"))) == "declare"


def test_an_administrator_declares_but_reads_only_what_it_was_given():
    rights = Rights(role="admin")
    assert declaring.refuse_queue(rights, "q", None, None) is None
    assert missing(declaring.refuse_binding(rights, ExchangeBinding("x", "q"))) == "exchanges"
    assert declaring.refuse_binding(EVERYTHING, ExchangeBinding("x", "y", to_exchange=True)) is None


def test_an_exchange_is_granted_by_name_and_topics_only_make_exceptions():
    names = ("shop/>", "a b%", "$client-username-*", "!shop/hr")
    rights = Rights("ann", "h", ("!#P2P/EXC/ann-1/vip/>",), ("!#P2P/EXC/ann-2/>",), exchanges=names)
    for name, may in {"shop/eu": True, "a b%": True, "shop/hr": False, "bob-1": False}.items():
        assert rights.may_publish(topic_for(name, "k")) is may
        assert rights.may_read(topic_for(name, "")) is may
    assert rights.may_read(topic_for("ann-1", "vip.x"))
    assert not rights.may_publish(topic_for("ann-1", "vip.x"))
    assert not rights.may_publish("#P2P/EXC/%61nn-1/vip/x")
    assert rights.may_publish(topic_for("ann-2", "x"))
    assert not rights.may_read(topic_for("ann-2", "x"))
    assert rights.may_subscribe("#P2P/EXC/ann-1/>")
    assert not rights.may_subscribe("#P2P/EXC/ann-*/>")


def test_the_topic_exchange_is_no_way_around_the_rights_to_topics():
    rights = Rights(publish=("a/>",), exchanges=ALL, declare=ALL)
    assert rights.may_publish("#P2P/EXC/amq.topic/a/b")
    assert not rights.may_publish("#P2P/EXC/amq.topic/b/b")
    for key in ("a.b", "#P2P.EXC.x"):
        assert declaring.refuse_binding(rights, ExchangeBinding("amq.topic", "q", key))
    assert declaring.refuse_binding(rights, ExchangeBinding("x", "amq.topic", to_exchange=True))


def key_matches(key, words):
    if not key:
        return not words
    if key[0] == "#":
        return any(key_matches(key[1:], words[at:]) for at in range(len(words) + 1))
    return bool(words) and key[0] in ("*", words[0]) and key_matches(key[1:], words[1:])


def words_of(alphabet, most):
    return [each for count in range(1, most + 1) for each in product(alphabet, repeat=count)]


@pytest.mark.parametrize(
    "subscribe", [("a/>",), ("a", "a/>"), (">", "!a/b"), ("*/b",), ("a/*/>",), (">", "!*/*/b")]
)
def test_a_binding_to_the_topic_exchange_takes_nothing_that_may_not_be_read(subscribe):
    rights = Rights(subscribe=subscribe, declare=ALL)
    hidden = [each for each in words_of("abc", 4) if not rights.may_read("/".join(each))]
    allowed = [
        key
        for key in words_of("ab*#", 4)
        if not declaring.refuse_binding(rights, ExchangeBinding("amq.topic", "q", ".".join(key)))
    ]
    assert allowed
    assert [(key, each) for key in allowed for each in hidden if key_matches(key, each)] == []


@pytest.mark.parametrize(
    ("subscribe", "key", "lacks"),
    [
        (("a/>",), "a.#.b", None),
        (("a/>",), "a.#", "'a'"),
        (("a", "a/>"), "a.#", None),
        ((">",), "#", None),
        (("a/>",), "#noexport.a.b", "'#noexport/a/b'"),
        ((">",), "$reply.*.x", "'$reply/*/x'"),
        (("#P2P/>",), "#P2P.INBOX.*", "'#P2P.INBOX.*'"),
    ],
)
def test_a_refused_key_names_the_pattern_that_is_lacking(subscribe, key, lacks):
    rights = Rights(subscribe=subscribe, declare=ALL)
    problem = declaring.refuse_binding(rights, ExchangeBinding("amq.topic", "q", key))
    assert lacks in problem.message if lacks else problem is None


@pytest.mark.parametrize(
    ("granted", "exchange", "key", "setting"),
    [
        ({}, "theirs", None, "exchanges"),
        ({}, "theirs", "k", "exchanges"),
        ({}, "my-x", None, None),
        ({"publish": ("!#P2P/EXC/my-x/vip",)}, "my-x", None, "publish"),
        ({"publish": ("!#P2P/EXC/my-x/vip",)}, "my-x", "plain", None),
        ({}, "", "my-retry", None),
        ({}, "", "theirs", "queues"),
        ({}, "", None, "publish"),
        ({"queues": ALL}, "", None, None),
        ({"queues": (">", "!theirs")}, "", None, "publish"),
        ({"publish": ("a/>",)}, "amq.topic", "a.b", None),
        ({"publish": ("a/>",)}, "amq.topic", None, "publish"),
        ({"publish": ALL}, "amq.topic", None, None),
        ({"queues": ()}, "my-x", None, "queues"),
    ],
)
def test_dead_letters_go_only_where_their_declarer_may_publish(granted, exchange, key, setting):
    rights = Rights(**dict.fromkeys(("queues", "exchanges", "declare"), ("my-*",)) | granted)
    assert missing(declaring.refuse_queue(rights, "my-q", exchange, key)) == setting


def test_alternates_and_bindings_need_a_right_at_each_end():
    rights = Rights(exchanges=("my-*", "shared"), declare=("my-*", "unused"))
    assert declaring.refuse_exchange(rights, "my-x", "shared") is None
    assert missing(declaring.refuse_exchange(rights, "my-x", "theirs")) == "exchanges"
    assert missing(declaring.refuse_exchange(rights, "unused", "my-x")) == "exchanges"
    for source, destination, to_exchange, setting in [
        ("shared", "my-q", False, None),
        ("shared", "my-x", True, None),
        ("theirs", "my-q", False, "exchanges"),
        ("my-x", "theirs", False, "declare"),
        ("my-x", "shared", True, "declare"),
        ("my-x", "unused", True, "exchanges"),
    ]:
        binding = ExchangeBinding(source, destination, to_exchange=to_exchange)
        assert missing(declaring.refuse_binding(rights, binding)) == setting


def test_a_passive_declaration_needs_any_one_right():
    for setting in ("queues", "declare"):
        assert declaring.refuse_passive_queue(Rights(**{setting: ("q",)}), "q") is None
    assert declaring.refuse_passive_queue(Rights(publish=("#P2P/QUE/q",)), "q") is None
    assert declaring.refuse_passive_queue(Rights(queues=("q",)), "other")
    assert declaring.refuse_passive_exchange(Rights(), "amq.topic") is None
    assert declaring.refuse_passive_exchange(Rights(exchanges=("x",)), "x") is None
    assert declaring.refuse_passive_exchange(Rights(exchanges=("x",)), "other")
