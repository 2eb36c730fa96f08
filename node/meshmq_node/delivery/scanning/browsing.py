"""Jobs that page through a queue or the replay log, and find one message in them."""

from collections.abc import Callable
from typing import NamedTuple

from meshmq.envelope import Stamp, topic_of
from meshmq.wire import DeadLetter
from meshmq_node.base.memory import NO_MEMORY, Account
from meshmq_node.base.selectors import Selector
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.delivery.scanning.jobs import Job
from meshmq_node.delivery.scanning.walk import Found, selected, walk
from meshmq_node.statemachine.apply.dispatch import history_of
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.history.search import MessageId
from meshmq_node.statemachine.queues import attribute_reading
from meshmq_node.statemachine.queues.backlog import (
    CHUNK_BITS,
    CHUNK_MESSAGES,
    ORDINAL_BITS,
    Backlog,
    Column,
)
from meshmq_node.statemachine.queues.delivery_attributes import DeliveryAttributes
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import NO_END, equal_runs
from meshmq_node.statemachine.state import State

STAGES = ("ready", "in-flight", "scheduled", "retrying", "blocked")

_PAGE_BYTES = 4 * 2**20
_PAGE_EXAMINED_MAX = 100_000
_CHUNK_WORK = 16 * CHUNK_MESSAGES
_MOVED_AT_ONCE = 4000  # The most work in one entry, counted in messages.
_RUN_COST = 16  # Each run costs as much to move as this many extra messages.

Moving = tuple[int, int, DeliveryAttributes]


class Query(NamedTuple):
    cursor: int = 0
    limit: int = 100
    stage: str | None = None
    selector: Selector | None = None
    may_read: Callable[[str], bool] | None = None


class Seen(NamedTuple):
    """One message of a page."""

    sequence: int
    stamp: Stamp
    envelope: bytes
    stage: str | None
    history: DeliveryHistory
    arrival_ms: int


class Page(NamedTuple):
    messages: list[Seen]
    next_cursor: int | None


def page(
    reader: MessageReader, backlog: Backlog, queue: Queue | None, query: Query, memory: Account
) -> Job[Page]:
    """Read one page. It may be short, so that one request can neither read nor hold everything."""
    try:
        return (yield from _page(reader, backlog, queue, query, memory))
    finally:
        memory.close()


def _page(
    reader: MessageReader, backlog: Backlog, queue: Queue | None, query: Query, memory: Account
) -> Job[Page]:
    among = None
    if queue is not None:
        listed = {
            "in-flight": queue.in_flight,
            "scheduled": queue.scheduled,
            "retrying": queue.backing_off,
        }
        among = listed.get(query.stage or "")
    messages: list[Seen] = []
    size = examined = 0
    for found in walk(reader, backlog, query.cursor, NO_END, among):
        for sequence in selected(reader, found, query.selector):
            stage = queue.stage_of(sequence) if queue else None
            if query.stage not in (None, stage):
                continue
            topic = topic_of(found.envelopes[sequence - found.sequence])
            if query.may_read is not None and not query.may_read(topic.decode()):
                continue
            size += backlog.sizes(sequence, sequence + 1)[0]
            if len(messages) == query.limit or (messages and size > _PAGE_BYTES):
                return Page(messages, sequence)
            if memory.room <= 0:
                return Page(messages, sequence) if messages else NO_MEMORY
            memory.add(size - memory.held)
            offset = sequence - found.sequence
            envelope = found.envelopes[offset]
            if parts := backlog.parts.get(sequence):
                _, (envelope,) = reader.run_at([backlog.position(sequence)], 0, parts)
            facts = stage, history_of(backlog, sequence), backlog.arrival_ms(sequence)
            messages.append(Seen(sequence, found.stamp.skip(offset), envelope, *facts))
        examined += len(found.envelopes)
        if examined >= _PAGE_EXAMINED_MAX:
            return Page(messages, found.end)
        yield
    return Page(messages, None)


def find(reader: MessageReader, state: State, backlog: Backlog, wanted: MessageId) -> Job[int]:
    """Return the lowest sequence that has this id, or -1."""
    incarnation, index = wanted.incarnation, wanted.position >> ORDINAL_BITS
    if state.gave_id(incarnation, index) and not state.is_past_fork(incarnation, index):
        # This site gave the id, which is then a log position, so no message need be read.
        return (yield from _find_position(reader, backlog, wanted))
    for found in walk(reader, backlog, 0, backlog.end):
        if (offset := _offset_in(found, wanted)) is not None:
            return found.sequence + offset
        yield
    return -1


def _find_position(reader: MessageReader, backlog: Backlog, wanted: MessageId) -> Job[int]:
    for number in sorted(backlog.chunks):
        if (chunk := backlog.chunks.get(number)) and wanted.position in chunk.positions:
            for start, end in backlog.held.within(chunk.first, chunk.end):
                if wanted.position in (positions := backlog.positions(start, end)):
                    sequence = start + positions.index(wanted.position)
                    # The position of a message from another site is not its id.
                    found = next(walk(reader, backlog, sequence, sequence + 1))
                    return -1 if _offset_in(found, wanted) is None else sequence
        reader.work += _CHUNK_WORK
        yield
    return -1


def find_at(reader: MessageReader, backlog: Backlog, wanted: MessageId, sequence: int) -> Job[int]:
    """Return `sequence` if the message there has the wanted id, and otherwise -1."""
    yield
    found = next(walk(reader, backlog, sequence, sequence + 1), None)
    return -1 if found is None or _offset_in(found, wanted) is None else sequence


def dead_copies(
    reader: MessageReader, backlog: Backlog, first: int
) -> Job[dict[DeadLetter | None, int]]:
    """Return the first sequence of each distinct dead letter of one message."""
    if first not in backlog.held or not any(each.dead_letters for each in backlog.chunks.values()):
        return {}
    position = backlog.position(first)
    copies: dict[DeadLetter | None, int] = {}
    for number in sorted(backlog.chunks):
        if (chunk := backlog.chunks.get(number)) and position in chunk.positions:
            for start, end in backlog.held.within(chunk.first, chunk.end):
                for sequence, each in enumerate(backlog.positions(start, end), start):
                    if each == position:
                        copies.setdefault(backlog.dead_letter(sequence), sequence)
        reader.work += _CHUNK_WORK
        yield
    return copies


def _offset_in(found: Found, wanted: MessageId) -> int | None:
    offset = wanted.position - (found.stamp.index << ORDINAL_BITS | found.stamp.ordinal)
    is_among = found.stamp.incarnation == wanted.incarnation and 0 <= offset < len(found.envelopes)
    return offset if is_among else None


def _attributes(found: Found) -> DeliveryAttributes:
    return attribute_reading.read(found.envelopes, found.since_ms, keys=True, expiry=False)


def to_move(
    reader: MessageReader, backlog: Backlog, sequence: int
) -> Job[tuple[Moving, str] | None]:
    """Return what is needed to move a message, and the queue that dead-lettered it, if any."""
    yield
    for found in walk(reader, backlog, sequence, sequence + 1):
        dead_letter = backlog.dead_letter(sequence)
        return (sequence, found.end, _attributes(found)), dead_letter.queue if dead_letter else ""
    return None


def next_to_move(
    reader: MessageReader, backlog: Backlog, start: int, end: int
) -> Job[tuple[list[Moving], int]]:
    """Gather as many of the oldest messages as one entry should move, and say where they end."""
    messages: list[Moving] = []
    cost = 0
    for found in walk(reader, backlog, start, end):
        messages.append((found.sequence, found.end, _attributes(found)))
        cost += len(found.envelopes) + _RUN_COST
        if cost >= _MOVED_AT_ONCE:
            is_last = not any(backlog.held.within(found.end, end))
            return messages, end if is_last else found.end
        yield
    return messages, end


class Returnable(NamedTuple):
    by_origin: dict[str, list[Moving]]
    next_cursor: int | None


def dead_letters(
    reader: MessageReader, backlog: Backlog, start: int, end: int, wants: Callable[[str], bool]
) -> Job[Returnable]:
    """Gather as many dead letters as one entry should move."""
    by_origin: dict[str, list[Moving]] = {}
    cost = 0
    for number in sorted(each for each in backlog.chunks if each >= start >> CHUNK_BITS):
        for origin, first, stop in _origins(reader, backlog, number, wants):
            for found in walk(reader, backlog, max(first, start), min(stop, end)):
                moving = found.sequence, found.end, _attributes(found)
                by_origin.setdefault(origin, []).append(moving)
                cost += len(found.envelopes) + _RUN_COST
                if cost >= _MOVED_AT_ONCE:
                    return Returnable(by_origin, found.end)
                yield
        yield
    return Returnable(by_origin, None)


def count_origins(reader: MessageReader, backlog: Backlog) -> Job[dict[str, int]]:
    """How many dead letters came from each queue."""
    counts: dict[str, int] = {}
    for number in sorted(backlog.chunks):
        for origin, first, stop in _origins(reader, backlog, number, lambda _: True):
            counts[origin] = counts.get(origin, 0) + stop - first
        yield
    return counts


def _origins(
    reader: MessageReader, backlog: Backlog, number: int, wants: Callable[[str], bool]
) -> list[tuple[str, int, int]]:
    """Return the runs of a chunk's dead letters from the wanted queues, with no disk read."""
    if (chunk := backlog.chunks.get(number)) is None:
        return []
    marks = enumerate(chunk.dead_letters, 1)
    if not (wanted := {mark: each.queue for mark, each in marks if wants(each.queue)}):
        return []
    reader.work += 16 * _CHUNK_WORK
    return [
        (wanted[mark], first, stop)
        for span in backlog.held.within(chunk.first, chunk.end)
        for mark, first, stop in equal_runs(backlog.values(Column.DEAD_LETTER, *span), span[0])
        if mark in wanted
    ]
