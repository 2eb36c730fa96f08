"""What makes a queue temporary, and which of its owner's connections has it."""

from msgspec import Struct

from meshmq_node.statemachine.queues.timetable import NEVER


class LeaseClaim(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """When a connection asked for the queue. It stays the same if its node has to bind again."""

    serial: int  # With its node, it names the connection's consumer.
    seen_index: int
    asked_ms: int


class LeaseHolder(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    node: str
    claim: LeaseClaim
    index: int  # Of the entry that granted the claim.


class Lease(Struct, array_like=True, forbid_unknown_fields=True):
    """It makes a queue one client's own, to end when that client has been away for too long."""

    owner: bytes
    grace_ms: int
    ends_ms: int = NEVER  # Until the owner goes.
    holder: LeaseHolder | None = None  # The owner's latest connection.
