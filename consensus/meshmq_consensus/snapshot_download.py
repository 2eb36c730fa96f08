"""A follower's side of a snapshot transfer.

The follower pulls each piece, so it is never sent more than it can store. The snapshot, and every
entry whose message bodies it refers to, are checked and synced before the log is touched.
"""

from array import array
from bisect import bisect_right

from meshmq_consensus import snapshot
from meshmq_consensus.messages import (
    Bodies,
    FetchBodies,
    FetchSnapshot,
    Message,
    Offer,
    SnapshotChunk,
)
from meshmq_consensus.segment import Entry
from meshmq_consensus.snapshot import Snapshot
from meshmq_consensus.store import Store

_INDEXES_PER_FETCH = 4096


class _Received:
    """A snapshot file in memory. It implements `Files`, so `snapshot.read` can check it."""

    def __init__(self) -> None:
        self.data = bytearray()

    def path(self, name: str) -> str:
        return "The leader's snapshot"

    def size(self, name: str) -> int:
        return len(self.data)

    def read(self, name: str, offset: int, count: int) -> bytes:
        return bytes(self.data[offset : offset + count])


class SnapshotDownload:
    def __init__(self, store: Store, leader: str, offer: Offer, applied_index: int) -> None:
        self.leader = leader
        self.offer = offer
        self.first_serial = store.begin_transfer()
        self.waiting = False  # Whether a request is still unanswered.
        self.moved = True  # Whether anything has arrived since the last offer.
        self.has_failed = False  # Some bodies found no room on the disk.
        self._store = store
        self._applied_index = applied_index
        self._file = _Received()
        self._snapshot: Snapshot | None = None
        self._missing = array("Q")
        self._fetched = 0
        self._unstored: list[Entry] = []
        self._unstored_bytes = 0

    @property
    def result(self) -> Snapshot | None:
        """The snapshot, once all its bodies are on disk."""
        done = self._fetched == len(self._missing) and not self._store.jobs
        return self._snapshot if done else None

    def next_request(self) -> Message | None:
        if self.waiting or self._store.jobs > 1:
            return None
        term, index = self.offer.term, self.offer.last[1]
        if self._snapshot is None:
            self.waiting = True
            return FetchSnapshot(term, index, len(self._file.data))
        if indexes := self._missing[self._fetched : self._fetched + _INDEXES_PER_FETCH]:
            self.waiting = True
            return FetchBodies(term, index, indexes.tolist())
        return None

    def receive(self, message: SnapshotChunk | Bodies) -> None:
        """Take the answer that is next, and ignore repeats. Raises Damaged or NewerFormat."""
        if message.index != self.offer.last[1]:
            return
        if isinstance(message, Bodies):
            self._receive_bodies(message.entries)
        elif self._snapshot is None and message.offset == len(self._file.data):
            self.waiting, self.moved = False, True
            self._file.data += message.data
            if not message.data or len(self._file.data) >= self.offer.size:
                self._snapshot = snapshot.read(self._file)
                self._file.data.clear()
                # An entry that the snapshot needs has been needed ever since it was applied, so
                # this node still holds those that it applied itself.
                needs = self._snapshot.needs
                self._missing = needs[bisect_right(needs, self._applied_index) :]

    def _fail(self) -> None:
        self.has_failed = True

    def _receive_bodies(self, entries: list[Entry]) -> None:
        expected = self._missing[self._fetched : self._fetched + len(entries)]
        if not entries or [index for index, _, _ in entries] != expected.tolist():
            return
        self.waiting, self.moved = False, True
        self._fetched += len(entries)
        self._unstored += entries
        self._unstored_bytes += sum(len(data) for _, _, data in entries)
        is_last = self._fetched == len(self._missing)
        if is_last or self._unstored_bytes * 2 >= self._store.sizes.segment_bytes:
            self._store.add_bodies(self._unstored, self._fail)
            self._unstored, self._unstored_bytes = [], 0
