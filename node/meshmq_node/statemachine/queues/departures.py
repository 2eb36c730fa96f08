"""Messages that left a queue all at once, and are then dealt with a few at a time.

Such messages are still on disk, and a snapshot holds them.
"""

from dataclasses import dataclass, field

from meshmq.wire import DeadLetter
from meshmq_node.statemachine.queues.backlog import Backlog, Place
from meshmq_node.statemachine.queues.timetable import Timetable

NOT_REPLAYED = "not-replayed"
SESSION_OVER_QUOTA = "session-over-quota"


@dataclass(slots=True, eq=False)
class DisplacedMessages:
    """What a queue held when a replay emptied it. Each is kept until its replayed copy arrives."""

    backlog: Backlog = field(default_factory=Backlog)
    # The messages that the replay will bring back. In place of a time, each run has its sequence in
    # the replay log.
    returning: Timetable = field(default_factory=Timetable)


@dataclass(slots=True, eq=False)
class PendingDeadLetters:
    """Messages on their way to a dead-letter queue. Their own queue may be gone."""

    backlog: Backlog
    origin: Place
    reason: str
    target: str | None  # The dead-letter queue. None discards the messages.
    is_keyed: bool = False  # True if the queue that they left recorded their keys.

    @property
    def dead_letter(self) -> DeadLetter:
        return DeadLetter(self.reason, self.origin[1])
