"""The lease that makes a queue temporary, and says which of its owner's connections holds it."""

from msgspec import Struct

from meshmq_node.statemachine.queues.timetable import NEVER


class LeaseClaim(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Says when a connection asked for the queue. It is reused if the node has to bind again."""

    serial: int  # With the node's id, this identifies the connection's consumer.
    seen_index: int
    asked_ms: int


class LeaseHolder(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    node: str
    claim: LeaseClaim
    index: int  # The entry that granted the claim.


class Lease(Struct, array_like=True, forbid_unknown_fields=True):
    """Gives a queue to one client, and ends the queue when that client has been away too long."""

    owner: bytes
    grace_ms: int
    ends_ms: int = NEVER  # NEVER while the owner is connected.
    holder: LeaseHolder | None = None  # The owner's latest connection.
