"""Routes and the spread of subscriptions, with routers joined in memory."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from mesh import frames
from mesh.frames import Advert, Direct, Interest
from mesh.router import Router
from mesh.topology import SiteRoute, compute_routes
from meshmq import envelope
from meshmq.envelope import Stamp


def advert(node: str, *neighbours: str, life: str = "") -> Advert:
    """A node's site is the first letter of its name."""
    return Advert(node, (1, 0), node, node[0], life or f"{node[0]}-life", neighbours)


def routes_of(origin: str, *adverts: Advert):
    return compute_routes({each.node: each for each in adverts}, origin)


def test_a_route_takes_the_fewest_links_even_over_more_nodes():
    routes = routes_of(
        "a1",
        advert("a1", "a2", "b1"),
        advert("a2", "a1", "a3"),
        advert("a3", "a2", "c1"),
        advert("b1", "a1", "c1"),
        advert("c1", "a3", "b1"),
    )
    assert routes.sites == {"b": SiteRoute("b-life", 1, "b1"), "c": SiteRoute("c-life", 1, "a2")}


def test_a_connection_that_only_one_end_names_is_not_used():
    assert routes_of("a1", advert("a1", "b1"), advert("b1")).sites == {}


def test_a_name_that_two_sites_claim_is_routed_to_neither():
    routes = routes_of(
        "a1", advert("a1", "b1", "b2"), advert("b1", "a1"), advert("b2", "a1", life="other")
    )
    assert (routes.sites, routes.contested) == ({}, {"b"})


class Station:
    """A router, with its network and its host."""

    def __init__(self, name: str, wires: deque) -> None:
        self.name, self.leader = name, f"{name[0]}1"
        self.router = Router(advert(name), self, self)
        self.topics, self.letters = [], []
        self.congested = False
        self._wires = wires

    def send(self, peer, plane, payload, *, urgent=False):
        self._wires.append((self.name, peer, frames.decoder.decode(payload)))

    def is_congested(self, peer):
        return self.congested

    def deliver_direct(self, tenant, stamp, envelopes):
        self.topics += [envelope.topic_of(each).decode() for each in envelopes]

    def deliver_letter(self, letter):
        self.letters.append(letter.payload)


class Net(dict):
    def __init__(self, pairs: str) -> None:
        self.wires = deque()
        for pair in pairs.split():
            self.join(*pair.split("-"))
        self.settle()

    def __missing__(self, name):
        self[name] = Station(name, self.wires)
        return self[name]

    def join(self, one, other):
        self[one].router.neighbour_up(other)
        self[other].router.neighbour_up(one)

    def cut(self, one, other):
        self[one].router.neighbour_down(other)
        self[other].router.neighbour_down(one)
        kept = [each for each in self.wires if {*each[:2]} != {one, other}]
        self.wires.clear()
        self.wires += kept

    def settle(self, kind=frames.Base, steps=100_000):
        """Carry frames until none is left. Returns those of one kind."""
        carried = []
        while self.wires and (steps := steps - 1) >= 0:
            sender, receiver, frame = each = self.wires.popleft()
            self[receiver].router.receive(sender, frame)
            self[receiver].router.tick(0.0)  # No time passes, so no periodic digest can help.
            carried += [each] * isinstance(frame, kind)
        return carried

    def want(self, node, subscription, wanted=True):
        self[node].router.want(("default", subscription), wanted)
        self[node].router.announce()

    def publish(self, node, topic, tenant="default"):
        """Returns the connections that the message crossed."""
        self.settle()
        packed = envelope.pack(topic.encode(), b"", b"")
        self[node].router.publish(tenant, Stamp("", 0, 0, 0, "", ""), [packed])
        return sorted(f"{sender}-{receiver}" for sender, receiver, _ in self.settle(Direct))


def test_one_copy_crosses_a_link_and_only_while_it_is_wanted():
    net = Net("a1-b1 b1-b2 b1-b3 b2-b3")
    net.want("b2", "t/>")
    net.want("b3", "t/*")
    assert net.publish("a1", "t/1") == ["a1-b1", "b1-b2", "b1-b3"]
    assert net["b2"].topics == net["b3"].topics == ["t/1"]
    assert net.publish("a1", "other") == net.publish("a1", "t/1", tenant="other") == []
    net.want("b2", "t/>", False)
    net.want("b3", "t/*", False)
    assert net.publish("a1", "t/1") == []


def test_a_diamond_delivers_once_and_goes_round_a_cut():
    net = Net("a1-b1 a1-c1 b1-d1 c1-d1")
    for node in net:
        net.want(node, ">")
    assert net.publish("a1", "t") == ["a1-b1", "a1-c1", "b1-d1"]
    net.cut("a1", "b1")
    assert net.publish("a1", "u") == ["a1-c1", "c1-d1", "d1-b1"]
    assert [net[node].topics for node in ("b1", "c1", "d1")] == [["t", "u"]] * 3


def test_a_subscription_that_is_not_exported_stays_in_its_site():
    net = Net("a1-b1 b1-b2")
    net.want("b2", "#noexport/t")
    assert (net.publish("a1", "t"), net.publish("b1", "t")) == ([], ["b1-b2"])


def test_a_change_travels_as_a_delta_and_a_gap_brings_the_whole_set():
    net = Net("a1-b1")
    net.want("b1", "one")
    net.settle()
    net.want("b1", "two")
    ((_, _, delta),) = net.settle(Interest)
    assert delta.added == [("default", "two")]
    net.want("b1", "one", False)
    net.wires.clear()
    net.want("b1", "three")
    assert net.settle(Interest)[-1][2].base is None
    crossed = [topic for topic in ("one", "two", "three") if net.publish("a1", topic)]
    assert crossed == ["two", "three"]


def test_direct_messages_for_a_congested_peer_are_dropped_and_counted():
    net = Net("a1-b1")
    net.want("b1", "t")
    net.settle()
    net["a1"].congested = True
    assert (net.publish("a1", "t"), net["a1"].router.counters["direct_dropped"]) == ([], 1)


def test_a_letter_is_relayed_to_the_leader_of_its_site():
    net = Net("a1-b1 b1-c2 c2-c1")
    net["a1"].router.post("c", b"hello", urgent=False)
    net.settle()
    assert {name: each.letters for name, each in net.items() if each.letters} == {"c1": [b"hello"]}


@given(st.randoms(use_true_random=True))
def test_after_cuts_and_changes_every_node_knows_every_subscription(random):
    pairs = "a1-b1 b1-c1 c1-d1 d1-b1 d1-e1"
    net, down = Net(pairs), []
    wanted = {name: set() for name in net}
    for _ in range(30):
        pair, node = random.choice(pairs.split()).split("-"), random.choice(list(net))
        (net.join if pair in down else net.cut)(*pair)
        (down.remove if pair in down else down.append)(pair)
        topic = random.choice("tuv")
        wanted[node] ^= {topic}
        net.want(node, topic, topic in wanted[node])
        net.settle(steps=random.randrange(20))
    for pair in down:
        net.join(*pair)
    net.settle()
    for name, station in net.items():
        assert len(station.router.routes.sites) == len(net) - 1
        for topic in "tuv":
            found = {node for node, _ in station.router.interest.match("default", topic)}
            assert found == {node for node in net if node != name and topic in wanted[node]}
