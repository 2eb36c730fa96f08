"""One node's part in the replicated log. This is the interface that the rest of MeshMQ uses.

Call order: set `now`; `receive` what came; `advance`; `take_committed`; `propose`; `step`.
Messages come out of `step`, each held back until the sync that it depends on has returned.
"""

from collections import deque
from collections.abc import Callable, Iterator
from random import Random
from typing import Final

import msgspec
from msgspec.structs import replace

from meshmq_consensus.disk_space import DiskSpace
from meshmq_consensus.elections import Elections, Timing, era_of
from meshmq_consensus.engine import Engine
from meshmq_consensus.follower import Follower, FromLeader
from meshmq_consensus.leader import Leader
from meshmq_consensus.membership import Membership
from meshmq_consensus.messages import (
    Alive,
    Appended,
    Election,
    Message,
    PreVote,
    PreVoteGranted,
    Rejected,
    Vote,
    VoteRequest,
)
from meshmq_consensus.segment import COMMAND, MEMBERSHIP
from meshmq_consensus.snapshot import Snapshot
from meshmq_consensus.store import Capture, Store, Tail

SLICE_BYTES = 2**18  # About 10 ms of applying.
_ENTRY_COST_BYTES: Final = 1024  # A small entry takes as long to apply as this much of a large one.
_IDLE_SNAPSHOT_S: Final = 30.0
_FULL_SNAPSHOT_S: Final = 0.5
_FULL_SNAPSHOT_BYTES_PER_S: Final = 16 * 2**20
_HELD_MESSAGES_MAX: Final = 4096


class Replica:
    def __init__(
        self,
        node_id: str,
        store: Store,
        installed: Callable[[Snapshot], None],
        random: Random,
        now: float,
        timing: Timing = Timing(),  # noqa: B008 - it is frozen
    ) -> None:
        """`installed` must load a snapshot from the leader, or raise and so stop the node."""
        log = self.log = store.log
        self.id = node_id
        self.store = store
        self.now = now
        self.applied_index = store.header.index if store.header else 0
        self.leading: Leader | None = None
        self.space = DiskSpace(store)
        # How many backups are running. No snapshot may delete entries that they have yet to read.
        self.readers = 0
        self.is_snapshot_urgent = False  # The application sets this to have a snapshot taken soon.
        # The application sets this if its entries cost more to apply than their size suggests.
        self.is_snapshot_due = False
        self._timing = timing
        self._on_installed = installed
        commit_index = max(self.applied_index, min(log.commit_hint, log.last_index))
        self._engine = Engine(node_id, log, commit_index)
        self._elections = Elections(node_id, log, self._engine, self._send, timing, random)
        self._follower = Follower(store, self._engine, self._send, self._installed)
        self._membership: Membership | None = None
        self._takeover: tuple[bytes, Callable[[], None]] | None = None
        self._connected: set[str] = set()
        self._ready: list[tuple[str, Message]] = []
        # Raft survives the loss of any message, so under a stalled disk the oldest may be dropped.
        self._held: deque[tuple[int, str, Message]] = deque(maxlen=_HELD_MESSAGES_MAX)
        self._work_since_snapshot = 0
        self._snapshot_at = self._retry_at = now
        self._update_role()

    @property
    def leader(self) -> str | None:
        """Who leads, as far as this node knows. Decisions must still go through the log."""
        return self._elections.leader(self.now)

    @property
    def commit_index(self) -> int:
        return self._engine.commit_index

    @property
    def has_unapplied(self) -> bool:
        if self._follower.installing:
            return False
        return self.applied_index < min(self.commit_index, self.log.synced_index)

    @property
    def is_catching_up(self) -> bool:
        """Whether a snapshot from the leader is about to replace what this node has applied."""
        follower = self._follower
        return self.store.header is None or follower.installing or follower.download is not None

    @property
    def due_at(self) -> float:
        """When `step` should next be called, if nothing else happens."""
        return self.leading.heartbeat_at if self.leading else self._elections.due_at

    def found(self, membership: Membership) -> None:
        """Bootstrap a new site with its first membership."""
        self._installed(self.store.found(membership))
        self._engine.commit_snapshot(self.applied_index)
        self._elections.lost_leader(self.now)

    def connected(self, peer: str) -> None:
        self._connected.add(peer)
        if self.leading:
            self.leading.reconnected(peer)

    def disconnected(self, peer: str) -> None:
        self._connected.discard(peer)
        if peer == self._engine.leader:
            self._elections.lost_leader(self.now)

    def receive(self, peer: str, message: Message) -> None:
        if self._is_stale(message):
            if not isinstance(message, Alive):
                self._send(peer, Alive(self.log.term))
            return
        if era_of(message.term) > era_of(self.log.term) and not self._is_takeover(peer, message):
            return  # This log may have entries that the new era lacks: see `enter_era`.
        if message.term > self.log.term and not isinstance(message, (PreVote, PreVoteGranted)):
            self._engine.step_down(message.term)
            self._update_role()
        if isinstance(message, Election):
            if not self._follower.installing:
                self._elections.receive(peer, message, self.now)
        elif self.leading:
            self.leading.receive(peer, message, self.now)
        elif isinstance(message, FromLeader):
            self._follower.receive(peer, message, self.applied_index)
            self._elections.heard_leader(self.now)
        self._update_role()

    def _is_stale(self, message: Message) -> bool:
        """Whether a message is from an earlier term.

        The engine's own replies carry no term, so the engine would count such a reply.
        """
        return message.term < self.log.term

    def _is_takeover(self, peer: str, message: Message) -> bool:
        membership = self.log.membership
        is_among_standby = membership.is_standby(self.id) and membership.is_standby(peer)
        return is_among_standby and isinstance(message, VoteRequest)

    def take_over(self, command: bytes, won: Callable[[], None]) -> None:
        """As a standby node, stand for election among the standby, to go on without the voters.

        A winner opens its term with the command, drops the old voters, and calls `won`. That must
        disconnect every peer until it is known to have committed nothing that this log lacks.
        """
        self._takeover = command, won
        self._elections.take_over(self.now)
        self._membership = None
        self._update_role()

    def enter_era(self, term: int) -> None:
        """Follow those who took over in this term. They must have all that is committed here."""
        if era_of(term) > era_of(self.log.term):
            self._engine.step_down(term)
            self._update_role()

    def forget_download(self) -> None:
        """Drop what was fetched of a snapshot, which another era's log may contradict."""
        self._follower.download = None
        self.store.begin_transfer()

    @property
    def may_propose(self) -> bool:
        return self.leading is not None and not self.leading.is_transferring_leadership(self.now)

    def propose(self, data: bytes) -> bool:
        """Append a command if this node leads. Only seeing it applied proves that it counts."""
        if not self.may_propose:
            return False
        self._engine.append(COMMAND + data)
        return True

    def change_membership(self, new: Membership) -> bool:
        """Propose a membership. Returns False if that is not safe now, so try again later."""
        if not self.may_propose or not self._is_safe_change(new):
            return False
        self._engine.append(MEMBERSHIP + msgspec.msgpack.encode(new))
        self._update_role()
        return True

    def _is_safe_change(self, new: Membership) -> bool:
        """Whether at most one voter changes, and all earlier changes are known to be committed.

        Two changes at once, or one left over from an earlier term, can make two separate
        majorities. That holds for the standby's nodes too, which vote in a takeover.
        """
        old = self.log.membership
        if new == replace(old, is_async=new.is_async):
            return True  # No majority changes, and without the standby nothing could commit first.
        if self.leading is None or self.commit_index < self.leading.first_index:
            return False
        if self.id not in new.voters:
            return False
        if old.is_swapping and new == replace(old, is_swapping=False):
            return True  # No earlier leader can have finished the swap, so it may be called off.
        if self.commit_index < self.log.membership_index:
            return False
        if old.is_swapping:
            return new == old.swapped()
        changed = set(new.voters) ^ set(old.voters) | set(new.standbys) ^ set(old.standbys)
        return len(changed) <= (0 if new.is_swapping else 1)

    def transfer_leadership(self, *, to_standby: bool = False) -> bool:
        """Ask the best-placed voter to take the lead. Returns False if there is none."""
        if self.leading is None:
            return False
        followers, membership = self.leading.followers, self.log.membership
        group = membership.standbys if to_standby else membership.voters
        candidates = [each for each in group if each in self._connected]
        if candidates and not self.leading.is_transferring_leadership(self.now):
            transferee = max(
                candidates, key=lambda peer: (followers[peer].match_index, followers[peer].heard_at)
            )
            self.leading.transfer_leadership(transferee, self.now)
        return bool(candidates)

    def take_committed(self, slices: int = 1) -> Iterator[tuple[int, bytes]]:
        """Yield the next slice of commands. The caller must apply each, and may then stop."""
        budget = slices * SLICE_BYTES
        last = min(self.commit_index, self.log.synced_index) if self.has_unapplied else 0
        while self.applied_index < last and budget > 0:
            index, _, data = self.log.entry(self.applied_index + 1)
            self.applied_index = index
            budget -= len(data) + _ENTRY_COST_BYTES
            self._work_since_snapshot += len(data) + _ENTRY_COST_BYTES
            if data.startswith(COMMAND):
                yield index, data[1:]

    def read(self, index: int) -> bytes | None:
        """Return an applied command, if the last snapshot or the log still has it."""
        entry = self.store.read(index)
        return None if entry is None else entry[2][1:]

    @property
    def wants_snapshot(self) -> bool:
        store, work = self.store, self._work_since_snapshot
        if store.jobs or self.readers or self.is_catching_up:
            return False
        if self.is_snapshot_urgent or (self.leading and self.leading.suspects_snapshot_damage):
            return True
        if self.leading and self.leading.is_serving_snapshot(self.now):
            return False  # A new snapshot would restart the transfer, and delete its bodies.
        # Wait for as many bytes of entries as the last snapshot had, so that the total cost of
        # snapshots stays linear under a deep backlog.
        if self.is_snapshot_due or work >= max(
            store.sizes.snapshot_after_bytes, store.snapshot_bytes
        ):
            return True
        age_s = self.now - self._snapshot_at
        if self.space.is_full:
            is_due = age_s >= _FULL_SNAPSHOT_S + store.snapshot_bytes / _FULL_SNAPSHOT_BYTES_PER_S
            return is_due and (work > 0 or len(self.log.segments) > 1)
        holds_old_files = bool(store.retired) or len(self.log.segments) > 2
        return work > 0 and age_s >= _IDLE_SNAPSHOT_S and holds_old_files

    def take_snapshot(self, capture: Capture) -> None:
        """Store the state at `applied_index`, and compact the log behind it."""
        log, sizes, index = self.log, self.store.sizes, self.applied_index
        from_index = index + 1
        if self.leading:
            from_index = self.leading.oldest_needed_index(self.now)
            self.leading.suspects_snapshot_damage = False
        keep = Tail(0 if self.space.is_full else sizes.tail_bytes, from_index)
        self._work_since_snapshot, self._snapshot_at = 0, self.now
        self.is_snapshot_urgent = self.is_snapshot_due = False
        self.store.take_snapshot(index, log.membership_at(index), capture, keep)
        if self.space.is_full and log.segments and log.segments[-1].size > sizes.segment_bytes / 16:
            log.roll()  # So that the next snapshot can free what is in this segment too.

    def discount_stall(self, stall_s: float) -> None:
        """Allow for this node having been stalled, which is no sign that its peers were silent.

        What they sent meanwhile is still in the sockets, so they get a moment to be heard.
        """
        if self.leading:
            self.leading.discount_stall(stall_s, self.now)
        else:
            self._elections.discount_stall(stall_s, self.now)

    def keep_alive_messages(self) -> list[tuple[str, Message]]:
        """Return messages to send in the midst of long work. This changes no state."""
        term, leader = self.log.term, self._engine.leader
        if self.log.vote_version > self.log.durable_version:
            return []
        if self.leading:
            return self.leading.keep_alive_messages(self._connected)
        return [(leader, Alive(term))] if leader is not None and leader in self._connected else []

    def advance(self) -> None:
        """Let the time, and the syncs that have returned, take effect."""
        self.space.check(self.now)
        if self.now >= self._retry_at:
            self._retry_at = self.now + self._timing.heartbeat
            self.log.retry_sync()
        if not self._follower.installing:
            self._elections.tick(self.now)
        if self.leading and not self.leading.has_quorum(self.now):
            self._engine.step_down(self.log.term)
        self._update_role()
        if self.leading:
            self.leading.commit()

    def step(self) -> list[tuple[str, Message]]:
        """Start a sync if one is needed, and return the messages that may now be sent."""
        if self.leading:
            self.leading.feed(self._connected, self.now)
        self._follower.step()
        if not self._follower.installing:
            self.log.sync()
        released = []
        while self._held and self._held[0][0] <= self.log.durable_version:
            _, peer, message = self._held.popleft()
            released.append((peer, message))
        ready, self._ready = self._ready, []
        return released + ready

    def _send(self, peer: str, message: Message) -> None:
        if peer not in self._connected:
            return
        version = self._version_to_sync(message)
        if version <= self.log.durable_version and not isinstance(message, (Appended, Rejected)):
            self._ready.append((peer, message))
        else:
            self._held.append((version, peer, message))

    def _version_to_sync(self, message: Message) -> int:
        """Return the log version that must be durable before this message is sent.

        A leader's appends need not wait for its own sync, because it counts only synced entries.
        """
        depends_on_log = isinstance(message, (Appended, VoteRequest, Vote))
        return self.log.version if depends_on_log else self.log.vote_version

    def _update_role(self) -> None:
        """Follow the engine's role, and the newest membership in the log."""
        if self._takeover is not None and self._engine.is_leader:
            self._finish_takeover(*self._takeover)
            return
        membership = self._elections.electorate
        changed = membership is not self._membership
        if changed:
            self._membership = membership
            self._engine.set_other_voters(each for each in membership.electors if each != self.id)
        if not self._engine.is_leader:
            if self.leading:
                self.leading = None
                self._elections.heard_leader(self.now)  # Give the successor time to be heard.
        elif self.leading is None:
            engine, timing = self._engine, self._timing
            self.leading = Leader(self.id, self.store, engine, self._send, timing, self.now)
            changed = True
        if changed and self.leading:
            self.leading.track_members(self.now)

    def _finish_takeover(self, command: bytes, won: Callable[[], None]) -> None:
        self._takeover, has_won = None, self._elections.is_taking_over
        if has_won:  # Otherwise that election was lost, and this is a later, ordinary one.
            self._engine.append(COMMAND + command)
            self._engine.append(MEMBERSHIP + msgspec.msgpack.encode(self._elections.electorate))
        self._update_role()
        if has_won:
            won()

    def _installed(self, snapshot: Snapshot) -> None:
        self.applied_index, self._work_since_snapshot = snapshot.header.index, 0
        self._update_role()
        self._on_installed(snapshot)
