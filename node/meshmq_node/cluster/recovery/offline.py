"""What the commands that work on a stopped node's folder share."""

from collections.abc import Callable
from dataclasses import dataclass

from consensus.segment import COMMAND
from consensus.snapshot import Snapshot
from consensus.store import Store
from node.broker import image
from node.broker.entries import open_entry
from node.broker.machine import Machine
from node.broker.skipping import Skips

# What is being done, how much of it is, and of how much.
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
        state, first = image.restore(self.loaded.state), self.loaded.header.index + 1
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
