"""What a node knows of one consumer of a queue, and the sink to which it sends the messages."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from meshmq.envelope import StampedRun
from meshmq.errors import Problem
from meshmq.wire import QueueDeclaration
from meshmq_node.cluster.admission import ClientKey
from meshmq_node.cluster.log_view import ObservedLog
from meshmq_node.delivery.link_credit import LinkCredit
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.effects import (
    CheckedOut,
    ConsumerEffect,
    DeliveryHistory,
)
from meshmq_node.statemachine.queues.lease import LeaseClaim
from meshmq_node.statemachine.queues.ranges import Range, Ranges
from meshmq_node.statemachine.queues.replay import ReplayPlan

Finished = Callable[[Problem | None], None]
# Is told how many messages are left, just before one is delivered, or None if there was none.
Got = Callable[[Problem | int | None], None]


class ConsumerSink(Protocol):
    """The callbacks through which a protocol receives one consumer's messages and events."""

    @property
    def has_room(self) -> bool:
        """While this is false, messages wait on disk. Wake the gateway when it turns true."""

    def started(self) -> None: ...

    def epoch_changed(self, epoch: int) -> None:
        """The consumer is now active in this epoch or, with 0, is no longer active."""

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        """Send messages whose sequences count up from `sequence`, through all the runs."""

    def ended(self, problem: Problem) -> None: ...


@dataclass(slots=True)
class AtHome:
    """What a node knows of a consumer of a remote queue: see federation/remote_queues/."""

    site: str
    queue: str
    queue_id: int  # Of the remote queue at this site.
    node: str = ""  # The home's node that has bound the consumer, under `number`.
    number: int = 0
    last_epoch: int = 0
    is_sending: bool = False
    has_rivals: bool = False  # The queue has other consumers.
    has_standby: bool = False


@dataclass(slots=True, eq=False)
class Binding:
    """One consumer of one queue.

    If it has to bind again, it keeps its sink but gets a new number and a new epoch.
    """

    tenant: str
    queue: str
    credit: int
    client_id: str
    sink: ConsumerSink
    selector: str = ""
    owner: bytes = b""
    # `create` and `replay` are cleared once the first Bind has succeeded.
    create: QueueDeclaration | None = None
    replay: ReplayPlan | None = None
    ticket: bytes = b""
    link_credit: LinkCredit | None = None
    # Returns why the user may not consume, if so. It is called again whenever access rights change.
    refusal: Callable[[], Problem | None] | None = None
    # Returns whether the user may read the first of a queue's messages, and for how many
    # consecutive messages that answer holds.
    readable: Callable[[str, list[bytes]], tuple[bool, int]] | None = None
    # How much of the log the client can have seen, starting from when it asked to bind.
    log_at_request: ObservedLog | None = None
    claim: LeaseClaim | None = None
    audit: AuditEntry | None = None  # The audit entry for the binding's replay.
    at_home: AtHome | None = None  # Set if the queue is remote. `Consumers` then has no part in it.
    site: str = ""  # The site of the client, if this node binds for another site.
    screen: Callable[[str], bool] | None = None  # Returns whether a topic may go to that site.
    is_sole: bool = False
    priority: int = 0
    is_auto_ack: bool = False  # Each message is acknowledged as soon as it has been sent.
    is_cancelled: bool = False  # It is sent nothing more, but may settle what it has.
    is_getter: bool = False  # It gets only the messages that it asks for: see getters.py.
    got: Got | None = None  # Set while a getter waits for its answer.
    number: int = 0
    epoch: int = 0
    is_started: bool = False
    is_closed: bool = False
    # Effects that arrived before the binding had started.
    early_effects: list[ConsumerEffect] = field(default_factory=list)
    examined: int = 0  # The selector has been tried on every sequence below this.
    unsent: deque[CheckedOut] = field(default_factory=deque)
    offset: int = 0  # How many messages of `unsent[0]` have been sent.
    unsettled: Ranges = field(default_factory=Ranges)
    rewinds: int = 0  # Nothing is sent while any is on its way through the log.

    @property
    def source(self) -> ClientKey:
        return self.tenant, self.client_id

    @property
    def is_selective(self) -> bool:
        return self.selector != "" or self.screen is not None

    @property
    def is_sending(self) -> bool:
        """Whether the consumer has been handed messages that its sink has yet to be given."""
        return bool(self.unsent) if self.at_home is None else self.at_home.is_sending

    def take_unsettled(self, spans: list[Range] | None) -> list[Range]:
        """Remove and return the unsettled messages among these or, with None, all of them."""
        named = list(self.unsettled) if spans is None else spans
        return [sent for span in named for sent in self.unsettled.remove(*span)]

    @property
    def may_be_sent(self) -> bool:
        is_allowed = self.link_credit is None or self.link_credit.allowance > 0
        is_held_back = self.rewinds > 0 or self.is_cancelled
        return is_allowed and bool(self.unsent) and not is_held_back and self.sink.has_room
