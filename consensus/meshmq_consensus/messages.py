"""What the replicas of a site say to each other. Every message carries its sender's term."""

from typing import get_args

import msgspec
from msgspec import Struct

from meshmq_consensus.segment import Entry


class Base(Struct, array_like=True):
    term: int


class PreVote(Base, tag=1):
    """Asks whether the receiver would vote for the sender in the next term. No term changes."""

    last: tuple[int, int]


class PreVoteGranted(Base, tag=2):
    """Grants a pre-vote. Its term is that of the PreVote, and not the sender's own."""


class VoteRequest(Base, tag=3):
    last: tuple[int, int]


class Vote(Base, tag=4):
    pass


class Heartbeat(Base, tag=5):
    commit_index: int  # Never past what this follower is known to hold.


class Alive(Base, tag=6):
    """Answers a heartbeat, or tells a stale sender the present term."""


class TimeoutNow(Base, tag=7):
    """Transfers the leadership: the receiver must stand for election at once."""


class Append(Base, tag=8):
    previous: tuple[int, int]  # term, index
    entries: list[Entry]
    commit_index: int


class Appended(Base, tag=9):
    index: int  # The follower's log matches the leader's up to here, and is synced.


class Rejected(Base, tag=10):
    previous_index: int  # Which append this answers.
    hint: int  # An index at which the logs may match.


class Committed(Base, tag=11):
    commit_index: int


class Offer(Base, tag=12):
    """Tells a follower to fetch the leader's snapshot, as the entries it lacks are compacted."""

    last: tuple[int, int]
    size: int


class FetchSnapshot(Base, tag=13):
    index: int
    offset: int


class SnapshotChunk(Base, tag=14):
    index: int
    offset: int
    data: bytes


class FetchBodies(Base, tag=15):
    index: int
    indexes: list[int]


class Bodies(Base, tag=16):
    index: int
    entries: list[Entry]  # The first of those asked for, as many as fit.


Election = PreVote | PreVoteGranted | VoteRequest | Vote | TimeoutNow
Message = (
    Election
    | Heartbeat
    | Alive
    | Append
    | Appended
    | Rejected
    | Committed
    | Offer
    | FetchSnapshot
    | SnapshotChunk
    | FetchBodies
    | Bodies
)

decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)

# The kinds of message that belong on the connection that never waits behind data.
URGENT = frozenset({*get_args(Election), Heartbeat, Alive})
