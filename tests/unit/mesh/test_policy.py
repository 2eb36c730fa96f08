"""The lists that say which topics may leave or enter a site."""

import pytest

from meshmq_mesh.policy import CLOSED, Policy
from meshmq_mesh.topic_list import TopicList

TOPICS = ["a/1", "a/2", "b", "$c"]


@pytest.mark.parametrize(
    ("patterns", "allowed"),
    [
        (None, TOPICS),
        ((), []),
        (("a/>",), ["a/1", "a/2"]),
        (("!a/>",), ["b", "$c"]),
        (("a/>", "!a/2"), ["a/1"]),
        (("a/2", "!a/*"), []),
        (("b", "!b"), []),
        ((">",), ["a/1", "a/2", "b"]),
    ],
)
def test_a_list_allows_what_it_names_and_an_exception_always_wins(patterns, allowed):
    assert list(filter(TopicList(patterns).allows, TOPICS)) == allowed


@pytest.mark.parametrize(
    ("patterns", "attracted"),
    [((), []), (("!a/>",), []), (("#noexport/a/>", "a/1", "!#noexport/a/2"), ["a/1"])],
)
def test_a_queues_list_attracts_only_what_it_names(patterns, attracted):
    assert list(filter(TopicList(patterns).attracts, TOPICS)) == attracted


def test_a_list_for_one_site_replaces_the_general_one():
    policy = Policy(export=("!b",), export_to={"near": None, "far": ("a/1",)})
    assert [policy.may_export("b", site) for site in ("near", "far", "x")] == [True, False, False]
    assert [policy.may_export("a/2", site) for site in ("near", "far", "x")] == [True, False, True]


def test_the_closed_policy_lets_nothing_through():
    assert not any(CLOSED.may_export(topic, "x") or CLOSED.may_import(topic) for topic in TOPICS)
