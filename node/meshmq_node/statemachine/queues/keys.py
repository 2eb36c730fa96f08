"""Tracks which messages of a queue share a key, in a doubly linked list for each key."""

from meshmq.spans import joined
from meshmq_node.statemachine.queues.backlog import Backlog, Column
from meshmq_node.statemachine.queues.ranges import Range


class Keys:
    __slots__ = ("_backlog", "newest")

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.newest: dict[int, int] = {}  # The newest sequence, by the key's digest.

    def chain(self, start: int, end: int) -> list[Range]:
        """Append messages to their keys' lists. Returns those that are first in their lists."""
        backlog, newest, firsts = self._backlog, self.newest, []
        for sequence, key in enumerate(backlog.values(Column.KEY, start, end), start):
            if key in newest:
                backlog.set_value(Column.BEFORE, sequence, newest[key] + 1)
                backlog.set_value(Column.AFTER, newest[key], sequence + 1)
            else:
                firsts.append(sequence)
            if key:
                newest[key] = sequence
        return joined(firsts)

    def replace(self, start: int, end: int) -> list[Range]:
        """Make messages the last values of their keys. Returns those that they make outdated."""
        newest, outdated = self.newest, []
        for sequence, key in enumerate(self._backlog.values(Column.KEY, start, end), start):
            if key in newest:
                outdated.append(newest[key])
            if key:
                newest[key] = sequence
        return joined(sorted(outdated))

    def unchain(self, start: int, end: int) -> list[Range]:
        """Remove messages from their keys' lists. Returns others that have thereby become first."""
        backlog, newest, firsts = self._backlog, self.newest, []
        keys = enumerate(backlog.values(Column.KEY, start, end), start)
        if not (backlog.has(Column.BEFORE, start, end) or backlog.has(Column.AFTER, start, end)):
            for sequence, key in keys:
                if newest.get(key) == sequence:
                    del newest[key]
            return []
        for sequence, key in keys:
            before = backlog.value(Column.BEFORE, sequence)
            after = backlog.value(Column.AFTER, sequence)
            if before:
                backlog.set_value(Column.AFTER, before - 1, after)
            if after:
                backlog.set_value(Column.BEFORE, after - 1, before)
                if not before and not start < after <= end:
                    firsts.append(after - 1)
            elif before:
                newest[key] = before - 1
            elif newest.get(key) == sequence:
                del newest[key]
        return joined(sorted(firsts))
