"""Decides when a node takes a snapshot of its state, and loads the state from one."""

from typing import Final

from meshmq_consensus.replica import Replica
from meshmq_consensus.snapshot import Snapshot
from meshmq_node.cluster import identity
from meshmq_node.cluster.fencing import Fencing
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.pacing import Pacing
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.snapshot import state_snapshot
from meshmq_node.statemachine.work import Work

# A snapshot is due after this much work, so that a restart has little of the log to apply again.
_REAPPLY_NS_MAX = 400_000_000
# A costly snapshot is taken only after this many times its cost in other work, so that the
# snapshots which shorten a restart take at most a fifth of the node's work.
_WORK_PER_COST: Final = 4
# The estimated cost of each byte of a snapshot, added to that of its queues.
_BYTE_NS: Final = 4
# A snapshot of more queues than this stalls the node noticeably, so it waits for `Pacing`.
_MANY_QUEUES: Final = 2000


class Snapshots:
    def __init__(
        self,
        me: Identity,
        machine: Machine,
        replica: Replica,
        fencing: Fencing,
        pacing: Pacing,
        work: Work,
    ) -> None:
        self._me = me
        self._machine = machine
        self._replica = replica
        self._fencing = fencing
        self._pacing = pacing
        self._work = work
        self._due_ns = _REAPPLY_NS_MAX

    def take_if_due(self) -> None:
        replica, state, work = self._replica, self._machine.state, self._work
        before_ns = work.done_ns
        replica.is_snapshot_due = before_ns >= self._due_ns
        if not replica.wants_snapshot:
            return
        is_long = sum([len(each.queues) for each in state.tenants.values()]) > _MANY_QUEUES
        if not is_long or self._pacing.may_start_long_work():
            replica.take_snapshot(state_snapshot.capture(state))
            cost_ns = work.done_ns - before_ns + replica.store.snapshot_bytes * _BYTE_NS
            self._due_ns = work.done_ns + max(_REAPPLY_NS_MAX, _WORK_PER_COST * cost_ns)

    def load(self, snapshot: Snapshot, boot: int) -> None:
        """Give the state machine this snapshot's state, to go on from as `boot`."""
        me, state = self._me, state_snapshot.restore(snapshot.state)
        if not state.incarnations:
            state.begin(me.first_incarnation, snapshot.header.index + 1)
        elif state.incarnation not in self._fencing.generation.incarnations:
            # `site recover` was stopped before it had written the identity.
            me.incarnation, me.founders = state.incarnation, ()
            me.generation = state.generations[-1] if state.generations else None
            identity.save(self._replica.store.disk, me)
        state.work = self._work
        self._machine.state, self._machine.boot = state, boot
