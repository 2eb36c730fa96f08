"""Checks a stopped node's files, and changes none of them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from meshmq_consensus import hard_state, recovery, snapshot
from meshmq_consensus.disk import Disk
from meshmq_consensus.log import Sizes
from meshmq_consensus.records import StorageError
from meshmq_consensus.segment import Segment, serial_of
from meshmq_consensus.store import Store
from meshmq_node.base.context import InlineWorker
from meshmq_node.cluster import identity
from meshmq_node.cluster.recovery.offline import Progress, StoredLog
from meshmq_node.statemachine.apply.skipped_entries import EntryFailed


@dataclass(slots=True)
class Report:
    problems: list[str] = field(default_factory=list)
    failed_entry: int | None = None  # The index of the first entry that raises when it is applied.
    site: str | None = None
    node: str | None = None
    segments: int = 0
    last_term: int = 0
    last_index: int = 0
    queues: int = 0
    messages: int = 0
    # A torn tail of the log. It was never acknowledged, and the next start truncates it.
    unsynced_bytes: int = 0

    @contextlib.contextmanager
    def recording_errors(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))


def verify_folder(disk: Disk, progress: Progress) -> Report:
    report, incarnation = Report(), ""
    with report.recording_errors():
        me = identity.read(disk)
        report.site, report.node, incarnation = me.site, me.name or None, me.first_incarnation
    stored = hard_state.HardState()
    with report.recording_errors():
        stored = hard_state.read(disk)
        try:
            _check_whole(disk, stored, incarnation, report, progress)
        except EntryFailed as failure:  # Every file has been read by then, and is sound.
            report.problems.append(str(failure))
            report.failed_entry = failure.index
    if report.problems and report.failed_entry is None:
        # Loading stops at the first fault, which hides the rest.
        _check_each_file(disk, stored, report, progress)
    return report


def _check_whole(
    disk: Disk, stored: hard_state.HardState, incarnation: str, report: Report, progress: Progress
) -> None:
    store = Store(disk, InlineWorker(), InlineWorker(), Sizes(), stored)
    loaded, unsynced = recovery.load(store, partial(progress, "Checking"))
    log = store.log
    report.segments = len(store.retired) + len(log.segments) + len(log.cancelled)
    report.last_term, report.last_index = log.last
    report.unsynced_bytes = sum(map(disk.size, unsynced))
    report.unsynced_bytes += sum(disk.size(last.name) - last.size for last in log.segments[-1:])
    if loaded is not None:
        queues = StoredLog(store, loaded, incarnation, progress).replay({}).state.queues()
        report.queues, report.messages = len(queues), sum(each.backlog.count for each in queues)


def _check_each_file(
    disk: Disk, stored: hard_state.HardState, report: Report, progress: Progress
) -> None:
    names, log_serial = disk.names(), 0
    if snapshot.NAME in names:
        with report.recording_errors():
            log_serial = snapshot.read(disk).header.log_serial
    serials = [serial for name in names if (serial := serial_of(name))]
    report.segments = len(serials)
    for done, serial in enumerate(serials):
        progress("Checking each file", done, len(serials))
        is_open = serial == stored.segment >= log_serial
        if serial < log_serial or serial <= stored.segment:
            with report.recording_errors():
                end = stored.offset if is_open and Segment.read_after(disk, serial) else None
                Segment.scan(disk, serial, end, lambda entry: None)
