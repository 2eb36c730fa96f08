"""Opening a node's files after any kind of stop, and telling a torn tail from damage."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable

from meshmq_consensus import hard_state, snapshot
from meshmq_consensus.disk import TEMPORARY_SUFFIX, BackgroundWorker, Disk
from meshmq_consensus.log import Sizes
from meshmq_consensus.records import Damaged
from meshmq_consensus.segment import Entry, Segment, name_of, serial_of
from meshmq_consensus.snapshot import Snapshot, SnapshotHeader
from meshmq_consensus.store import Store, delete_leftovers

Progress = Callable[[int, int], None]  # Files checked, and how many there are.


def open_store(
    disk: Disk,
    log_worker: BackgroundWorker,
    file_worker: BackgroundWorker,
    sizes: Sizes,
    progress: Progress = lambda done, total: None,
) -> tuple[Store, Snapshot | None]:
    """Check every file, and return the store with the snapshot to start from.

    After damage the store is empty, `store.damage` says why, and no file has been changed.
    Raises NewerFormat, or Damaged if the hard state is lost, since a node that has forgotten its
    vote could vote twice in one term.
    """
    stored = hard_state.read(disk)
    # A killed process leaves its last writes readable but not durable. Sync them now, because this
    # node is about to tell its peers that it holds them.
    disk.sync(hard_state.NAME)
    disk.sync_names()
    store = Store(disk, log_worker, file_worker, sizes, stored)
    try:
        loaded, unsynced = load(store, progress)
    except Damaged as damage:
        store = Store(disk, log_worker, file_worker, sizes, stored)
        store.damage = damage
        # The leader may have counted on the lost entries, so remember how far they reached.
        store.log.floor = max(stored.floor, stored.last)
        store.log.set_term(stored.term, stored.vote)
        return store, None
    drop_unsynced(store, unsynced)
    return store, loaded


def drop_unsynced(store: Store, names: list[str]) -> None:
    """Delete all that lies past the hard state's position, since none of it was acknowledged.

    The hard state itself must have been synced first.
    """
    disk, offset = store.disk, store.log.hard_state.offset
    for name in names:
        disk.delete(name)
    if store.header is not None:
        delete_leftovers(disk, store.header.first_serial)
    # Otherwise a deleted file could return after a crash, and pass for synced once the hard state
    # has moved beyond it.
    disk.sync_names()
    if store.log.segments and disk.size(last := store.log.segments[-1].name) > offset:
        disk.truncate(last, offset)


def load(store: Store, progress: Progress) -> tuple[Snapshot | None, list[str]]:
    """Fill a new store from its files, changing none. Also returns the files never synced."""
    disk, log, stored = store.disk, store.log, store.log.hard_state
    names = disk.names()
    unsynced = [name for name in names if name.endswith(TEMPORARY_SUFFIX)]
    if snapshot.NAME not in names:
        if stored.last[1] or stored.segment:
            raise Damaged(disk.path(snapshot.NAME), 0, "the file is missing")
        return None, unsynced
    loaded = snapshot.read(disk)
    header = loaded.header
    store.adopt(header)
    serials = [serial for name in names if (serial := serial_of(name) or 0) >= header.first_serial]
    if stored.segment >= header.log_serial and stored.segment not in serials:
        raise Damaged(disk.path(name_of(stored.segment)), 0, "the file is missing")
    for done, serial in enumerate(serials):
        progress(done, len(serials))
        if serial < header.log_serial:
            store.retired.append(Segment.scan(disk, serial, None, _ignore))
        elif serial <= stored.segment:
            _scan_log(store, header, serial, stored.offset if serial == stored.segment else None)
        else:  # A torn log segment, or bodies for a snapshot that never arrived.
            unsynced.append(name_of(serial))
    if log.term_at(header.index) != header.term:
        raise Damaged(disk.path(snapshot.NAME), 0, f"the log lacks its entry, {header.index}")
    log.rebase_membership(header.index, header.membership)
    log.synced_index = log.last_index
    _check_needs(store, loaded.needs)
    return loaded, unsynced


def _ignore(entry: Entry) -> None:
    pass


def _scan_log(store: Store, header: SnapshotHeader, serial: int, end: int | None) -> None:
    disk, log = store.disk, store.log
    after = Segment.read_after(disk, serial)
    if after is None:
        store.retired.append(Segment.scan(disk, serial, None, _ignore))
        return
    term, index = after
    if not log.segments and index <= header.index:
        log.restart_after(term, index, header.membership)
        log.rebase_membership(header.index, header.membership)
    elif log.term_at(index) == term:
        log.forget_from(index + 1)
    else:
        last = log.segments[-1].name if log.segments else name_of(serial)
        offset = log.segments[-1].size if log.segments else 0
        raise Damaged(disk.path(last), offset, f"entries {log.last_index + 1} to {index} are gone")
    log.segments.append(Segment.scan(disk, serial, end, log.note))


def _check_needs(store: Store, needs: "array[int]") -> None:
    """Raise Damaged if a body that the snapshot refers to is in no file."""
    count = bisect_right(needs, store.log.base_index)
    held = bytearray(count)
    for segment in store.retired:
        if not (indexes := segment.indexes):
            continue
        start = bisect_left(needs, indexes[0], hi=count)
        end = bisect_right(needs, indexes[-1], hi=count)
        if len(indexes) == indexes[-1] - indexes[0] + 1:
            held[start:end] = b"\1" * (end - start)
        else:
            for slot in range(start, end):
                held[slot] |= segment.find(needs[slot]) is not None
    if (slot := held.find(0)) >= 0:
        path = store.disk.path(snapshot.NAME)
        raise Damaged(path, 0, f"it needs entry {needs[slot]}, whose segment is missing or cut")
