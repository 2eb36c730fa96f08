"""Applies the log of a stopped node, and describes the state along the way.

The release that is being recorded runs this as a script, so it imports nothing from the tests. The
test then calls it with the code under test, and compares the two descriptions.
"""

import contextlib
import sys
import zlib
from pathlib import Path
from typing import Any, get_args

import msgspec

from meshmq_consensus import hard_state, recovery
from meshmq_consensus.disk import FileDisk
from meshmq_consensus.log import Sizes
from meshmq_consensus.segment import COMMAND
from meshmq_consensus.store import Store
from meshmq_node.base.context import InlineWorker
from meshmq_node.cluster import identity
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.snapshot import state_snapshot


class Folder:
    """A stopped node's files, and its state at an index that only moves forward."""

    def __init__(self, disk: FileDisk) -> None:
        store = Store(disk, InlineWorker(), InlineWorker(), Sizes(), hard_state.read(disk))
        snapshot, _ = recovery.load(store, lambda done, total: None)
        self.log, self.index = store.log, snapshot.header.index
        self._machine = Machine(state_snapshot.restore(snapshot.state), "", 0)
        if not self._machine.state.incarnations:  # The snapshot of a founding holds no state.
            self._machine.state.begin(identity.read(disk).incarnation, self.index + 1)

    def apply_next(self) -> list[str]:
        """Returns the kinds of the entry's commands."""
        self.index += 1
        _, term, data = self.log.entry(self.index)
        if data[:1] != COMMAND:
            return []
        time_ms, batch = open_entry(data[1:])
        self._machine.apply(self.index, time_ms, batch, term)
        return [type(command).__name__ for command in batch.commands]

    def describe(self) -> dict[str, Any]:
        """History is given inflated, since builds of zlib do not all compress alike."""
        state = self._machine.state
        needs, parts = state_snapshot.capture(state)()
        first_page = len(parts) - len(state.history.capture()[0]) - 1
        return {
            "image": msgspec.msgpack.decode(parts[0]),  # The recorded archives use this key.
            "arrays": [bytes(part) for part in parts[1:first_page]],
            "history": [zlib.decompress(part) for part in parts[first_page:]],
            "needs": list(needs),
        }


def read(path: Path) -> dict[str, Any]:
    with contextlib.closing(FileDisk(path)) as disk:
        folder = Folder(disk)
        loaded, steps = folder.describe(), []
        while folder.index < folder.log.last_index:
            if kinds := folder.apply_next():
                # A later entry can hide a difference, so each has a checksum of the whole state.
                checksum = zlib.crc32(msgspec.msgpack.encode(folder.describe()))
                steps.append([folder.index, kinds, checksum])
    known = [kind.__name__ for kind in get_args(commands.Command)]
    return {"known_kinds": known, "loaded": loaded, "steps": steps, "final": folder.describe()}


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.msgpack.encode(read(Path(sys.argv[1]))))
