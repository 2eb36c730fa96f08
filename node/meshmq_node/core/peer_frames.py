"""Decodes the frames that other nodes send, and hands each to the part that it concerns."""

from collections.abc import Callable
from typing import Final

from meshmq import wire
from meshmq_consensus import messages
from meshmq_consensus.replica import Replica
from meshmq_mesh.ingress import Ingress
from meshmq_mesh.network import Plane
from meshmq_node.base.context import Clock
from meshmq_node.cluster import site_frames
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.pacing import Pacing
from meshmq_node.cluster.propagation_barrier import PropagationBarrier
from meshmq_node.cluster.site_frames import (
    AskClients,
    AskTurn,
    Behind,
    CatchUp,
    CaughtUp,
    Clients,
    Presence,
    Propose,
    SiteFrame,
    StandbyFrame,
    Turn,
    WallClock,
)
from meshmq_node.cluster.standby.standby import Standby
from meshmq_node.core.leader_tasks import LeaderTasks

_CONSENSUS: Final = Plane.CONSENSUS
_SITE: Final = Plane.SITE
_MESH: Final = Plane.MESH


class PeerFrames:
    def __init__(
        self,
        clock: Clock,
        replica: Replica,
        ingress: Ingress,
        membership_manager: MembershipManager,
        leader_tasks: LeaderTasks,
        propagation: PropagationBarrier,
        pacing: Pacing,
        standby: Standby,
    ) -> None:
        # Whether a frame has arrived that holds more than log entries or direct messages.
        self.needs_full_step = False
        # The management services set this hook.
        self.on_clients_frame: Callable[[str, AskClients | Clients], None] = lambda *_: None
        self._clock = clock
        self._replica = replica
        self._ingress = ingress
        self._membership_manager = membership_manager
        self._leader_tasks = leader_tasks
        self._propagation = propagation
        self._pacing = pacing
        self._standby = standby

    def receive(self, peer: str, plane: Plane, payload: bytes | memoryview) -> None:
        """Raises InvalidInput for a malformed frame, having changed nothing."""
        self._replica.now = self._clock.now
        if plane is _MESH:
            self.needs_full_step |= self._ingress.receive(peer, payload)
        elif plane is _CONSENSUS and peer in self._membership_manager.admitted:
            self._replica.receive(peer, wire.decode(messages.decoder, payload))
        elif plane is _SITE:
            self._receive_site_frame(peer, wire.decode(site_frames.decoder, payload))

    def _receive_site_frame(self, peer: str, frame: SiteFrame) -> None:
        self.needs_full_step |= not isinstance(frame, Propose)
        if isinstance(frame, Presence):
            self._membership_manager.receive_presence(peer, frame)
        elif isinstance(frame, WallClock):
            # This urgent frame may overtake the peer's Presence, so it is taken before the peer is
            # admitted. Without it, a new leader could not tell the time.
            self._leader_tasks.log_clock.heard(peer, frame.time_ms)
        elif peer not in self._membership_manager.admitted:
            return
        elif isinstance(frame, Propose):
            self._leader_tasks.append_proposal(peer, frame)
        elif isinstance(frame, CatchUp | CaughtUp):
            self._propagation.receive(peer, frame)
        elif isinstance(frame, AskTurn | Turn | Behind):
            self._pacing.receive(peer, frame)
        elif isinstance(frame, StandbyFrame):
            self._standby.receive(peer, frame)
        elif isinstance(frame, AskClients | Clients):
            self.on_clients_frame(peer, frame)
        else:
            self._membership_manager.receive(peer, frame)
