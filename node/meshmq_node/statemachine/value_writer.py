"""Which retained and last values one node last wrote for a tenant: see apply/late_commands.py."""

from msgspec import Struct


class ValueWriter(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    index: int = 0  # The entry of the node's latest write.
    time_ms: int = 0
    # If that write was late, the range of entries that the node had not seen.
    missed: tuple[int, int] | None = None
