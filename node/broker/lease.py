"""What makes a queue temporary."""

from msgspec import Struct

from node.broker.timetable import NEVER


class Lease(Struct, array_like=True):
    """It makes a queue one client's own, to end when that client has been away for too long."""

    owner: bytes
    grace_ms: int
    ends_ms: int = NEVER  # Until the owner goes.
