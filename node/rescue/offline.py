"""What the commands that work on a stopped node's folder share."""

from collections.abc import Callable

from consensus.segment import COMMAND
from consensus.snapshot import Snapshot
from consensus.store import Store
from node.broker import commands, image
from node.broker.machine import Machine
from node.broker.state import State

# What is being done, how much of it is, and of how much.
Progress = Callable[[str, int, int], None]


def replay(store: Store, loaded: Snapshot, incarnation: str, progress: Progress) -> State:
    """Return the state after every entry in the log, whether or not it is known to be committed."""
    state, first, last = image.restore(loaded.state), loaded.header.index + 1, store.log.last_index
    if not state.incarnations:
        state.begin(incarnation, first)
    machine = Machine(state, "", 0)
    for index in range(first, last + 1):
        progress("Reading the log", index - first, last - first + 1)
        data = store.log.entry(index)[2]
        if data[:1] == COMMAND:
            machine.apply(index, *commands.open_entry(data[1:]))
    return state
