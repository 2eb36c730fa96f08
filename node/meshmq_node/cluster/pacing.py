"""Keeps a site's nodes from adding to the log faster than the slowest node can apply it.

Each node bounds what it has in flight (admission.py), but knows only its own progress. So a node
that falls behind tells the others, which then send very little. A heavy command cannot be split, so
the leader gives one node at a time a turn to send one, and pauses after each.

All of this is advisory. If a frame is lost, or the site is at version 1, commands still get
through.
"""

from collections.abc import Callable
from math import inf
from typing import Final

from meshmq_consensus.replica import Replica
from meshmq_mesh.network import Network
from meshmq_node.base.context import Clock
from meshmq_node.cluster import site_frames
from meshmq_node.cluster.admission import HEAVY_NS, Admission
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.propagation_barrier import PropagationBarrier
from meshmq_node.cluster.site_frames import AskTurn, Behind, Turn
from meshmq_node.statemachine.state import State

_LAG_S_MIN: Final = 0.1
# A node that lags by more has been away, and the others do not wait for it.
_LAG_S_MAX: Final = 3.0
_HOLD_S: Final = 0.2
_ASK_AGAIN_S: Final = 1.0
_TURN_S_MAX: Final = 2.0
_AFTER_STALL_S: Final = 0.3
_PAUSE_S_MAX: Final = 0.5


class Pacing:
    def __init__(
        self,
        admission: Admission,
        replica: Replica,
        membership_manager: MembershipManager,
        network: Network,
        clock: Clock,
        state: Callable[[], State],
        propagation: PropagationBarrier,
    ) -> None:
        self.is_behind = False
        self._admission = admission
        self._replica = replica
        self._membership_manager = membership_manager
        self._network = network
        self._clock = clock
        self._state = state
        self._propagation = propagation
        # An unapplied index, and since when it has been ready to apply.
        self._due: tuple[int, float] | None = None
        self._held_until = self._told_at = self._asked_at = -inf
        self._asked: str | None = None
        self._askers: dict[str, None] = {}
        # `_stalled_at` is the last stall of any node of the site.
        self._next_turn_at = self._stalled_at = -inf
        self._awaiting_since: float | None = None
        # Whether this node has stalled since the clock last moved. The clock does not move during a
        # step.
        self._is_stalled = False
        self._pause_s: float | None = None  # The pause before the next turn.
        self._last_pause_s = 0.0  # If a node stalls later than the others, this pause is repeated.

    def receive(self, peer: str, frame: AskTurn | Turn | Behind) -> None:
        if isinstance(frame, AskTurn):
            self._askers[peer] = None
        elif isinstance(frame, Turn):
            self._take_turn()
        elif not self._replica.log.membership.may_fall_behind(peer):
            self._held_until = self._clock.now + _HOLD_S
            self._stalled_at = self._clock.now if frame.is_stalled else self._stalled_at

    def applied(self, cost_ns: int) -> None:
        """Call for each applied batch, with the cost that its node estimated."""
        if cost_ns <= HEAVY_NS:
            return
        self._is_stalled, self._stalled_at = True, self._clock.now
        self._next_turn_at = deadline = self._clock.now + _TURN_S_MAX

        def pause() -> None:
            if self._next_turn_at == deadline:  # Otherwise the next turn has been given already.
                # The command's deliveries and their acknowledgements come next, and must finish
                # before another heavy command stalls the site.
                self._pause_s = min(cost_ns / HEAVY_NS * cost_ns / 1e9, _PAUSE_S_MAX)

        if self._replica.leading or self._state().version == 1:
            self._propagation.wait(self._replica.applied_index, pause)

    def say_behind(self, *, is_stalled: bool = False) -> None:
        self._told_at = self._clock.now
        for peer in self._membership_manager.admitted if self._state().version > 1 else ():
            site_frames.send(self._network, peer, Behind(is_stalled))

    def may_start_long_work(self) -> bool:
        """Whether this node may start long work of its own. Call in each step until it may.

        Clients that have waited through one stall must be answered first, or they would wait
        through two in a row.
        """
        now = self._clock.now
        if self._awaiting_since is None:
            self._awaiting_since = now
        has_settled = not self._is_stalled and now - self._stalled_at >= _AFTER_STALL_S
        if has_settled or now - self._awaiting_since >= _TURN_S_MAX:
            self._awaiting_since = None
            self._is_stalled, self._stalled_at, self._pause_s = True, now, _PAUSE_S_MAX
            return True
        self._held_until = now + _HOLD_S
        if now - self._told_at >= _HOLD_S / 3:
            self.say_behind()
        return False

    def step(self, *, has_caught_up: bool) -> float:
        """Call between applying and proposing. Returns when it is next due."""
        now, admission = self._clock.now, self._admission
        self._watch_lag(now)
        if self.is_behind and has_caught_up and now - self._told_at >= _HOLD_S / 3:
            self.say_behind()
        admission.is_held = now < self._held_until
        membership = self._replica.log.membership
        admission.is_distant = membership.awaits_standby or membership.is_standby(self._replica.id)
        if self._is_stalled:
            if now <= self._stalled_at:
                return now
            self._is_stalled, self._stalled_at = False, now
        if self._pause_s is not None:
            self._next_turn_at, self._last_pause_s = now + self._pause_s, self._pause_s
            self._pause_s = None
        self._ask(now)
        turn_at = max(self._next_turn_at, self._stalled_at + self._last_pause_s)
        if self._askers and now >= turn_at and not (admission.is_held or self.is_behind):
            self._give_turn(now)
        if admission.is_held:
            return self._held_until
        return max(turn_at, self._next_turn_at) if self._askers else inf

    def _watch_lag(self, now: float) -> None:
        replica = self._replica
        if not replica.has_unapplied:
            self._due = None
        elif self._due is None or replica.applied_index >= self._due[0]:
            self._due = min(replica.commit_index, replica.log.synced_index), now
        self.is_behind = self._due is not None and _LAG_S_MIN < now - self._due[1] < _LAG_S_MAX

    def _ask(self, now: float) -> None:
        if not self._admission.wants_turn or self._admission.has_turn:
            return
        own = self._replica.id
        giver = self._replica.leader if self._state().version > 1 else own
        if giver is None:
            return
        if giver == own:
            self._askers[own] = None
        elif giver != self._asked or now - self._asked_at >= _ASK_AGAIN_S:
            self._asked, self._asked_at = giver, now
            site_frames.send(self._network, giver, AskTurn())

    def _give_turn(self, now: float) -> None:
        node = next(iter(self._askers))
        del self._askers[node]
        if node == self._replica.id:
            self._next_turn_at = now + _TURN_S_MAX
            self._take_turn()
        elif node in self._membership_manager.admitted:
            self._next_turn_at = now + _TURN_S_MAX
            site_frames.send(self._network, node, Turn())

    def _take_turn(self) -> None:
        self._admission.has_turn, self._asked = True, None
