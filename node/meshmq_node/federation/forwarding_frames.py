"""What the leaders of two sites say to each other."""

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
    """What the sender has committed of the receiver's."""

    term: int  # When it changes, what was on its way to the last leader may be lost.
    interest: tuple[str, Number] | None  # Incarnation and version. None: ask again in a moment.
    imported: list[tuple[str, str, int]]  # tenant, stream, the next number
    asks: bool  # The sender has yet to hear the receiver's status.
    staged: tuple[Number, Number, Number]  # Of interest that is partly in: base, version, pieces.
    refused: list[tuple[str, str, int]] = []  # Like `imported`: keep these as dead letters.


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
    notes: dict[int, ForwardingFlags] = {}  # By the place of a run. Most have none.
    routing: Routing | None = None


Content = Status | InterestPiece | Export

decoder: msgspec.msgpack.Decoder[Content] = msgspec.msgpack.Decoder(Content)
