"""The commands of salvage. These are stored: see statemachine/commands.py."""

from typing import Annotated, Final

from msgspec import Meta, Struct

from meshmq.envelope import Stamp
from meshmq.wire import DeadLetter, Name, Number
from meshmq_node.statemachine.sites.forwarding_flags import NO_FLAGS, ForwardingFlags

RETAINED_STORE: Final = "#RETAINED"  # In place of a queue's name: the tenant's retained messages.
COPIES_MAX: Final = 2048  # For one command to make, unless it has a single message.

_Digest = Annotated[bytes, Meta(max_length=64)]


class Base(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    pass


class LogPoint(Base, frozen=True):
    """A place in an earlier generation's log.

    Its nodes' logs may differ near their ends, but two that share a term and a position are the
    same up to there.
    """

    incarnation: Name
    term: Number
    position: Number
    is_committed: bool


class Holder(Base, frozen=True):
    """A queue, an outbox or the retained messages, by the name that the API gives it."""

    name: str
    dead_letter: DeadLetter | None = None
    flags: ForwardingFlags = NO_FLAGS
    address: tuple[Name, Name] | None = None  # A remote queue, and its home queue.


class FromClient(Base, frozen=True, tag=0):
    """A native client numbered the messages, and resends them if it had no answer."""

    producer: _Digest
    number: Number
    floor: Number


class FromSite(Base, frozen=True, tag=1):
    """Another site numbered the messages, and resends them if it had no confirmation."""

    site: Name
    stream: Name
    number: Number


class FromNode(Base, frozen=True, tag=2):
    """Only a node's batch numbers the messages. It may be in two logs, at different places."""

    node: Name
    boot: Number
    number: Number  # Like a position, with the batch's number in place of an index.
    once: tuple[_Digest, _Digest] | None = None  # An idempotency key, and its fingerprint.


Source = FromClient | FromSite | FromNode


class Salvage(Base, frozen=True, tag=110):
    """Neighbours in an earlier generation's log, for the places that still held them there."""

    tenant: Name
    start: LogPoint
    # The end of the messages that were sent before these. The command is void unless those were
    # stored, which keeps the order, and lets one point stand for all that lies before it.
    after: LogPoint | None
    source: Source
    stamp: Stamp
    holders: list[Holder]
    envelopes: list[bytes]
    large: bool = False


class LogSalvaged(Base, frozen=True, tag=111):
    """Nothing before these points is owed, whatever another node's shorter log still holds."""

    after: LogPoint | None
    ends: list[LogPoint]


class OldStreamConfirmed(Base, frozen=True, tag=112):
    """Another site has committed an earlier generation's outbox, up to but not including `end`."""

    site: str
    tenant: str
    stream: str
    end: int
    term: int | None = None  # The last in which that generation sent to the site, if it is known.


SalvageCommand = Salvage | LogSalvaged | OldStreamConfirmed
