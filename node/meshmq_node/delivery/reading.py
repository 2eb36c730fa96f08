"""Reads from the log the messages of one delivery to a consumer."""

from typing import Final

from meshmq.envelope import StampedRun
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.delivery.binding import Binding
from meshmq_node.statemachine.effects import CheckedOut

_DELIVERY_MESSAGES_MAX: Final = 1024
_DELIVERY_WORK: Final = 3072
_DELIVERY_WORK_MAX: Final = 2**18  # A delivery takes no more runs once it has cost this much.


def read_next(
    reader: MessageReader, binding: Binding, checked_out: CheckedOut
) -> tuple[list[StampedRun], int, bool]:
    """Return a consumer's next messages, their count, and whether its user may read them.

    Only the first may cost a read of the disk, so that consumers whose messages are in the same
    entries move through the log together, and share each read.
    """
    offset, end = binding.offset, len(checked_out.positions)
    end = min(end, offset + _DELIVERY_MESSAGES_MAX)
    if binding.link_credit is not None:
        end = min(end, offset + binding.link_credit.allowance)
    positions = checked_out.positions[offset:end].tolist()
    runs: list[StampedRun] = []
    count, is_readable, work_max = 0, True, reader.work + _DELIVERY_WORK_MAX
    while count < len(positions) and reader.work < work_max:
        if runs and not reader.is_cached(positions[count]):
            break
        parts = checked_out.parts.get(checked_out.sequence + offset + count)
        stamp, envelopes = reader.run_at(positions, count, parts)
        if binding.readable is not None:
            may_read, same_count = binding.readable(binding.queue, envelopes)
            if runs and may_read != is_readable:
                break
            is_readable, envelopes = may_read, envelopes[:same_count]
        runs.append((stamp, envelopes))
        count += len(envelopes)
    reader.work += _DELIVERY_WORK
    return runs, count, is_readable
