"""What a tenant remembers of the retained and last values that one node wrote: see lateness.py."""

from msgspec import Struct


class ValueWriter(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    index: int = 0  # Of its latest.
    time_ms: int = 0
    missed: tuple[int, int] | None = None  # If that was late, the entries that it had not seen.
