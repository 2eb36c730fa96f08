"""What the log holds. An entry is an 8-byte time stamp, then a Batch in MessagePack.

These are stored, so tags and the order of fields are fixed. New fields go last, with defaults.
"""

import struct

import msgspec
from msgspec import Struct

from mesh.policy import Policy
from meshmq.envelope import Stamp
from meshmq.errors import Problem
from meshmq.wire import Verdict
from node.broker.settings import LinkSettings, QueueChanges, TenantSettings

_TIME = struct.Struct("!Q")

# tenant, queue, one of its subscriptions. With no tenant, it is part of the site's import list.
Interest = tuple[str, str, str]


class Base(Struct, array_like=True):
    pass


class Barrier(Base, tag=0):
    """Changes nothing. A node that has applied it has applied all that was answered before it."""


class Numbering(Struct, array_like=True):
    """A native client's numbers, by which a resend is recognised."""

    producer: bytes
    sequence: int
    floor: int
    since_ms: int  # When the client first sent the first of these messages.


class Publish(Base, tag=1):
    tenant: str
    user: str
    client_id: str
    envelopes: list[bytes]
    numbering: Numbering | None = None
    mandatory: bool = False
    refusal: Problem | None = None  # The node's own, logged so that a resend gets it too.
    large: bool = False  # The one envelope goes on in the Part commands just before.


class Part(Base, tag=2):
    data: bytes


class Bind(Base, tag=3):
    consumer: int
    tenant: str
    queue: str
    credit: int
    client_id: str


class Unbind(Base, tag=4):
    consumer: int


class Settle(Base, tag=5):
    consumer: int
    epoch: int
    verdict: Verdict
    ranges: list[tuple[int, int]]


class NodeLost(Base, tag=6):
    node: str
    boot: int


class PutQueue(Base, tag=7):
    tenant: str
    name: str
    changes: QueueChanges
    replace: bool  # Create it, or start from the defaults. Otherwise it must exist.


class DeleteQueue(Base, tag=8):
    tenant: str
    name: str


class PutTenant(Base, tag=9):
    name: str
    settings: TenantSettings


class SiteInterest(Base, tag=10):
    """Another site's durable subscriptions: a change to a version, or (base 0) the whole set."""

    site: str
    incarnation: str
    base: int
    version: int
    added: list[Interest]
    removed: list[Interest]
    piece: int = 0  # A long list comes in pieces, and takes effect with the last.
    pieces: int = 1


class InterestHeld(Base, tag=11):
    """Another site has committed this version of our durable subscriptions."""

    site: str
    incarnation: str
    version: int


class Import(Base, tag=12):
    tenant: str
    site: str
    stream: str  # The incarnation that numbered these messages.
    number: int
    held: tuple[int, int]  # The stream's first number, and the lowest that the origin still holds.
    stamp: Stamp
    envelopes: list[bytes]
    large: bool = False


class Release(Base, tag=13):
    """Another site has committed an outbox's messages, up to but not including `end`."""

    site: str
    tenant: str
    stream: str
    end: int


class PutPolicy(Base, tag=14):
    policy: Policy


class PutLink(Base, tag=15):
    name: str
    settings: LinkSettings | None  # None removes it.


class ForgetSite(Base, tag=16):
    site: str


Command = (
    Barrier
    | Publish
    | Part
    | Bind
    | Unbind
    | Settle
    | NodeLost
    | PutQueue
    | DeleteQueue
    | PutTenant
    | SiteInterest
    | InterestHeld
    | Import
    | Release
    | PutPolicy
    | PutLink
    | ForgetSite
)


class Batch(Struct, array_like=True):
    """What one node's clients sent in one turn. Only a node's next number is applied."""

    node: str
    boot: int
    number: int
    commands: list[Command]


_batch_decoder = msgspec.msgpack.Decoder(Batch)


def make_entry(time_ms: int, batch: bytes) -> bytes:
    return _TIME.pack(time_ms) + batch


def open_entry(entry: bytes) -> tuple[int, Batch]:
    return _TIME.unpack_from(entry)[0], _batch_decoder.decode(memoryview(entry)[_TIME.size :])
