"""Reads messages back out of this node's own log, by their positions."""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from meshmq.envelope import Stamp, message_id
from meshmq_node.statemachine.commands import Batch, Import, Part, Publish
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, ORDINAL_MASK

_CACHE_BYTES_MAX = 4 * 2**20
_MESSAGE_OVERHEAD_BYTES = 48
_COMMAND_OVERHEAD_BYTES = 600
_RUN_OVERHEAD_BYTES = 4096

_MESSAGE_WORK = 64  # Reading is budgeted in units of work. One unit is about one byte handled.
NS_PER_WORK = 2
WORK_PER_STEP = 4 * 2**20  # About 10 ms.


class _Opened(NamedTuple):
    time_ms: int
    ordinals: list[int]  # The ordinal of each command's first message.
    commands: list[Publish | Import]
    cost: int


class MessageReader:
    """Queues hold only log positions. This turns positions into messages, through a small cache."""

    def __init__(
        self, read: Callable[[int], bytes | None], incarnation_at: Callable[[int], str]
    ) -> None:
        # A running total of the work done. Code that reads in a loop limits itself by this total
        # and not by the size of the results, because one small message can cost the reading of a
        # whole entry.
        self.work = 0
        self._read = read
        self._incarnation_at = incarnation_at
        self._cache: OrderedDict[int, _Opened] = OrderedDict()
        self._cache_bytes = 0
        # The large message that was last reassembled, with the indexes of its parts.
        self._large: tuple[tuple[int, ...], bytes] = (), b""
        self._large_work = 0

    def remember(self, index: int, time_ms: int, batch: Batch, size: int) -> _Opened:
        """Cache an entry that has been decoded anyway, so that live traffic needs no disk read."""
        ordinals, carriers, count = [], [], 0
        for command in batch.commands:
            if isinstance(command, Publish | Import):
                ordinals.append(count)
                carriers.append(command)
                count += len(command.envelopes)
        cost = size + count * _MESSAGE_OVERHEAD_BYTES + len(carriers) * _COMMAND_OVERHEAD_BYTES
        opened = _Opened(time_ms, ordinals, carriers, cost)
        if carriers:
            self._cache[index] = opened
            self._cache_bytes += cost
            while self._cache_bytes > _CACHE_BYTES_MAX:
                self._cache_bytes -= self._cache.popitem(last=False)[1].cost
        return opened

    def run_at(
        self, positions: "array[int]", start: int, parts: tuple[int, ...] | None
    ) -> tuple[Stamp, list[bytes]]:
        """Return the message at `start`, with as many after it as share its stamp."""
        position = positions[start]
        index, ordinal = position >> ORDINAL_BITS, position & ORDINAL_MASK
        opened = self._cache.get(index)
        if opened is None:
            opened = self.remember(index, *self._open(index))
        slot = bisect_right(opened.ordinals, ordinal) - 1
        command, offset = opened.commands[slot], ordinal - opened.ordinals[slot]
        count, limit = 1, min(len(command.envelopes) - offset, len(positions) - start)
        while count < limit and positions[start + count] == position + count:
            count += 1
        envelopes = command.envelopes[offset : offset + count]
        if parts:
            envelopes = [self.whole(envelopes[0], parts)]
        self.work += sum(map(len, envelopes)) + count * _MESSAGE_WORK + _RUN_OVERHEAD_BYTES
        if isinstance(command, Import):
            return command.stamp.skip(offset), envelopes
        incarnation = self._incarnation_at(index)
        stamp = Stamp(incarnation, index, ordinal, opened.time_ms, command.user, command.client_id)
        return stamp, envelopes

    def identify(self, position: int) -> tuple[str | None, int]:
        """Return the id and the time of a message that a queue or an outbox holds."""
        stamp, _ = self.run_at(array("Q", [position]), 0, None)
        return message_id(stamp.incarnation, stamp.index, stamp.ordinal), stamp.time_ms

    def whole(self, start: bytes, parts: tuple[int, ...] | None) -> bytes:
        """Add the rest of a large message to the start of its envelope."""
        if not parts:
            return start
        if parts != self._large[0]:  # All consumers of a large message share the cached copy.
            self._large = (), b""
            self._large = parts, b"".join([start, *map(self._read_part, parts)])
        return self._large[1]

    def forget_large(self) -> None:
        """Call periodically.

        Drops the cached large message if nothing was read since the last call.
        """
        if self.work == self._large_work:
            self._large = (), b""
        self._large_work = self.work

    def _open(self, index: int) -> tuple[int, Batch, int]:
        if (entry := self._read(index)) is None:
            raise LookupError(f"log entry {index} holds a queued message, but is in no segment")
        self.work += len(entry)
        return *open_entry(entry), len(entry)

    def _read_part(self, index: int) -> bytes:
        batch = self._open(index)[1]
        return b"".join(command.data for command in batch.commands if isinstance(command, Part))
