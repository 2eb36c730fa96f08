"""A tenant's replay log, and how far one queue's replay has come."""

from bisect import bisect_left

from msgspec import Struct

from meshmq_mesh.topic_list import TopicList
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.ranges import Range, Ranges
from meshmq_node.statemachine.settings import ReplayLogSettings

# For a scheduled message that was cancelled: the id of the tenant's newest queue at that time, and
# the ids of the queues in which it was cancelled.
Cancellation = tuple[int, tuple[int, ...]]


class ReplayLog:
    """Holds messages' positions in the log, as a queue does, so a body is on disk only once."""

    def __init__(self, tenant: str, settings: ReplayLogSettings, created_ms: int) -> None:
        self.tenant = tenant
        self.created_ms = created_ms
        self.backlog = Backlog()
        self.trimmed = 0
        self.trimmed_ms = 0  # When the last message to be trimmed had arrived.
        # Cancelled scheduled messages, by sequence.
        self.cancellations: dict[int, Cancellation] = {}
        self._cancelled = Ranges()  # The same sequences, in order.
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

    def first_at(self, position: int) -> int:
        """The first sequence that has this position in the site's log, or a later one."""
        backlog = self.backlog
        logged = range(backlog.lowest, backlog.end)
        return logged.start + bisect_left(logged, position, key=backlog.position)

    def cancel(self, position: int, queue_id: int, last_queue_id: int) -> None:
        sequence = self.first_at(position)
        if sequence < self.backlog.end and self.backlog.position(sequence) == position:
            newest, ids = self.cancellations.get(sequence, (last_queue_id, ()))
            self.record_cancellation(sequence, (newest, tuple(sorted({*ids, queue_id}))))

    def record_cancellation(self, sequence: int, cancellation: Cancellation) -> None:
        if sequence not in self.cancellations:
            self._cancelled.add(sequence, sequence + 1)
        self.cancellations[sequence] = cancellation

    def uncancelled(self, queue_id: int, start: int, end: int) -> list[Range]:
        """Return the parts of a range that may be replayed into a queue.

        A message stays cancelled for its own queue, and for every queue that is created afterwards.
        """
        left = Ranges([(start, end)])
        for span in self._cancelled.within(start, end):
            for sequence in range(*span):
                newest, ids = self.cancellations[sequence]
                if queue_id > newest or queue_id in ids:
                    left.remove(sequence, sequence + 1)
        return list(left)

    def trim(self, end: int) -> int:
        """Drop all before this sequence, and return how many that was."""
        count = max(end - self.backlog.lowest, 0)
        if count:
            self.trimmed, self.trimmed_ms = self.trimmed + count, self.backlog.arrival_ms(end - 1)
            self.backlog.release(end - count, end)
            for span in self._cancelled.remove(0, end):
                for sequence in range(*span):
                    del self.cancellations[sequence]
        return count


class ReplayPlan(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A request for a replay. `after` is the requested message id, as a replay log's sequence."""

    from_ms: int | None = None
    after: int | None = None
    until_ms: int | None = None
    keep_existing: bool = False


class Replay(Struct, array_like=True, forbid_unknown_fields=True):
    """The progress of a replay into one queue.

    Live messages go on arriving, behind the sequences that are reserved for the replayed ones. Live
    messages are held back until the replay has read all that was logged before the first of them,
    so the join has no gap and no repeat, even for topics that are not logged.
    """

    plan: ReplayPlan
    # The queue's subscriptions and selector, as they were at the start.
    subscriptions: tuple[str, ...]
    selector: str | None
    started_ms: int
    log_start: int  # These three are sequences of the replay log.
    log_next: int
    log_end: int
    start: int  # `start` and `next` are sequences of the queue.
    next: int
    held: int = 0  # Replayed, and still in the queue.
    held_bytes: int = 0
    failure: str | None = None
    # The replay was cancelled, and the messages that it brought are being removed.
    is_withdrawing: bool = False
    # A consumer asked for the replay, and has yet to be told if it failed.
    is_awaited: bool = False
    # The rest is about the messages that the replay took out of the queue: see
    # apply/displacement.py.
    scan_next: int | None = None  # From here on, the leader has yet to read those messages.
    dead_lettered: int = 0
    discarded: int = 0  # Not dead-lettered, because the queue has no dead-letter queue.
    # How many of the dead-lettered or discarded messages the audit log still lacks.
    unaudited: int = 0
    # The audit entry of the request that started or cancelled the replay.
    audit: AuditEntry | None = None

    @property
    def is_active(self) -> bool:
        return self.failure is None and self.log_next < self.log_end

    @property
    def is_counted(self) -> bool:
        """Whether all messages that will not come back are known, unless the replay fails later."""
        return self.scan_next is None and not self.is_withdrawing

    @property
    def state(self) -> str:
        if self.failure is not None:
            return "failed"
        return "active" if self.is_active else "pending" if self.held else "complete"
