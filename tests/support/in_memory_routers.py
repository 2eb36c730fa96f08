"""Routers joined in memory. A node's site is the first letter of its name, and node 1 leads."""

from collections import deque

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq_mesh import codec, frames
from meshmq_mesh.frames import Advert, Direct
from meshmq_mesh.ingress import Ingress
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.policy import Policy
from meshmq_mesh.router import Router

STAMP = Stamp("", 0, 0, 0, "", "")


def advert(node: str, *neighbours: str, life: str = "", **fields) -> Advert:
    return Advert(node, (1, 0), node, node[0], life or f"{node[0]}-life", neighbours, **fields)


class InMemoryRouter:
    """One node's router. This object also stands in for the router's network and host."""

    def __init__(self, name: str, in_flight: deque) -> None:
        self.name = name
        self.topics, self.site_payloads = [], []
        self.sent = []  # The peer and the exact bytes of each frame.
        self.refusals = {}
        self.congested = False
        self._in_flight = in_flight
        self.link_state = LinkStateDatabase(advert(name, leads=int(name[1:] == "1")), self)
        self.router = Router(self.link_state, self, self)
        self.router.set_policy(Policy())
        self.ingress = Ingress(self.link_state, self.router, self)
        self.ingress.open(self.link_state.own.incarnation, is_isolated=False)

    def send(self, peer, plane, payload, *, urgent=False):
        self.sent.append((peer, payload))
        self._in_flight.append((self.name, peer, codec.decode(payload)))

    def is_congested(self, peer):
        return self.congested

    def is_jammed(self, peer):
        return False

    def count(self, peer, what, amount):
        pass

    def refuse(self, peer, problem):
        self.refusals[peer] = problem

    def deliver_direct(self, tenant, stamp, envelopes, share):
        self.topics += [envelope.topic_of(each).decode() for each in envelopes]

    def deliver_site_to_site(self, site_to_site):
        self.site_payloads.append(site_to_site.payload)


class RouterNetwork(dict):
    def __init__(self, pairs: str) -> None:
        self.in_flight = deque()
        for pair in pairs.split():
            self.join(*pair.split("-"))
        self.settle()

    def __missing__(self, name):
        self[name] = InMemoryRouter(name, self.in_flight)
        return self[name]

    def join(self, one, other):
        for near, far in (one, other), (other, one):
            (
                self[near].link_state.neighbour_up
                if one[0] == other[0]
                else self[near].ingress.link_up
            )(far)

    def cut(self, one, other):
        self[one].ingress.peer_down(other)
        self[other].ingress.peer_down(one)
        kept = [each for each in self.in_flight if {*each[:2]} != {one, other}]
        self.in_flight.clear()
        self.in_flight += kept

    def settle(self, kind=frames.Base, steps=100_000):
        """Carry frames until none is left. Returns those of one kind."""
        carried = []
        while self.in_flight and (steps := steps - 1) >= 0:
            sender, receiver, frame = each = self.in_flight.popleft()
            self[receiver].ingress.receive(sender, codec.encode(frame))
            self[receiver].link_state.step(-1.0)  # No time passes, so no periodic digest can help.
            carried += [each] * isinstance(frame, kind)
        return carried

    def set_interest(self, node, subscription, wanted=True):
        self[node].link_state.set_interest(("default", subscription), wanted)
        self[node].link_state.step(-1.0)

    def publish(self, node, topic, tenant="default"):
        """Returns the connections that the message crossed."""
        self.settle()
        self[node].router.publish(tenant, STAMP, [envelope.pack(topic.encode(), b"", b"")])
        return sorted(f"{sender}-{receiver}" for sender, receiver, _ in self.settle(Direct))
