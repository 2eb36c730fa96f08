"""Which site gets an MQTT group's message, in state machines that are fed commands directly."""

import pytest

from meshmq.envelope import Stamp
from meshmq_node.statemachine import commands, effects
from meshmq_node.statemachine.mqtt import commands as mqtt
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags, flags_for
from meshmq_node.statemachine.sites.mqtt_groups import away_mark
from tests.support.state_machine import GROUP, TENANT, Site, connect, envelopes

MARK = away_mark(TENANT, GROUP)


def site_with(here, *, away="", out_of_reach=""):
    """The group has queues at "a" and "b", and `here` says what it has at this site."""
    site = Site()
    site.run(commands.RaiseVersion(2))
    for name in "ab":
        interest = [(TENANT, GROUP, "t/>"), *[MARK] * (name in away)]
        site.run(commands.SiteInterest(name, f"{name}-life", 0, 1, interest, []))
    if out_of_reach is not None:
        site.run(commands.OutOfReach(tuple(out_of_reach)))
    if here:
        connect(site, 1, "$share/g/t/#")
    if here == "away":
        site.run(mqtt.Close(1))
    return site


def held(site):
    queue = site.state.find_queue(TENANT, GROUP)
    return {"here": queue.backlog.count if queue else 0} | {
        name: sum(outbox.backlog.count for outbox in each.outboxes.values())
        for name, each in site.state.sites.items()
    }


def takers(site, **options):
    """Publish on several topics, and return where the messages went. Each goes to one place."""
    before = held(site)
    for number in range(9):
        site.publish(topic=f"t/{number}", **options)
    gained = {name: count - before[name] for name, count in held(site).items()}
    assert sum(gained.values()) == 9
    return " ".join(name for name, count in gained.items() if count)


@pytest.mark.parametrize(
    ("here", "away", "out_of_reach", "expected"),
    [
        ("connected", "", "", "here"),
        ("away", "", "", "a b"),
        ("away", "a", "", "b"),
        ("away", "", "b", "a"),
        ("away", "a", "b", "here"),
        (None, "", "a", "b"),
        (None, "a", "b", "a"),
        (None, "ab", "", "a b"),
        (None, "a", "ab", "a b"),
        # A log with no report of reach, as every log of version 1 is, goes by neither.
        ("away", "", None, "here"),
        (None, "a", None, "a b"),
    ],
)
def test_a_message_goes_to_the_site_with_the_best_prospect(here, away, out_of_reach, expected):
    site = site_with(here, away=away, out_of_reach=out_of_reach)
    assert takers(site) == takers(site, is_direct=True) == expected
    site.restore()
    assert takers(site) == takers(site, sender=mqtt.Sender(retain=True)) == expected


def test_the_choice_follows_each_change_and_what_waits_stays_where_it_is():
    site = site_with("connected")
    assert takers(site) == "here"
    site.run(mqtt.Close(1))
    assert takers(site) == "a b"
    waiting = held(site)
    site.run(commands.OutOfReach(("a",)))
    assert held(site) == waiting
    assert takers(site) == "b"
    site.run(commands.SiteInterest("b", "b-life", 1, 2, [MARK], []))
    assert takers(site) == "here"
    assert site.state.sites["b"].count_subscriptions(None) == 1
    site.run(commands.OutOfReach(()))
    assert takers(site) == "a"


def test_an_imported_message_stays_though_this_site_would_have_chosen_another():
    site, stamp = site_with("away"), Stamp("a-life", 1, 0, 0, "", "")
    for number, flags in enumerate([ForwardingFlags(), ForwardingFlags((GROUP,), True)]):
        sent = envelopes(1, "t/1")
        site.run(commands.Import(TENANT, "a", "a-life", number, (0, 0), stamp, sent, note=flags))
        assert held(site) == {"here": 1, "a": 0, "b": 0}
    assert site.depth("#DEAD_MSG_QUEUE") == 0


def test_other_sites_are_told_while_a_group_has_no_member_connected():
    def told():
        changes = site.made(effects.InterestChanged)
        added, removed = (
            any(MARK in getattr(each, part) for each in changes) for part in ("added", "removed")
        )
        return added - removed, MARK in site.state.interest()

    site = site_with("away", out_of_reach=None)
    assert told() == (0, False)
    site.run(commands.OutOfReach(()))
    assert told() == (1, True)
    connect(site, 2, "$share/g/t/#")
    assert told() == (-1, False)
    site.run(mqtt.Close(2))
    assert told() == (1, True)
    site.run(commands.DeleteQueue(TENANT, GROUP))
    assert told() == (-1, False)


def test_a_site_that_gets_the_message_for_other_queues_is_told_to_pass_the_group_over():
    wanted = [("", GROUP), ("a", GROUP), ("a", "plain"), ("b", "#MQTT/c"), ("b", GROUP)]
    assert flags_for([*wanted, ("c", GROUP)], {GROUP: ""}) == {
        "a": ForwardingFlags((GROUP,)),
        "b": ForwardingFlags((GROUP,), is_optional=True),
    }
