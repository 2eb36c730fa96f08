"""Which generation of a site wins, and how the mesh treats the nodes of the others."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from meshmq_mesh.frames import Greeting
from meshmq_mesh.generations import ANCESTORS_MAX, SITES_MAX, Fork, Generation
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.topology import Routes
from tests.support.in_memory_routers import advert

FIRST = Generation(("first",))


def after(generation, name, now_ms=0):
    return generation.successor(name, now_ms, Fork(0, 0), 0)


def database():
    return LinkStateDatabase(advert("a1", "b1", "b2"), SimpleNamespace(send=lambda *_, **__: None))


def test_a_generation_supersedes_its_ancestors_whatever_the_clocks_say():
    line = [FIRST]
    for number in range(ANCESTORS_MAX + 5):
        line.append(after(line[-1], f"g{number}", now_ms=1000 - number))
    assert len(line[-1].incarnations) == ANCESTORS_MAX + 1
    for earlier in line[:-1]:
        assert line[-1].supersedes(earlier) and not earlier.supersedes(line[-1])


def test_of_two_that_began_from_one_the_later_wins_and_another_site_is_untouched():
    early, late = after(FIRST, "early", 1), after(FIRST, "late", 2)
    assert late.supersedes(early) and not early.supersedes(late) and not late.supersedes(late)
    assert not late.supersedes(Generation(("other",)))


@pytest.mark.parametrize(
    ("term", "index", "is_included"),
    [(1, 10, True), (2, 12, True), (3, 12, False), (4, 13, True), (2, 13, False), (4, 16, False)],
)
def test_a_fork_includes_only_the_entries_that_its_log_had(term, index, is_included):
    assert Fork(10, 15, ((8, 2), (13, 4))).includes(term, index) is is_included


def test_routes_and_greetings_ignore_a_superseded_site():
    known = database()
    known.receive("b1", replace(advert("b1", "a1"), incarnation="first", leads=9))
    known.receive("b2", replace(advert("b2", "a1"), incarnation="second"))
    assert "b" not in known.routes.sites
    known.learn_generations({"b": after(FIRST, "second")})
    assert known.routes.sites["b"].next_node == "b2"
    assert known.check_greeting(Greeting({"b": "first"})) is None
    assert known.check_greeting(Greeting({"b": "other"})).code == "same-site"


def test_the_generations_of_only_so_many_sites_are_kept():
    known = database()
    known.learn_generations({f"s{n}": after(FIRST, "second") for n in range(SITES_MAX + 1)})
    assert len(known.generations) == SITES_MAX


def test_a_route_enters_a_site_at_its_standby_only_if_it_must():
    standby = replace(advert("b1", "a1", "b2"), is_standby=True)
    for reached, entry in [(("b1", "b2"), "b2"), (("b1",), "b1")]:
        adverts = advert("a1", *reached), standby, advert("b2", "a1", "b1")
        assert Routes({each.node: each for each in adverts}, "a1").sites["b"].next_node == entry
