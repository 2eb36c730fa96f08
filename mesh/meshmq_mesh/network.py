"""The interface through which code with no I/O uses the connections to other nodes."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, runtime_checkable

from meshmq.errors import Problem


class Plane(IntEnum):
    """The first byte of a frame between nodes. A link to another site carries only MESH."""

    KEEP_ALIVE = 0
    CONSENSUS = 1
    SITE = 2
    MESH = 3


@dataclass(frozen=True, slots=True)
class Peer:
    id: str
    name: str
    site: str
    address: str  # The address that the peer advertises.
    # True if the peer proved only the link secret. It may then never act as a node of this site.
    is_link: bool


class Network(Protocol):
    def send(self, peer: str, plane: Plane, payload: bytes, *, urgent: bool = False) -> None:
        """Queue a frame. Frames keep their order, except that urgent ones overtake the rest.

        Any frame may be lost when the peer goes down.
        """

    def is_congested(self, peer: str) -> bool:
        """Whether so much is waiting for this peer that direct messages should be dropped."""

    def is_jammed(self, peer: str) -> bool:
        """Whether so much more is waiting that site-to-site frames should be dropped too.

        Their senders repeat them, so nothing is lost.
        """

    def count(self, peer: str, what: str, amount: int) -> None:
        """Add to a counter of the connection to a peer."""

    def refuse(self, peer: str, problem: Problem) -> None:
        """Close the connection shortly, and show the reason in the link's state."""


@runtime_checkable
class DescribesLinks(Protocol):
    """A network that shows its links to operators."""

    def show_version(self, peer: str, version: int) -> None:
        """Note the version that a link has agreed on, until it goes down."""
