"""What is known of each link, for operators. An entry outlives its connection."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from meshmq.errors import Problem
from meshmq_mesh.network import Peer

_DOWN_REMEMBERED = 256
_COUNTERS = "bytes_sent", "bytes_received", "direct_sent", "direct_dropped"


def is_fault(problem: Problem) -> bool:
    """Whether the problem needs an operator, so that merely dialling again cannot help."""
    return bool(problem.remedy) or problem.code.startswith("invalid-")


@dataclass(slots=True)
class Link:
    peer: Peer | None = None  # None until an address has answered.
    problem: Problem | None = None  # Why the link is down.
    has_called: bool = False  # Whether the other node has dialled this one.
    is_quiet: bool = False
    round_trip_s: float | None = None
    version: int | None = None  # None until the two ends have agreed on one.
    counters: Counter[str] = field(default_factory=Counter)

    @property
    def is_up(self) -> bool:
        return self.peer is not None and self.problem is None

    def describe(self, address: str | None, dial_problem: Problem | None) -> dict[str, Any]:
        problem = None if self.is_up else dial_problem or self.problem
        if self.is_up:
            state = "quiet" if self.is_quiet else "up"
        else:
            state = "refused" if problem and is_fault(problem) else "down"
        trip = self.round_trip_s if self.is_up else None
        return {
            "address": address,
            "direction": "out" if address else "in",
            "site": self.peer.site if self.peer else None,
            "node": self.peer.name if self.peer else None,
            "up": self.is_up,
            "state": state,
            "problem": str(problem) if problem else None,
            "version": self.version if self.is_up else None,
            "round_trip_ms": None if trip is None else round(trip * 1000, 2),
            "counters": {name: self.counters[name] for name in _COUNTERS},
        }


class LinkTable(dict[str, Link]):
    """Links by the id of the node at the other end, with the most recently connected last."""

    def connected(self, peer: Peer) -> Link:
        link = self[peer.id] = self.pop(peer.id, Link())
        link.peer, link.problem = peer, None
        down = [node for node, each in self.items() if not each.is_up]
        for node in down[:-_DOWN_REMEMBERED]:
            del self[node]
        return link
