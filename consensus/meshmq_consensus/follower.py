"""A follower's work: taking entries and snapshots from the leader without ever losing one."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from meshmq_consensus.elections import Send
from meshmq_consensus.engine import Engine
from meshmq_consensus.messages import (
    Alive,
    Append,
    Appended,
    Bodies,
    Committed,
    Heartbeat,
    Message,
    Offer,
    Rejected,
    SnapshotChunk,
)
from meshmq_consensus.records import Damaged
from meshmq_consensus.snapshot import Snapshot
from meshmq_consensus.snapshot_download import SnapshotDownload
from meshmq_consensus.store import Store

FromLeader = Heartbeat | Committed | Append | Offer | SnapshotChunk | Bodies


class Follower:
    def __init__(
        self, store: Store, engine: Engine, send: Send, installed: Callable[[Snapshot], None]
    ) -> None:
        self.download: SnapshotDownload | None = None
        self.installing = False
        self._store = store
        self._log = store.log
        self._engine = engine
        self._send = send
        self._installed = installed

    def receive(self, leader: str, message: FromLeader, applied_index: int) -> None:
        """Handle a message from the leader of the present term."""
        self._engine.follow(leader, message.term, self._verified_commit_index(message))
        match message:
            case Heartbeat():
                self._send(leader, Alive(message.term))
            case Append() if not self.installing:
                self._send(leader, self._append(leader, message))
            case Offer() if not self.installing:
                self._handle_offer(leader, message, applied_index)
            case SnapshotChunk() | Bodies() if self.download is not None:
                try:
                    self.download.receive(message)
                except Damaged:
                    # Nothing has changed yet, so the next offer can start again.
                    self.download = None

    def _verified_commit_index(self, message: FromLeader) -> int:
        """Return a commit index only if the leader has capped it at what this log matches.

        The engine would commit whatever it holds, even entries that the leader never confirmed.
        """
        return message.commit_index if isinstance(message, (Heartbeat, Committed)) else 0

    def _append(self, leader: str, append: Append) -> Message:
        commit_index = self._engine.commit_index
        if append.previous[1] < self._log.base_index:
            return Appended(append.term, commit_index)  # Committed entries match by definition.
        end = append.previous[1] + len(append.entries)
        fresh = self._without_held_entries(append)
        if fresh is None:
            self._engine.follow(leader, append.term, min(append.commit_index, end))
            reply: Message = Appended(append.term, end)
        else:
            reply = self._engine.receive_append(leader, fresh)
        if isinstance(reply, Rejected) and append.previous[1] <= self._log.last_index:
            # The engine backs off one entry at a time, which takes a round trip for each.
            return replace(reply, hint=commit_index)
        if isinstance(reply, Appended):
            self.download = None
        return reply

    def _without_held_entries(self, append: Append) -> Append | None:
        """Strip the entries that the log already has, or return None if it has them all.

        The engine cuts off all that follows `previous`, even entries that it has acknowledged.
        """
        previous, held = append.previous, 0
        if self._log.term_at(previous[1]) != previous[0]:
            return append
        for index, term, _ in append.entries:
            if self._log.term_at(index) != term:
                return Append(append.term, previous, append.entries[held:], append.commit_index)
            previous, held = (term, index), held + 1
        return None

    def _log_covers(self, last: tuple[int, int]) -> bool:
        """Whether the log has a snapshot's last entry. Installing it would then lose entries."""
        term, index = last
        return index <= self._engine.commit_index or self._log.term_at(index) == term

    def _handle_offer(self, leader: str, offer: Offer, applied_index: int) -> None:
        if self._log_covers(offer.last):
            self.download = None
            self._send(leader, Appended(offer.term, offer.last[1]))
        elif self.download is None or self.download.offer != offer:
            # While a job runs, the files of the previous download are not all known. The leader
            # repeats its offer, so this one can be skipped.
            is_idle = not self._store.jobs
            self.download = (
                SnapshotDownload(self._store, leader, offer, applied_index) if is_idle else None
            )
        elif self.download.waiting and not self.download.moved:
            self.download.waiting = False  # The repeated offer serves as the request's time-out.
        else:
            self.download.moved = False

    def step(self) -> None:
        download = self.download
        if download is None:
            return
        if not self._store.jobs and self._log.version == self._log.durable_version:
            self._store.make_room(download.first_serial)
        if download.offer.term != self._log.term or download.has_failed:
            self.download = None
        elif (request := download.next_request()) is not None:
            self._send(download.leader, request)
        elif (result := download.result) and self._log.version == self._log.durable_version:
            self.download, self.installing = None, True
            done = partial(self._done, download, result)
            self._store.install(result, download.first_serial, done)

    def _done(self, download: SnapshotDownload, installed: Snapshot, found_room: bool) -> None:
        self.installing = False
        if not found_room:
            return
        self._engine.commit_snapshot(installed.header.index)
        self._installed(installed)
        self._send(download.leader, Appended(download.offer.term, installed.header.index))
