"""The Raft log, as a chain of append-only segments, with the node's term and vote.

A change is visible at once and becomes durable later: each one raises `version`, and
`durable_version` follows when the sync that covers it returns.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Final

import msgspec

from meshmq_consensus import hard_state
from meshmq_consensus.disk import BackgroundWorker, Disk, DiskFull
from meshmq_consensus.hard_state import HardState
from meshmq_consensus.membership import Membership
from meshmq_consensus.segment import MEMBERSHIP, Entry, Segment

_CACHED_ENTRY_OVERHEAD: Final = 200
_first = itemgetter(0)

_Unwritten = tuple[Segment, int, list[bytes]]  # Where in a segment the pieces belong.


@dataclass(frozen=True, slots=True)
class Sizes:
    """The size limits of the log, its cache and its use of the disk."""

    segment_bytes: int = 16 * 2**20
    cache_bytes: int = 2 * 2**20  # Newest entries, which are sent and applied without a read.
    # Log kept behind a snapshot, so that a follower that was briefly away needs no snapshot
    # transfer.
    tail_bytes: int = 16 * 2**20
    follower_tail_bytes: int = 1024 * 2**20  # Kept for a follower that is catching up.
    snapshot_after_bytes: int = 32 * 2**20
    free_bytes_min: int = 128 * 2**20  # With less, the disk counts as full.
    reserve_bytes: int = 32 * 2**20  # Set aside, and released only when a write finds no room.

    @classmethod
    def for_disk(cls, capacity_bytes: int) -> "Sizes":
        """Return the default sizes, scaled down so that they do not fill a small volume."""
        usual = cls()
        shrink = max(1, 2**30 // capacity_bytes) if capacity_bytes else 1
        return cls(
            usual.segment_bytes // shrink,
            usual.cache_bytes,
            usual.tail_bytes // shrink,
            usual.follower_tail_bytes // shrink,
            usual.snapshot_after_bytes // shrink,
            usual.free_bytes_min // shrink,
            usual.reserve_bytes // shrink,
        )


class _Sync:
    """What one sync makes durable: new bytes of segments, and then the hard state."""

    def __init__(
        self, disk: Disk, unwritten: list[_Unwritten], state: HardState, version: int
    ) -> None:
        self.state = state
        self.version = version
        self._disk = disk
        self._unwritten = unwritten

    def write(self) -> bool:
        """Runs on the log's worker. Returns whether there was room."""
        try:
            for segment, offset, pieces in self._unwritten:
                self._disk.write(segment.name, offset, b"".join(pieces))
            hard_state.write(self._disk, self.state)
        except DiskFull:
            return False
        return True


class Log:
    def __init__(
        self,
        disk: Disk,
        worker: BackgroundWorker,
        sizes: Sizes,
        stored: HardState,
        new_serial: Callable[[], int],
    ) -> None:
        self.term = stored.term
        self.vote = stored.vote
        self.commit_hint = stored.commit_index
        self.floor = stored.floor  # What `last` was before damage took entries away.
        self.base_index = 0  # The entry before the first one that the log holds.
        self.last_index = 0
        self.synced_index = 0
        self.version = 0
        self.durable_version = 0
        self.vote_version = 0  # The version at which the term or the vote last changed.
        self.segments: list[Segment] = []
        # Segments that were cut off whole. The store deletes them later.
        self.cancelled: list[Segment] = []
        self.hard_state = stored  # As last synced.
        self.hit_full_disk = False
        self._retry: _Sync | None = None
        self._disk = disk
        self._worker = worker
        self._sizes = sizes
        self._new_serial = new_serial
        self._terms: list[tuple[int, int]] = [(0, 0)]  # The first index of each term, and the term.
        self._memberships: list[tuple[int, Membership]] = [(0, Membership())]
        self._cache: OrderedDict[int, Entry] = OrderedDict()
        self._cache_bytes = 0
        self._appending: Segment | None = None
        self._unwritten: list[_Unwritten] = []
        self._syncing_index: int | None = None  # The last index that the running sync covers.

    @property
    def last_term(self) -> int:
        return self._terms[-1][1]

    @property
    def last(self) -> tuple[int, int]:
        """The last entry's term and index, in the order in which Raft compares logs."""
        return self.last_term, self.last_index

    @property
    def membership(self) -> Membership:
        return self._memberships[-1][1]

    @property
    def membership_index(self) -> int:
        return self._memberships[-1][0]

    @property
    def is_syncing(self) -> bool:
        return self._syncing_index is not None

    def membership_at(self, index: int) -> Membership:
        if index >= self.membership_index:
            return self.membership
        return self._memberships[max(bisect_right(self._memberships, index, key=_first) - 1, 0)][1]

    def term_at(self, index: int) -> int | None:
        if not self.base_index <= index <= self.last_index:
            return None
        if index >= self._terms[-1][0]:
            return self.last_term
        return self._terms[bisect_right(self._terms, index, key=_first) - 1][1]

    def terms_after(self, index: int) -> list[tuple[int, int]]:
        """Return the first index of each term that has entries after this one, and the term."""
        return self._terms[max(bisect_right(self._terms, index + 1, key=_first) - 1, 0) :]

    def entry(self, index: int) -> Entry:
        """Return an entry after `base_index`. Raises Damaged."""
        if (cached := self._cache.get(index)) is not None:
            return cached
        segment = self.segments[bisect_right(self.segments, index - 1, key=_follows) - 1]
        return segment.read(self._disk, index - 1 - _follows(segment))

    def entries(self, first: int, last: int, bytes_max: int) -> list[Entry]:
        """Return entries from `first`: at least one if any are asked for, and about `bytes_max`."""
        found = []
        for index in range(first, last + 1):
            found.append(self.entry(index))
            bytes_max -= len(found[-1][2]) + _CACHED_ENTRY_OVERHEAD
            if bytes_max <= 0:
                break
        return found

    def set_term(self, term: int, vote: str | None) -> None:
        self.term, self.vote = term, vote
        self.version += 1
        self.vote_version = self.version

    def append(self, entry: Entry) -> None:
        if entry[0] != self.last_index + 1:
            raise RuntimeError(f"entry {entry[0]} cannot follow entry {self.last_index}")
        if self._appending is None or self._appending.size >= self._sizes.segment_bytes:
            self.roll()
        segment = self.segments[-1]
        if not self._unwritten:
            self._unwritten.append((segment, segment.size, []))
        self._unwritten[-1][2].extend(segment.add(entry))
        self.note(entry)
        self._cache[entry[0]] = entry
        self._cache_bytes += len(entry[2]) + _CACHED_ENTRY_OVERHEAD
        self.version += 1

    def cut_from(self, index: int) -> None:
        """Drop an entry and all after it. No file shrinks: a new segment takes over from there."""
        self.forget_from(index)
        while self._cache and next(reversed(self._cache)) >= index:
            self._uncache(last=True)
        self.synced_index = min(self.synced_index, self.last_index)
        if self._syncing_index is not None:
            self._syncing_index = min(self._syncing_index, self.last_index)
        self.roll()

    def roll(self) -> None:
        """Start a new segment."""
        self._appending = Segment(self._new_serial(), self.last)
        self.segments.append(self._appending)
        self._unwritten.append((self._appending, 0, [self._appending.opening]))
        self.version += 1

    def restart_after(self, term: int, index: int, membership: Membership) -> list[Segment]:
        """Empty the log, which now follows a durable snapshot. Returns the segments it had."""
        segments, self.segments, self._appending = self.segments, [], None
        self.base_index = self.last_index = self.synced_index = index
        self._terms = [(index, term)]
        self._memberships = [(index, membership)]
        self._cache.clear()
        self._cache_bytes = 0
        return segments

    def retire_before(self, serial: int) -> list[Segment]:
        """Remove and return the oldest segments, which a durable snapshot covers."""
        retired = [segment for segment in self.segments if segment.serial < serial]
        if retired:
            del self.segments[: len(retired)]
            self.base_index = _follows(self.segments[0])
            del self._terms[: bisect_right(self._terms, self.base_index, key=_first) - 1]
        return retired

    def note(self, entry: Entry) -> None:
        """Update the last index, the terms and the memberships for an entry in the last segment."""
        index, term, data = entry
        self.last_index = index
        if term != self._terms[-1][1]:
            self._terms.append((index, term))
        if data.startswith(MEMBERSHIP) and index > self._memberships[0][0]:
            self._memberships.append((index, msgspec.msgpack.decode(data[1:], type=Membership)))

    def forget_from(self, index: int) -> None:
        """Undo `note` for this index and all after it."""
        self.last_index = index - 1
        while len(self._terms) > 1 and self._terms[-1][0] >= index:
            self._terms.pop()
        while len(self._memberships) > 1 and self._memberships[-1][0] >= index:
            self._memberships.pop()
        while self.segments and _follows(self.segments[-1]) >= index:
            self.cancelled.append(self.segments.pop())

    def rebase_membership(self, index: int, membership: Membership) -> None:
        """Replace the membership changes up to a snapshot's index with the snapshot's own."""
        later = [change for change in self._memberships if change[0] > index]
        self._memberships = [(index, membership), *later]

    def sync(self) -> None:
        """Start making all changes durable. Changes made while one sync runs share the next."""
        if self.is_syncing or self.version == self.durable_version:
            return
        unwritten, self._unwritten = self._unwritten, []
        old = self.hard_state
        segment, offset = old.segment, old.offset
        if unwritten:
            segment, offset = unwritten[-1][0].serial, unwritten[-1][0].size
        if self.last >= self.floor:
            self.floor = (0, 0)
        commit_index = min(self.commit_hint, self.last_index)
        new = HardState(
            old.generation + 1,
            self.term,
            self.vote,
            segment,
            offset,
            self.last,
            commit_index,
            self.floor,
        )
        self._syncing_index = self.last_index
        self._submit(_Sync(self._disk, unwritten, new, self.version))

    def _submit(self, job: _Sync) -> None:
        self._worker.submit(job.write, lambda found_room: self._written(job, found_room))

    def _written(self, job: _Sync, found_room: bool) -> None:
        if found_room:
            self._synced(job.state, job.version)
        else:
            self.hit_full_disk, self._retry = True, job

    def retry_sync(self) -> None:
        """If the running sync found no room, write the same bytes to the same places again."""
        retry, self._retry = self._retry, None
        if retry is not None:
            self._submit(retry)

    def _synced(self, new: HardState, version: int) -> None:
        self.hard_state, self.durable_version = new, version
        self.synced_index = max(self.synced_index, self._syncing_index or 0)
        self._syncing_index = None
        while self._cache_bytes > self._sizes.cache_bytes:
            if next(iter(self._cache)) > self.synced_index:
                break
            self._uncache(last=False)

    def _uncache(self, *, last: bool) -> None:
        self._cache_bytes -= len(self._cache.popitem(last)[1][2]) + _CACHED_ENTRY_OVERHEAD


def _follows(segment: Segment) -> int:
    """The index of the entry before a log segment's first."""
    return segment.after[1] if segment.after else 0
