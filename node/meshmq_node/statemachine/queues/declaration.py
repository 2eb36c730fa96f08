"""How a client declared a queue, and what keeps a short-lived one alive. Both are stored."""

from msgspec import Struct

from meshmq_node.statemachine.queues.timetable import NEVER

Argument = int | bool | str


class ClientDeclaration(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A later declaration must repeat this, whatever an administrator has changed meanwhile."""

    is_durable: bool
    is_exclusive: bool
    is_auto_delete: bool
    is_quorum: bool
    arguments: dict[str, Argument]  # Only those that are compared.


class Lifetime(Struct, array_like=True, forbid_unknown_fields=True):
    used_ms: int
    unconsumed_ends_ms: int = NEVER  # For `auto_delete`, once the last consumer has gone.
    # The rest is for a queue that belongs to one connection.
    connection: bytes = b""
    user: str = ""
    node: str = ""  # Empty once the connection has closed, or its node has been lost.
    unowned_ends_ms: int = NEVER
