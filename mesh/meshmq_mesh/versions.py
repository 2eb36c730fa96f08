"""The versions of the protocols and formats that this release can run."""

from typing import Final

OLDEST: Final = 1
NEWEST: Final = 2


def highest_common(oldest: int, newest: int) -> int | None:
    """Return the newest version that both this release and one with the given range can run."""
    version = min(NEWEST, newest)
    return version if version >= max(OLDEST, oldest) else None
