"""What a node knows of the log when it submits a command.

The command carries this knowledge, so that the state machine can refuse it if it arrives late.
"""

from collections.abc import Callable
from typing import Final

from meshmq_node.base.context import Clock
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.commands import Guard
from meshmq_node.statemachine.queues.lease import LeaseClaim
from meshmq_node.statemachine.state import State

DEADLINE_S = 10.0
PROMPT_S = 1.0
_CATCH_UP_S_MAX: Final = 3.0
_REPEATS_MAX: Final = 5


class LogView:
    """The log's index and time, as this node sees them."""

    def __init__(self, clock: Clock, state: Callable[[], State], index: Callable[[], int]) -> None:
        """`index` returns the index of the last applied entry."""
        self.clock = clock
        self.state = state
        self.index = index
        self.interruptions = 0  # Rises whenever batches may have been lost on the way.
        self.has_caught_up = False  # Whether the site has applied this boot's first batch.
        self._offset_ms: int | None = None  # The log's time minus the monotonic clock's.

    def learn_time(self, *, is_fresh: bool = False) -> None:
        """Call after applying entries.

        An entry may be old, so the estimate moves backwards only if the entry `is_fresh`.
        """
        offset_ms = self.state().now_ms - int(self.clock.now * 1000)
        if is_fresh or self._offset_ms is None or offset_ms > self._offset_ms:
            self._offset_ms = offset_ms

    def time_ms_at(self, moment: float) -> int:
        """Return the log's time at a moment of the monotonic clock. The wall clock is not used."""
        return int(moment * 1000) + (self._offset_ms or 0)

    @property
    def now_ms(self) -> int:
        """The log's time now.

        The estimate errs early, because a log that is ahead of the clocks runs at half speed.
        """
        return max(min(self.time_ms_at(self.clock.now), self.clock.wall_ms), self.state().now_ms)


class ObservedLog:
    """How much of the log the sender of one request can be assumed to have seen.

    At first that is what the node had applied when the request arrived. The node may have lagged
    slightly, so each prompt answer from the log moves the position forward. After a delayed answer
    the position stays where it is, because the sender cannot have seen what happened during the
    delay.
    """

    def __init__(self, view: LogView) -> None:
        self._view = view
        self._is_early = not view.has_caught_up
        self._is_held_up = False
        self._repeats = 0
        self._observe()

    def guard(self, audit: AuditEntry | None = None) -> Guard:
        self._notice_caught_up()
        return Guard(None, self._view.now_ms + int(DEADLINE_S * 1000), self._seen_index, audit)

    def claim(self, serial: int) -> LeaseClaim:
        self._notice_caught_up()
        waited_ms = int((self._view.clock.now - self._seen_at) * 1000)
        return LeaseClaim(serial, self._seen_index, self._view.now_ms - waited_ms)

    def answered(self, sent_at: float) -> None:
        self._notice_caught_up()
        view = self._view
        is_prompt = view.clock.now - sent_at <= PROMPT_S
        self._is_held_up |= not is_prompt or view.interruptions != self._interruptions
        if not self._is_held_up:
            self._observe()

    def may_repeat(self) -> bool:
        """Whether to resend a command refused as late: only if this node's lag caused that."""
        self._repeats += 1
        return not self._is_held_up and self._repeats <= _REPEATS_MAX

    def _observe(self) -> None:
        view = self._view
        self._seen_index, self._seen_at = view.index(), view.clock.now
        self._interruptions = view.interruptions

    def _notice_caught_up(self) -> None:
        """Give a starting node, which has seen none of the log yet, a short time to catch up."""
        if self._is_early and self._view.has_caught_up:
            self._is_early = False
            self._is_held_up = self._view.clock.now - self._seen_at > _CATCH_UP_S_MAX
            if not self._is_held_up:
                self._observe()
