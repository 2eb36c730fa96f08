"""Reads messages back out of this node's own log, by their positions."""

from collections.abc import Callable, Sequence
from typing import Final

from meshmq.envelope import Stamp, StampedRun, message_id
from meshmq.envelope_bytes import size_of
from meshmq_node.statemachine.commands import Batch, Part, Publish, Transaction, WithMessages
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, ORDINAL_MASK

_CACHE_BYTES_MAX = 4 * 2**20
# A large transaction's entry has a cache of its own. It is slow to read again, and live traffic
# would push it out of the other between any two of its deliveries.
_LARGE_ENTRY_BYTES: Final = 2 * 2**20
_LARGE_CACHE_BYTES_MAX: Final = 24 * 2**20
_MESSAGE_OVERHEAD_BYTES: Final = 64
_COMMAND_OVERHEAD_BYTES: Final = 600

# Reading is budgeted in units of work. One unit is about one byte handled.
_MESSAGE_WORK: Final = 64
_RUN_WORK: Final = 1024
NS_PER_WORK: Final = 2
WORK_PER_STEP = 4 * 2**20  # About 10 ms.


class _MovedBody:
    """Where a body is among the joined parts of its transaction."""

    def __init__(self, start: int, size: int, part_bytes: int) -> None:
        self.start = start
        self.end = start + size
        self.part_start = start - start % part_bytes  # Where the first of its own parts starts.
        self.is_large = size > part_bytes


class _Opened:
    """The messages of one entry."""

    def __init__(self, time_ms: int, batch: Batch, size: int) -> None:
        self.time_ms = time_ms
        self.incarnation = ""  # This is looked up when a message is first read.
        self.commands: list[WithMessages] = []
        self.envelopes: list[bytes] = []  # By ordinal.
        self.slots: list[int] = []  # For each message, the index of its command.
        self.ordinals = [0]  # The ordinal of each command's first message, and then the end.
        self.moved: dict[int, _MovedBody] = {}  # By ordinal.
        for command in batch.commands:
            if isinstance(command, Publish) and command.transaction is not None:
                self._find_moved(command.transaction)
            if isinstance(command, WithMessages):
                self.envelopes += command.envelopes
                self.slots += [len(self.commands)] * (len(self.envelopes) - self.ordinals[-1])
                self.commands.append(command)
                self.ordinals.append(len(self.envelopes))
        self.cost = (
            size
            + (len(self.envelopes) + 2 * len(self.moved)) * _MESSAGE_OVERHEAD_BYTES
            + len(self.commands) * _COMMAND_OVERHEAD_BYTES
        )

    def _find_moved(self, transaction: Transaction) -> None:
        offset = 0
        for ordinal, size in enumerate(transaction.moved, len(self.envelopes)):
            if size:
                self.moved[ordinal] = _MovedBody(offset, size, transaction.part_bytes)
                offset += size


class _Cache:
    """It always has room for the newest entry."""

    def __init__(self, bytes_max: int) -> None:
        self.entries: dict[int, _Opened] = {}  # The oldest comes first.
        self._bytes = 0
        self._bytes_max = bytes_max

    def add(self, index: int, opened: _Opened) -> None:
        self._bytes += opened.cost
        while self._bytes > self._bytes_max and self.entries:
            self._bytes -= self.entries.pop(next(iter(self.entries))).cost
        self.entries[index] = opened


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
        self._cache = _Cache(_CACHE_BYTES_MAX)
        self._large_cache = _Cache(_LARGE_CACHE_BYTES_MAX)
        self._is_large_cache_used = False
        # The large message that was last reassembled, with the indexes of its parts.
        self._large: tuple[tuple[int, ...], bytes] = (), b""
        # The parts that a transaction's smaller bodies were last read from, and their data.
        self._bodies: tuple[tuple[int, ...], bytes] = (), b""
        self._large_work = 0

    def remember(self, index: int, time_ms: int, batch: Batch, size: int) -> _Opened:
        """Cache an entry that has been decoded anyway, so that live traffic needs no disk read."""
        opened = _Opened(time_ms, batch, size)
        if opened.cost > _LARGE_ENTRY_BYTES:
            self._large_cache.add(index, opened)
            self._is_large_cache_used = True
        elif opened.commands:
            self._cache.add(index, opened)
        return opened

    def is_cached(self, position: int) -> bool:
        index = position >> ORDINAL_BITS
        return index in self._cache.entries or index in self._large_cache.entries

    def run_at(
        self, positions: Sequence[int], start: int, parts: tuple[int, ...] | None
    ) -> StampedRun:
        """Return the message at `start`, with as many after it as share its stamp.

        The messages are whole if `parts` are those of the first. Otherwise bodies may be cut short.
        """
        position = positions[start]
        index, ordinal = position >> ORDINAL_BITS, position & ORDINAL_MASK
        opened = self._cache.entries.get(index)
        if opened is None:
            opened = self._large_or_read(index)
        slot = opened.slots[ordinal]
        count, limit = 1, min(opened.ordinals[slot + 1] - ordinal, len(positions) - start)
        while count < limit and positions[start + count] == position + count:
            count += 1
        envelopes = opened.envelopes[ordinal : ordinal + count]
        if parts and ordinal not in opened.moved:
            envelopes = [self._whole(envelopes[0], parts, 0, None)]
        elif parts or (opened.moved and ordinal not in opened.moved):
            envelopes = self._with_bodies(envelopes, ordinal, opened.moved, parts or ())
        self.work += size_of(envelopes) + count * _MESSAGE_WORK + _RUN_WORK
        command = opened.commands[slot]
        if not isinstance(command, Publish):
            return command.stamp.skip(ordinal - opened.ordinals[slot]), envelopes
        opened.incarnation = opened.incarnation or self._incarnation_at(index)
        user, client_id = command.user, command.client_id
        return Stamp(opened.incarnation, index, ordinal, opened.time_ms, user, client_id), envelopes

    def stored_ms(self, position: int) -> int:
        """Return when this site stored a message. Its stamp may have another site's time."""
        index = position >> ORDINAL_BITS
        return (self._cache.entries.get(index) or self._large_or_read(index)).time_ms

    def identify(self, position: int) -> tuple[str | None, int]:
        """Return the id and the time of a message that a queue or an outbox holds."""
        stamp, _ = self.run_at([position], 0, None)
        return message_id(stamp.incarnation, stamp.index, stamp.ordinal), stamp.time_ms

    def _whole(self, start: bytes, parts: tuple[int, ...], skip: int, end: int | None) -> bytes:
        """Add the rest of a large message, which is this span of its parts, to its start."""
        if parts != self._large[0]:  # All consumers of a large message share the cached copy.
            self._large = (), b""
            pieces = [self._read_part(each) for each in parts]
            if end is not None:
                pieces[-1] = pieces[-1][: end - size_of(pieces[:-1])]
            pieces[0] = pieces[0][skip:]
            self._large = parts, b"".join([start, *pieces])
        return self._large[1]

    def _with_bodies(
        self, kept: list[bytes], ordinal: int, moved: dict[int, _MovedBody], parts: tuple[int, ...]
    ) -> list[bytes]:
        """Complete a transaction's messages, as far as the parts of the first one reach."""
        data, base = b"", 0
        if parts:
            first = moved[ordinal]
            base = first.part_start
            if first.is_large:
                return [self._whole(kept[0], parts, first.start - base, first.end - base)]
            if parts != self._bodies[0]:
                self._bodies = parts, b"".join([self._read_part(each) for each in parts])
            data = self._bodies[1]
        whole = []
        for at, envelope in enumerate(kept, ordinal):
            if (body := moved.get(at)) is not None:
                if body.end > base + len(data):
                    break
                envelope += data[body.start - base : body.end - base]
            whole.append(envelope)
        return whole

    def forget_large(self) -> None:
        """Call periodically.

        Drops the cached large message and entries, if they were not needed since the last call.
        """
        if self._large_cache.entries and not self._is_large_cache_used:
            self._large_cache = _Cache(_LARGE_CACHE_BYTES_MAX)
        self._is_large_cache_used = False
        if self.work == self._large_work:
            self._large = (), b""
        self._large_work = self.work

    def _large_or_read(self, index: int) -> _Opened:
        if (opened := self._large_cache.entries.get(index)) is None:
            return self.remember(index, *self._open(index))
        self._is_large_cache_used = True
        return opened

    def _open(self, index: int) -> tuple[int, Batch, int]:
        if (entry := self._read(index)) is None:
            raise LookupError(f"log entry {index} holds a queued message, but is in no segment")
        self.work += len(entry)
        return *open_entry(entry), len(entry)

    def _read_part(self, index: int) -> bytes:
        batch = self._open(index)[1]
        return b"".join(command.data for command in batch.commands if isinstance(command, Part))
