"""Users outlast snapshots, and a right that is taken away stays so across faults."""

from collections import Counter

import pytest

from meshmq_node.gateway.security.access import Access
from meshmq_node.statemachine.access.users import REFUSALS_KEPT, AuditEntry, Profile, User
from meshmq_node.statemachine.commands import Audit, PutProfile, PutUser
from tests.simulator import runner
from tests.simulator.users import WorldWithUsers
from tests.support.state_machine import Site

SEEDS = range(1, 4)


@pytest.fixture
def run_seed(monkeypatch):
    monkeypatch.setattr(runner, "world_for", WorldWithUsers)
    return runner.run_seed


def test_no_node_goes_back_to_a_right_or_a_password_that_was_taken_away(run_seed):
    counts = Counter()
    for run in map(run_seed, SEEDS):
        assert run.error is None, run.seed
        counts += run.counts
    assert counts["a user's messages: accepted"] and counts["a user's messages: not-authorized"]
    assert all(counts[f"logins by password: {each}"] for each in ("new", "old", "retired"))


def test_a_node_that_refused_an_old_password_would_be_caught(run_seed, monkeypatch):
    monkeypatch.setattr(User, "password_hashes", property(lambda user: (user.password_hash,)))
    assert any("refused valid password" in str(run_seed(seed).error) for seed in SEEDS)


@pytest.mark.pure
def test_a_node_that_let_users_in_before_catching_up_would_be_caught(run_seed, monkeypatch):
    monkeypatch.setattr(Access, "knows_users", True)
    assert any("went back" in str(run_seed(seed).error) for seed in SEEDS)


def test_a_snapshot_keeps_users_profiles_and_the_audit_log():
    site, profile = Site(), Profile(("a/>",), ("b/>",))
    ann = User("a hash", queues=("q",), role="viewer", enabled=False, profile="p")
    change, failure, denial = (
        AuditEntry(1, "eu1", kind, "default", "ann", "here", "an action", "an outcome")
        for kind in ("change", "login", "denial")
    )
    for command in (
        PutProfile("default", "p", profile),
        PutUser("default", "ann", ann),
        PutUser("default", "bob", User()),
        PutUser("default", "bob", None),
        Audit([change, failure, *[denial] * (REFUSALS_KEPT + 1)]),
    ):
        assert site.run(command) is None
    site.restore()
    tenant = site.state.tenants["default"]
    assert (tenant.users, tenant.profiles, tenant.is_guarded) == (
        {"ann": ann},
        {"p": profile},
        True,
    )
    assert site.state.audit.entries() == [change, failure, *[denial] * REFUSALS_KEPT]
