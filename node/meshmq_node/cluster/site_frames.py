"""The frames that the nodes of one site exchange, other than Raft's and the mesh's."""

from typing import get_args

import msgspec
from msgspec import Struct

from meshmq.errors import Problem
from meshmq_consensus.membership import Member, Membership
from meshmq_mesh.frames import Version
from meshmq_mesh.generations import Generation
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
    site_version: int = 1
    is_standby: bool = False  # The sender was started as a standby, and so founds no site.
    generation: Generation | None = None  # The record of `incarnation`, unless that is the first.
    is_established: bool = False  # The generation is committed, and its site is not isolated.


class Join(Base, tag=2):
    """Asks the leader to list the sender, under the name and address of its handshake."""

    is_standby: bool = False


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


class StandbyReport(Base, tag=12):
    """What the leader knows of the standby. This and the other frames about one need version 2."""

    held: dict[str, int]  # The last entry that each standby node has synced.
    held_by_most: int
    commit_index: int
    lag_s: float  # The age of the oldest committed entry that most of them lack.
    is_in_reach: bool

    def lag_of(self, held: int) -> int:
        return max(self.commit_index - held, 0)


class Position(Base, tag=13):
    """Where a standby node's log ends. It tells the others, as any may be asked to promote."""

    last: tuple[int, int]
    floor: tuple[int, int]
    time_ms: int  # Of the last entry that it has applied.
    backs: str | None = None  # The node that has its vote, in a takeover that is not yet decided.


class SetMode(Base, tag=1):
    is_async: bool


class Swap(Base, tag=2):
    standbys: list[str]  # So that a second request does not swap the regions back.


class TakeOver(Base, tag=3):
    incarnation: str  # The one to be replaced.


class StandbyRequest(Base, tag=14):
    token: int
    request: SetMode | Swap | TakeOver


class StandbyAnswer(Base, tag=15):
    token: int
    problem: Problem | None


class AskClients(Base, tag=30):
    """Asks for the first `count` of a tenant's connections whose ids come after `after`."""

    token: int
    tenant: str
    after: str
    count: int
    only: str = ""  # If set, the id of the only connection that is wanted.
    disconnect: bool = False


class OpenTransactions(Base):
    """The sum of one connection's open transactions."""

    count: int
    operations: int
    bytes: int
    oldest_age_ms: int


class ClientRow(Base):
    id: str
    node: str
    client_id: str
    user: str
    protocol: str
    address: str
    since_ms: int
    transactions: OpenTransactions | None = None


class Clients(Base, tag=31):
    token: int
    rows: list[ClientRow]


StandbyFrame = StandbyReport | Position | StandbyRequest | StandbyAnswer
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
    | StandbyFrame
    | AskClients
    | Clients
)

decoder: msgspec.msgpack.Decoder[SiteFrame] = msgspec.msgpack.Decoder(SiteFrame)
_URGENT = frozenset({WallClock, AskTurn, Turn, Behind, *get_args(StandbyFrame)})


def send(network: Network, peer: str, frame: SiteFrame) -> None:
    network.send(peer, Plane.SITE, msgspec.msgpack.encode(frame), urgent=type(frame) in _URGENT)
