"""The two interfaces between a socket and the protocol that is spoken on it.

Each protocol whose clients stay connected supplies a `ProtocolHandler`, which does no I/O. The
handler sees its connection as a `ClientSocket`, so a test or the simulator can stand in for that.
"""

from typing import Protocol

from meshmq import wire
from meshmq.errors import Problem
from meshmq_node.base.memory import Piece
from meshmq_node.cluster.admission import Source

TICK_S = wire.HEARTBEAT_INTERVAL_S
LOGIN_S_MAX = 10.0
LOGIN_BYTES_MAX = 64 * 2**10


class ClientSocket(Protocol):
    """The socket, as a handler sees it."""

    @property
    def peer(self) -> str:
        """The client's address, for the log."""

    @property
    def source(self) -> str:
        """The same without its port, by which failed logins are counted."""

    @property
    def certificate_name(self) -> str:
        """The common name of the client's verified certificate, or ""."""

    @property
    def unwritten_bytes(self) -> int:
        """It is for the handler to keep this within a bound."""

    @property
    def has_memory(self) -> bool:
        """Whether the node's budget lets it be sent more messages. Answers may always be sent."""

    def write(self, data: Piece) -> None:
        """One step's writes leave together. Bytes that other wires are given too are held once."""

    def hold_output(self, size: int) -> None:
        """Count bytes that the handler keeps for its client or, if negative, has let go of."""

    def acknowledge_input(self) -> None:
        """Have TCP acknowledge at once, since Nagle's algorithm holds the client's next bytes."""

    def defer(self) -> None:
        """Have the handler resumed in its turn, and not in the midst of a step."""

    def pause(self) -> None:
        """Stop reading until the log has room for this client. The handler is then resumed."""

    def hold(self, is_held: bool) -> None:
        """Stop reading for a reason of the handler's own, or go on."""

    def close(self) -> None:
        """Write what is left, within a bound, and hang up. Set `is_over` first."""


class ProtocolHandler(Protocol):
    """One client's protocol, as its socket sees it."""

    @property
    def is_over(self) -> bool:
        """Once it is, it gets neither input nor ticks."""

    @property
    def client(self) -> Source:
        """Its tenant and its client id, once it has logged in."""

    @property
    def input_bytes(self) -> tuple[int, int]:
        """How much input it holds, and how much it will when the present message is whole."""

    def receive(self, data: bytes) -> None: ...

    def resume(self) -> None:
        """Go on with the input that was left at the pause."""

    def tick(self, *, is_reading: bool) -> None:
        """Called every `TICK_S`. A paused client is not to blame for its silence."""

    def end(self, problem: Problem, *, retry: bool) -> None:
        """Tell the client why, as far as the protocol can, and close the wire."""

    def disconnected(self) -> None:
        """The client has gone: set `is_over`. This may come twice, and comes after `end` too."""
