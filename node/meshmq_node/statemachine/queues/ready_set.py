"""The messages that may be handed out now, by priority."""

from meshmq_node.statemachine.queues.ranges import Range, Ranges


class ReadySet:
    __slots__ = ("by_priority", "count")

    def __init__(self) -> None:
        self.by_priority: dict[int, Ranges] = {}
        self.count = 0

    def __contains__(self, sequence: int) -> bool:
        return any(sequence in ranges for ranges in self.by_priority.values())

    def first(self) -> Range:
        """The oldest messages of the highest priority."""
        return self.by_priority[max(self.by_priority)].first()

    def add(self, priority: int, start: int, end: int) -> None:
        if (ranges := self.by_priority.get(priority)) is None:
            ranges = self.by_priority[priority] = Ranges()
        ranges.add(start, end)
        self.count += end - start

    def remove(self, start: int, end: int, priorities: set[int] | None = None) -> None:
        """If the caller knows the messages' `priorities`, the others are not searched."""
        for priority in list(self.by_priority if priorities is None else priorities):
            if (ranges := self.by_priority.get(priority)) is None:
                continue
            self.count -= ranges.count
            ranges.remove(start, end)
            self.count += ranges.count
            if not ranges.count:
                del self.by_priority[priority]
