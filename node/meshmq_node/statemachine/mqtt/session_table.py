"""A tenant's MQTT sessions, and the queues that they have."""

from dataclasses import dataclass, field

from msgspec import Struct

from meshmq_node.statemachine.mqtt import filters
from meshmq_node.statemachine.mqtt.commands import Subscription, Will
from meshmq_node.statemachine.mqtt.retained import RetainedMessages
from meshmq_node.statemachine.queues.ranges import Ranges

SESSIONS_MAX = 100_000
WILL_BYTES_MAX = 128 * 2**20


def filters_per_session_max(version: int) -> int:
    """Return the limit, which is high because Home Assistant has a filter or more for each entity.

    Ending a session removes all its filters in one entry, which must take well under a second.
    """
    return 10_000 if version > 1 else 1000


class DueWill(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A will that is to be published. It stays in the state until a node has published it."""

    generation: int
    user: str
    will: Will


class SessionCounters(Struct, array_like=True, forbid_unknown_fields=True):
    """The order of fields is stored."""

    expired: int = 0
    over_quota: int = 0
    deleted: int = 0
    # What the sessions counted above held, unless it was dead-lettered.
    discarded_messages: int = 0
    wills_published: int = 0
    wills_refused: int = 0
    # Retained messages that did not fit: from other sites, at QoS 0, or wills.
    retained_refused: int = 0
    dead_lettered_messages: int = 0  # From sessions that were over their quota.


@dataclass(slots=True, eq=False)
class MqttSession:
    tenant: str
    client_id: str
    user: str = ""
    generation: int = 0  # Changes with each connection, and is never used again.
    expiry_ms: int = 0
    node: str = ""  # Empty while the client is away.
    client: int = 0
    left_ms: int = 0
    will: Will | None = None
    is_halted: bool = False
    subscriptions: dict[str, Subscription] = field(default_factory=dict)
    incoming: Ranges = field(default_factory=Ranges)  # QoS 2 ids that await their PUBREL.
    outgoing: dict[int, int] = field(default_factory=dict)  # QoS 2 ids, and their sequences.
    # The filter that asked for each queued retained message, by sequence.
    recalled: dict[int, str] = field(default_factory=dict)

    @property
    def queue(self) -> str:
        """The name of the session's queue, which the first subscription that needs it creates."""
        return filters.session_queue(self.client_id)

    def queues_any(self, texts: list[str]) -> bool:
        """Whether it has one of these filters at QoS 1 or 2."""
        return any(self.subscriptions[each].qos for each in texts if each in self.subscriptions)

    def groups(self) -> list[str]:
        return [group for each in self.subscriptions.values() if (group := group_of(each))]


class SessionTable:
    def __init__(self) -> None:
        self.sessions: dict[str, MqttSession] = {}
        self.generation = 0
        self.counters = SessionCounters()
        self.retained = RetainedMessages()
        # The log positions of messages that sessions have dead-lettered.
        self.dead_positions = Ranges()
        # The rest is derived from the sessions and their queues.
        self.members: dict[str, dict[str, MqttSession]] = {}  # Each queue's sessions, by client id.
        self.retained_interest: dict[str, int] = {}  # By pattern.
        self.filter_count = 0
        self.filter_levels = 0
        self.will_bytes = 0
        # Each queue whose members are all away, with its size when it last grew.
        self.abandoned: dict[str, int] = {}
        self.abandoned_bytes = 0

    def count(self, subscription: Subscription, by: int) -> list[str]:
        """Count a subscription in or out. Returns the patterns that enter or leave the interest."""
        parsed = filters.parse(subscription.filter)
        self.filter_count += by
        self.filter_levels += by * len(parsed.levels) * len(parsed.patterns)
        changed = []
        for pattern in parsed.patterns if subscription.wants_retained and not parsed.group else ():
            count = self.retained_interest[pattern] = self.retained_interest.get(pattern, 0) + by
            if count == max(by, 0):
                changed.append(pattern)
            if not count:
                del self.retained_interest[pattern]
        return changed

    def set_abandoned_size(self, queue: str, size: int | None) -> None:
        """Record the size of an abandoned queue or, with None, that the queue is not abandoned."""
        self.abandoned_bytes += (size or 0) - self.abandoned.pop(queue, 0)
        if size is not None:
            self.abandoned[queue] = size


def group_of(subscription: Subscription) -> str:
    """The queue that a subscription shares, or "" if it has none."""
    is_queued = subscription.qos and subscription.filter.startswith(filters.SHARE_PREFIX)
    return filters.parse(subscription.filter).queue if is_queued else ""
