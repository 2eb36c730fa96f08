"""The syntax of topics and names, and matching."""

import json
import tracemalloc
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq import InvalidInput, matches, queue_topic, topics
from meshmq.automaton import SIZE_MAX, TopicAutomaton
from meshmq.topics import SubscriptionTree
from meshmq_node.statemachine.settings import TenantSettings
from meshmq_node.statemachine.sites.remote_sites import RemoteSite, RemoteSites
from meshmq_node.statemachine.tenant import Tenant
from tests.support.paths import ROOT

CASES = json.loads((ROOT / "tests" / "data" / "wildcards.json").read_text("utf-8"))


@pytest.mark.parametrize(("subscription", "topic", "taken"), CASES["documented"] + CASES["chosen"])
def test_matching(subscription, topic, taken):
    assert matches(subscription, topic) is taken


@pytest.mark.parametrize(("subscriptions", "topic", "taken"), CASES["on_queues"])
def test_an_exception_keeps_a_message_off_its_own_queue_only(subscriptions, topic, taken):
    remote_sites = RemoteSites()
    remote_sites.sites |= {name: RemoteSite(name) for name in ("excepting", "other")}
    tenant = Tenant("default", TenantSettings(), remote_sites)
    for subscription in subscriptions:
        tenant.subscribe(("excepting", "q"), subscription)
    tenant.subscribe(("other", "q"), ">")
    assert tenant.route(topic).sites == (("excepting", "other") if taken else ("other",))


@pytest.mark.parametrize("text", ["a" * 250, "é" * 125, "/" * 127, "/a/b", "a//b", "a/", "*", " "])
def test_topics_at_the_limits_are_taken(text):
    assert topics.encode_topic(text) == text.encode()
    assert matches(text, text)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "empty"),
        ("a" * 251, "251 bytes"),
        ("é" * 126, "252 bytes"),
        ("/" * 128, "129 levels"),
        ("a/\0/b", "NUL"),
        ("a\udc80", "Unicode"),
        (b"a", "must be text"),
    ],
)
@pytest.mark.parametrize("check", [topics.encode_topic, topics.check_subscription])
def test_a_bad_topic_or_subscription_is_refused_with_its_fault(check, text, fault):
    with pytest.raises(InvalidInput, match=fault):
        check(text)


@pytest.mark.parametrize("text", ["#share/g/a", "#noexport/#share/g/a/>", "!#share/g/a"])
def test_a_queue_refuses_a_shared_subscription_by_name(text):
    with pytest.raises(InvalidInput, match="is shared") as caught:
        topics.check_subscription(text, on_queue=True)
    assert caught.value.code == "unsupported-subscription"


@pytest.mark.parametrize("text", ["#share/g/a/>", "#noexport/#share/g/a/>"])
def test_a_shared_subscription_matches_by_its_pattern(text):
    assert topics.share_of(text) == "#share/g/a/>"
    assert topics.matches(text, "a/b") and not topics.matches(text, "g/a/b")


@pytest.mark.parametrize(
    "text", ["#share/g", "#share//a", "#share/g*/a", "#share/g/#share/h/a", "#share/g/#noexport/a"]
)
def test_a_malformed_shared_subscription_is_refused(text):
    with pytest.raises(InvalidInput) as caught:
        topics.check_subscription(text)
    assert caught.value.code == "invalid-subscription"


@pytest.mark.parametrize("text", ["!", "#noexport/", "!#noexport/"])
def test_a_prefix_with_no_pattern_is_refused(text):
    with pytest.raises(InvalidInput, match="no pattern"):
        topics.check_subscription(text, on_queue=True)


@pytest.mark.parametrize("name", ["q" * 200, "é" * 120, "a/b", "50% off", "#DEAD_MSG_QUEUE"])
def test_every_queue_name_makes_a_valid_topic(name):
    assert topics.encode_topic(queue_topic(name)) == f"#P2P/QUE/{name}".encode()


@pytest.mark.parametrize(
    "name", ["", "q" * 201, "é" * 121, "a*", "a>", "a\n", "a//b", "/a", "..", "#own", "\ud800", 7]
)
def test_bad_queue_names_are_refused(name):
    with pytest.raises(InvalidInput) as caught:
        topics.check_queue_name(name)
    assert caught.value.code == "invalid-queue-name"


@pytest.mark.parametrize("name", ["", "a" * 64, "-a", ".a", "a b", "a/b", "é", "a\n"])
def test_bad_tenant_names_are_refused(name):
    with pytest.raises(InvalidInput, match="cannot name a tenant"):
        topics.check_name(name, "tenant")


def naive_match(pattern: str, topic: str) -> bool:
    wanted, levels = pattern.split("/"), topic.split("/")
    is_wild = wanted[0].endswith("*") or pattern == ">"
    if is_wild and topic.startswith("#P2P"):
        return False
    if is_wild and topic.startswith("$") and wanted[0] in ("*", ">"):
        return False
    if wanted[-1] == ">":
        wanted.pop()
        if len(levels) <= len(wanted):
            return False
    elif len(levels) != len(wanted):
        return False
    return all(
        level.startswith(want[:-1]) if want.endswith("*") else level == want
        for want, level in zip(wanted, levels, strict=False)
    )


LEVELS = ["a", "ab", "b", "", "*", "a*", "ab*", "**", ">", "$a", "$*", "#P2P", "#*"]
paths = st.lists(st.sampled_from(LEVELS), min_size=1, max_size=3).map("/".join)


@given(st.lists(st.tuples(paths, st.integers(0, 9)), max_size=40), st.lists(paths, min_size=10))
def test_the_tree_agrees_with_a_naive_matcher_as_it_grows_and_shrinks(entries, probes):
    tree = SubscriptionTree()
    for entry in entries:
        tree.add(*entry)
    while entries:
        for topic in probes:
            wanted = {target for pattern, target in entries if naive_match(pattern, topic)}
            assert sorted(tree.match(topic)) == sorted(wanted)
        tree.remove(*entries.pop(0))
    assert not tree


def automaton_of(tree, **options):
    return TopicAutomaton(tree, lambda match: sorted(tree.targets(match.patterns)), len, **options)


@pytest.mark.parametrize("size_max", [0, 300, SIZE_MAX])
@given(st.lists(st.tuples(paths, st.integers(0, 9)), max_size=30), st.lists(paths, min_size=8))
def test_the_automaton_agrees_with_the_tree_as_it_grows_and_shrinks(size_max, entries, probes):
    tree = SubscriptionTree()
    automaton = automaton_of(tree, size_max=size_max)
    probes += [pattern.replace("*", "b").replace(">", "a/b") for pattern, _ in entries[:8]]
    for change in (tree.add, tree.remove):
        for entry in entries:
            change(*entry)
            for topic in probes:
                assert automaton.look_up(topic) == sorted(tree.match(topic))


def test_new_topics_add_no_states_and_share_one_value():
    tree = SubscriptionTree()
    for number in range(10):
        tree.add(f"orders/*/org{number}/eu*/>", number)
    automaton = automaton_of(tree)
    first, size = automaton.look_up("orders/0/org3/eu0/0"), automaton.size
    for number in range(1, 1000):
        assert automaton.look_up(f"orders/{number}/org3/eu{number}/{number}") is first
    assert (first, automaton.size) == ([3], size)


def test_patterns_with_exponentially_many_states_keep_to_the_limit():
    """Each pattern names one level, so every subset of them is a state."""
    tree, random, size_max = SubscriptionTree(), Random(1), 2**15
    for at in range(24):
        tree.add("/".join("a" if each == at else "*" for each in range(24)), at)
    automaton = automaton_of(tree, size_max=size_max)
    tracemalloc.start()
    try:
        for _ in range(150):
            levels = random.choices("ab", k=24)
            wanted = [at for at, level in enumerate(levels) if level == "a"]
            assert automaton.look_up("/".join(levels)) == wanted
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The states of one topic are built before the limit is checked, and a reference has 8 bytes.
    assert peak < 2 * 8 * size_max
