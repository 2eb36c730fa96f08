"""Each thing that the adapter corrects in, or adds to, the Raft engine.

Every scenario runs twice: as the adapter is, when it must hold, and with its correction replaced
by what the engine does unaided, when it must not.
"""

import contextlib
import pickle

import pytest
from msgspec.structs import replace
from pysyncobj import SyncObj

from meshmq_consensus import engine, follower, leader, records, recovery, replica
from meshmq_consensus.elections import Elections
from meshmq_consensus.follower import Follower
from meshmq_consensus.leader import Leader
from meshmq_consensus.log import Log, Sizes
from meshmq_consensus.membership import Member
from meshmq_consensus.messages import Append, Appended, Offer, Rejected, SnapshotChunk, Vote
from meshmq_consensus.replica import Replica
from meshmq_consensus.store import Store
from tests.support.replicas import Replicas

SCENARIOS = []


def without(owner, name, stock):
    def register(scenario):
        SCENARIOS.append(pytest.param(scenario, (owner, name, stock), id=scenario.__name__))
        return scenario

    return register


def led_by_a(voters="ABC", **options):
    site = Replicas(voters, **options)
    site.elect(voters)
    return site


def waiting(site, sender, receiver, kind):
    return [message for message in site.mail[sender, receiver] if isinstance(message, kind)]


def without_member(site, name, *removed):
    membership = site[name].log.membership
    for each in removed:
        membership = membership.without(each)
    return membership


def left_behind():
    """C has heard nothing of entries that A has committed and compacted."""
    site = led_by_a()
    site.propose("A", b"one", b"two", b"three")
    site.exchange("AB")
    site.compact("A")
    site.mail.clear()
    return site


@without(Follower, "_without_held_entries", lambda self, append: append)
def a_resent_append_cuts_off_nothing():
    site = led_by_a()
    site.propose("A", b"x", b"y")
    first = waiting(site, "A", "B", Append)[0]
    site.deliver("A", "B")
    site.deliver("B", "A")
    assert site.applied("A") == [b"x", b"y"]
    site.deliver("A", "B", first)
    site.elect("BC")
    assert site.applied("B") == [b"x", b"y"]


@without(recovery, "_scan_log", lambda *arguments: None)
def a_restart_between_snapshot_and_trim_keeps_the_log():
    site = led_by_a()
    site.propose("A", b"a")
    site.exchange("ABC")
    site.propose("A", b"b")
    site.deliver("A", "B")
    site.deliver("B", "A")
    assert site.applied("A") == [b"a", b"b"]
    site.nodes["B"].take_snapshot()
    write, _trim = site.nodes["B"].workers[1].jobs[0]
    write()
    site.restart("B")
    site.elect("BC")
    assert site.applied("B") == [b"a", b"b"]


@without(Follower, "_log_covers", lambda self, last: False)
def a_snapshot_never_replaces_a_longer_matching_log():
    site = led_by_a()
    site.propose("A", b"a")
    site.exchange("ABC")
    site.compact("A")
    store = site["A"].store
    late_offer = Offer(
        store.log.term, (store.header.term, store.header.index), store.snapshot_bytes
    )
    site.propose("A", b"b")
    site.exchange("AB")
    acknowledged = site["B"].log.last_index
    site.deliver("A", "B", late_offer)
    site.exchange("AB")
    assert site["B"].log.last_index == acknowledged


@without(Follower, "_verified_commit_index", lambda self, message: 1000)
def a_snapshot_on_its_way_commits_no_unverified_entry():
    site = led_by_a()
    site.propose("A", b"never committed")
    site.elect("BC")
    site.propose("B", b"a", b"b", b"c")
    site.exchange("BC")
    site.compact("B")
    site.mail.clear()
    for _ in range(6):
        site.exchange("AB", rounds=1, seconds=0.6)
        assert b"never committed" not in site.applied("A")
    assert site.applied("A") == [b"a", b"b", b"c"]


@without(Replica, "_is_safe_change", lambda self, new: True)
def overlapping_membership_changes_cannot_split_a_site():
    site = led_by_a("ABCDE")
    site["A"].change_membership(without_member(site, "A", "D"))
    site["A"].change_membership(without_member(site, "A", "E"))
    site.propose("A", b"left")
    site.exchange("AB")
    site.elect("CDE")
    site.propose("C", b"right")
    site.exchange("CDE")
    assert (site.applied("A"), site.applied("C")) == ([], [b"right"])


@without(Replica, "_is_safe_change", lambda self, new: True)
def membership_waits_for_a_commit_in_the_leaders_term():
    site = Replicas()
    site.now = 1
    site.step("A", timers=True)
    while not site["A"].leading:
        site.deliver("A", "B")
        site.deliver("B", "A")
    assert not site["A"].change_membership(without_member(site, "A", "C"))
    site.exchange("ABC")
    assert site["A"].change_membership(without_member(site, "A", "C"))


@without(Replica, "_is_safe_change", lambda self, new: True)
def a_leader_transfers_leadership_before_it_is_removed():
    site = led_by_a()
    assert not site["A"].change_membership(without_member(site, "A", "A"))
    assert site["A"].transfer_leadership()
    site.exchange("ABC")  # No time passes, so the followers still count on A.
    (transferee,) = (name for name in "BC" if site[name].leading)
    assert site[transferee].change_membership(without_member(site, transferee, "A"))
    site.propose(transferee, b"after")
    site.exchange("BC")
    assert site.applied("B") == site.applied("C") == [b"after"]


def _keeping_memberships(forget_from):
    def forget(log, index):
        memberships = list(log._memberships)
        forget_from(log, index)
        log._memberships = memberships

    return forget


@without(Log, "forget_from", _keeping_memberships(Log.forget_from))
def voters_follow_the_log_through_a_restart_and_a_cut():
    site = led_by_a()
    site["A"].change_membership(without_member(site, "A", "C"))
    site.step("A")
    site.restart("A")
    assert site["A"].log.membership.voters == ["A", "B"]
    site.elect("BC")
    site.exchange("ABC", seconds=0.3)
    assert site["A"].log.membership.voters == ["A", "B", "C"]


@without(follower, "replace", lambda rejection, hint: rejection)
def a_long_divergent_tail_is_mended_in_a_few_round_trips():
    site = led_by_a(sizes=Sizes())
    site.propose("A", *[b"stale"] * 40)
    site.elect("BC")
    site.propose("B", *[b"fresh"] * 50)
    site.exchange("BC")
    site.mail.clear()
    site["B"].connected("A")
    site.exchange("AB", rounds=5)
    assert site.applied("A") == [b"fresh"] * 50


@without(Leader, "_is_fresh_rejection", lambda self, progress, rejection: True)
def late_rejections_do_not_overwrite_the_back_off():
    site = led_by_a(sizes=Sizes())
    site.propose("A", b"a", b"b", b"c")
    site.mail["A", "B"].remove(waiting(site, "A", "B", Append)[0])
    site.deliver("A", "B")
    first, late = waiting(site, "B", "A", Rejected)
    site.mail.clear()
    site.deliver("B", "A", first)
    site.exchange("AB")
    assert site.applied("B") == [b"a", b"b", b"c"]
    site.deliver("B", "A", late)
    assert site["A"].leading.followers["B"].match_index == site["A"].log.last_index


@without(Replica, "_is_stale", lambda self, message: False)
def a_reply_from_an_earlier_term_commits_nothing():
    site = led_by_a("ABCDE")
    site.propose("A", *[b"old"] * 6)
    site.deliver("A", "B")
    late = waiting(site, "B", "A", Appended)[-1]
    site.elect("CDE")
    site.exchange("ACDE", seconds=0.3)
    site.elect("ADE")
    site.propose("A", b"new")
    site.deliver("A", "D")
    site.deliver("D", "A")
    site.deliver("B", "A", late)
    assert site.applied("A") == []  # Only A and D hold it.


@without(Elections, "_record_vote", lambda self, peer, vote: True)
def a_repeated_vote_counts_once():
    site = Replicas("ABCDE")
    site.now = 1
    site.step("A", timers=True)
    for name in "BC":
        site.deliver("A", name)
        site.deliver(name, "A")
    site.deliver("A", "B")
    (vote,) = waiting(site, "B", "A", Vote)
    site.deliver("B", "A", vote, vote)
    assert not site["A"].leading


def _unchecked(data, path, offset):
    return data[records.RECORD_HEADER_BYTES :][: int.from_bytes(data[4:8], "little")]


@without(records, "open_record", _unchecked)
def a_damaged_snapshot_is_fetched_again_and_comes_with_its_bodies():
    site = left_behind()
    while not (chunks := waiting(site, "A", "C", SnapshotChunk)):
        site.now += 0.2
        site.deliver("A", "C")
        site.deliver("C", "A")
    site.mail.clear()
    data = chunks[0].data
    site.deliver("A", "C", replace(chunks[0], data=data[:-1] + bytes([data[-1] ^ 1])))
    for _ in range(12):
        site.exchange("ABC", rounds=1, seconds=0.6)
        if site["A"].wants_snapshot:
            site.compact("A")
    site.restart("C", power_cut=True)
    assert site.applied("C") == [b"one", b"two", b"three"]


def _swallowing(installed):
    def swallow(self, snapshot):
        with contextlib.suppress(ValueError):
            installed(self, snapshot)

    return swallow


@without(Replica, "_installed", _swallowing(Replica._installed))
def a_snapshot_that_fails_to_load_stops_the_node():
    def fail(snapshot):
        raise ValueError("cannot load")

    site, stopped = left_behind(), False
    site["C"]._on_installed = fail
    try:
        site.exchange("AC", seconds=0.6)
    except ValueError:
        stopped = True
    assert stopped
    assert site["A"].leading.followers["C"].match_index < site["A"].store.header.index


@without(Replica, "_version_to_sync", lambda self, message: 0)
def no_reply_runs_ahead_of_its_sync():
    site = led_by_a()
    site.nodes["B"].is_disk_held = True
    site.propose("A", b"x")
    site.exchange("AB")
    assert site.applied("A") == []
    site.nodes["B"].is_disk_held = False
    site.exchange("AB")
    assert site.applied("A") == [b"x"]


@without(Replica, "_version_to_sync", lambda self, message: 0)
def no_vote_runs_ahead_of_its_sync():
    site = Replicas()
    site.now = 1
    site.nodes["B"].is_disk_held = True
    site.step("A", timers=True)
    site.exchange("AB")
    assert site["B"].log.vote == "A" and not site["A"].leading
    site.nodes["B"].is_disk_held = False
    site.exchange("AB")
    assert site["A"].leading


def _counting_unsynced(get_entries):
    def get(self, index, count=2):
        return [(b"", index, self.log.term_at(index))] if count == 1 else get_entries(self, index)

    return get


GET_ENTRIES = "_SyncObj__getEntries"


@without(engine._Stripped, GET_ENTRIES, _counting_unsynced(getattr(engine._Stripped, GET_ENTRIES)))
def a_leader_counts_its_own_copy_only_once_it_is_synced():
    site = led_by_a()
    site.propose("A", b"synced")
    site.nodes["A"].is_disk_held = True
    site.propose("A", b"unsynced")
    site.exchange("AB")
    assert site.applied("B") == [b"synced"]


@without(Elections, "_may_campaign", lambda self: True)
def a_learner_never_campaigns_and_is_not_counted():
    site = led_by_a("A", others="L")
    learner = Member("L", "L", "L", voter=False)
    assert site["A"].change_membership(site["A"].log.membership.with_member(learner))
    site.propose("A", b"x")
    assert site.applied("A") == [b"x"]
    site.exchange("AL", seconds=0.6)
    assert site.applied("L") == [b"x"]
    site.mail.clear()
    site.now += 60
    site.step("L", timers=True)
    assert not site.mail["L", "A"] and not site["L"].leading


def _indexing(receive):
    def index_first(self, peer, message, now):
        assert peer in self.followers, "the engine raises KeyError here"
        receive(self, peer, message, now)

    return index_first


@without(Leader, "receive", _indexing(Leader.receive))
def a_reply_from_a_removed_node_is_dropped():
    site = led_by_a()
    site.propose("A", b"x")
    site.deliver("A", "C")
    assert site["A"].change_membership(without_member(site, "A", "C"))
    site.deliver("C", "A")
    assert site.applied("A") == []


@without(Elections, "_start_pre_vote", Elections._campaign)
def a_node_that_was_cut_off_does_not_depose_the_leader():
    site = led_by_a()
    term = site["A"].log.term
    for _ in range(10):
        site.exchange("AB", rounds=1, seconds=1)
        site.step("C", timers=True)
    site.exchange("ABC", seconds=0.1)
    assert site["A"].leading and site["A"].log.term == site["C"].log.term == term


@without(Elections, "_defer_to_rival", lambda *arguments: None)
def two_followers_that_ask_at_once_do_not_split_the_vote():
    site = led_by_a()
    site.mail.clear()
    site.now += 3
    for name in "BC":
        site.step(name, timers=True)
    for _ in range(4):  # Each round, their messages cross on the way.
        to_c, to_b = site.mail.pop(("B", "C"), ()), site.mail.pop(("C", "B"), ())
        for sender, receiver, crossing in (("B", "C", to_c), ("C", "B", to_b)):
            if crossing:
                site.deliver(sender, receiver, *crossing)
    assert site["B"].leading


@without(Leader, "has_quorum", lambda self, now: True)
def a_leader_that_is_cut_off_steps_down():
    site = led_by_a()
    site.now += 3
    site.step("A")
    assert not site["A"].propose(b"x")


@without(Leader, "_announce_commit", lambda *arguments: None)
def followers_learn_of_a_commit_without_a_heartbeat():
    site = led_by_a()
    site.propose("A", b"x")
    site.exchange("ABC")
    assert site.applied("B") == site.applied("C") == [b"x"]


@without(replica, "SLICE_BYTES", 2**60)
def a_backlog_is_applied_in_slices():
    site = led_by_a("A", sizes=Sizes())
    site.propose("A", *[bytes(100_000)] * 20)
    site.propose("A", b"last")
    site.restart("A")
    assert 0 < len(list(site["A"].take_committed())) < 5


@without(Leader, "_has_room", lambda self, progress: True)
def a_slow_follower_is_sent_a_bounded_amount():
    site = led_by_a(sizes=Sizes())
    site.propose("A", *[bytes(250_000)] * 60)
    sent = sum(len(data) for each in waiting(site, "A", "C", Append) for *_, data in each.entries)
    assert sent < leader.IN_FLIGHT_BYTES_MAX + leader.MESSAGE_BYTES
    site.exchange("AC", rounds=20)
    assert len(site.applied("C")) == 60


def _whole_tail(self, index, count=None):
    end = self.log.last_index + 1 if count is None else index + count
    return [(b"", at, self.log.term_at(at)) for at in range(index, end)]


@without(engine._Stripped, GET_ENTRIES, _whole_tail)
def matching_an_append_does_not_copy_the_tail():
    site = led_by_a(sizes=Sizes())
    site.propose("A", *[b"x"] * 100)
    site.exchange("AB")
    assert len(getattr(site["B"]._engine._core, GET_ENTRIES)(2)) <= 2


def _no_tail(choose):
    return lambda self, index, keep: choose(self, index, keep._replace(bytes=0, from_index=2**60))


@without(Store, "_choose_log_serial", _no_tail(Store._choose_log_serial))
def compaction_keeps_a_tail_for_a_follower_that_is_a_little_behind():
    site = led_by_a(sizes=Sizes(segment_bytes=1))
    site.propose("A", b"a", b"b", b"c")
    site.exchange("AB")
    site.compact("A")
    site.mail.clear()
    site.exchange("ABC", seconds=0.6)
    assert site.applied("C") == [b"a", b"b", b"c"]
    assert site["C"].store.header.index == 1  # It needed no snapshot.


@pytest.mark.parametrize(("scenario", "stock"), SCENARIOS)
def test_a_scenario_passes_with_the_correction(scenario, stock):
    scenario()


@pytest.mark.pure
@pytest.mark.parametrize(("scenario", "stock"), SCENARIOS)
def test_a_scenario_fails_without_the_correction(scenario, stock, monkeypatch):
    monkeypatch.setattr(*stock)
    with pytest.raises(AssertionError):
        scenario()


def test_nothing_is_pickled_even_for_an_entry_that_the_engine_would_send_in_chunks(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("pickle was used")

    for module in (pickle, __import__("pysyncobj.pickle").pickle):
        monkeypatch.setattr(module, "dumps", refuse)
        monkeypatch.setattr(module, "loads", refuse)
    site = left_behind()
    large = bytes(2**21)
    site.propose("A", large)
    site.exchange("ABC", rounds=12, seconds=0.6)
    assert site.applied("C") == [b"one", b"two", b"three", large]


def test_every_private_name_that_is_replaced_exists_in_the_pinned_engine():
    replaced = [name for name in vars(engine._Stripped) if name.startswith(("_SyncObj", "_check"))]
    assert len(replaced) > 5
    assert [name for name in replaced if not hasattr(SyncObj, name)] == []
