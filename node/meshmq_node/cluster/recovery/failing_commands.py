"""Finds the fewest commands of an entry that must be skipped for the rest of it to apply.

Every node has the same entry and the same state before it, so every node finds the same ones.
"""

from bisect import bisect_left
from collections.abc import Iterable

from msgspec.structs import replace

from meshmq_consensus.segment import COMMAND
from meshmq_node.base.context import Halt
from meshmq_node.cluster.recovery.offline import StoredLog
from meshmq_node.statemachine.apply.skipped_entries import TIMERS, EntryFailed, Skips
from meshmq_node.statemachine.entries import open_entry


def find(stored: StoredLog, indexes: Iterable[int]) -> Skips:
    """Return what to skip in each of these entries. Raises Halt.

    Nothing is skipped in an entry that applies without error, or that the log does not hold.
    """
    skips: Skips = {}
    for index in sorted(indexes):
        if stored.loaded.header.index < index <= stored.store.log.last_index:
            _, term, data = stored.store.log.entry(index)
            if data[:1] == COMMAND:
                _search(stored, skips, index, term, data[1:])
    return skips


def _search(stored: StoredLog, skips: Skips, index: int, term: int, entry: bytes) -> None:
    time_ms, batch = open_entry(entry)

    def attempt(count: int) -> EntryFailed | None:
        """A failure leaves the state half changed, so each attempt starts from the snapshot."""
        machine = stored.replay(skips, index - 1)
        try:
            machine.apply(index, time_ms, replace(batch, commands=batch.commands[:count]), term)
        except EntryFailed as failure:
            return failure
        return None

    while (failure := attempt(len(batch.commands))) is not None:
        slot, skipped = failure.slot, skips.get((index, term), frozenset())
        if slot is None:  # Blame the last command of the shortest prefix of the batch that fails.
            counts = range(len(batch.commands))
            count = bisect_left(counts, True, key=lambda count: attempt(count) is not None)
            slot = count - 1 if count else TIMERS
        if slot in skipped:
            raise Halt(
                f"{failure.cause} Skipping does not help. "
                "Nothing was changed. Run a release that can apply it, or restore a backup."
            )
        skips[index, term] = skipped | {slot}
