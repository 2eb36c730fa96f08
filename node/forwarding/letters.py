"""What the leaders of two sites say to each other."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from meshmq.envelope import Stamp
from meshmq.wire import Number
from node.broker.commands import Interest


class Base(Struct, array_like=True):
    pass


class Status(Base, tag=1):
    """What the sender has committed of the receiver's."""

    term: int  # When it changes, what was on its way to the last leader may be lost.
    interest: tuple[str, int] | None  # Incarnation and version. None: ask again in a moment.
    imported: list[tuple[str, str, int]]  # tenant, stream, the next number
    asks: bool  # The sender has yet to hear the receiver's status.


class InterestPiece(Base, tag=2):
    base: Number
    version: Number
    added: list[Interest]
    removed: list[Interest]
    piece: Number
    pieces: Annotated[int, Meta(ge=1, le=100_000)]


class Export(Base, tag=3):
    tenant: str
    stream: str
    number: Number
    held: tuple[Number, Number]  # The stream's first number, and the lowest still held.
    runs: list[tuple[Stamp, list[bytes]]]


Content = Status | InterestPiece | Export

decoder: msgspec.msgpack.Decoder[Content] = msgspec.msgpack.Decoder(Content)
