"""Messages that have left a queue in one step, and are dealt with a few at a time.

They are still on disk, and a snapshot holds them.
"""

from dataclasses import dataclass, field

from meshmq.wire import DeadLetter
from meshmq_node.statemachine.queues.backlog import Backlog, Place
from meshmq_node.statemachine.queues.timetable import Timetable

NOT_REPLAYED = "not-replayed"
SESSION_OVER_QUOTA = "session-over-quota"


@dataclass(slots=True, eq=False)
class DisplacedMessages:
    """What a queue held when a replay emptied it. Each is kept until its copy has arrived."""

    backlog: Backlog = field(default_factory=Backlog)
    # Those that the replay will bring back. The time of a run is its sequence in the replay log.
    returning: Timetable = field(default_factory=Timetable)


@dataclass(slots=True, eq=False)
class PendingDeadLetters:
    """Messages on their way to a dead-letter queue. Their own queue may be gone."""

    backlog: Backlog
    origin: Place
    reason: str
    target: str | None  # None discards them.
    is_keyed: bool = False  # Their own queue knew their keys.

    @property
    def dead_letter(self) -> DeadLetter:
        return DeadLetter(self.reason, self.origin[1])
