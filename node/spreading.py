"""Waits until the site's other nodes have seen a change, so that it is in effect on all of them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from consensus.replica import Replica
from mesh.atlas import Atlas
from mesh.network import Network
from node import site_frames
from node.context import Clock
from node.roster import Roster
from node.site_frames import CatchUp, CaughtUp

_PATIENCE_S = 3.0  # A node that is further behind than this is not ready, and is not waited for.
_QUESTIONS_MAX = 1024


@dataclass(slots=True)
class _Round:
    peers: set[str]
    deadline: float
    callbacks: list[Callable[[], None]]


class Spreading:
    def __init__(
        self, replica: Replica, atlas: Atlas, roster: Roster, network: Network, clock: Clock
    ) -> None:
        self._replica = replica
        self._atlas = atlas
        self._roster = roster
        self._network = network
        self._clock = clock
        self._tokens = count(1)
        self._index = 0
        self._callbacks: list[Callable[[], None]] = []
        self._rounds: dict[int, _Round] = {}
        self._questions: deque[tuple[str, CatchUp]] = deque(maxlen=_QUESTIONS_MAX)

    @property
    def has_work(self) -> bool:
        return bool(self._callbacks)

    def wait(self, index: int, done: Callable[[], None]) -> None:
        """Call back once the nodes that are up have applied `index`, and know our subscriptions."""
        self._index = max(self._index, index)
        self._callbacks.append(done)

    def receive(self, peer: str, frame: CatchUp | CaughtUp) -> None:
        if isinstance(frame, CatchUp):
            self._questions.append((peer, frame))
        elif frame.token in self._rounds:
            self._rounds[frame.token].peers.discard(peer)

    def peer_down(self, peer: str) -> None:
        for waiting in self._rounds.values():
            waiting.peers.discard(peer)

    def step(self) -> None:
        """Call after the atlas has announced its changes."""
        if self._callbacks:
            question = CatchUp(next(self._tokens), self._index, self._atlas.interest_version)
            peers, deadline = self._roster.admitted, self._clock.now + _PATIENCE_S
            self._rounds[question.token] = _Round(set(peers), deadline, self._callbacks)
            self._index, self._callbacks = 0, []
            for peer in peers:
                site_frames.send(self._network, peer, question)
        for token, waiting in list(self._rounds.items()):
            if not waiting.peers or self._clock.now >= waiting.deadline:
                del self._rounds[token]
                for done in waiting.callbacks:
                    done()
        for _ in range(len(self._questions)):
            peer, question = self._questions.popleft()
            knows_interest = self._atlas.interest.version(peer) >= question.interest
            if knows_interest and self._replica.applied_index >= question.index:
                site_frames.send(self._network, peer, CaughtUp(question.token))
            elif peer in self._roster.admitted:
                self._questions.append((peer, question))
