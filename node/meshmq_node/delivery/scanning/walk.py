"""Iterates over a backlog's messages in order, while the backlog goes on changing."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from meshmq.envelope import Stamp, body_start
from meshmq.envelope_bytes import by_topic
from meshmq_node.base.selectors import Selector
from meshmq_node.cluster.message_reader import NS_PER_WORK, MessageReader
from meshmq_node.statemachine.queues.backlog import CHUNK_MESSAGES, Backlog
from meshmq_node.statemachine.queues.ranges import Ranges

_MESSAGE_WORK = 256
_RUN_WORK = 3072
_SELECTOR_WORK = 1024


class Found(NamedTuple):
    """Consecutive messages that share a stamp.

    A large message has only its first part here, which includes the header.
    """

    sequence: int
    stamp: Stamp
    envelopes: list[bytes]
    since_ms: int  # Delays count from this, so that an origin whose clock is ahead stretches none.

    @property
    def end(self) -> int:
        return self.sequence + len(self.envelopes)


def walk(
    reader: MessageReader, backlog: Backlog, start: int, end: int, among: Ranges | None = None
) -> Iterator[Found]:
    """Yield only what the backlog holds at that moment, as the rest may have left the disk."""
    among = backlog.held if among is None else among
    while span := next(among.within(start, end), None):
        start = span[0]
        positions = backlog.positions(start, min(span[1], (start | CHUNK_MESSAGES - 1) + 1))
        stamp, envelopes = reader.run_at(positions, 0, None)
        found = Found(start, stamp, envelopes, min(stamp.time_ms, reader.stored_ms(positions[0])))
        reader.work += _RUN_WORK + len(found.envelopes) * _MESSAGE_WORK
        start = found.end
        yield found


def selected(reader: MessageReader, found: Found, selector: Selector | None) -> list[int]:
    """The sequences that a selector matches."""
    if selector is None:
        return list(range(found.sequence, found.end))
    searched = sum(map(body_start, found.envelopes)) if selector.search_ns else 0
    cost_ns = len(found.envelopes) * selector.cost_ns + searched * selector.search_ns
    reader.work += max(len(found.envelopes) * _SELECTOR_WORK, cost_ns // NS_PER_WORK)
    return [
        found.sequence + offset
        for offset, envelope in enumerate(found.envelopes)
        if selector.matches(found.stamp, offset, envelope)
    ]


def screened(found: Found, sequences: list[int], passes: Callable[[str], bool]) -> list[int]:
    """Those of the sequences whose topics pass."""
    verdicts: list[bool] = []
    for verdict, start, end in by_topic(found.envelopes, passes):
        verdicts += [verdict] * (end - start)
    return [each for each in sequences if verdicts[each - found.sequence]]
