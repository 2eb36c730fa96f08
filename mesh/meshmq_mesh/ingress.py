"""The entry point for mesh frames: it opens links, checks their frames, and passes them on."""

from meshmq.errors import Problem
from meshmq_mesh import codec, remote_checks, versions
from meshmq_mesh.codec import Opaque
from meshmq_mesh.frames import Direct, Greeting, SiteToSite
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.network import DescribesLinks, Network
from meshmq_mesh.router import Router

_ISOLATED = Problem(
    "site-isolated",
    "One of the two sites was restored from a backup, and takes no link yet.",
    "If it replaces a lost site, run `meshmq site resume` there.",
)


class Ingress:
    def __init__(self, link_state: LinkStateDatabase, router: Router, network: Network) -> None:
        self._link_state = link_state
        self._router = router
        self._network = network
        # Connected nodes of other sites, each with its greeting until that has been checked.
        self._links: dict[str, Greeting | None] = {}
        self._is_open = False
        self._is_isolated = False

    def open(self, incarnation: str, is_isolated: bool | None) -> None:
        """Let links open, once this node knows its site's id and whether the site is isolated."""
        if incarnation != self._link_state.own.incarnation:
            self._link_state.advertise(incarnation=incarnation)
            self._is_open = False
        self._is_isolated = bool(is_isolated)
        if incarnation and is_isolated is not None and not self._is_open:
            self._is_open = True
            for peer in self._links:
                self._link_state.greet(peer, is_isolated=is_isolated)
                self._check_greeting(peer)

    def link_up(self, peer: str) -> None:
        self._links[peer] = None
        if self._is_open:
            self._link_state.greet(peer, is_isolated=self._is_isolated)

    def peer_down(self, peer: str) -> None:
        self._links.pop(peer, None)
        self._link_state.neighbour_down(peer)

    def receive(self, peer: str, payload: bytes | memoryview) -> bool:
        """Handle a neighbour's frame, and return whether it was anything but direct messages.

        Raises InvalidInput, having changed nothing.
        """
        frame = codec.decode(payload)
        if isinstance(frame, Greeting):
            if peer in self._links:
                self._links[peer] = frame
                self._check_greeting(peer)
        elif peer in self._link_state.own.neighbours:
            if frame is None or isinstance(frame, Opaque):
                self._router.receive_unreadable(frame)
                return True
            if peer in self._links:
                remote_checks.check_frame(frame)
            if isinstance(frame, (Direct, SiteToSite)):
                self._router.receive(frame)
            else:
                self._link_state.receive(peer, frame)
        return not isinstance(frame, Direct)

    def _check_greeting(self, peer: str) -> None:
        if (greeting := self._links[peer]) is not None and self._is_open:
            self._links[peer] = None
            if self._is_isolated or greeting.is_isolated:
                self._network.refuse(peer, _ISOLATED)
                return
            self._link_state.learn_generations(greeting.generations)
            if (version := versions.highest_common(*greeting.versions)) is None:
                self._network.refuse(peer, _no_common_version(*greeting.versions))
            elif (problem := self._link_state.check_greeting(greeting)) is not None:
                self._network.refuse(peer, problem)
            else:
                self._link_state.set_version(peer, version)
                if isinstance(self._network, DescribesLinks):
                    self._network.show_version(peer, version)
                self._link_state.neighbour_up(peer)


def _no_common_version(oldest: int, newest: int) -> Problem:
    message = (
        f"The other node runs versions {oldest} to {newest}, "
        f"and this one {versions.OLDEST} to {versions.NEWEST}."
    )
    older = "this" if oldest > versions.NEWEST else "the other"
    return Problem("unsupported-version", message, f"Upgrade {older} site.")
