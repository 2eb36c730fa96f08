"""Reads an outbox's messages back from the log."""

from collections.abc import Iterator

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags
from meshmq_node.statemachine.sites.remote_sites import Outbox


def runs_of(
    outbox: Outbox, reader: MessageReader, start: int, end: int, *, is_whole: bool
) -> Iterator[tuple[Stamp, list[bytes], ForwardingFlags]]:
    """Yield a range's runs, all of which the outbox must hold.

    Unless `is_whole`, only the first part of a large message is read.
    """
    backlog, number = outbox.backlog, start
    positions = backlog.positions(start, end)
    while number < end:
        flags, flags_end = outbox.flags.at(number)
        parts = backlog.parts.get(number) if is_whole else None
        stamp, run = reader.run_at(positions, number - start, parts)
        run = run[: flags_end - number]
        yield stamp, run, flags
        number += len(run)


def oldest_topic(outbox: Outbox, reader: MessageReader) -> str:
    """The outbox must hold a message."""
    first = outbox.backlog.lowest
    _, (packed,), _ = next(runs_of(outbox, reader, first, first + 1, is_whole=False))
    return envelope.topic_of(packed).decode()
