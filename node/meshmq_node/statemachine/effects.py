"""What applying a command asks of the node. Only a node's present boot is given effects."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from meshmq.errors import Problem
from meshmq.wire import DeadLetter, Outcome
from meshmq_node.statemachine.commands import Command, Interest, Remove
from meshmq_node.statemachine.exchanges.commands import ExchangeCommand

_ABSORBED_MAX = 1024


class Published(Struct, frozen=True):  # A Struct is much quicker to make than a dataclass.
    outcomes: list[Outcome]
    repeats: int  # How many of the first messages had been answered before.
    time_ms: int


@dataclass(frozen=True, slots=True)
class Moved:
    count: int
    problem: Problem | None  # Why the rest stayed.


@dataclass(frozen=True, slots=True)
class Counted:
    """The answer to a client that declares, purges or deletes a queue."""

    messages: int
    consumers: int
    is_change: bool = False


@dataclass(slots=True)
class Salvaged:
    stored: int = 0
    repeats: int = 0  # Messages that the site had already.
    # How many were owed to each place, with the reason if they became dead letters instead.
    places: dict[tuple[str, str], int] = field(default_factory=dict)
    problem: Problem | None = None  # Why the rest were not stored.


@dataclass(frozen=True, slots=True)
class Subscribed:
    refusals: list[Problem | None]  # One for each subscription.
    serial: int  # The serial of the last message that was retained before these subscriptions.


@dataclass(frozen=True, slots=True)
class RefusedChange:
    at: int  # The place of the change that was refused. None of the changes was made.
    problem: Problem


# Most commands give a problem, None, or a number that the function applying them explains.
Result = Published | Moved | Counted | Salvaged | Subscribed | RefusedChange | Problem | int | None


def is_change(command: Command, result: Result) -> bool:
    """Whether a management command did what it was sent for."""
    if isinstance(result, Moved):
        return result.count > 0
    if isinstance(result, Counted):
        return result.is_change
    is_void = isinstance(command, Remove | ExchangeCommand) and not result
    return not (is_void or isinstance(result, Problem | RefusedChange))


@dataclass(frozen=True, slots=True)
class Answered:
    """The node's oldest batch was applied, with one result for each command."""

    results: list[Result]


@dataclass(frozen=True, slots=True)
class Activated:
    consumer: int
    epoch: int  # 0 means that the consumer stands by, and holds nothing.


class DeliveryHistory(NamedTuple):
    """What happened to a message before this delivery."""

    redelivered: bool = False
    failures: int = 0
    dead_letter: DeadLetter | None = None
    interruptions: int = 0  # Deliveries that the broker cut short, as when a node failed.


@dataclass(slots=True)
class CheckedOut:
    """Consecutive messages, from `sequence` on, have been handed to a consumer."""

    consumer: int
    sequence: int
    history: DeliveryHistory
    positions: "array[int]"
    parts: dict[int, tuple[int, ...]]

    def absorb(self, following: "CheckedOut") -> bool:
        """Append the next effect if it continues this one with the same history, and say if so.

        A message that waits to be sent then costs only eight bytes.
        """
        count = len(self.positions)
        if (following.sequence, following.history) != (self.sequence + count, self.history):
            return False
        # An effect is freed only once all of it has been sent, so it must not grow for ever.
        if count >= _ABSORBED_MAX:
            return False
        self.positions.extend(following.positions)
        self.parts.update(following.parts)
        return True


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """These messages were deleted, so their bodies may leave the disk before they are sent."""

    consumer: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Unexamined:
    """The queue may hold messages that the consumer's selector has not been tried on."""

    consumer: int


@dataclass(frozen=True, slots=True)
class Evicted:
    """A consumer was unbound by the broker.

    If there is no problem, its node was presumed dead, and may bind the consumer again.
    """

    consumer: int
    problem: Problem | None


@dataclass(frozen=True, slots=True)
class InterestChanged:
    """This site's durable subscriptions have changed.

    Every node is told, so that whichever node leads next can send other sites a delta.
    """

    version: int
    added: list[Interest]
    removed: list[Interest]


@dataclass(frozen=True, slots=True)
class ImportGap:
    """An origin no longer holds messages that this site has no record of."""

    site: str
    tenant: str
    count: int


@dataclass(frozen=True, slots=True)
class SessionLost:
    """An MQTT connection has lost its session."""

    client: int
    problem: Problem


@dataclass(frozen=True, slots=True)
class SessionEnded:
    """An MQTT session has ended although its client did not ask, and `count` messages are gone."""

    tenant: str
    client_id: str
    cause: str
    count: int
    dead_lettered: int = 0  # Messages that went to the dead-letter queue instead.


@dataclass(frozen=True, slots=True)
class CopiesArrived:
    """Another site's retained messages, which no subscriber here has had."""

    tenant: str
    topics: list[str]


SessionEffect = SessionLost | SessionEnded | CopiesArrived
ConsumerEffect = Activated | CheckedOut | Withdrawn | Unexamined | Evicted
Effect = Answered | ConsumerEffect | SessionEffect | InterestChanged | ImportGap
