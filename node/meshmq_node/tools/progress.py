"""Says how long work is going, on standard error, and says nothing of work that is quick."""

import time

from meshmq_node.tools import output

_INTERVAL_S = 1.0


class Progress:
    def __init__(self) -> None:
        self._due_at = time.monotonic() + _INTERVAL_S

    def __call__(self, doing: str, done: int, total: int) -> None:
        """With a total of 0, `done` counts bytes."""
        if time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + _INTERVAL_S
            output.note(
                f"{doing}: {done / total:.0%}" if total else f"{doing}: {done / 1e6:,.0f} MB"
            )
