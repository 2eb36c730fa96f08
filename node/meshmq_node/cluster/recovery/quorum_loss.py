"""Turns one surviving node into a site of its own, when the majority is permanently lost."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from meshmq_consensus import hard_state, recovery
from meshmq_consensus.disk import Disk
from meshmq_consensus.log import Sizes
from meshmq_consensus.membership import Member, Membership
from meshmq_consensus.store import Store, Tail
from meshmq_node.base.context import Halt, InlineWorker
from meshmq_node.cluster import identity
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.recovery import failing_commands
from meshmq_node.cluster.recovery.offline import Progress, StoredLog
from meshmq_node.statemachine.snapshot import state_snapshot
from meshmq_node.statemachine.state import State


@dataclass(frozen=True, slots=True)
class SurvivingNode:
    me: Identity
    store: Store
    # Includes the log's uncommitted tail, because the lost majority may have accepted any of it.
    state: State
    unsynced: list[str]  # Files that are kept until the operator has confirmed the recovery.

    @property
    def messages(self) -> int:
        return sum(queue.backlog.count for queue in self.state.queues())

    @property
    def others(self) -> list[str]:
        members = self.store.log.membership.members
        return [member.name for member in members if member.id != self.me.id]


def examine(disk: Disk, progress: Progress, skip_entries: Iterable[int] = ()) -> SurvivingNode:
    """Load the node's data without changing any file. Raises Halt or StorageError."""
    me, worker = identity.read(disk), InlineWorker()
    store = Store(disk, worker, worker, Sizes(), hard_state.read(disk))
    loaded, unsynced = recovery.load(store, partial(progress, "Checking"))
    if loaded is None:
        raise Halt(
            f"Node {me.name} holds none of its site's data. Use another survivor, or a backup."
        )
    stored = StoredLog(store, loaded, me.incarnation, progress)
    return SurvivingNode(
        me, store, stored.replay(failing_commands.find(stored, skip_entries)).state, unsynced
    )


def revive(survivor: SurvivingNode, incarnation: str, now_ms: int) -> None:
    """Make the node the only member of a new incarnation of its site.

    One snapshot makes the whole change, so a crash leaves either the old site or the new one. The
    new incarnation shuts out the old nodes if they return, and keeps message ids and outbox numbers
    apart from any that they gave out.
    """
    me, store, state = survivor.me, survivor.store, survivor.state
    store.disk.sync(hard_state.NAME)
    store.disk.sync_names()
    recovery.drop_unsynced(store, survivor.unsynced)
    index, listed = store.log.last_index, store.log.membership.find(me.id)
    state.begin(incarnation, index + 1)
    state.advance_epochs(now_ms)
    # The lost majority may have replaced the log's last entries, and sent other messages under the
    # same outbox numbers. Other sites would then drop this node's messages as repeats, so none of
    # those messages may be reported as already accepted.
    committed_index = max(store.log.commit_hint, store.header.index if store.header else 0)
    state.producers.doubt_exports_after(committed_index)
    state.accepted_keys.forget_exports_after(committed_index)
    alone = Membership((Member(me.id, me.name, listed.address if listed else ""),))
    store.take_snapshot(index, alone, state_snapshot.capture(state), Tail(0, index + 1))
    if store.header is None or store.header.membership != alone:
        raise Halt("The disk has no room for a snapshot. Nothing was changed. Free some space.")
    me.incarnation, me.founders, me.peers = incarnation, (), ()
    identity.save(store.disk, me)
