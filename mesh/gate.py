"""Where mesh frames come in: it opens links, checks what they bring, and hands it on."""

from mesh import foreign, frames
from mesh.atlas import Atlas
from mesh.frames import Direct, Greeting, Letter
from mesh.network import Network
from mesh.router import Router
from meshmq import wire


class Gate:
    def __init__(self, atlas: Atlas, router: Router, network: Network) -> None:
        self._atlas = atlas
        self._router = router
        self._network = network
        # Connected nodes of other sites, each with its greeting until that has been judged.
        self._links: dict[str, Greeting | None] = {}

    def open(self, incarnation: str) -> None:
        """Links wait until this node has founded or joined its site."""
        if incarnation != self._atlas.own.incarnation:
            self._atlas.advertise(incarnation=incarnation)
            for peer in self._links:
                self._atlas.greet(peer)
                self._judge(peer)

    def link_up(self, peer: str) -> None:
        self._links[peer] = None
        if self._atlas.own.incarnation:
            self._atlas.greet(peer)

    def peer_down(self, peer: str) -> None:
        self._links.pop(peer, None)
        self._atlas.neighbour_down(peer)

    def receive(self, peer: str, payload: bytes | memoryview) -> None:
        """Raises InvalidInput, having changed nothing."""
        frame = wire.decode(frames.decoder, payload)
        if isinstance(frame, Greeting):
            if peer in self._links:
                self._links[peer] = frame
                self._judge(peer)
        elif peer in self._atlas.own.neighbours:
            if peer in self._links:
                foreign.check_frame(frame)
            if isinstance(frame, Direct | Letter):
                self._router.receive(frame)
            else:
                self._atlas.receive(peer, frame)

    def _judge(self, peer: str) -> None:
        if (greeting := self._links[peer]) is not None and self._atlas.own.incarnation:
            self._links[peer] = None
            if (problem := self._atlas.judge(greeting)) is None:
                self._atlas.neighbour_up(peer)
            else:
                self._network.refuse(peer, problem)
