"""Makes a data folder from a backup: a site of one node, in a new generation."""

from collections.abc import Iterator

from meshmq_consensus import hard_state, snapshot
from meshmq_consensus.disk import Disk, replace_file
from meshmq_consensus.log import Sizes
from meshmq_consensus.membership import Member, Membership
from meshmq_consensus.segment import Entry, Segment
from meshmq_consensus.snapshot import Snapshot, SnapshotHeader
from meshmq_mesh.generations import Fork
from meshmq_node.base.context import Halt
from meshmq_node.cluster import fencing, identity
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.recovery.backup_file import Archive
from meshmq_node.cluster.recovery.offline import Progress
from meshmq_node.statemachine.apply import generation_commands
from meshmq_node.statemachine.snapshot import state_snapshot


def restore_folder(
    backup: Archive, disk: Disk, node_id: str, incarnation: str, now_ms: int, progress: Progress
) -> None:
    """Raises Halt or StorageError. After either, the folder is as it was."""
    if identity.is_used(disk):
        raise Halt(
            f"The folder {disk.path('')} holds a node's data already. Nothing was changed. "
            "Restore into an empty folder."
        )
    before = set(disk.names())
    try:
        _write(backup, disk, node_id, incarnation, now_ms, progress)
    except BaseException:
        for name in disk.names():
            if name not in before:
                disk.delete(name)
        raise


def _write(
    backup: Archive, disk: Disk, node_id: str, incarnation: str, now_ms: int, progress: Progress
) -> None:
    source = backup.header
    state = state_snapshot.restore(backup.state)
    fork = Fork(source.index, source.index)
    generation = fencing.generation_of(state).successor(incarnation, now_ms, fork, source.term)
    generation_commands.begin(state, generation, source.index + 1, is_in_doubt=False)
    state.is_isolated = True  # It may be a copy for a test.
    serial, done = 1, 0
    for entries in _in_segments(backup.entries):
        segment = Segment(serial, None)
        replace_file(disk, segment.name, segment.fill(entries))
        serial, done = serial + 1, done + len(entries)
        progress("Restoring", done, source.entries)
    needs, parts = state_snapshot.capture(state)()
    membership = Membership((Member(node_id, "", ""),))
    header = SnapshotHeader(source.index, source.term, membership, len(parts), serial)
    replace_file(disk, snapshot.NAME, snapshot.encode(Snapshot(header, needs, parts)))
    hard_state.create(
        disk, hard_state.HardState(term=source.term, last=(source.term, source.index))
    )
    # Written last: a node refuses a folder that has data and no identity.
    me = Identity(node_id, "", source.site, incarnation=incarnation, version=state.version)
    me.generation = generation
    identity.save(disk, me)


def _in_segments(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    group: list[Entry] = []
    size = 0
    for entry in entries:
        group.append(entry)
        size += len(entry[2])
        if size >= Sizes().segment_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group
