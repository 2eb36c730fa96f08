"""Routes, compared with a plain breadth-first search."""

from collections import Counter
from itertools import combinations, pairwise
from random import Random

import pytest
from msgspec.structs import replace

from meshmq_mesh.topology import Routes, SiteRoute
from tests.support.in_memory_routers import RouterNetwork, advert

SEEDS = range(40)


def routes_of(origin: str, *adverts) -> Routes:
    return Routes({each.node: each for each in adverts}, origin)


def random_mesh(random: Random, *, connected: bool = False):
    """Return the pairs of nodes that are joined. Each site is whole."""
    names = "abcdefghijkl"[: random.randint(2, 12)]
    sites = [[f"{name}{n + 1}" for n in range(random.choice([1, 1, 3]))] for name in names]
    pairs = {pair for nodes in sites for pair in pairwise(nodes)}
    linked = [pair for pair in combinations(sites, 2) for _ in "12" if random.random() < 0.12]
    for at in range(1, len(sites)) if connected else [1]:
        linked.append((random.choice(sites[:at]), sites[at]))
    return sorted(pairs | {(random.choice(one), random.choice(other)) for one, other in linked})


def adverts_of(pairs):
    neighbours = {}
    for one, other in pairs:
        neighbours.setdefault(one, []).append(other)
        neighbours.setdefault(other, []).append(one)
    return {node: advert(node, *others) for node, others in neighbours.items()}


def distance(pairs, start: str, goal: str, may_relay) -> int | None:
    links = {(a[0], b[0]) for pair in pairs for a, b in (pair, pair[::-1])}
    reached = {start}
    for hops in range(1, 13):
        reached |= {b for a, b in links if a in reached and (a == start or may_relay(a))}
        if goal in reached:
            return hops
    return None


@pytest.mark.parametrize("seed", SEEDS)
def test_followed_node_by_node_a_route_takes_the_fewest_allowed_links_that_are_not_quiet(seed):
    random = Random(seed)
    pairs = random_mesh(random)
    adverts = adverts_of(pairs)
    sites = sorted({node[0] for node in adverts})
    relays = {site: tuple(random.sample(sites, len(sites) // 2)) for site in sites[::3]}
    quiet = [(a, b) for a, b in pairs if a[0] != b[0] and random.random() < 0.2]
    for node, each in adverts.items():
        suspects = tuple(other for one, other in quiet if one == node)
        adverts[node] = replace(each, relays=relays.get(node[0]), suspects=suspects)
    tables = {node: Routes(adverts, node) for node in adverts}
    for start, table in tables.items():
        for goal in sorted(set(sites) - {start[0]}):

            def may_relay(site, ends=(start[0], goal)):
                return all(site in relays.get(end, sites) for end in ends)

            clean = distance(set(pairs) - set(quiet), start[0], goal, may_relay)
            fewest = clean or distance(pairs, start[0], goal, may_relay)
            assert (table.sites[goal].hops if goal in table.sites else None) == fewest
            walk = [start]
            while fewest and walk[-1][0] != goal:
                step = tables[walk[-1]].towards(goal, table.origin).next_node
                assert step not in walk and step in adverts[walk[-1]].neighbours
                walk.append(step)
            crossed = [(a, b) for a, b in pairwise(walk) if a[0] != b[0]]
            assert all(may_relay(b[0]) for _, b in crossed[:-1])
            if clean:
                assert tuple(b[0] for _, b in crossed) == table.sites[goal].path
                assert not {tuple(sorted(pair)) for pair in crossed} & set(quiet)


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_one_copy_enters_each_site_and_reaches_each_node(seed):
    random = Random(seed)
    net = RouterNetwork(" ".join(map("-".join, random_mesh(random, connected=True))))
    for node in net:
        net.set_interest(node, "*")
    for start in net:
        crossed = [each.split("-") for each in net.publish(start, start)]
        entered = Counter(b[0] for a, b in crossed if a[0] != b[0])
        assert entered == dict.fromkeys({node[0] for node in net} - {start[0]}, 1)
    for node, router in net.items():
        assert router.topics == [other for other in net if other != node]


def test_a_route_takes_the_fewest_links_even_over_more_nodes():
    pairs = [("a1", "a2"), ("a1", "b1"), ("a2", "a3"), ("a3", "c1"), ("b1", "c1")]
    assert Routes(adverts_of(pairs), "a1").sites == {
        "b": SiteRoute("b-life", ("b",), "b1"),
        "c": SiteRoute("c-life", ("c",), "a2"),
    }


def test_a_connection_that_only_one_end_names_is_not_used():
    assert routes_of("a1", advert("a1", "b1"), advert("b1")).sites == {}


def test_a_name_that_two_sites_claim_is_routed_to_neither():
    routes = routes_of(
        "a1", advert("a1", "b1", "b2"), advert("b1", "a1"), advert("b2", "a1", life="other")
    )
    assert (routes.sites, routes.contested) == ({}, {"b"})


def test_a_split_site_is_reached_at_its_newest_leader_and_relays_only_within_one_part():
    adverts = adverts_of([("a1", "b1"), ("a1", "c1"), ("c1", "b2"), ("b2", "b3"), ("b3", "d1")])
    adverts["b1"], adverts["b3"] = replace(adverts["b1"], leads=1), replace(adverts["b3"], leads=2)
    paths = {site: route.path for site, route in Routes(adverts, "a1").sites.items()}
    assert paths == {"b": ("c", "b"), "c": ("c",), "d": ("c", "b", "d")}
