"""The work that a node does for its site while it is the leader, apart from replicating the log.

The leader appends proposed batches, raises the site's version, reports lost nodes, fires timers,
publishes MQTT wills, feeds replays and dead-letter exchanges, and forwards messages to other sites.
"""

from math import inf
from typing import Final

from meshmq_consensus.replica import Replica
from meshmq_mesh.router import Router
from meshmq_mesh.versions import NEWEST
from meshmq_node.cluster.batching import Batcher, ProposalFilter
from meshmq_node.cluster.log_clock import LogClock
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.propagation_barrier import PropagationBarrier
from meshmq_node.cluster.site_frames import Propose
from meshmq_node.cluster.timer_ticks import Ticker
from meshmq_node.cluster.upgrades import Upgrade
from meshmq_node.delivery.dead_letters import DeadLetterPublisher
from meshmq_node.delivery.mqtt_sessions import Sessions
from meshmq_node.delivery.scanning.replays import ReplayFeeder
from meshmq_node.federation.forwarder import Forwarder
from meshmq_node.federation.interest import InterestHistory
from meshmq_node.statemachine import commands, formats
from meshmq_node.statemachine.entries import make_entry
from meshmq_node.statemachine.queues.timetable import NEVER

_LOST_AFTER_S: Final = 0.3  # A node whose connection merely broke reconnects within this time.
_START_GRACE_S: Final = 2.0


class LeaderTasks:
    """Every node has one of these, because any node may be the next leader.

    Followers too keep `log_clock`, `down_since` and `interest_history` up to date.
    """

    def __init__(
        self,
        status: NodeStatus,
        replica: Replica,
        membership_manager: MembershipManager,
        upgrade: Upgrade,
        batcher: Batcher,
        reader: MessageReader,
        propagation: PropagationBarrier,
        router: Router,
        sessions: Sessions,
    ) -> None:
        self.log_clock = LogClock(status.clock)
        self.interest_history = InterestHistory()
        # Replaced whenever the term or the state object changes.
        self.forwarder: Forwarder | None = None
        self.down_since: dict[str, float] = {}
        self._status = status
        self._replica = replica
        self._membership_manager = membership_manager
        self._upgrade = upgrade
        self._batcher = batcher
        self._reader = reader
        self._propagation = propagation
        self._router = router
        self._sessions = sessions
        self._proposal_filter = ProposalFilter()
        self._feeder = ReplayFeeder(batcher, reader)
        self._dead_letters = DeadLetterPublisher(batcher, reader)
        self._ticker = Ticker(batcher, status.clock)
        self._started_at = status.clock.now
        self._losing: set[str] = set()  # The nodes for which a NodeLost command is in flight.
        self._remembered: object = None  # The generations that were last compared with the state.
        self._raised = 0, 0  # The term and the version of the last proposed RaiseVersion.

    @property
    def due_at(self) -> float:
        return self._ticker.due_at if self._replica.leading else inf

    def append_proposal(self, node: str, proposal: Propose) -> None:
        replica = self._replica
        if replica.may_propose and self._proposal_filter.admit(node, proposal, replica.log.term):
            replica.propose(make_entry(self._stamp(), proposal.batch))

    def raise_version(self) -> None:
        """Propose a higher site version once every member supports it.

        The command bypasses the batcher, which might resend it after a node had been downgraded.
        """
        status, replica = self._status, self._replica
        if status.state.version >= NEWEST or not replica.may_propose:
            return
        version = self._upgrade.possible_version()
        if version > status.state.version and (replica.log.term, version) > self._raised:
            self._raised = replica.log.term, version
            rise = commands.RaiseVersion(version)
            batch = commands.Batch(status.me.id, 0, commands.UNNUMBERED, [rise])
            replica.propose(make_entry(self._stamp(), formats.encode(batch, version)))

    def step(self) -> bool:
        """Returns whether more could be done at once."""
        status, leading = self._status, self._replica.leading
        if leading is None or self._replica.applied_index < leading.first_index:
            self.forwarder = None
            return False
        self._batcher.leader_term = leading.term
        self._report_lost_nodes()
        self._remember_generations()
        self._sessions.lead()
        if self.forwarder is None or self.forwarder.term != leading.term:
            self.forwarder = Forwarder(
                leading.term,
                status.state,
                self._router,
                self._batcher,
                self._reader,
                self.interest_history,
                self._propagation,
                status.clock,
            )
        if (timer_ms := status.state.next_timer_ms) == NEVER:
            self._ticker.due_at = inf
        else:
            self._ticker.step(timer_ms - self._stamp())
        # A replay writes no message bodies, but it keeps them on a disk that consumers are trying
        # to free.
        has_room = self._membership_manager.full_disk is None and not self._batcher.is_full()
        has_more = self.forwarder.step()
        if has_room:
            has_more |= self._feeder.step(status.state) | self._dead_letters.step(status.state)
        return has_more

    def _remember_generations(self) -> None:
        """Store other sites' generations, so that an old one is still shut out after a restart."""
        heard, state = self._router.link_state.generations, self._status.state
        if heard is self._remembered or state.version < 2:
            return
        self._remembered = heard
        for site, generation in heard.items():
            if site != self._status.me.site and generation != state.site_generations.get(site):
                self._batcher.submit(commands.RememberGeneration(site, generation))

    def _stamp(self) -> int:
        return self.log_clock.stamp(self._replica.log.membership.voters, self._status.state.now_ms)

    def _report_lost_nodes(self) -> None:
        status = self._status
        membership = self._replica.log.membership
        for node, boot in status.state.boots.items():
            is_idle = not (boot.consumers or boot.clients or boot.owners)
            if is_idle or node == status.me.id or node in self._losing:
                continue
            since = self.down_since.get(node, self._started_at + _START_GRACE_S)
            is_absent = (
                node not in self._membership_manager.admitted
                and status.clock.now - since >= _LOST_AFTER_S
            )
            if (is_absent or node not in membership.by_id) and not self._is_cut_off():
                self._report_lost(node, boot.number)

    def _is_cut_off(self) -> bool:
        up = {self._status.me.id, *self._membership_manager.admitted}
        return not self._replica.log.membership.would_elect(up)

    def _report_lost(self, node: str, boot: int) -> None:
        self._losing.add(node)
        lost = commands.NodeLost(node, boot)
        self._batcher.submit_as_leader(lost, lambda _: self._losing.discard(node))
