"""A tenant's replay log, and how far one queue's replay has come."""

from bisect import bisect_left

from msgspec import Struct

from mesh.policy import TopicList
from node.broker.backlog import Backlog
from node.broker.settings import ReplayLogSettings


class ReplayLog:
    """It holds positions, like a queue, so a message's bytes are on disk once."""

    def __init__(self, tenant: str, settings: ReplayLogSettings, created_ms: int) -> None:
        self.tenant = tenant
        self.created_ms = created_ms
        self.backlog = Backlog()
        self.trimmed = 0
        self.trimmed_ms = 0  # When the last message to be trimmed had arrived.
        self.configure(settings)

    def configure(self, settings: ReplayLogSettings) -> None:
        self.settings = settings
        self._topics = TopicList(settings.subscriptions or None)

    def takes(self, topic: str) -> bool:
        return not self.settings.paused and self._topics.allows(topic)

    def first_from(self, time_ms: int) -> int:
        """The first sequence that arrived at this time or later."""
        backlog = self.backlog
        logged = range(backlog.lowest, backlog.end)
        return logged.start + bisect_left(logged, time_ms, key=backlog.arrival_ms)

    def trim(self, end: int) -> int:
        """Drop all before this sequence, and return how many that was."""
        count = max(end - self.backlog.lowest, 0)
        if count:
            self.trimmed, self.trimmed_ms = self.trimmed + count, self.backlog.arrival_ms(end - 1)
            self.backlog.release(end - count, end)
        return count


class ReplayPlan(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A request, with the id that it starts after turned into a sequence of the replay log."""

    from_ms: int | None = None
    after: int | None = None
    until_ms: int | None = None
    keep_existing: bool = False


class Replay(Struct, array_like=True, forbid_unknown_fields=True):
    """Live messages go on arriving, behind sequences that are set aside for the replayed ones.

    They are held back until the replay has read all that was logged before the first of them, so
    the join has no gap and no repeat, even for topics that are not logged.
    """

    plan: ReplayPlan
    subscriptions: tuple[str, ...]  # These two are the queue's, as they were at the start.
    selector: str | None
    started_ms: int
    log_start: int  # These three are sequences of the replay log.
    log_next: int
    log_end: int
    start: int  # These two are the queue's.
    next: int
    held: int = 0  # Replayed, and still in the queue.
    held_bytes: int = 0
    failure: str | None = None
    is_withdrawing: bool = False  # It was cancelled, and what it brought is being removed.
    is_awaited: bool = False  # A consumer asked for it, and has yet to be told if it failed.

    @property
    def is_active(self) -> bool:
        return self.failure is None and self.log_next < self.log_end

    @property
    def state(self) -> str:
        if self.failure is not None:
            return "failed"
        return "active" if self.is_active else "pending" if self.held else "complete"
