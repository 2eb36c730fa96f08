"""A leader's work for one term: replicating to each follower within a limit, and committing."""

import logging
from collections import deque
from dataclasses import dataclass, field
from math import inf

from meshmq_consensus import snapshot
from meshmq_consensus.elections import Send, Timing
from meshmq_consensus.engine import Engine
from meshmq_consensus.membership import held_by_most
from meshmq_consensus.messages import (
    Append,
    Appended,
    Bodies,
    Committed,
    FetchBodies,
    FetchSnapshot,
    Heartbeat,
    Message,
    Offer,
    Rejected,
    SnapshotChunk,
    TimeoutNow,
)
from meshmq_consensus.records import Damaged, read_bytes
from meshmq_consensus.segment import Entry
from meshmq_consensus.store import Store

MESSAGE_BYTES = 2**19
IN_FLIGHT_MESSAGES_MAX = 256
IN_FLIGHT_BYTES_MAX = 8 * 2**20
# Under load, a standby for which nobody waits is sent entries this often, and so syncs less.
_GATHER_S = 0.03

_logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Progress:
    """What the leader knows of one follower."""

    next_index: int
    heard_at: float
    match_index: int = 0  # The follower has synced the leader's log up to here.
    probing: bool = True  # Until the logs are known to match, one empty append at a time.
    # When the resend timer started: at a send with nothing in flight, or at the last progress.
    asked_at: float = -inf
    in_flight: deque[tuple[int, int]] = field(default_factory=deque)  # last index, bytes
    in_flight_bytes: int = 0
    sent_at: float = -inf  # When it was last sent entries.
    told_commit_index: int = 0
    fetched_at: float = -inf  # When the follower last fetched part of the snapshot.
    sent_snapshot: int = 0  # The index of the last snapshot that was sent to it in full.


class Leader:
    def __init__(
        self, node_id: str, store: Store, engine: Engine, send: Send, timing: Timing, now: float
    ) -> None:
        self.term = store.log.term
        self.first_index = store.log.last_index  # The no-op that opens the term.
        self.followers: dict[str, Progress] = {}
        self.heartbeat_at = now
        self.suspects_snapshot_damage = False  # Writing a new snapshot from memory repairs it.
        self._has_met_unreadable_snapshot = False
        self._id = node_id
        self._store = store
        self._log = store.log
        self._engine = engine
        self._send = send
        self._timing = timing
        self._transferee: str | None = None
        self._transfer_until = -inf

    def track_members(self, now: float) -> None:
        ids = [member.id for member in self._log.membership.members if member.id != self._id]
        self.followers = {
            peer: self.followers.get(peer) or Progress(self._log.last_index + 1, now)
            for peer in ids
        }

    def reconnected(self, peer: str) -> None:
        """Probe the follower again: appends may be lost, and it may have restarted with less."""
        if (old := self.followers.get(peer)) is not None:
            self.followers[peer] = Progress(self._log.last_index + 1, old.heard_at)

    def has_quorum(self, now: float) -> bool:
        voters = self._log.membership.voters
        since = now - self._timing.quorum_silence
        heard = 0
        for voter in voters:
            if voter == self._id or self.followers[voter].heard_at > since:
                heard += 1
        return heard * 2 > len(voters)

    def discount_stall(self, stall_s: float, now: float) -> None:
        timing = self._timing
        for each in self.followers.values():
            each.heard_at = timing.discounted(each.heard_at, timing.quorum_silence, stall_s, now)

    def is_serving_snapshot(self, now: float) -> bool:
        since = now - self._timing.transfer_silence
        return any(progress.fetched_at > since for progress in self.followers.values())

    def oldest_needed_index(self, now: float) -> int:
        """Where the log must start for the followers that are listening to catch up from it."""
        since = now - self._timing.quorum_silence
        listening = [each for each in self.followers.values() if each.heard_at > since]
        return min((each.match_index + 1 for each in listening), default=self._log.last_index + 1)

    def transfer_leadership(self, transferee: str, now: float) -> None:
        self._transferee, self._transfer_until = transferee, now + self._timing.resend

    def is_transferring_leadership(self, now: float) -> bool:
        """While this is true, proposals pause, or the transferee's log would never catch up."""
        return now < self._transfer_until

    def receive(self, peer: str, message: Message, now: float) -> None:
        progress = self.followers.get(peer)
        if progress is None:
            return  # A removed node may still be answering.
        progress.heard_at = now
        match message:
            case Appended():
                self._appended(progress, message.index, now)
            case Rejected() if self._is_fresh_rejection(progress, message):
                progress.next_index = min(message.hint + 1, message.previous_index)
                progress.match_index = min(progress.match_index, progress.next_index - 1)
                progress.probing, progress.asked_at = True, -inf
                progress.in_flight.clear()
                progress.in_flight_bytes = 0
            case FetchSnapshot() | FetchBodies():
                self._serve(peer, progress, message, now)

    def _appended(self, progress: Progress, index: int, now: float) -> None:
        if index > progress.match_index:
            progress.match_index, progress.asked_at, progress.fetched_at = index, now, -inf
        if progress.probing and index >= self._log.base_index:
            progress.probing, progress.next_index = False, progress.match_index + 1
        while progress.in_flight and progress.in_flight[0][0] <= index:
            progress.in_flight_bytes -= progress.in_flight.popleft()[1]
        progress.next_index = max(progress.next_index, index + 1)

    def _is_fresh_rejection(self, progress: Progress, rejection: Rejected) -> bool:
        """Whether a rejection is the first of its run. The other appends in flight fail too."""
        if progress.probing:
            return rejection.previous_index == progress.next_index - 1
        return rejection.previous_index >= progress.match_index

    def _serve(
        self, peer: str, progress: Progress, request: FetchSnapshot | FetchBodies, now: float
    ) -> None:
        store = self._store
        # While a job runs, the file may already be a newer snapshot than the header says.
        if store.header is None or request.index != store.header.index or store.jobs:
            return
        progress.fetched_at = now
        if isinstance(request, FetchSnapshot):
            if request.offset == 0 and progress.sent_snapshot == request.index:
                # The follower was sent the whole file and has started again, so the file may be
                # failing its checksums.
                progress.sent_snapshot, self.suspects_snapshot_damage = 0, True
                return
            if (data := self._read_snapshot(request.offset)) is None:
                return
            if request.offset + len(data) >= store.snapshot_bytes or not data:
                progress.sent_snapshot = request.index
            self._send(peer, SnapshotChunk(self.term, request.index, request.offset, data))
            return
        entries: list[Entry] = []
        size = 0
        for index in request.indexes:
            if size >= 4 * MESSAGE_BYTES or (entry := store.read(index)) is None:
                break
            entries.append(entry)
            size += len(entry[2])
        self._send(peer, Bodies(self.term, request.index, entries))

    def _read_snapshot(self, offset: int) -> bytes | None:
        """Read a chunk, or return None until a damaged file has been rewritten.

        The leader rewrites its snapshot, rather than discarding its data for a repair, because the
        follower may have no copy, and too few copies would then be left. Raises Damaged if a
        snapshot is unreadable a second time.
        """
        if self.suspects_snapshot_damage:
            return None
        try:
            return read_bytes(self._store.disk, snapshot.NAME, offset, 4 * MESSAGE_BYTES)
        except Damaged as damage:
            if self._has_met_unreadable_snapshot:
                raise
            _logger.error("found damage; writing a new snapshot: %s", damage)
            self._has_met_unreadable_snapshot = self.suspects_snapshot_damage = True
            return None

    def commit(self) -> None:
        if self._log.synced_index <= (commit_index := self._engine.commit_index):
            return
        if (commit_max := self._commit_max()) <= commit_index:
            return
        followers = self.followers
        is_held = any(progress.match_index > commit_index for progress in followers.values())
        if is_held or len(self._log.membership.voters) == 1:  # Asking the engine is slow.
            matches = {peer: each.match_index for peer, each in followers.items()}
            self._engine.advance_commit(matches, commit_max)

    def _commit_max(self) -> int:
        membership, limit = self._log.membership, self._log.synced_index
        if membership.awaits_standby:
            limit = min(limit, self._held_by_most(membership.standbys))
        if membership.is_swapping:  # The engine then counts both groups as one.
            limit = min(limit, self._held_by_most(membership.voters))
        return limit

    def _held_by_most(self, nodes: list[str]) -> int:
        own, followers = self._log.synced_index, self.followers
        held = [own if each == self._id else followers[each].match_index for each in nodes]
        return held_by_most(held)

    def feed(self, connected: set[str], now: float) -> None:
        """Send each connected follower the entries, heartbeat and commit index that are due."""
        beat = now >= self.heartbeat_at
        if beat:
            self.heartbeat_at = now + self._timing.heartbeat
        for peer, progress in self.followers.items():
            if peer not in connected:
                continue
            self._replicate(peer, progress, now)
            commit_index = min(self._engine.commit_index, progress.match_index)
            if beat:
                self._send(peer, Heartbeat(self.term, commit_index))
            self._announce_commit(peer, progress, commit_index)
            if peer == self._transferee and progress.match_index == self._log.last_index:
                self._transferee = None
                if self.is_transferring_leadership(now):
                    self._send(peer, TimeoutNow(self.term))

    def keep_alive_messages(self, connected: set[str]) -> list[tuple[str, Message]]:
        """Return heartbeats to send in the midst of long work.

        They carry the commit index too, so that followers do the same long work at the same time.
        """
        messages: list[tuple[str, Message]] = []
        commit_index = self._engine.commit_index
        for peer, progress in self.followers.items():
            if peer in connected:
                messages.append(
                    (peer, Heartbeat(self.term, min(commit_index, progress.match_index)))
                )
                is_sent = progress.match_index < commit_index < progress.next_index
                if is_sent and not progress.probing:  # The follower's answer may be in the socket.
                    messages.append((peer, self._append(progress, [])))
        return messages

    def _announce_commit(self, peer: str, progress: Progress, commit_index: int) -> None:
        """Tell a follower of a commit at once, so that its clients do not wait for a heartbeat."""
        if commit_index > progress.told_commit_index:
            progress.told_commit_index = commit_index
            self._send(peer, Committed(self.term, commit_index))

    def _replicate(self, peer: str, progress: Progress, now: float) -> None:
        log = self._log
        overdue = now - progress.asked_at >= self._timing.resend
        if progress.next_index <= log.base_index:
            if overdue and (header := self._store.header) is not None:
                progress.probing, progress.asked_at = True, now
                size = self._store.snapshot_bytes
                self._send(peer, Offer(self.term, (header.term, header.index), size))
            return
        if overdue and (progress.probing or progress.in_flight):
            # An empty append is rejected if something was lost, and costs little on a slow link.
            progress.asked_at = now
            self._send(peer, self._append(progress, []))
        is_gathering = bool(progress.in_flight) and now < progress.sent_at + _GATHER_S
        if is_gathering and log.membership.may_fall_behind(peer):
            return
        while not progress.probing and progress.next_index <= log.last_index:
            if not self._has_room(progress):
                break
            if not progress.in_flight:
                progress.asked_at = now
            entries = log.entries(progress.next_index, log.last_index, MESSAGE_BYTES)
            self._send(peer, self._append(progress, entries))
            size = sum(len(data) for _, _, data in entries)
            progress.next_index += len(entries)
            progress.in_flight.append((progress.next_index - 1, size))
            progress.in_flight_bytes += size
            progress.sent_at = now

    def _has_room(self, progress: Progress) -> bool:
        return (
            len(progress.in_flight) < IN_FLIGHT_MESSAGES_MAX
            and progress.in_flight_bytes < IN_FLIGHT_BYTES_MAX
        )

    def _append(self, progress: Progress, entries: list[Entry]) -> Append:
        index = progress.next_index - 1
        previous = self._log.term_at(index) or 0, index
        return Append(self.term, previous, entries, self._engine.commit_index)
