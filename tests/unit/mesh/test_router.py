"""How subscriptions and messages propagate, with routers joined in memory."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq.errors import InvalidInput
from meshmq_mesh.frames import (
    HOPS_MAX,
    Advert,
    Digest,
    Direct,
    Interest,
    Origin,
    SiteToSite,
    Subject,
)
from meshmq_mesh.policy import Policy
from tests.support.in_memory_routers import STAMP, RouterNetwork

ORIGIN = Origin("a", "a-life", None)
PACKED = envelope.pack(b"t", b"", b"")


def test_one_copy_crosses_a_link_and_only_while_it_is_wanted():
    net = RouterNetwork("a1-b1 b1-b2 b1-b3 b2-b3")
    net.set_interest("b2", "t/>")
    net.set_interest("b3", "t/*")
    assert net.publish("a1", "t/1") == ["a1-b1", "b1-b2", "b1-b3"]
    assert net["b2"].topics == net["b3"].topics == ["t/1"]
    assert net.publish("a1", "other") == net.publish("a1", "t/1", tenant="other") == []
    net.set_interest("b2", "t/>", False)
    net.set_interest("b3", "t/*", False)
    assert net.publish("a1", "t/1") == []


def test_a_diamond_delivers_once_and_goes_round_a_cut():
    net = RouterNetwork("a1-b1 a1-c1 b1-d1 c1-d1")
    for node in net:
        net.set_interest(node, ">")
    assert net.publish("a1", "t") == ["a1-b1", "a1-c1", "b1-d1"]
    net.cut("a1", "b1")
    assert net.publish("a1", "u") == ["a1-c1", "c1-d1", "d1-b1"]
    assert [net[node].topics for node in ("b1", "c1", "d1")] == [["t", "u"]] * 3


def test_a_subscription_that_is_not_exported_stays_in_its_site():
    net = RouterNetwork("a1-b1 b1-b2")
    net.set_interest("b2", "#noexport/t")
    assert (net.publish("a1", "t"), net.publish("b1", "t")) == ([], ["b1-b2"])


@pytest.mark.parametrize(("more_lost", "is_whole"), [(0, False), (100, True)])
def test_a_change_travels_as_a_delta_and_a_long_gap_brings_the_whole_set(more_lost, is_whole):
    net = RouterNetwork("a1-b1")
    net.set_interest("b1", "one")
    net.settle()
    net.set_interest("b1", "two")
    ((_, _, delta),) = net.settle(Interest)
    assert delta.added == [("default", "two")]
    net.set_interest("b1", "one", False)
    for number in range(more_lost):
        net.set_interest("b1", f"lost/{number}")
    net.in_flight.clear()
    net.set_interest("b1", "three")
    assert (net.settle(Interest)[-1][2].base is None) == is_whole
    crossed = [topic for topic in ("one", "two", "three") if net.publish("a1", topic)]
    assert crossed == ["two", "three"]


def test_direct_messages_for_a_congested_peer_are_dropped_and_counted():
    net = RouterNetwork("a1-b1")
    net.set_interest("b1", "t")
    net.settle()
    net["a1"].congested = True
    assert (net.publish("a1", "t"), net["a1"].router.counters["direct_dropped"]) == ([], 1)


def test_a_site_to_site_frame_is_relayed_to_the_leader_of_its_site():
    net = RouterNetwork("a1-b1 b1-c2 c2-c1")
    net["a1"].router.send_to_site("c", Subject.FORWARDING, b"hello", urgent=False)
    net.settle()
    assert {name: each.site_payloads for name, each in net.items() if each.site_payloads} == {
        "c1": [b"hello"]
    }


def test_a_shared_message_goes_to_the_nearest_members_in_turn():
    net = RouterNetwork("a1-b1 a1-c1 c1-d1")
    for node in ("b1", "c1", "d1"):
        net.set_interest(node, "#share/g/t")
    for _ in range(4):
        net.publish("a1", "t")
    assert [len(net[node].topics) for node in ("b1", "c1", "d1")] == [2, 2, 0]


def test_a_shared_message_goes_to_a_member_behind_a_silent_link_only_if_there_is_no_other():
    net = RouterNetwork("a1-b1 a1-c1 c1-d1")
    for node in ("b1", "d1"):
        net.set_interest(node, "#share/g/t")
    for silent, counts in (("b1", [0, 1]), ("c1", [1, 1])):
        net["a1"].link_state.set_suspect(silent, True)
        net.settle()
        net.publish("a1", "t")
        assert [len(net[node].topics) for node in ("b1", "d1")] == counts


def test_a_site_applies_its_import_list_although_the_sender_has_not_heard_of_it():
    net = RouterNetwork("a1-b1")
    net.set_interest("b1", "*")
    net.settle()
    net["b1"].router.set_policy(Policy(imports=("u",)))
    net.in_flight.clear()
    assert net.publish("a1", "t") == net.publish("a1", "u") == ["a1-b1"]
    assert net["b1"].topics == ["u"]


@pytest.mark.parametrize(("hops", "arrivals"), [(HOPS_MAX - 1, 1), (HOPS_MAX, 0), (2**64 - 1, 0)])
def test_a_frame_goes_no_further_than_the_hop_limit(hops, arrivals):
    net = RouterNetwork("a1-b1 b1-c1")
    direct = Direct(ORIGIN, "default", STAMP, [PACKED], ("c",), hops=hops)
    site_to_site = SiteToSite(ORIGIN, "c", "", Subject.FORWARDING, False, b"", hops)
    net.in_flight += ("a1", "b1", direct), ("a1", "b1", site_to_site)
    net.settle()
    assert len(net["c1"].topics) == len(net["c1"].site_payloads) == arrivals
    assert net["b1"].router.counters["direct_dropped"] == 1 - arrivals


def direct(stamp=STAMP, envelopes=(PACKED, PACKED), **fields):
    return Direct(ORIGIN, "default", stamp, list(envelopes), ("b",), **fields)


@pytest.mark.parametrize(
    "frame",
    [
        Digest({}, {"b1": (-1, -1)}),
        Interest("a1", None, (9, 9), [("default", "a/" * 2000)], []),
        Advert("a1", (9, 9), "a1", "a", "a-life", ("b1",), imports=("",)),
        Advert("a1", (9, 9), "a1", "", "a-life", ("b1",)),
        direct(Stamp("", 0, 2**64 - 1, 0, "", "")),
        direct(Stamp("", -1, 0, 0, "", "")),
        direct(Stamp("", 0, 0, 2**63, "", "")),
        direct(Stamp("", 0, 0, 0, "u" * 10_000, "")),
        direct(envelopes=[]),
        direct(envelopes=[b""]),
        direct(envelopes=[PACKED] * 2000),
        direct(envelopes=[PACKED + bytes(16_000_000)] * 2),
        direct(envelopes=[envelope.pack(b"\xff", b"", b"")]),
        direct(nodes=("b1",)),
    ],
    ids=lambda frame: type(frame).__name__,
)
def test_a_bad_frame_from_another_site_is_refused_and_changes_nothing(frame):
    net = RouterNetwork("a1-b1 b1-b2")
    revision = net["b1"].link_state.revision
    with pytest.raises(InvalidInput):
        net["b1"].ingress.receive("a1", msgspec.msgpack.encode(frame))
    assert (net["b1"].topics, list(net.in_flight), net["b1"].link_state.revision) == (
        [],
        [],
        revision,
    )


def test_a_direct_message_goes_round_a_site_that_it_may_not_enter():
    net = RouterNetwork("e1-u1 u1-p1 e1-x1 x1-y1 y1-p1")
    net["e1"].router.set_policy(Policy(export_to={"u": ("!private",)}))
    net.set_interest("p1", ">")
    assert net.publish("e1", "public") == ["e1-u1", "u1-p1"]
    assert net.publish("e1", "private") == ["e1-x1", "x1-y1", "y1-p1"]
    net.cut("x1", "y1")
    assert net.publish("e1", "private") == []


def test_interleaved_topics_share_a_frame_for_each_node():
    net = RouterNetwork("a1-a2 a1-a3 a2-a3")
    net.set_interest("a2", "two/>")
    net.set_interest("a3", "three/>")
    net.settle()
    topics = [f"{first}/{number}" for number in range(10) for first in ("two", "three", "none")]
    packed = [envelope.pack(each.encode(), b"", b"") for each in topics]
    net["a1"].router.publish("default", STAMP, packed)
    assert len(net.settle(Direct)) == 2
    assert (net["a2"].topics, net["a3"].topics) == (topics[0::3], topics[1::3])


@pytest.mark.parametrize("index", [0, 7])
@given(st.lists(st.sets(st.sampled_from("wxyz"))), st.lists(st.sampled_from("wxyz"), min_size=1))
def test_sharing_frames_changes_no_order_and_no_id(index, interests, firsts):
    net = RouterNetwork("a1-a2 a1-b1 b1-b2 b1-b3 b2-b3 b1-c1")
    wanted = dict(zip(["a2", "b1", "b2", "b3", "c1"], interests, strict=False))
    for node, levels in wanted.items():
        for level in sorted(levels):
            net.set_interest(node, f"{level}/>")
    net.settle()
    topics = [f"{first}/{number}" for number, first in enumerate(firsts)]
    packed = [envelope.pack(each.encode(), b"", b"") for each in topics]
    net["a1"].router.publish("default", Stamp("life", index, 0, 0, "", ""), packed)
    for _, _, frame in net.settle(Direct):
        start = frame.stamp.ordinal
        assert not index or frame.envelopes == packed[start : start + len(frame.envelopes)]
    for node, levels in wanted.items():
        # A site's first node is given all that enters there, and its subscribers pick from that.
        taken = [each for each in net[node].topics if each[0] in levels]
        assert taken == [each for each in topics if each[0] in levels]
