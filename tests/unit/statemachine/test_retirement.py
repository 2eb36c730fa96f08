"""A retiring site's state, and that of a site which hears of the retirement."""

import pytest

from meshmq_mesh.policy import Policy
from meshmq_node.statemachine import commands, effects
from meshmq_node.statemachine.commands import RetirementProgress, SetRetiring
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.sites.retirement import RETIRED, RETIRING
from tests.support.state_machine import TENANT, Site, far_interest, imported, numbered


@pytest.fixture
def site():
    site = Site()
    site.run(commands.RaiseVersion(2))
    site.put("q")
    site.run(far_interest(1, "away"))
    return site


def report(site, **incoming):
    site.run(RetirementProgress(site.state.retirement.version, incoming))
    return site.state.retirement.stage


def test_publishers_are_refused_but_what_was_accepted_is_still_taken(site):
    accepted = site.publish(numbering=numbered(0))
    site.run(SetRetiring(True))
    assert site.publish(2, numbering=numbered(0)) == [*accepted, "site-retiring"]
    site.run(imported(0, 2))
    site.publish(is_direct=True)
    assert site.depth("q") == 4


def test_it_finishes_only_when_nothing_waits_in_either_direction(site):
    site.publish(2, "away")
    site.run(SetRetiring(True))
    assert site.state.interest() == [RETIRING]
    assert report(site, far=0) == "retiring"
    site.run(commands.Release("far", TENANT, "life", 2))
    assert report(site, far=1) == "retiring"
    site.restore()
    assert report(site) == "retiring"
    assert report(site, far=0) == "retired"
    assert site.state.interest() == [RETIRED]


def test_a_site_that_has_not_reported_is_awaited_until_it_is_forgotten(site):
    site.run(SetRetiring(True))
    assert report(site) == "retiring"
    site.run(commands.ForgetSite("far", keeps_messages=True))
    assert report(site) == "retired"


def test_calling_it_off_announces_the_subscriptions_as_they_now_are(site):
    site.run(SetRetiring(True))
    site.put("q", subscriptions=("new",))
    assert not site.made(effects.InterestChanged)
    site.run(SetRetiring(False))
    (change,) = site.made(effects.InterestChanged)
    assert (change.added, change.removed) == ([(TENANT, "q", "new")], [RETIRING])
    assert site.publish(topic="new") != ["site-retiring"]


def test_the_import_list_is_still_told_and_still_holds(site):
    site.run(SetRetiring(True))
    site.run(commands.PutPolicy(Policy(imports=("public/>",))))
    (change,) = site.made(effects.InterestChanged)
    assert site.state.interest() == [*change.added, RETIRING]
    site.run(commands.SiteInterest("far", "far-life", 0, 2, site.state.interest(), []))
    far = site.state.sites["far"]
    assert far.is_retiring
    assert (far.imports.allows("public/a"), far.imports.allows("private/a")) == (True, False)


def test_a_report_on_an_earlier_retirement_is_void(site):
    site.run(SetRetiring(True))
    late = RetirementProgress(site.state.retirement.version, {"far": 0})
    for command in SetRetiring(False), SetRetiring(True), SetRetiring(True), late:
        site.run(command)
    assert (site.state.retirement.stage, site.state.retirement.incoming) == ("retiring", {})


def test_a_retired_site_is_forgotten_only_once_nothing_waits_for_it(site):
    site.publish(1, "away")
    site.run(commands.SiteInterest("far", "far-life", 0, 2, [RETIRED], []))
    site.restore()
    site.publish(1, "away")
    far, tenant = site.state.sites["far"], site.state.tenants[TENANT]
    assert (far.is_known, far.outbox_depth) == (True, 1)
    assert tenant.refusal(Route(sites=("far",)), [1]).code == "site-retiring"
    site.run(commands.Release("far", TENANT, "life", 1))
    assert not far.is_known
    site.run(far_interest(3, "away"))
    site.publish(1, "away")
    assert (far.is_known, far.outboxes[TENANT].backlog.lowest) == (True, 1)
