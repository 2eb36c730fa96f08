"""Checks on what another site sends, which must not be able to upset this one's nodes or clients.

Each raises InvalidInput.
"""

from meshmq import envelope, topics, wire
from meshmq.envelope import Stamp
from meshmq.errors import InvalidInput, invalid
from meshmq_mesh.frames import Advert, Direct, Frame, Interest

_ORDINALS = 2**16
_NUMBER_LIMIT = 2**47  # A larger index would not fit a stored position, nor a larger time a date.
_STAMP_CHARACTERS_MAX = 4096
_RUN_BYTES_MAX = envelope.BODY_BYTES_CEILING + wire.FRAME_OVERHEAD_BYTES


def check_frame(frame: Frame) -> None:
    if isinstance(frame, Direct):
        if frame.nodes:  # Such a frame would bypass the import list.
            raise invalid("frame", "Another site addressed messages to single nodes of this one.")
        check_run(frame.stamp, frame.envelopes)
    elif isinstance(frame, Interest):
        for _, subscription in frame.added:
            topics.check_subscription(subscription)
    elif isinstance(frame, Advert):
        for pattern in frame.imports or ():
            topics.check_subscription(pattern, on_queue=True)


def check_run(stamp: Stamp, envelopes: list[bytes]) -> None:
    """Check that messages which share a stamp can be logged, relayed and sent to a client."""
    if not 0 < len(envelopes) <= wire.MESSAGES_PER_FRAME_MAX:
        raise invalid("frame", f"A frame holds a run of {len(envelopes):,} messages.")
    if (size := sum(map(len, envelopes))) > _RUN_BYTES_MAX:
        raise invalid("frame", f"A frame holds a run of {size:,} bytes, more than a client takes.")
    is_in_range = (
        0 <= stamp.index < _NUMBER_LIMIT
        and 0 <= stamp.time_ms < _NUMBER_LIMIT
        and 0 <= stamp.ordinal <= _ORDINALS - len(envelopes)
        and len(stamp.incarnation) + len(stamp.user) + len(stamp.client_id) <= _STAMP_CHARACTERS_MAX
    )
    if not is_in_range:
        raise invalid("frame", "A frame holds a message whose id, time or sender is out of range.")
    for problem in envelope.faults(envelopes, envelope.BODY_BYTES_CEILING).values():
        raise InvalidInput(problem)
