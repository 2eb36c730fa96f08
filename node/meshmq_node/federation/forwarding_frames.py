"""The frames that the leaders of two sites exchange."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from meshmq.envelope import Stamp
from meshmq.topics import TOPIC_BYTES_MAX
from meshmq.wire import Number
from meshmq_mesh.frames import Name
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags, Routing

PIECE_ITEMS = 500

# Bounded, because a piece becomes one entry of the receiver's log.
_Text = Annotated[str, Meta(max_length=TOPIC_BYTES_MAX)]
_Items = Annotated[list[tuple[_Text, _Text, _Text]], Meta(max_length=PIECE_ITEMS)]


class Base(Struct, array_like=True):
    pass


class Status(Base, tag=1):
    """How much of the receiver's interest and messages the sender has committed."""

    term: int  # When this changes, frames in flight to the previous leader may have been lost.
    interest: tuple[str, Number] | None  # Incarnation and version. None: ask again in a moment.
    imported: list[tuple[str, str, int]]  # tenant, stream, the next number
    asks: bool  # The sender has yet to hear the receiver's status.
    # The base, version and piece count of a partly received interest.
    staged: tuple[Number, Number, Number]
    refused: list[tuple[str, str, int]] = []  # Like `imported`: keep these as dead letters.
    outbox_depth: Number | None = None  # What waits for the receiver, if that is retiring.
    terms: dict[str, Number] = {}  # By stream: the highest `Export.term`, which salvage needs.


class InterestPiece(Base, tag=2):
    base: Number
    version: Number
    added: _Items
    removed: _Items
    piece: Number
    pieces: Annotated[int, Meta(ge=1, le=100_000)]


class Export(Base, tag=3):
    tenant: str
    stream: Name
    number: Number
    held: tuple[Number, Number]  # The stream's first number, and the lowest still held.
    runs: list[tuple[Stamp, list[bytes]]]  # With none, it only reports what is held.
    notes: dict[int, ForwardingFlags] = {}  # By the index of a run. Most runs have no flags.
    routing: Routing | None = None
    queues: dict[int, _Text] = {}  # By the index of a run that is for one queue alone: its name.
    term: Number = 0  # The sender's, unless the stream is of an earlier incarnation.


Content = Status | InterestPiece | Export

decoder: msgspec.msgpack.Decoder[Content] = msgspec.msgpack.Decoder(Content)
