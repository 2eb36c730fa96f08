"""The frames that the nodes of one site exchange, other than Raft's and the mesh's."""

import msgspec
from msgspec import Struct

from meshmq_consensus.membership import Member, Membership
from meshmq_mesh.frames import Version
from meshmq_mesh.network import Network, Plane
from meshmq_node.statemachine.migrations import version1


class Base(Struct, array_like=True):
    pass


class Presence(Base, tag=1):
    """Sent first on each connection, and again whenever it changes."""

    incarnation: str
    founders: tuple[Member, ...]
    membership: Membership  # The applied membership, which can no longer be undone.
    clients: str  # The address of the sender's native client port.
    is_disk_full: bool
    release: str = version1.RELEASE
    # The oldest and newest site versions that the sender can run.
    versions: tuple[int, int] = (1, 1)
    skipped: tuple[int, ...] = ()  # The log entries that the sender has skipped.


class Join(Base, tag=2):
    """Asks the leader to list the sender, under the name and address of its handshake."""


class Declined(Base, tag=3):
    reason: str


class Remove(Base, tag=4):
    node: str


class WallClock(Base, tag=5):
    time_ms: int


class Propose(Base, tag=6):
    boot: int
    number: int
    lowest: int  # The sender has seen every batch before this one applied.
    batch: bytes


class CatchUp(Base, tag=7):
    """Asks for `CaughtUp` once the receiver has applied `index` and knows these subscriptions."""

    token: int
    index: int
    interest: Version


class CaughtUp(Base, tag=8):
    token: int


class AskTurn(Base, tag=9):
    """Asks the leader for a turn to propose one heavy command.

    This frame, `Turn` and `Behind` need site version 2.
    """


class Turn(Base, tag=10):
    pass


class Behind(Base, tag=11):
    """The sender cannot apply entries as fast as they come."""

    is_stalled: bool  # The sender is in the middle of work that cannot be interrupted.


class AskClients(Base, tag=30):
    """Asks for the first `count` of a tenant's connections whose ids come after `after`."""

    token: int
    tenant: str
    after: str
    count: int
    only: str = ""  # If set, the id of the only connection that is wanted.
    disconnect: bool = False


class ClientRow(Base):
    id: str
    node: str
    client_id: str
    user: str
    protocol: str
    address: str
    since_ms: int


class Clients(Base, tag=31):
    token: int
    rows: list[ClientRow]


SiteFrame = (
    Presence
    | Join
    | Declined
    | Remove
    | WallClock
    | Propose
    | CatchUp
    | CaughtUp
    | AskTurn
    | Turn
    | Behind
    | AskClients
    | Clients
)

decoder: msgspec.msgpack.Decoder[SiteFrame] = msgspec.msgpack.Decoder(SiteFrame)
_URGENT = frozenset({WallClock, AskTurn, Turn, Behind})


def send(network: Network, peer: str, frame: SiteFrame) -> None:
    network.send(peer, Plane.SITE, msgspec.msgpack.encode(frame), urgent=type(frame) in _URGENT)
