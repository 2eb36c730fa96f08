"""A node's durable data: the log, the snapshot, and the older entries that the snapshot needs.

Of two segments that hold the same index, the one with the higher serial is right: an entry is
written again only to replace one that was never committed.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from meshmq_consensus import snapshot
from meshmq_consensus.disk import (
    TEMPORARY_SUFFIX,
    BackgroundWorker,
    Bytes,
    Disk,
    DiskFull,
    Result,
    replace_file,
)
from meshmq_consensus.hard_state import HardState
from meshmq_consensus.log import Log, Sizes
from meshmq_consensus.membership import Membership
from meshmq_consensus.records import Damaged
from meshmq_consensus.segment import Entry, Segment, serial_of
from meshmq_consensus.snapshot import Snapshot, SnapshotHeader

DAMAGED_SUFFIX = ".damaged"

# Returns the indexes of the entries that the state still needs, and the encoded state. It is called
# off the event loop, so it may read only data that no longer changes.
Capture = Callable[[], tuple["array[int]", Sequence[Bytes]]]


class Tail(NamedTuple):
    """How much of the log to keep behind a snapshot."""

    bytes: int
    from_index: int  # A follower still needs this entry, which may make the tail longer.


class Store:
    def __init__(
        self,
        disk: Disk,
        log_worker: BackgroundWorker,
        file_worker: BackgroundWorker,
        sizes: Sizes,
        stored: HardState,
    ) -> None:
        self.disk = disk
        self.sizes = sizes
        self.log = Log(disk, log_worker, sizes, stored, self._new_serial)
        self.header: SnapshotHeader | None = None  # None until the node founds or joins a site.
        self.snapshot_bytes = 0
        # Segments that have left the log, by serial. They are kept for the message bodies in them.
        self.retired: list[Segment] = []
        self.damage: Damaged | None = None  # Set until a peer's snapshot replaces this node's data.
        self.jobs = 0  # How many jobs the file worker has yet to finish.
        self.hit_full_disk = False
        self._file_worker = file_worker
        serials = [serial_of(name) or 0 for name in disk.names()]
        self._serial = max([stored.segment, *serials])

    def _new_serial(self) -> int:
        self._serial += 1
        return self._serial

    def read(self, index: int) -> Entry | None:
        """Return an entry if it is in the log or is still needed. Raises Damaged."""
        if self.log.base_index < index <= self.log.last_index:
            return self.log.entry(index)
        for segment in reversed(self.retired):
            if (slot := segment.find(index)) is not None:
                return segment.read(self.disk, slot)
        return None

    def found(self, membership: Membership) -> Snapshot:
        """Start a new site's log. Every founder writes the same, so it counts as committed."""
        header = SnapshotHeader(1, 0, membership, 0, self._serial + 1)
        first = Snapshot(header, array("Q"), ())
        replace_file(self.disk, snapshot.NAME, snapshot.encode(first))
        self.adopt(header)
        return first

    def adopt(self, header: SnapshotHeader) -> None:
        """Make the log follow the snapshot that is now on disk."""
        self.header, self.snapshot_bytes = header, self.disk.size(snapshot.NAME)
        self._serial = max(self._serial, header.log_serial - 1)
        self._retire(self.log.restart_after(header.term, header.index, header.membership))

    def take_snapshot(
        self, index: int, membership: Membership, capture: Capture, keep: Tail
    ) -> None:
        """Write the state at an applied index, then drop what neither it nor the tail needs."""
        log = self.log
        first_serial = self.header.first_serial if self.header else 1
        log_serial = self._choose_log_serial(index, keep)
        if (term := log.term_at(index)) is None:
            raise RuntimeError(f"a snapshot at {index} lies outside the log")

        def write() -> Snapshot:
            needs, state = capture()
            header = SnapshotHeader(index, term, membership, len(state), log_serial, first_serial)
            replace_file(self.disk, snapshot.NAME, snapshot.encode(Snapshot(header, needs, state)))
            return Snapshot(header, needs, ())

        def written(taken: Snapshot) -> None:
            self.header, self.snapshot_bytes = taken.header, self.disk.size(snapshot.NAME)
            log.rebase_membership(index, membership)
            self._retire(log.retire_before(log_serial))
            self.sweep(taken.needs)

        self._run(write, written)

    def _choose_log_serial(self, index: int, keep: Tail) -> int:
        """Return the oldest segment that stays part of the log."""
        log, tail_bytes = self.log, 0
        chosen = self.header.log_serial if self.header else 1
        for segment in reversed(log.segments):
            # A segment past the hard state's position would not survive a crash, so the log cannot
            # start there.
            if (
                not segment.after
                or segment.after[1] > index
                or segment.serial > log.hard_state.segment
            ):
                continue
            chosen = segment.serial
            tail_bytes += segment.size
            wanted = segment.after[1] >= keep.from_index
            if tail_bytes >= (self.sizes.follower_tail_bytes if wanted else keep.bytes):
                break
        return chosen

    def add_bodies(self, entries: list[Entry], failed: Callable[[], None]) -> None:
        """Store committed entries that the snapshot being downloaded needs."""
        segment = Segment(self._new_serial(), None)
        self._run(
            lambda: replace_file(self.disk, segment.name, segment.fill(entries)),
            lambda _: self._retire([segment]),
            failed,
        )

    def install(self, received: Snapshot, first_serial: int, done: Callable[[bool], None]) -> None:
        """Replace the log with a peer's snapshot. Nothing may be appended until `done`."""
        header = replace(received.header, log_serial=self._serial + 1, first_serial=first_serial)
        parts = snapshot.encode(Snapshot(header, received.needs, received.state))
        damage = self.damage

        def write() -> None:
            for name in self.disk.names():
                if damage and self.disk.path(name) == damage.path:
                    self.disk.rename(name, name + DAMAGED_SUFFIX)
            replace_file(self.disk, snapshot.NAME, parts)
            delete_leftovers(self.disk, first_serial)

        def written(_: None) -> None:
            self.damage = None
            self.adopt(header)
            self.sweep(received.needs)
            done(True)

        self._run(write, written, lambda: done(False))

    def begin_transfer(self) -> int:
        """Delete the bodies left by an abandoned download. Returns the first trusted serial."""
        log_serial = self.header.log_serial if self.header else 0
        for segment in [each for each in self.retired if each.serial >= log_serial]:
            self._delete(segment)
        return self.header.first_serial if self.header else self._serial + 1

    def make_room(self, first_serial: int) -> None:
        """During a repair, delete one old segment if the disk is too full for the download.

        The old files are kept for as long as there is room. Deleting one is safe, because the
        leader has just offered all that they held.
        """
        sizes = self.sizes
        wanted = sizes.free_bytes_min + sizes.reserve_bytes + sizes.segment_bytes
        if self.damage is None or self.disk.free_bytes() >= wanted:
            return
        for name in self.disk.names():
            is_old = (serial_of(name) or first_serial) < first_serial
            if is_old and self.disk.path(name) != self.damage.path:
                self._run(partial(self.disk.delete, name), lambda _: None)
                return

    def _retire(self, segments: list[Segment]) -> None:
        log_serial = self.header.log_serial if self.header else 0
        # A cancelled segment in the midst of the log must stay: it says where the log was cut.
        cancelled = self.log.cancelled
        self.log.cancelled = [segment for segment in cancelled if segment.serial >= log_serial]
        segments = segments + [segment for segment in cancelled if segment.serial < log_serial]
        self.retired = sorted(self.retired + segments, key=lambda segment: segment.serial)

    def sweep(self, needs: "array[int]") -> None:
        """Delete the retired segments that the durable snapshot does not need, or compact them."""
        log_serial = self.header.log_serial if self.header else 0
        segments = [segment for segment in self.retired if segment.serial < log_serial]

        def planned(plan: list[tuple[Segment, "array[int]"]]) -> None:
            for segment, slots in plan:
                if slots:
                    self._compact(segment, slots)
                else:
                    self._delete(segment)

        if segments:  # Deletions come first, because they make room for the compactions.
            self._run(lambda: sorted(_sparse(segments, needs), key=lambda p: len(p[1])), planned)

    def _delete(self, segment: Segment) -> None:
        self.retired.remove(segment)
        self._run(lambda: self.disk.delete(segment.name), lambda _: None)

    def _compact(self, old: Segment, slots: Iterable[int]) -> None:
        new = Segment(old.serial, None)
        temporary = new.name + TEMPORARY_SUFFIX
        entries = (old.read(self.disk, slot) for slot in slots)

        def written(_: None) -> None:
            # The rename runs on the core's thread, as reads do, so that no read applies one file's
            # offsets to the other. Either file is valid after a crash, so it needs no sync.
            self.disk.rename(temporary, new.name)
            self.retired[self.retired.index(old)] = new

        self._run(lambda: self.disk.create(temporary, new.fill(entries)), written)

    def _run(
        self,
        work: Callable[[], Result],
        done: Callable[[Result], None],
        failed: Callable[[], None] = lambda: None,
    ) -> None:
        """Run a job on the file worker, or call `failed` if it finds the disk full.

        Such a job is abandoned. It has replaced nothing, and its trigger will start it again.
        """

        def attempt() -> Result | DiskFull:
            try:
                return work()
            except DiskFull as error:
                return error

        def finished(result: Result | DiskFull) -> None:
            self.jobs -= 1
            if isinstance(result, DiskFull):
                self.hit_full_disk = True
                failed()
            else:
                done(result)

        self.jobs += 1
        self._file_worker.submit(attempt, finished)


def _sparse(segments: list[Segment], needs: "array[int]") -> Iterator[tuple[Segment, "array[int]"]]:
    """Yield each segment of which less than half is needed, with the slots that are needed."""
    for segment in segments:
        slots = array("I")
        if indexes := segment.indexes:
            wanted = needs[bisect_left(needs, indexes[0]) : bisect_right(needs, indexes[-1])]
            if len(wanted) == indexes[-1] - indexes[0] + 1:
                continue  # The usual case under a backlog, and the one that must be cheap.
            slots.extend(slot for index in wanted if (slot := segment.find(index)) is not None)
        needed_bytes = sum(map(segment.bytes_in, slots))
        if not slots or needed_bytes * 2 < segment.size - len(segment.opening):
            yield segment, slots


def delete_leftovers(disk: Disk, first_serial: int) -> None:
    for name in disk.names():
        if (serial_of(name) or first_serial) < first_serial:
            disk.delete(name)
