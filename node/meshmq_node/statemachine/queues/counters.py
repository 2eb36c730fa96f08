"""A queue's counts of messages since it was created."""

from msgspec import Struct


class Counters(Struct, array_like=True, forbid_unknown_fields=True):
    """The order of fields is stored."""

    received: int = 0
    delivered: int = 0
    redelivered: int = 0
    acknowledged: int = 0
    timed_out: int = 0
    expired: int = 0
    dropped: int = 0  # Dropped to make room.
    superseded: int = 0  # Replaced by a later value.
    dead_lettered: int = 0
    discarded: int = 0  # Not dead-lettered, because the queue has no dead-letter queue.
    removed: int = 0  # Deleted, moved or purged.
    missed: int = 0  # Direct messages and wills that the queue could not take.
