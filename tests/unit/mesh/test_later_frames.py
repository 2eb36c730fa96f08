"""What nodes do with the frames of a later release, and what they spare an earlier one."""

import pytest
from msgspec.msgpack import decode, encode

from meshmq import envelope
from meshmq.errors import InvalidInput
from meshmq_mesh.frames import HOPS_MAX, Advert, Direct, Interest, Subject
from meshmq_mesh.policy import Policy
from meshmq_mesh.versions import NEWEST
from tests.support.in_memory_routers import STAMP, RouterNetwork
from tests.support.later_frames import (
    ADVERT,
    DIRECT,
    GREETING,
    LATER,
    LONG_ZERO,
    NEW_KIND,
    NEW_SUBJECT,
    ORIGIN,
    SITE_TO_SITE,
    longer,
    new_kind,
    site_to_site,
)

UNREADABLE = pytest.mark.parametrize("make", [site_to_site, new_kind])


def arrive(net, payload, tag=None):
    """Pass a frame from a1 to b1. Return the frames of its tag that then cross each connection."""
    for router in net.values():
        router.sent.clear()
    net["b1"].ingress.receive("a1", memoryview(payload))
    net.settle()
    return crossed(net, tag or decode(payload)[0])


def crossed(net, tag):
    return {
        f"{name}-{peer}": payload
        for name, router in net.items()
        for peer, payload in router.sent
        if decode(payload)[0] == tag
    }


def unreadable(net):
    counts = {name: each.router.counters["unreadable_frames"] for name, each in net.items()}
    return {name: count for name, count in counts.items() if count}


def greeted(*versions):
    """b1 is linked to c1, which greeted it with this range, or with none."""
    net = RouterNetwork("a1-b1")
    net.join("b1", "c1")
    net.in_flight.pop()
    net["b1"].ingress.receive("c1", encode([GREETING, {"c": "c-life"}, *versions]))
    net.settle()
    return net


@UNREADABLE
def test_an_unreadable_frame_is_relayed_as_it_came_and_counted_where_it_ends(make):
    net = RouterNetwork("a1-b1 b1-c2 c2-c1")
    net["c2"].link_state.set_version("c1", 2)
    assert arrive(net, make()) == {"b1-c2": make(hops=1), "c2-c1": make(hops=2)}
    assert (unreadable(net), net["c1"].site_payloads) == ({"c1": 1}, [])


@UNREADABLE
def test_an_unreadable_frame_goes_no_further_than_the_hop_limit(make):
    assert arrive(RouterNetwork("a1-b1 b1-c1"), make(hops=HOPS_MAX)) == {}


def test_an_unreadable_frame_that_left_out_its_hop_count_is_given_one():
    short = encode(decode(site_to_site())[:-1])
    assert arrive(RouterNetwork("a1-b1 b1-c1"), short) == {"b1-c1": site_to_site(hops=1)}


@UNREADABLE
def test_a_link_at_version_1_is_sent_only_what_that_version_reads(make):
    net = greeted()
    assert (arrive(net, make()), unreadable(net)) == ({}, {"b1": 1})
    arrive(net, site_to_site(subject=Subject.TRACING))
    assert net["c1"].site_payloads == [b"body"]


def test_a_peer_is_taken_for_version_1_until_it_says_otherwise_on_this_connection():
    net = RouterNetwork("a1-b1 b1-b2 b2-c1")
    assert arrive(net, site_to_site()) == {}
    net["b1"].link_state.set_version("b2", 2)
    assert arrive(net, site_to_site()).keys() == {"b1-b2", "b2-c1"}
    net.cut("b1", "b2")
    net.join("b1", "b2")
    net.settle()
    assert (arrive(net, site_to_site()), unreadable(net)) == ({}, {"b1": 2, "c1": 1})


@pytest.mark.parametrize(("theirs", "agreed"), [((1, 1), 1), ((1, 2), 2), ((2, 99), NEWEST)])
def test_a_link_runs_at_the_highest_version_that_both_ends_can(theirs, agreed):
    net = greeted(theirs)
    assert (net["b1"].link_state.version_of("c1"), net["b1"].refusals) == (agreed, {})
    assert "c" in net["b1"].link_state.routes.sites


@pytest.mark.parametrize("theirs", [(NEWEST + 1, 99), (0, 0), (2, 1)])
def test_a_link_with_no_common_version_carries_nothing(theirs):
    net = greeted(theirs)
    assert net["b1"].refusals["c1"].code == "unsupported-version"
    assert "c" not in net["b1"].link_state.routes.sites


@pytest.mark.parametrize(
    "fields", [[NEW_KIND], ["name", 1], [2**40, ORIGIN, "c"], [NEW_KIND, ORIGIN, *"abcdef"]]
)
def test_an_unknown_kind_with_no_destination_is_counted_and_dropped(fields):
    net = RouterNetwork("a1-b1 b1-c1")
    assert (arrive(net, encode(fields)), unreadable(net)) == ({}, {"b1": 1})


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        encode([]),
        encode({"tag": NEW_KIND}),
        encode([ADVERT, "a1"]),
        encode([DIRECT, *decode(site_to_site())[1:]]),
        encode([SITE_TO_SITE, ORIGIN, "c", "", NEW_SUBJECT, False, ["not bytes"], 0]),
        encode([GREETING, {}, "1-2"]),
        site_to_site(subject="name"),
        site_to_site(hops=-1),
        site_to_site()[:-3],
    ],
)
def test_a_malformed_frame_of_a_known_kind_is_still_refused(payload):
    net = RouterNetwork("a1-b1 b1-c1")
    with pytest.raises(InvalidInput):
        net["b1"].ingress.receive("a1", payload)
    assert (list(net.in_flight), unreadable(net)) == ([], {})


@pytest.mark.parametrize("count", [1, 7, 8, 2**16])
def test_fields_appended_to_a_site_to_site_frame_are_relayed_and_it_is_delivered(count):
    net, later = RouterNetwork("a1-b1 b1-c1"), [LONG_ZERO] * count
    sent, relayed = (
        site_to_site(subject=Subject.TRACING, hops=hops, later=later) for hops in (0, 1)
    )
    assert arrive(net, sent) == {"b1-c1": relayed}
    assert net["c1"].site_payloads == [b"body"]


def test_fields_appended_to_direct_messages_follow_every_part_of_them():
    net = RouterNetwork("a1-b1 b1-b2 b1-c1 b1-d1")
    net["b1"].router.set_policy(Policy(imports=("t",)))
    for node in ("b2", "c1", "d1"):
        net.set_interest(node, ">")
    net.settle()
    envelopes = [envelope.pack(topic, b"", b"") for topic in (b"t", b"u")]
    seen = arrive(net, longer(Direct(ORIGIN, "default", STAMP, envelopes, ("b", "c", "d"))))
    assert {way: decode(each)[-2:] for way, each in seen.items()} == dict.fromkeys(
        ("b1-b2", "b1-c1", "b1-d1"), LATER
    )
    assert [net[node].topics for node in ("b2", "c1")] == [["t"], ["t", "u"]]


def test_fields_appended_to_an_advert_or_to_interest_are_flooded_and_kept_for_newcomers():
    net = RouterNetwork("a1-b1 b1-c1")
    advert = Advert("a1", (9, 9), "a1", "a", "a-life", ("b1",))
    arrive(net, encode(advert))  # As a relay at version 1 would pass it on.
    assert arrive(net, longer(advert)) == {"b1-c1": longer(advert)}
    change = longer(Interest("a1", (1, 0), (1, 1), [("default", "t")], []))
    assert arrive(net, change) == {"b1-c1": change}
    net.join("c1", "d1")
    net.settle()
    whole = longer(Interest("a1", None, (1, 1), [("default", "t")], []))
    assert {("d1", longer(advert)), ("d1", whole)} <= set(net["c1"].sent)
