"""What a consumer's node and a node of a queue's home site tell each other."""

from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from meshmq import wire
from meshmq.envelope import StampedRun
from meshmq.envelope_bytes import size_of
from meshmq.errors import Problem
from meshmq.topics import TOPIC_BYTES_MAX
from meshmq.wire import MessageDisposition, Number
from meshmq_mesh.frames import Name
from meshmq_node.statemachine.effects import DeliveryHistory

# A consumer's node takes its session for live this long after it sent a request for renewal that
# was granted. That outlasts an election at the home, or a change of route.
LEASE_S: Final = 4.0
RENEWAL_S: Final = 0.5
# The home waits longer than the lease, so that the consumer's node has had time to tell its client.
LAPSED_AFTER_S: Final = LEASE_S + 1.0

_MESSAGE_OVERHEAD_BYTES: Final = 64
_RUN_OVERHEAD_BYTES: Final = 256

_Text = Annotated[str, Meta(max_length=wire.SELECTOR_BYTES_MAX)]
_QueueName = Annotated[str, Meta(max_length=TOPIC_BYTES_MAX)]
_Ticket = Annotated[bytes, Meta(max_length=64)]
_Spans = Annotated[list[tuple[Number, Number]], Meta(max_length=wire.CREDIT_MAX)]


class Base(Struct, array_like=True):
    pass


class Bind(Base, tag=1):
    consumer: Number
    tenant: Name
    queue: _QueueName
    credit: Annotated[int, Meta(ge=1, le=wire.CREDIT_MAX)]
    client_id: _Text
    selector: _Text
    ticket: _Ticket
    is_metered: bool
    limit_bytes: Number  # As in `Room`.
    last_epoch: Number  # An epoch that it gave up with an earlier session, or 0.


class Room(Base, tag=2):
    """The consumer's node has room for deliveries of this weight in all, since the Bind."""

    consumer: Number
    limit_bytes: Number


class Allow(Base, tag=3):
    """A metered consumer may be sent this many messages in all, since the Bind."""

    consumer: Number
    limit: Number
    request: Number  # Unless 0, `Drained` is to follow all that the queue has for it now.


class Settle(Base, tag=4):
    consumer: Number
    epoch: Number
    disposition: MessageDisposition
    ranges: _Spans
    request: Number  # Here and below, 0 asks for no `Done`.


class Unbind(Base, tag=5):
    consumer: Number
    epoch: Number
    failed: _Spans
    is_interrupted: bool
    request: Number


class Redeem(Base, tag=6):
    """Settles by a pull's receipt, which any node of the consumer's site may be shown."""

    tenant: Name
    node: Name
    consumer: Number
    ticket: _Ticket
    sequence: Number | None
    disposition: MessageDisposition
    request: Number


class Cancel(Base, tag=7):
    """The consumer is to be handed nothing more, but may settle what it has."""

    consumer: Number


class Started(Base, tag=11):
    consumer: Number


class Activity(Base, tag=12):
    consumer: Number
    epoch: Number
    number: Number  # The consumer's number at the home's node, which a pull's receipt names.


class Deliver(Base, tag=13):
    consumer: Number
    sequence: Number
    history: DeliveryHistory
    runs: list[StampedRun]
    has_more: bool  # The consumer has been handed further messages, which will follow.


class Drained(Base, tag=14):
    consumer: Number
    request: Number


class Ended(Base, tag=15):
    consumer: Number
    problem: Problem


class Done(Base, tag=16):
    request: Number
    result: Problem | int | None


Request = Bind | Room | Allow | Settle | Unbind | Redeem | Cancel
Event = Started | Activity | Deliver | Drained | Ended | Done


class Segment(Base, tag=21):
    """A numbered list of requests or events. With no `items`, it only says what has been taken."""

    taken: Number  # The sender has acted on the other side's segments below this number.
    number: Number
    items: bytes


class Renew(Base, tag=22):
    asked_at: float  # By the clock of the node that asks.


class Renewed(Base, tag=23):
    asked_at: float
    # The renewal counts only once the segments below this number have been taken, since it
    # overtakes them, and one of them ends an epoch.
    needs: Number
    # The consumers whose queues have others too, each with whether its queue is exclusive.
    rivalled: dict[Number, bool]


class Over(Base, tag=24):
    """The sender has ended the session."""


class SessionId(Struct, frozen=True, order=True, array_like=True):
    """Of two sessions that one node has opened, the later has the higher id."""

    starts: Number  # How often the consumer's node has started.
    serial: Number
    home_starts: Number  # A session does not outlive the process at either end.


class ToHome(Base, tag=31):
    node: Name
    session: SessionId
    body: Segment | Renew | Over


class FromHome(Base, tag=32):
    session: SessionId
    body: Segment | Renewed | Over


class Question(Base, tag=33):
    """Asks whether the sender's site may use a queue, and how that queue is."""

    node: Name
    token: tuple[Number, Number]
    tenant: Name
    queue: _QueueName


class HomeStatus(Struct):
    access: str
    depth: int
    bytes: int
    in_flight: int
    oldest_age_ms: int | None
    epoch: int
    consumers: int
    active_sites: list[str]  # The sites that have an active consumer.
    discards: bool  # An arrival may drop the queue's oldest message, or replace a last value.


class Answer(Base, tag=34):
    token: tuple[Number, Number]
    status: HomeStatus | None = None
    problem: Problem | None = None


Frame = ToHome | FromHome | Question | Answer

decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)
requests: msgspec.msgpack.Decoder[list[Request]] = msgspec.msgpack.Decoder(list[Request])
events: msgspec.msgpack.Decoder[list[Event]] = msgspec.msgpack.Decoder(list[Event])


def weight_of(runs: list[StampedRun]) -> int:
    """Return roughly the memory that a delivery takes. Both ends count `Room` by this."""
    weight = 0
    for _, envelopes in runs:
        weight += _RUN_OVERHEAD_BYTES + size_of(envelopes)
        weight += _MESSAGE_OVERHEAD_BYTES * len(envelopes)
    return weight
