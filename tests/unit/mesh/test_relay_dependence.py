"""Which sites would lose each other without the site `me`."""

import pytest

from meshmq_mesh.frames import Advert
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.relay_dependence import dependent_pairs


def pairs_in(links, staying="abc", **relays):
    ends = [link.split("-") for link in links.split()]
    adverts = {}
    for site in {each for pair in ends for each in pair}:
        neighbours = tuple(pair[pair[0] == site] for pair in ends if site in pair)
        adverts[site] = Advert(site, (1, 0), site, site, "x", neighbours, relays=relays.get(site))
    link_state = LinkStateDatabase(adverts["me"], None)
    link_state.adverts = adverts
    return dependent_pairs(link_state, list(staying))


@pytest.mark.pure
def test_only_sites_with_no_other_allowed_path_depend_on_this_one():
    ring = "a-me me-c c-b b-a"
    assert pairs_in("me-a a-b") == []
    assert pairs_in("a-me me-b b-c") == [("a", "b"), ("a", "c")]
    assert pairs_in(ring) == []
    assert pairs_in(ring, c=("me",)) == [("a", "c")]
    assert pairs_in(ring, staying="ac") == [("a", "c")]
    assert pairs_in("a-me me-b", a=()) == []
