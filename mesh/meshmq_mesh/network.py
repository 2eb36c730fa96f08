"""What a node's cores ask of the connections to other nodes."""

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
    address: str  # Where it says that it can be reached.
    is_link: bool  # It proved only the link secret, so it may never act as one of this site.


class Network(Protocol):
    def send(self, peer: str, plane: Plane, payload: bytes, *, urgent: bool = False) -> None:
        """Frames keep their order, but urgent ones overtake. Any are lost when a peer goes down."""

    def is_congested(self, peer: str) -> bool:
        """Whether so much is waiting for this peer that direct messages should be dropped."""

    def is_jammed(self, peer: str) -> bool:
        """Whether even more is, so that letters, which are sent again, should be dropped too."""

    def count(self, peer: str, what: str, amount: int) -> None:
        """Add to a counter of the connection to a peer."""

    def refuse(self, peer: str, problem: Problem) -> None:
        """Hang up shortly, and show the reason in the link's state."""


@runtime_checkable
class DescribesLinks(Protocol):
    """A network that shows its links to operators."""

    def show_version(self, peer: str, version: int) -> None:
        """Note the version that a link has agreed on, until it goes down."""
