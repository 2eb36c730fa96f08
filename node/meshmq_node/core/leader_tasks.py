"""What a node does for its site while it leads, beside feeding the followers."""

from math import inf
from typing import TYPE_CHECKING

from meshmq_mesh.versions import NEWEST
from meshmq_node.cluster.batching import Intake
from meshmq_node.cluster.log_clock import Stamper
from meshmq_node.cluster.site_frames import Propose
from meshmq_node.cluster.timer_ticks import Ticker
from meshmq_node.delivery.scanning.replays import Feeder
from meshmq_node.federation.forwarder import Forwarder
from meshmq_node.federation.interest import InterestHistory
from meshmq_node.statemachine import commands, formats
from meshmq_node.statemachine.entries import make_entry
from meshmq_node.statemachine.queues.timetable import NEVER

if TYPE_CHECKING:
    from meshmq_node.core.node import Core

_LOST_AFTER_S = 0.3  # A connection that merely broke is back within this.
_START_GRACE_S = 2.0


class Duties:
    """Followers keep the clocks, the absences and the history up too, as any may lead next."""

    def __init__(self, core: "Core") -> None:
        self.stamper = Stamper(core.clock)
        self.history = InterestHistory()
        self.forwarder: Forwarder | None = None  # For one term, and one state.
        self.down_since: dict[str, float] = {}
        self._core = core
        self._intake = Intake()
        self._feeder = Feeder(core.batcher, core.bodies)
        self._ticker = Ticker(core.batcher, core.clock)
        self._started_at = core.clock.now
        self._losing: set[str] = set()  # Nodes whose NodeLost is on its way.
        self._raised = 0, 0  # The last rise that was proposed: its term, and the version.

    @property
    def due_at(self) -> float:
        return self._ticker.due_at if self._core.replica.leading else inf

    def take_in(self, node: str, proposal: Propose) -> None:
        replica = self._core.replica
        if replica.may_propose and self._intake.admit(node, proposal, replica.log.term):
            replica.propose(make_entry(self._stamp(), proposal.batch))

    def raise_version(self) -> None:
        """It bypasses the batcher, which might resend it after a node had gone back a release."""
        core, replica = self._core, self._core.replica
        if core.state.version >= NEWEST or not replica.may_propose:
            return
        version = core.upgrade.possible_version()
        if version > core.state.version and (replica.log.term, version) > self._raised:
            self._raised = replica.log.term, version
            rise = commands.RaiseVersion(version)
            batch = commands.Batch(core.me.id, 0, commands.UNNUMBERED, [rise])
            replica.propose(make_entry(self._stamp(), formats.encode(batch, version)))

    def step(self) -> bool:
        """Returns whether more could be done at once."""
        core, leading = self._core, self._core.replica.leading
        if leading is None or core.replica.applied_index < leading.first_index:
            self.forwarder = None
            return False
        core.batcher.led_term = leading.term
        self._report_lost_nodes()
        core.sessions.lead()
        if self.forwarder is None or self.forwarder.term != leading.term:
            self.forwarder = Forwarder(
                leading.term,
                core.state,
                core.router,
                core.batcher,
                core.bodies,
                self.history,
                core.spreading,
                core.clock,
            )
        if (timer_ms := core.state.next_timer_ms) == NEVER:
            self._ticker.due_at = inf
        else:
            self._ticker.step(timer_ms - self._stamp())
        # A replay writes no bodies, but it keeps them on a disk that consumers are trying to free.
        may_replay = core.roster.full_disk is None and not core.batcher.is_full()
        return self.forwarder.step() | (may_replay and self._feeder.step(core.state))

    def _stamp(self) -> int:
        core = self._core
        return self.stamper.stamp(core.replica.log.membership.voters, core.state.now_ms)

    def _report_lost_nodes(self) -> None:
        core = self._core
        voters = core.replica.log.membership.voters
        if sum(map(core.roster.is_reachable, voters)) * 2 <= len(voters):
            return  # It is this node that is cut off.
        for node, boot in core.state.boots.items():
            is_idle = not (boot.consumers or boot.clients)
            if is_idle or node == core.me.id or node in self._losing:
                continue
            since = self.down_since.get(node, self._started_at + _START_GRACE_S)
            is_absent = node not in core.roster.admitted and core.clock.now - since >= _LOST_AFTER_S
            if is_absent or not core.replica.log.membership.find(node):
                self._report_lost(node, boot.number)

    def _report_lost(self, node: str, boot: int) -> None:
        self._losing.add(node)
        lost = commands.NodeLost(node, boot)
        self._core.batcher.submit_as_leader(lost, lambda _: self._losing.discard(node))
