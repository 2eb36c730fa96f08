"""Reports the progress of slow work on standard error. Work under a second prints nothing."""

import time

from meshmq_node.tools import output

_INTERVAL_S = 1.0


class Progress:
    def __init__(self) -> None:
        self._due_at = time.monotonic() + _INTERVAL_S

    def __call__(self, doing: str, done: int, total: int) -> None:
        """Print at most one line a second. If `total` is 0, `done` is a number of bytes."""
        if time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + _INTERVAL_S
            output.note(
                f"{doing}: {done / total:.0%}" if total else f"{doing}: {done / 1e6:,.0f} MB"
            )
