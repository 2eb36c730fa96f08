"""The frames of the native protocol, as docs/protocol.md describes them. No I/O.

Each is a MessagePack array that starts with its tag. Fields may be added at the end: a reader
ignores those that it does not know.
"""

from enum import IntEnum
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from meshmq.envelope import Stamp
from meshmq.errors import Problem, invalid
from meshmq.framing import FrameReader, frame

VERSION = 1
PORT = 5550
LOGIN_FRAME_BYTES_MAX = 65_536
TOKEN_CHARACTERS_MAX = 61_440  # Every protocol takes 64 KiB for a login, its other fields included.
FRAME_OVERHEAD_BYTES = 131_072  # What a frame may hold beyond the largest body.
MESSAGES_PER_FRAME_MAX = 1024
# Envelopes of this total size fit a frame with their lengths, whatever the node's limit on bodies.
ENVELOPES_BYTES_MAX: int = FRAME_OVERHEAD_BYTES - 8 * MESSAGES_PER_FRAME_MAX
RANGES_PER_FRAME_MAX = 1024
PATTERNS_PER_FRAME_MAX = 400
UNANSWERED_MAX = 16_384  # How far a producer's sequence may run ahead of its floor.
CREDIT_MAX = 65_535
GRACE_MS_MAX = 86_400_000
ANSWER_BYTES_MAX = 48_000_000  # Enough to show the largest body in Base64.
NAME_CHARACTERS_MAX = 256
SELECTOR_BYTES_MAX = 2000
HEARTBEAT_INTERVAL_S = 0.25
NO_STANDBY_CODE = "standby-unreachable"
# A login that fails with one of these codes was never checked, so the client should retry it.
PASSING_LOGIN_CODES = "overloaded", "no-quorum", "outcome-unknown", "login-timeout"

Number = Annotated[int, Meta(ge=0, le=2**62)]
Name = Annotated[str, Meta(max_length=NAME_CHARACTERS_MAX)]
Envelopes = Annotated[list[bytes], Meta(min_length=1, max_length=MESSAGES_PER_FRAME_MAX)]
Spans = Annotated[list[tuple[Number, Number]], Meta(max_length=RANGES_PER_FRAME_MAX)]


class MessageDisposition(IntEnum):
    """How a consumer settles a message. On the wire, this is a Settle frame's `verdict`."""

    ACK = 0
    NACK = 1
    REJECT = 2
    RELEASE = 3  # Like a nack, but it counts no failure and causes no delay.


class Frame(Struct, array_like=True):
    pass


class Heartbeat(Frame, tag=0):
    has_quorum: bool = True  # Meaningful only in a node's heartbeats.
    problem: Problem | None = None  # Why there is no quorum, if the node can name a cause.


class Hello(Frame, tag=1):
    client_id: Name
    producer: Annotated[bytes, Meta(min_length=16, max_length=16)]
    tenant: Name = ""
    user: Name = ""
    password: str = ""
    heartbeat_timeout_ms: Annotated[int, Meta(ge=0, le=3_600_000)] = 0  # 0: the node's setting.


class Publish(Frame, tag=2):
    sequence: Number  # Of the first envelope. The others count up from it.
    floor: Number  # The client needs no answer below this sequence, and sends none of them again.
    age_ms: Number  # How long ago the first envelope was first sent.
    mandatory: bool
    envelopes: Envelopes


class PublishDirect(Frame, tag=3):
    envelopes: Envelopes


class Subscribe(Frame, tag=4):
    request: Number
    subscriptions: Annotated[list[str], Meta(min_length=1, max_length=PATTERNS_PER_FRAME_MAX)]


class ReplayRequest(Struct, frozen=True, array_like=True):
    """With neither `from_ms` nor `after_id`, it starts at the oldest logged message."""

    from_ms: Number | None = None
    after_id: Name | None = None
    until_ms: Number | None = None
    keep_existing: bool = False


class QueueDeclaration(Struct, frozen=True, array_like=True):
    """Declares the temporary queue or the topic endpoint that a consumer binds to."""

    subscriptions: Annotated[tuple[str, ...], Meta(max_length=PATTERNS_PER_FRAME_MAX)] = ()
    grace_ms: Annotated[int, Meta(ge=0, le=GRACE_MS_MAX)] = 60_000


class Consume(Frame, tag=5):
    request: Number
    queue: str
    credit: Annotated[int, Meta(ge=1, le=CREDIT_MAX)]
    selector: str = ""
    replay: ReplayRequest | None = None
    create: QueueDeclaration | None = None


class Cancel(Frame, tag=6):
    request: Number
    stream: Number  # The request that subscribed or consumed.
    # The unsettled messages that the application has seen. Only they count as failed attempts.
    seen: Spans | None = None  # None: all that were sent.


class Settle(Frame, tag=7):
    request: Number  # 0 if no answer is wanted.
    stream: Number
    epoch: Number
    verdict: MessageDisposition
    ranges: Spans


class Flush(Frame, tag=8):
    """A request that is answered once all that was sent before it has taken effect."""

    request: Number


class Manage(Frame, tag=9):
    """A request to /api/v1 about queues, topic endpoints or the replay log, without HTTP."""

    request: Number
    method: Name
    target: Annotated[str, Meta(max_length=16_384)]  # As in a URL: `queues/a%2Fb/messages?limit=9`
    body: bytes = b""  # JSON.


class StageMessages(Frame, tag=10):
    """Adds messages to the connection's transaction, and opens one if there is none."""

    mandatory: bool
    envelopes: Envelopes


class StageAcks(Frame, tag=11):
    """Adds acknowledgements in the same way."""

    stream: Number
    epoch: Number
    ranges: Spans


class Commit(Frame, tag=12):
    """Its fields are as in Publish. With no messages, a transaction still takes one sequence."""

    sequence: Number
    floor: Number
    age_ms: Number


class Rollback(Frame, tag=13):
    """Discards what is staged. The client still holds the messages, until it settles them."""


class Rewind(Frame, tag=14):
    """Asks a queue that has one order to take back all that the consumer holds but `kept`."""

    stream: Number
    epoch: Number
    kept: Spans


class Welcome(Frame, tag=16):
    site: str
    node: str
    body_bytes_max: int
    heartbeat_timeout_ms: int
    inbox_prefix: str  # Subscribe to a topic that starts so, and give it as a reply address.
    has_transactions: bool = False


class Outcome(Struct, array_like=True):
    """What became of a run of messages: a problem, or their ids and what they matched."""

    sequence: int
    count: int
    problem: Problem | None = None
    incarnation: str = ""
    index: int = 0
    ordinal: int = 0
    queues: int = 0
    sites: int = 0


class Receipts(Frame, tag=17):
    outcomes: list[Outcome]


class Done(Frame, tag=18):
    """Answers a request. Sent again with a problem, it ends the stream that the request began."""

    request: int
    problem: Problem | None = None
    document: dict[str, Any] | None = None  # The answer to a Manage.


class DeadLetter(Struct, frozen=True, array_like=True):
    """Why a message is in a dead-letter queue, and which queue it came from."""

    reason: str  # rejected, max-redeliveries, expired, unwanted, or one of a rule's
    queue: str  # Empty if it came from another site, and no queue here wanted it.


class Deliver(Frame, tag=19, gc=False):
    stream: int
    stamp: Stamp
    envelopes: list[bytes]
    epoch: int = 0  # This and the rest are 0 for a direct subscription.
    sequence: int = 0
    redelivered: bool = False
    failures: int = 0  # Earlier attempts that count towards max_redeliveries.
    dead_letter: DeadLetter | None = None


class Activity(Frame, tag=20):
    stream: int
    epoch: int  # 0 while the consumer stands by.


class Goodbye(Frame, tag=21):
    problem: Problem
    retry: bool  # Whether connecting again, perhaps to another node, can help.


class Rewound(Frame, tag=22):
    """Answers a Rewind."""

    stream: int
    epoch: int
    is_taken_back: bool  # If so, the other deliveries before this frame are void.


ClientFrame = (
    Heartbeat
    | Hello
    | Publish
    | PublishDirect
    | Subscribe
    | Consume
    | Cancel
    | Settle
    | Flush
    | Manage
    | StageMessages
    | StageAcks
    | Commit
    | Rollback
    | Rewind
)
NodeFrame = Heartbeat | Welcome | Receipts | Done | Deliver | Activity | Goodbye | Rewound

client_frames: msgspec.msgpack.Decoder[ClientFrame] = msgspec.msgpack.Decoder(ClientFrame)
node_frames: msgspec.msgpack.Decoder[NodeFrame] = msgspec.msgpack.Decoder(NodeFrame)

_encode = msgspec.msgpack.Encoder().encode

Decoded = TypeVar("Decoded")


def reader(frame_bytes_max: int = LOGIN_FRAME_BYTES_MAX) -> FrameReader:
    return FrameReader(b"MESHMQ", VERSION, frame_bytes_max)


def encode(message: Frame) -> bytes:
    return frame(_encode(message))


def decode(decoder: msgspec.msgpack.Decoder[Decoded], payload: bytes | memoryview) -> Decoded:
    """Raises InvalidInput."""
    try:
        return decoder.decode(payload)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise invalid("frame", f"A frame is malformed: {error}.") from None
