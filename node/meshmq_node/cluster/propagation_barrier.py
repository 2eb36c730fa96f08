"""Waits until other nodes, and other sites, have seen a change, so that it is in effect there."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Final

from meshmq_consensus.replica import Replica
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.network import Network
from meshmq_node.base.context import Clock
from meshmq_node.cluster import site_frames
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.site_frames import CatchUp, CaughtUp
from meshmq_node.statemachine.state import State

# A node that is further behind than this is not ready, and is not waited for.
_NODES_S_MAX: Final = 3.0
_SITES_S_MAX: Final = 2.0
_QUESTIONS_MAX: Final = 1024


@dataclass(slots=True)
class _Round:
    peers: set[str]
    deadline: float
    callbacks: list[Callable[[], None]]


@dataclass(slots=True)
class _SiteWait:
    version: int  # The version of this site's durable subscriptions that is awaited.
    deadline: float
    done: Callable[[], None]


class PropagationBarrier:
    """Asks peers to confirm that they have caught up, and answers the same question from them."""

    def __init__(
        self,
        replica: Replica,
        link_state: LinkStateDatabase,
        membership_manager: MembershipManager,
        network: Network,
        clock: Clock,
        state: Callable[[], State],
        has_quorum: Callable[[], bool],
    ) -> None:
        self._replica = replica
        self._link_state = link_state
        self._membership_manager = membership_manager
        self._network = network
        self._clock = clock
        self._state = state
        self._has_quorum = has_quorum
        self._tokens = count(1)
        self._index = 0
        self._callbacks: list[Callable[[], None]] = []
        self._rounds: dict[int, _Round] = {}
        self._questions: deque[tuple[str, CatchUp]] = deque(maxlen=_QUESTIONS_MAX)
        self._site_waits: deque[_SiteWait] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._callbacks)

    def wait(self, index: int, done: Callable[[], None]) -> None:
        """Call back once the nodes that are up have applied `index`, and know our subscriptions."""
        self._index = max(self._index, index)
        self._callbacks.append(done)

    def reach_sites(self, done: Callable[[], None]) -> None:
        """Call back once this site's nodes know our subscriptions, and so do the other sites.

        The other sites are waited for only up to `_SITES_S_MAX`.
        """
        version = self._state().interest_version

        def wait_for_sites() -> None:
            if self._sites_hold(version):
                done()
            else:
                self._site_waits.append(_SiteWait(version, self._clock.now + _SITES_S_MAX, done))

        self.wait(self._replica.applied_index, wait_for_sites)

    def receive(self, peer: str, frame: CatchUp | CaughtUp) -> None:
        if isinstance(frame, CatchUp):
            self._questions.append((peer, frame))
        elif frame.token in self._rounds:
            self._rounds[frame.token].peers.discard(peer)

    def peer_down(self, peer: str) -> None:
        for waiting in self._rounds.values():
            waiting.peers.discard(peer)

    def step(self) -> None:
        """Call after the link-state database has announced its changes."""
        if not (self._callbacks or self._rounds or self._questions or self._site_waits):
            return
        if self._callbacks:
            question = CatchUp(next(self._tokens), self._index, self._link_state.interest_version)
            members, deadline = self._replica.log.membership.members, self._clock.now + _NODES_S_MAX
            # A standby node may take long to join, and serves nobody until then.
            joining = [each.id for each in members if each.is_standby and not each.voter]
            peers = [each for each in self._membership_manager.admitted if each not in joining]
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
            knows_interest = self._link_state.interest.version(peer) >= question.interest
            if knows_interest and self._replica.applied_index >= question.index:
                site_frames.send(self._network, peer, CaughtUp(question.token))
            elif peer in self._membership_manager.admitted:
                self._questions.append((peer, question))
        waits, now = self._site_waits, self._clock.now
        while waits and (waits[0].deadline <= now or self._sites_hold(waits[0].version)):
            waits.popleft().done()

    def _sites_hold(self, version: int) -> bool:
        """Whether every reachable site has confirmed this version of our durable subscriptions.

        Without a quorum no site's answer could be committed, so none is waited for.
        """
        sites = map(self._state().sites.get, self._link_state.routes.sites)
        return not self._has_quorum() or all(
            each and each.holds_version >= version for each in sites
        )
