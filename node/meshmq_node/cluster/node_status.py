"""The facts that many parts of a node read: its identity, its site's state, and its readiness."""

from math import inf
from typing import Final

from meshmq.errors import Problem
from meshmq_consensus.membership import Membership
from meshmq_consensus.replica import Replica
from meshmq_mesh.generations import Generation
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.topology import Routes
from meshmq_node.base.context import Clock
from meshmq_node.cluster.fencing import Fencing
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.log_view import LogView
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.state import State

_QUORUM_GRACE_S: Final = 1.5  # An election takes less, and should disturb no consumer.

_NOT_CAUGHT_UP: Final = "The node has not caught up with a quorum of its site."
_LEARNER: Final = "The node is a learner, and does not vote yet."
_JOINING_STANDBY: Final = "The node is joining the standby, and has not caught up yet."


class NodeStatus:
    """A read-only view of the node. Only the core sets its attributes."""

    def __init__(
        self,
        me: Identity,
        clock: Clock,
        machine: Machine,
        replica: Replica,
        view: LogView,
        membership_manager: MembershipManager,
        link_state: LinkStateDatabase,
        fencing: Fencing,
    ) -> None:
        self.me = me
        self.clock = clock
        self.stepped_at = clock.now  # When the node's last step began.
        self.leader_seen_at = -inf  # When the node last knew of a leader that could commit.
        # Set once the site has lost its quorum for lack of its standby, and of nothing else.
        self.standby_problem: Problem | None = None
        self._fencing = fencing
        self._machine = machine
        self._replica = replica
        self._view = view
        self._membership_manager = membership_manager
        self._link_state = link_state

    @property
    def state(self) -> State:
        """The replicated state. A snapshot replaces the object, so do not keep it across steps."""
        return self._machine.state

    @property
    def generation(self) -> Generation:
        return self._fencing.generation

    @property
    def boot(self) -> int:
        """This rises whenever a snapshot replaces the state."""
        return self._machine.boot

    @property
    def applied_index(self) -> int:
        return self._replica.applied_index

    @property
    def membership(self) -> Membership:
        """The site's nodes as the log lists them, even by an entry that is not yet committed."""
        return self._replica.log.membership

    @property
    def is_standby(self) -> bool:
        return self._replica.log.membership.is_standby(self.me.id)

    @property
    def routes(self) -> Routes:
        """This node's routes to the other sites."""
        return self._link_state.routes

    @property
    def leader(self) -> str | None:
        return self._replica.leader

    @property
    def has_quorum(self) -> bool:
        """Whether a leader that could commit was known recently.

        The answer is as of the last step, so that a stall of this node does not count as a lost
        quorum.
        """
        return self.stepped_at - self.leader_seen_at < _QUORUM_GRACE_S

    @property
    def has_caught_up(self) -> bool:
        """Whether the site has applied this boot's first batch, so that the state is current."""
        return self._view.has_caught_up

    @property
    def can_commit(self) -> bool:
        """While this is false, clients that need the log are better off at another node."""
        return self.has_quorum and self.has_caught_up and not self._replica.is_catching_up

    @property
    def is_ready(self) -> bool:
        """Whether the node has caught up with a site that has a quorum."""
        return self.can_commit and self.leader is not None

    @property
    def is_isolated(self) -> bool | None:
        """None until the node has its generation's state, as when it joins or repairs itself."""
        return self._fencing.is_isolated

    @property
    def full_disk(self) -> str | None:
        """The name of a node of the site whose disk is full, if there is one."""
        return self._membership_manager.full_disk

    def why_not_ready(self) -> str | None:
        """None once the site can count on this node's vote, so that another may be stopped."""
        stored, membership_manager = self._replica.log, self._membership_manager
        if self._replica.store.damage is not None or stored.last < stored.floor:
            return "The node is repairing damage, and has yet to fetch all that it had."
        if self.standby_problem is not None:
            return str(self.standby_problem)
        if not self.is_ready:
            return membership_manager.waiting_for or _NOT_CAUGHT_UP
        if membership_manager.is_counted:
            return None
        return membership_manager.waiting_for or (_JOINING_STANDBY if self.is_standby else _LEARNER)

    def known_sites(self) -> list[str]:
        """The other sites that the log has recorded, or that the mesh can reach now."""
        committed = {name for name, site in self.state.sites.items() if site.is_known}
        retired = {name for name, site in self.state.sites.items() if site.has_left}
        return sorted({*committed, *self.routes.representatives} - {self.me.site, *retired})
