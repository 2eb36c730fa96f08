"""When each queue and replay log next needs attention. It is derived from the rest of the state."""

import heapq

from meshmq_node.statemachine.queues.timetable import NEVER

Owner = tuple[str, str]  # A tenant, and a queue's name, or "" for the replay log.


class Timers:
    def __init__(self) -> None:
        self._times: dict[Owner, int] = {}
        # The heap also holds outdated times, which are skipped.
        self._heap: list[tuple[int, Owner]] = []

    @property
    def next_ms(self) -> int:
        heap = self._heap
        while heap and self._times.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else NEVER

    def set(self, owner: Owner, time_ms: int) -> None:
        if time_ms == NEVER:
            self._times.pop(owner, None)
        elif self._times.get(owner) != time_ms:
            self._times[owner] = time_ms
            heapq.heappush(self._heap, (time_ms, owner))
            if len(self._heap) > 2 * len(self._times) + 64:
                self._heap = sorted((time_ms, owner) for owner, time_ms in self._times.items())

    def take_due(self, now_ms: int, count_max: int) -> list[Owner]:
        due: list[Owner] = []
        while self.next_ms <= now_ms and len(due) < count_max:
            due.append(heapq.heappop(self._heap)[1])
            del self._times[due[-1]]
        return due
