"""Replays a stopped node's log, for the commands that work on its data folder."""

from collections.abc import Callable
from dataclasses import dataclass

from meshmq_consensus.segment import COMMAND
from meshmq_consensus.snapshot import Snapshot
from meshmq_consensus.store import Store
from meshmq_node.statemachine.apply.skipped_entries import Skips
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.snapshot import state_snapshot

# Called with the name of the task, the amount done, and the total.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True, slots=True)
class StoredLog:
    """A node's snapshot and the entries after it, whether or not they are known to be committed."""

    store: Store
    loaded: Snapshot
    incarnation: str
    progress: Progress

    def replay(self, skips: Skips, last: int | None = None) -> Machine:
        """Apply the entries up to `last`, by default all of them. Raises EntryFailed."""
        state, first = state_snapshot.restore(self.loaded.state), self.loaded.header.index + 1
        last = self.store.log.last_index if last is None else last
        if not state.incarnations:
            state.begin(self.incarnation, first)
        machine = Machine(state, "", 0)
        machine.skips = skips
        for index in range(first, last + 1):
            self.progress("Reading the log", index - first, last - first + 1)
            _, term, data = self.store.log.entry(index)
            if data[:1] == COMMAND:
                machine.apply(index, *open_entry(data[1:]), term)
        return machine
