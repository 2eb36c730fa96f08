"""The two interfaces between a socket and the protocol that is spoken on it.

Each protocol whose clients stay connected supplies a `ProtocolHandler`, which does no I/O. The
handler sees its connection as a `ClientSocket`, so a test or the simulator can stand in for that.
"""

from typing import Protocol

from meshmq import wire
from meshmq.errors import Problem
from meshmq_node.base.memory import Piece
from meshmq_node.cluster.admission import ClientKey

TICK_S = wire.HEARTBEAT_INTERVAL_S
LOGIN_S_MAX = 10.0
LOGIN_BYTES_MAX = 64 * 2**10


class ClientSocket(Protocol):
    """A client's connection, as its protocol handler sees it."""

    @property
    def peer(self) -> str:
        """The client's address, for the log."""

    @property
    def source(self) -> str:
        """The client's address without its port. Failed logins are counted by this."""

    @property
    def certificate_name(self) -> str:
        """The common name of the client's verified certificate, or ""."""

    @property
    def unwritten_bytes(self) -> int:
        """How much output waits to be sent. The handler must keep this within a bound."""

    @property
    def has_memory(self) -> bool:
        """Whether the memory budget allows more messages to this client. Answers may always go."""

    def write(self, data: Piece) -> None:
        """Queue output, to be sent after the step. Bytes shared by sockets are held only once."""

    def hold_output(self, size: int) -> None:
        """Charge the budget for output that the handler buffers. A negative size gives it back."""

    def acknowledge_input(self) -> None:
        """Have TCP acknowledge at once, since Nagle's algorithm holds the client's next bytes."""

    def defer(self) -> None:
        """Have the scheduler call the handler's `resume` later, and not in the middle of a step."""

    def pause(self) -> None:
        """Stop reading until the log has room for this client. The handler is then resumed."""

    def hold(self, is_held: bool) -> None:
        """Stop reading for a reason of the handler's own, or start reading again."""

    def close(self) -> None:
        """Send the remaining output, within a time limit, and close. Set `is_over` first."""


class ProtocolHandler(Protocol):
    """The protocol state of one client's connection, as its socket sees it."""

    @property
    def is_over(self) -> bool:
        """Whether the connection has ended. The handler then gets neither input nor ticks."""

    @property
    def client(self) -> ClientKey:
        """The client's tenant and client id, once it has logged in."""

    @property
    def input_bytes(self) -> tuple[int, int]:
        """How many bytes of input are buffered now, and will be once the message is complete."""

    def receive(self, data: bytes) -> None: ...

    def resume(self) -> None:
        """Continue with the input that was left unprocessed when reading paused."""

    def tick(self, *, is_reading: bool) -> None:
        """Called every `TICK_S`. Silence must not count against a client unless `is_reading`."""

    def end(self, problem: Problem, *, retry: bool) -> None:
        """Tell the client why, as far as the protocol can, and close the socket."""

    def disconnected(self) -> None:
        """Set `is_over`, as the client has gone. This may be called twice, and after `end` too."""
