"""Keeps a client's direct messages behind the persistent ones that it published before them.

Direct subscribers get a persistent message only once the log has accepted it, so a later direct
message would overtake it. A client that publishes only one kind never waits here.
"""

from collections import deque
from collections.abc import Callable

from meshmq.envelope import Stamp
from meshmq.envelope_bytes import size_of
from meshmq_node.base.memory import Pool
from meshmq_node.cluster.admission import ClientKey

_RUN_OVERHEAD_BYTES = 400
_MESSAGE_OVERHEAD_BYTES = 48


class _HeldRun:
    def __init__(self, after: int, stamp: Stamp, envelopes: list[bytes]) -> None:
        self.after = after  # How many of the client's commands must be answered first.
        self.stamp = stamp
        self.envelopes = envelopes
        overhead = _RUN_OVERHEAD_BYTES + len(envelopes) * _MESSAGE_OVERHEAD_BYTES
        self.memory = size_of(envelopes) + overhead


class _Publisher:
    def __init__(self) -> None:
        self.submitted = 0
        self.answered = 0


class PublishOrder:
    def __init__(self, memory: Pool, send: Callable[[ClientKey, Stamp, list[bytes]], None]) -> None:
        """Held messages count against `memory`, so that their clients pause when it is full."""
        self._memory = memory
        self._send = send
        # Only clients that await an answer from the log are here.
        self._publishers: dict[ClientKey, _Publisher] = {}
        self._held: dict[ClientKey, deque[_HeldRun]] = {}

    def submitted(self, source: ClientKey) -> None:
        if (publisher := self._publishers.get(source)) is None:
            publisher = self._publishers[source] = _Publisher()
        publisher.submitted += 1

    def answered(self, source: ClientKey) -> None:
        """Call once subscribers have been offered what the client's oldest command stored."""
        publisher = self._publishers[source]
        publisher.answered += 1
        if publisher.answered == publisher.submitted:
            del self._publishers[source]
        if source in self._held:
            self._release(source, publisher.answered)

    def must_wait(self, source: ClientKey) -> bool:
        return source in self._publishers

    def hold(self, source: ClientKey, stamp: Stamp, envelopes: list[bytes]) -> bool:
        """Hold direct messages until the client's earlier commands have been answered.

        Returns False, and drops the messages, if memory has reached twice its limit although
        clients were paused.
        """
        if self._memory.used >= 2 * self._memory.limit:
            return False
        run = _HeldRun(self._publishers[source].submitted, stamp, envelopes)
        self._memory.add(source[0], run.memory)
        self._held.setdefault(source, deque()).append(run)
        return True

    def release_all(self) -> None:
        """Send all held messages, since direct delivery must go on when there is no quorum."""
        for source in list(self._held):
            self._release(source, self._publishers[source].submitted)

    def _release(self, source: ClientKey, answered: int) -> None:
        held = self._held[source]
        while held and held[0].after <= answered:
            run = held.popleft()
            self._memory.add(source[0], -run.memory)
            self._send(source, run.stamp, run.envelopes)
        if not held:
            del self._held[source]
