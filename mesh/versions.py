"""The versions of the protocols and formats that this release can run."""

from typing import Final

OLDEST: Final = 1
NEWEST: Final = 2
