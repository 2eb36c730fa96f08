"""What the nodes of one site say to each other, apart from Raft and the mesh."""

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
    membership: Membership  # As applied, and so certain.
    clients: str  # The address of its native port.
    is_disk_full: bool
    release: str = version1.RELEASE
    versions: tuple[int, int] = (1, 1)  # The oldest and the newest site version that it can run.
    skipped: tuple[int, ...] = ()  # As in its state.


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
    """Answer once you have applied this index, and hold this version of my subscriptions."""

    token: int
    index: int
    interest: Version


class CaughtUp(Base, tag=8):
    token: int


class AskTurn(Base, tag=9):
    """For leave to propose one heavy command. This and the next two are of version 2."""


class Turn(Base, tag=10):
    pass


class Behind(Base, tag=11):
    """The sender cannot apply entries as fast as they come."""

    is_stalled: bool  # It is in the midst of work that cannot be cut.


class AskClients(Base, tag=30):
    """For the first `count` of a tenant's connections whose ids come after `after`."""

    token: int
    tenant: str
    after: str
    count: int
    only: str = ""  # The id of the one that is wanted.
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


def send(network: Network, peer: str, frame: SiteFrame) -> None:
    urgent = isinstance(frame, WallClock | AskTurn | Turn | Behind)
    network.send(peer, Plane.SITE, msgspec.msgpack.encode(frame), urgent=urgent)
