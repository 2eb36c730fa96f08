"""Permission patterns against brute force, password hashes, rate limits and the audit queue."""

from itertools import product
from random import Random
from types import SimpleNamespace

import pytest

from meshmq_node.base.context import Clock
from meshmq_node.gateway.security import hashing
from meshmq_node.gateway.security.audit import Auditor
from meshmq_node.gateway.security.limits import Limits
from meshmq_node.statemachine.access.patterns import Patterns
from meshmq_node.statemachine.settings import TenantSettings
from meshmq_node.statemachine.state import State

# Whatever one pattern takes and another does not, one of these topics shows it.
LEVELS = "a", "ab", "abz", "az", "z", ">", "$"
TOPICS = ["/".join(each) for depth in (1, 2, 3) for each in product(LEVELS, repeat=depth)]
PATTERN_LEVELS = "a", "ab", "a*", "ab*", "*", ">", "$"


def takes(pattern, topic):
    (head, _, rest), (level, slash, below) = pattern.partition("/"), topic.partition("/")
    if pattern == ">":
        return True
    fits = level.startswith(head[:-1]) if head.endswith("*") else level == head
    return fits and (takes(rest, below) if rest and slash else not (rest or slash))


def test_patterns_agree_with_brute_force():
    every = ["/".join(each) for depth in (1, 2) for each in product(PATTERN_LEVELS, repeat=depth)]
    taken = {pattern: {each for each in TOPICS if takes(pattern, each)} for pattern in every}
    for seed in range(200):
        random = Random(seed)
        grants, exceptions = (random.sample(every, random.randint(0, most)) for most in (4, 2))
        given = [*(f"!{each}" for each in exceptions), *grants]
        random.shuffle(given)
        # With this user, the variable stands for a level that the patterns have anyway.
        patterns = Patterns(tuple(each.replace("ab", "$client-username") for each in given), "ab")
        granted = set().union(*map(taken.get, grants))
        excepted = set().union(*map(taken.get, exceptions))
        assert set(filter(patterns.allows, TOPICS)) == granted - excepted, given
        assert set(filter(patterns.forbids, TOPICS)) == excepted, given
        for asked, topics in taken.items():
            is_inside = [any(topics <= taken[p] for p in some) for some in (grants, exceptions)]
            assert patterns.covers(asked) == (is_inside == [True, False]), (given, asked)
            assert patterns.has_exception_in(asked) == bool(topics & excepted), (given, asked)


def test_only_so_many_users_have_an_automaton_and_the_others_get_the_same_answers():
    users = [Patterns((f"{number}/>", "!*/secret"), "") for number in range(750)]
    for _ in range(2):
        for number, patterns in enumerate(users):
            assert all(patterns.allows(f"{number}/{each}") for each in range(64))
            assert not patterns.allows(f"{number}/secret") and not patterns.allows("other/1")
    sizes = [each._automaton.size_limit for each in users if each._automaton is not None]
    assert 2**21 < sum(sizes) <= 2**22


@pytest.mark.parametrize("user", ["", "*", ">", "a*", "a/b", "!a", "#P2P"])
def test_an_odd_name_gains_nothing_and_escapes_no_exception(user):
    topics = [*TOPICS, f"a/{user}", f"{user}/a"]
    grants = Patterns(("$client-username/>", "a/$client-username"), user)
    assert not any(map(grants.allows, topics))
    assert not Patterns((">", "!a/$client-username"), user).allows("a/z")


def test_no_wildcard_takes_the_brokers_own_topics():
    assert not Patterns((">", "*/>", "#*/>"), "ann").allows("#P2P/QUE/q")
    assert Patterns(("#P2P/QUE/*",), "ann").allows("#P2P/QUE/q")


def test_a_hash_is_salted_argon2id():
    first, second = hashing.hash_password("wörd"), hashing.hash_password("wörd")
    assert first.startswith("$argon2id$")
    assert first != second
    assert [hashing.verify(first, each) for each in ("wörd", "word")] == [True, False]


def test_a_rate_allows_a_seconds_worth_at_once_and_saves_up_no_more():
    limits, tenant = (
        Limits(),
        SimpleNamespace(name="a", settings=TenantSettings(max_publish_rate=8)),
    )
    asked = [(0, 5), (0, 5), (0.5, 9), (0.5625, 9), (0.625, 9), (100, 99)]
    assert [limits.allowance(tenant, count, now) for now, count in asked] == [5, 3, 4, 0, 1, 8]


def test_audit_entries_wait_for_a_quorum_and_those_left_out_are_counted():
    sent = []
    batcher = SimpleNamespace(
        is_full=lambda: False, submit=lambda command: sent.extend(command.entries)
    )
    status = SimpleNamespace(
        clock=Clock(), me=SimpleNamespace(name="eu1"), state=State(), has_quorum=False
    )
    auditor = Auditor(status, batcher, lambda audit: SimpleNamespace(audit=audit, is_audited=False))
    auditor.close_change(auditor.open_change("t", "ann", "here", "PUT \udcff"), "done")
    for kind in ("denial",) * 205 + ("login",):
        auditor.refusal(kind, "t", "ann", "here", "an action", "a reason")
    auditor.step()
    assert sent == []
    status.has_quorum, status.clock.now = True, status.clock.now + 1
    auditor.step()
    assert [each.kind for each in sent] == ["change", *["denial"] * 200, "login", "omitted"]
    assert (sent[0].action, sent[-1].action) == ("PUT \\udcff", "5 more refusals")
    sent.clear()
    for _ in range(99):
        auditor.refusal("denial", "t", "ann", "here", "an action", "a reason")
    auditor.step()
    assert len(sent) == 20
