"""Commits, swaps and takeovers with a standby: voters A, B and C, and standby nodes X, Y and Z."""

import pytest
from msgspec.structs import replace

from meshmq_consensus.elections import era_of
from meshmq_consensus.membership import Member
from meshmq_node.cluster import fencing
from tests.support.replicas import Replicas

ALL = "ABCXYZ"


def change(site, leader, group, **changes):
    assert site[leader].change_membership(replace(site[leader].log.membership, **changes))
    site.exchange(group)


@pytest.fixture
def site():
    site = Replicas("ABC", "XYZ")
    site.elect("ABC")
    for name in "XYZ":
        for counted in (False, True):
            member = Member(name, name, name, voter=counted, is_standby=True)
            assert site["A"].change_membership(site["A"].log.membership.with_member(member))
            site.exchange(ALL, rounds=12, seconds=0.1)
    return site


def take_over(site, name, group):
    site.mail.clear()
    wins = []
    site[name].take_over(b"begin", lambda: wins.append(name))
    site.exchange(group)
    return bool(wins)


def test_sync_commits_only_what_most_voters_and_most_standby_nodes_have(site):
    site.propose("A", b"one")
    site.exchange("ABCX")
    assert site.applied("A") == []
    site.exchange("AY")
    assert site.applied("A") == [b"one"]
    site.propose("A", b"two")
    site.exchange("AXYZ")
    assert site.applied("A") == [b"one"]


def test_a_lone_voter_waits_for_its_standby_too():
    site = Replicas("A", "X")
    site.elect("A")
    member = Member("X", "X", "X", is_standby=True)
    assert site["A"].change_membership(site["A"].log.membership.with_member(member))
    site.propose("A", b"one")
    assert site.applied("A") == []
    site.exchange("AX", rounds=12, seconds=0.1)
    assert site.applied("A") == [b"one"]


def test_a_new_leader_can_choose_async_though_it_has_committed_nothing(site):
    site.elect("BAC")
    site.propose("B", b"one")
    site.exchange("ABC")
    assert site.applied("B") == []
    change(site, "B", "ABC", is_async=True)
    assert site.applied("B") == [b"one"]


def test_a_takeover_trusts_sync_only_once_that_mode_is_committed(site):
    def is_in_doubt():
        replica = site["X"]
        return fencing.is_in_doubt(replica.log, fencing.fork_of(replica.log, replica.commit_index))

    change(site, "A", ALL, is_async=True)
    change(site, "A", "AXYZ", is_async=False)
    assert site["X"].log.membership.awaits_standby and is_in_doubt()
    site.exchange(ALL, rounds=24, seconds=0.1)
    assert not is_in_doubt()


def test_a_standby_never_elects_itself(site):
    for _ in range(5):
        site.now += 3
        for name in "XYZ":
            site.step(name, timers=True)
        site.exchange("XYZ")
    assert not any(site[name].leading for name in "XYZ")


def test_a_takeover_needs_the_longest_log_of_most_standby_nodes(site):
    site.propose("A", b"one")
    site.exchange("ABYZ")
    assert site.applied("A") == [b"one"]
    assert not take_over(site, "X", "XY")
    assert not take_over(site, "Y", "Y")
    assert take_over(site, "Y", "XY")
    assert site.applied("X") == site.applied("Y") == [b"one", b"begin"]
    assert site["X"].log.membership.voters == list("XYZ")


def test_the_old_voters_neither_commit_after_a_takeover_nor_follow_it(site):
    site.elect("BAC")
    assert take_over(site, "X", "XY")
    site.mail.clear()
    site.propose("B", b"late")
    site.exchange(ALL, rounds=4, seconds=0.1)
    assert site.applied("B") == []
    assert [era_of(site[name].log.term) for name in ALL] == [0, 0, 0, 1, 1, 0]
    site["Z"].enter_era(site["X"].log.term)
    site["X"].connected("Z")
    site.exchange("XYZ", rounds=16, seconds=0.1)
    assert site.applied("Z") == [b"begin"]


def test_a_swap_moves_the_votes_to_the_standby(site):
    change(site, "A", ALL, is_swapping=True)
    assert site["A"].transfer_leadership(to_standby=True)
    site.exchange(ALL)
    (leader,) = [name for name in ALL if site[name].leading]
    assert site[leader].change_membership(site[leader].log.membership.swapped())
    site.propose(leader, b"one")
    site.exchange(ALL)
    assert site["A"].log.membership.voters == list("XYZ")
    assert site["A"].log.membership.standbys == list("ABC")
    assert site.applied("A") == [b"one"]


@pytest.mark.parametrize("group", ["ABCX", "XYZA"])
def test_during_a_swap_most_of_all_nodes_are_not_enough(site, group):
    change(site, "A", ALL, is_async=True)
    change(site, "A", ALL, is_swapping=True)
    site.propose("A", b"one")
    site.exchange(group)
    assert site.applied("A") == []
    site.restart("A")
    with pytest.raises(AssertionError, match="was not elected"):
        site.elect(group)


def test_a_swap_is_called_off_only_by_a_leader_that_has_committed(site):
    change(site, "A", "ABC", is_swapping=True)
    change(site, "A", ALL, is_swapping=False)
    change(site, "A", ALL, is_swapping=True)
    site["A"].transfer_leadership()
    while not (leaders := [name for name in "BC" if site[name].leading]):
        site.exchange(ALL, rounds=1)
    leader = site[leaders[0]]
    assert not leader.change_membership(replace(leader.log.membership, is_swapping=False))
