"""This node's view of the site's standby, and an operator's requests about it."""

from collections.abc import Callable
from itertools import count
from math import inf
from typing import Literal

from msgspec import Struct

from meshmq.errors import Problem
from meshmq_consensus.membership import Membership
from meshmq_consensus.replica import Replica
from meshmq_mesh.network import Network
from meshmq_node.cluster import site_frames
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.site_frames import (
    Position,
    SetMode,
    StandbyAnswer,
    StandbyFrame,
    StandbyReport,
    StandbyRequest,
    Swap,
    TakeOver,
)
from meshmq_node.cluster.standby import problems
from meshmq_node.cluster.standby.lag import LagMeter
from meshmq_node.cluster.standby.roles import Roles
from meshmq_node.cluster.standby.takeover import Takeover

_ROUND_S = 0.25
_UNANSWERED_MAX = 64

Condition = Literal["none", "joining", "following", "out-of-reach", "promoting", "no-leader"]
Answered = Callable[[Problem | None], None]


class StandbyNode(Struct):
    name: str
    address: str
    reachable: bool
    caught_up: bool
    lag_entries: int | None


class StandbyView(Struct):
    """The lag is that of most standby nodes, as the leader last measured it."""

    site: str
    node: str
    generation: int
    mode: Literal["sync", "async"]
    state: Condition
    lag_entries: int | None
    lag_seconds: float | None
    leader_heard_seconds: float | None
    primary: list[str]
    nodes: list[StandbyNode]


class Standby:
    def __init__(
        self,
        status: NodeStatus,
        replica: Replica,
        membership_manager: MembershipManager,
        network: Network,
        takeover: Takeover,
    ) -> None:
        self.takeover = takeover
        self.last_report: StandbyReport | None = None  # Kept when its leader is lost.
        self._status = status
        self._replica = replica
        self._membership_manager = membership_manager
        self._network = network
        self._roles = Roles(replica)
        self._meter = LagMeter()
        self._round_at = self._leader_heard_at = -inf
        self._tokens = count(1)
        self._unanswered: dict[int, Answered] = {}

    @property
    def _report(self) -> StandbyReport | None:
        has_standby = any(each.is_standby for each in self._replica.log.membership.members)
        return self.last_report if has_standby and self._replica.leader is not None else None

    def why_blocked(self) -> Problem | None:
        """A problem, if the site has a leader but can commit nothing without its standby."""
        membership = self._replica.log.membership
        if not membership.awaits_standby or (report := self._report) is None or report.is_in_reach:
            return None
        return problems.unreachable(membership.by_id[each].name for each in membership.standbys)

    def view(self) -> StandbyView:
        me, membership, report = self._status.me, self._replica.log.membership, self._report
        nodes = [
            StandbyNode(
                each.name,
                each.address,
                self._membership_manager.is_reachable(each.id),
                each.voter,
                report.lag_of(report.held[each.id]) if report and each.id in report.held else None,
            )
            for each in membership.members
            if each.is_standby
        ]
        heard_s = self._status.clock.now - self._leader_heard_at
        return StandbyView(
            me.site,
            me.name,
            self._status.generation.number,
            "async" if membership.is_async else "sync",
            self._condition(membership) if nodes else "none",
            report.lag_of(report.held_by_most) if report else None,
            round(report.lag_s, 2) if report else None,
            round(heard_s, 1) if heard_s < inf else None,
            [each.name or me.name for each in membership.members if not each.is_standby],
            nodes,
        )

    def _condition(self, membership: Membership) -> Condition:
        if membership.is_swapping:
            return "promoting"
        if self._replica.leader is None:
            return "no-leader"
        if (report := self._report) is not None and not report.is_in_reach:
            return "out-of-reach"
        return "following" if membership.standbys else "joining"

    def ask(self, request: SetMode | Swap | TakeOver, done: Answered) -> None:
        """Pass a request to the node that can act on it. `done` is not called if a frame is lost.

        None means that the change has begun. Only the log shows whether it was completed.
        """
        target = self._replica.leader
        if isinstance(request, TakeOver):
            if isinstance(chosen := self.takeover.choose(), Problem):
                done(chosen)
                return
            target = chosen[0]
        if target is None:
            done(problems.PRIMARY_UNREACHABLE)
        elif target == self._replica.id:
            done(self._serve(request))
        else:
            if len(self._unanswered) >= _UNANSWERED_MAX:
                del self._unanswered[next(iter(self._unanswered))]
            self._unanswered[token := next(self._tokens)] = done
            site_frames.send(self._network, target, StandbyRequest(token, request))

    def receive(self, peer: str, frame: StandbyFrame) -> None:
        match frame:
            case StandbyReport() if peer == self._replica.leader:
                self._note(frame)
            case Position():
                self.takeover.positions[peer] = frame
            case StandbyRequest():
                answer = StandbyAnswer(frame.token, self._serve(frame.request))
                site_frames.send(self._network, peer, answer)
            case StandbyAnswer() if frame.token in self._unanswered:
                self._unanswered.pop(frame.token)(frame.problem)

    def peer_down(self, peer: str) -> None:
        self.takeover.positions.pop(peer, None)

    def _serve(self, request: SetMode | Swap | TakeOver) -> Problem | None:
        if isinstance(request, TakeOver):
            return self.takeover.begin(request)
        if not self._replica.leading:
            return problems.BUSY
        absent = [each.name for each in self.view().nodes if not each.reachable]
        return self._roles.change(request, self._measure(), absent, self._status.clock.now)

    def step(self) -> None:
        replica, now = self._replica, self._status.clock.now
        membership = replica.log.membership
        if replica.leader is not None:
            self._leader_heard_at = now
        if membership.is_swapping and replica.leading:
            self._roles.step(now)
        if now < self._round_at:
            return
        self._round_at = now + _ROUND_S
        peers = list(self._membership_manager.admitted)
        if (report := self._measure()) is not None:
            self._note(report)
            for peer in peers:
                site_frames.send(self._network, peer, report)
        if membership.is_standby(replica.id):
            for peer in filter(membership.is_standby, peers):
                site_frames.send(self._network, peer, self.takeover.position)

    def _measure(self) -> StandbyReport | None:
        replica, membership = self._replica, self._replica.log.membership
        if replica.leading is None or not any(each.is_standby for each in membership.members):
            return None
        connected, now = self._membership_manager.admitted, self._status.clock.now
        return self._meter.measure(
            replica.leading, membership, connected, replica.commit_index, now
        )

    def _note(self, report: StandbyReport) -> None:
        self.last_report = report
        self._meter.note(report, self._status.clock.now)
