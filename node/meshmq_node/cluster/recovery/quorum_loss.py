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
from meshmq_node.cluster import fencing, identity
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.recovery import failing_commands
from meshmq_node.cluster.recovery.offline import Progress, StoredLog
from meshmq_node.statemachine.apply import generation_commands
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
    stored = StoredLog(store, loaded, me.first_incarnation, progress)
    return SurvivingNode(
        me, store, stored.replay(failing_commands.find(stored, skip_entries)).state, unsynced
    )


def revive(survivor: SurvivingNode, incarnation: str, now_ms: int) -> None:
    """Make the node the only member of a new generation of its site.

    One snapshot makes the whole change, so a crash leaves either the old site or the new one. The
    old nodes are fenced when they hear of it.
    """
    me, store, state = survivor.me, survivor.store, survivor.state
    store.disk.sync(hard_state.NAME)
    store.disk.sync_names()
    recovery.drop_unsynced(store, survivor.unsynced)
    index, listed = store.log.last_index, store.log.membership.find(me.id)
    committed = max(store.log.commit_hint, store.header.index if store.header else 0)
    if me.fenced_by is not None:  # This generation must fence that one, whatever the clocks say.
        now_ms = max(now_ms, me.fenced_by.started_ms + 1)
    fork = fencing.fork_of(store.log, committed)
    generation = fencing.generation_of(state).successor(incarnation, now_ms, fork, store.log.term)
    generation_commands.begin(state, generation, index + 1, is_in_doubt=True)
    alone = Membership((Member(me.id, me.name, listed.address if listed else ""),))
    store.take_snapshot(index, alone, state_snapshot.capture(state), Tail(0, index + 1))
    if store.header is None or store.header.membership != alone:
        raise Halt("The disk has no room for a snapshot. Nothing was changed. Free some space.")
    me.incarnation, me.founders, me.peers = incarnation, (), ()
    me.generation, me.fenced_by, me.is_salvaged = generation, None, False
    identity.save(store.disk, me)
