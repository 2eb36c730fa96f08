"""The kinds of queue, and one table of the rules that differ between them.

A queue's kind follows from its name. Ask the kind for a rule, as in `queue.kind.is_browsable`, and
name a kind only in code that is about that one kind.
"""

from dataclasses import dataclass
from enum import Enum

from meshmq import topics


@dataclass(eq=False, repr=False, kw_only=True)
class _Rules:
    """The table's columns. Each default is the rule for an ordinary queue."""

    prefix: str  # How the names of this kind start.
    label: str  # The `kind` that the management API shows.
    is_created_by_admin: bool = True
    is_created_by_binding: bool = False  # A consumer's queue declaration creates the queue.
    is_deletable: bool = True
    is_read_only: bool = False  # Nobody may configure, purge or bind to it.
    is_browsable: bool = True
    is_addressable: bool = True  # A message may be published to it by name.
    is_dead_letter_target: bool = True  # Another queue may name it as its `dead_letter_queue`.
    # Only its owner consumes it: one client, the MQTT protocol, a rule, or the link to a site.
    has_own_consumer: bool = False
    is_mqtt: bool = False  # Only MQTT's commands configure it, and deleting it ends its sessions.
    # A client chose its subscriptions, so the reader's rights are checked for each message. An
    # administrator chose what any other queue takes, and a right to the queue covers all of that.
    is_filled_by_client: bool = False
    # Users with different rights may consume it. A message that one of them may not read becomes
    # a dead letter instead of being dropped, because it may have been meant for another.
    is_shared_by_users: bool = False
    # A message that another site forwarded only for such queues is dropped, and does not become a
    # dead letter, if the queues have gone by the time that it arrives.
    is_optional_destination: bool = False
    has_metrics: bool = True  # False where clients create queues at will, each leaving a series.


class QueueKind(_Rules, Enum):
    """Each row lists only the rules in which a kind differs from an ordinary queue."""

    ORDINARY = _Rules(prefix="", label="queue")
    DEAD_LETTER = _Rules(
        prefix=topics.DEAD_MESSAGE_QUEUE,  # The whole name: each tenant has exactly one.
        label="dead-letter",
        is_created_by_admin=False,
        is_deletable=False,
    )
    TEMPORARY = _Rules(
        prefix=topics.TEMPORARY_PREFIX,
        label="temporary",
        is_created_by_admin=False,
        is_created_by_binding=True,
        is_dead_letter_target=False,
        has_own_consumer=True,
        is_filled_by_client=True,
        has_metrics=False,
    )
    TOPIC_ENDPOINT = _Rules(
        prefix=topics.ENDPOINT_PREFIX,
        label="topic-endpoint",
        is_created_by_binding=True,
        is_browsable=False,
        is_addressable=False,
        is_dead_letter_target=False,
        is_filled_by_client=True,
        is_shared_by_users=True,
    )
    MQTT_SESSION = _Rules(
        prefix=topics.SESSION_PREFIX,
        label="mqtt-session",
        is_created_by_admin=False,
        is_addressable=False,
        is_dead_letter_target=False,
        has_own_consumer=True,
        is_mqtt=True,
        is_filled_by_client=True,
        is_optional_destination=True,
        has_metrics=False,
    )
    MQTT_GROUP = _Rules(
        prefix=topics.GROUP_PREFIX,
        label="mqtt-group",
        is_created_by_admin=False,
        is_addressable=False,
        is_dead_letter_target=False,
        has_own_consumer=True,
        is_mqtt=True,
        is_filled_by_client=True,
        is_shared_by_users=True,
        has_metrics=False,
    )
    RULE = _Rules(
        prefix=topics.RULE_PREFIX,
        label="rule",
        is_created_by_admin=False,
        is_addressable=False,
        is_dead_letter_target=False,
        has_own_consumer=True,
    )
    # Dead letters on their way to an exchange: see exchanges/dead_letters.py.
    PENDING_DEAD_LETTERS = _Rules(
        prefix=topics.DEAD_LETTER_EXCHANGE_PREFIX,
        label="pending-dead-letters",
        is_created_by_admin=False,
        is_deletable=False,
        is_read_only=True,
        is_addressable=False,
        is_dead_letter_target=False,
        has_own_consumer=True,
    )
    # An outbox is not among a tenant's queues, but the management API shows it as one.
    OUTBOX = _Rules(
        prefix=topics.OUTBOX_PREFIX,
        label="outbox",
        is_created_by_admin=False,
        is_deletable=False,
        is_read_only=True,
        is_addressable=False,
        is_dead_letter_target=False,
        has_own_consumer=True,
    )
    # Any other name that starts with "#". No queue has such a name, but a request can give one.
    RESERVED = _Rules(
        prefix="#",
        label="reserved",
        is_created_by_admin=False,
        is_addressable=False,
        is_dead_letter_target=False,
    )

    def __new__(cls, rules: _Rules) -> "QueueKind":
        member = object.__new__(cls)
        member._value_ = rules.label
        return member

    def __init__(self, rules: _Rules) -> None:
        # Copied onto the member, so that asking for a rule costs one attribute look-up.
        super().__init__(**vars(rules))

    def queue_name(self, short_name: str) -> str:
        """Return the full name of the queue of an endpoint, a rule or a site with this name."""
        return self.prefix + short_name

    def short_name(self, queue_name: str) -> str:
        """Undo `queue_name`."""
        return queue_name.removeprefix(self.prefix)


_PREFIXED = [kind for kind in QueueKind if kind.prefix.endswith("/")]


def kind_of(name: str) -> QueueKind:
    """Return the kind that a queue of this name has, or would have. Any text is accepted."""
    if not name.startswith("#"):
        return QueueKind.ORDINARY
    for kind in _PREFIXED:
        if name.startswith(kind.prefix):
            return kind
    return QueueKind.DEAD_LETTER if name == topics.DEAD_MESSAGE_QUEUE else QueueKind.RESERVED
