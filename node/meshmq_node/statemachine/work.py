"""Estimates of what applying the log costs. They are counted, not timed, so every node agrees.

The unit is roughly a nanosecond of the compiled form on one ordinary core. Costs decide where
entries are cut and when they are sent, and never what a command does.
"""

from collections.abc import Callable
from typing import Final

ENTRY_NS: Final = 40_000
BYTE_NS: Final = 10  # To copy, check, send and write.
COMMAND_NS: Final = 10_000
MESSAGE_NS: Final = 300
RUN_NS: Final = 4_000  # For a run of messages to enter a queue, to be handed out, or to leave.
DISPATCH_NS: Final = 5_000  # For each queue that an entry touches.
COPY_NS: Final = 400  # For each message of a run, in each queue that it reaches.
RETAIN_NS: Final = 25_000
SUBSCRIPTION_NS = 10_000
RESUME_NS = 20_000  # For a connection to take up one filter of its session.
QUEUE_NS = 40_000  # To create a queue, to delete it, or to write it into a snapshot.
SAVED_MESSAGE_NS = 10  # For each message that a snapshot lists.
VISIT_NS: Final = 150  # For each branch or pattern that matching a topic looks at.

_PULSE_NS = 40_000_000


class Work:
    """Adds up estimated costs, and lets the node send heartbeats during a long entry."""

    def __init__(self) -> None:
        self.done_ns = 0
        # Called during long work, while the state is inconsistent, so it may only send frames.
        self.keep_alive: Callable[[], None] = lambda: None
        self._pulse_at_ns = _PULSE_NS

    def begin(self) -> None:
        """Call when the node has just had its chance to send heartbeats."""
        self._pulse_at_ns = self.done_ns + _PULSE_NS

    def add(self, cost_ns: int) -> None:
        self.done_ns += cost_ns
        if self.done_ns >= self._pulse_at_ns:
            self.begin()
            self.keep_alive()
