"""One connection from a client to one node."""

import asyncio
import ssl
from collections.abc import Callable
from typing import cast

from meshmq import futures, tls, wire
from meshmq.addresses import Address
from meshmq.client import incoming
from meshmq.errors import InvalidInput, Problem

_READ_BYTES_MIN = 2**14
_READ_BYTES_MAX = 2**18


class Connection(asyncio.BufferedProtocol):
    """Sends and receives frames. `closed` resolves to the reason, and whether to retry."""

    def __init__(
        self,
        buffers: dict[int, incoming.MessageBuffer],
        on_frame: Callable[[wire.NodeFrame], None],
        on_room: Callable[[], None],
    ) -> None:
        """Deliveries go to the `buffers` of their streams, and other answers to `on_frame`."""
        loop = asyncio.get_running_loop()
        self.welcomed: asyncio.Future[wire.Welcome] = loop.create_future()
        self.closed: asyncio.Future[wire.Goodbye] = loop.create_future()
        self.takes_messages = True  # False while much is unwritten, and once it is closed.
        self.silent_s = 0.0
        self.quorumless_s = 0.0
        self.quorum_problem: Problem | None = None
        self._has_quorum = True
        self._has_heard = False
        self._buffers = buffers
        self._on_frame = on_frame
        self._on_room = on_room
        self._reader = wire.reader(wire.ANSWER_BYTES_MAX)
        # Left to itself, asyncio would map and unmap a large buffer for each read.
        self._read_space = memoryview(bytearray(_READ_BYTES_MIN))
        self._transport: asyncio.Transport | None = None

    async def open(
        self,
        address: Address,
        hello: wire.Hello,
        timeout: float,
        context: ssl.SSLContext | None = None,
    ) -> None:
        """Return once the node has welcomed the client, or the connection is closed."""
        try:
            async with asyncio.timeout(timeout):
                await asyncio.get_running_loop().create_connection(
                    lambda: self,
                    *address,
                    ssl=context,
                    server_hostname=address.host.rstrip(".") if context else None,
                )
                self.write(self._reader.preamble + wire.encode(hello))
                outcomes: list[asyncio.Future[wire.Welcome] | asyncio.Future[wire.Goodbye]]
                outcomes = [self.welcomed, self.closed]
                await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        except TimeoutError:
            # A node that has sent its preamble is alive, and only slow to check the login.
            code = "login-timeout" if self._has_heard else "connection-failed"
            self._close(wire.Goodbye(Problem(code, f"no answer within {timeout:g} s"), retry=True))
        except ConnectionRefusedError:
            self.drop("connection refused")
        except ssl.SSLError as error:
            self.connection_lost(error)
        except OSError as error:
            self.drop(error.strerror or str(error) or "the node closed the connection")

    def write(self, data: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)

    def beat(self) -> None:
        """Send a heartbeat and count the node's silence. Call this once in each interval.

        Silence is counted in beats, not by the clock, so a client that was frozen blames no node.
        """
        self.silent_s += wire.HEARTBEAT_INTERVAL_S
        self.quorumless_s = 0 if self._has_quorum else self.quorumless_s + wire.HEARTBEAT_INTERVAL_S
        if self.takes_messages:
            self.write(wire.encode(wire.Heartbeat()))

    def drop(self, reason: str) -> None:
        self._close(wire.Goodbye(Problem("connection-failed", reason), retry=True))

    def _close(self, goodbye: wire.Goodbye) -> None:
        self.takes_messages = False
        futures.resolve(self.closed, goodbye)
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=2**20)

    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, ssl.SSLError):
            self._close(wire.Goodbye(Problem("tls-failed", f"TLS: {tls.explain(exc)}"), retry=True))
        self.drop("the node closed the connection")

    def pause_writing(self) -> None:
        self.takes_messages = False

    def resume_writing(self) -> None:
        self.takes_messages = not self.closed.done()
        self._on_room()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._read_space

    def buffer_updated(self, nbytes: int) -> None:
        self.silent_s, self._has_heard = 0.0, True
        self._reader.feed(self._read_space[:nbytes].tobytes())
        if nbytes == len(self._read_space) < _READ_BYTES_MAX:
            self._read_space = memoryview(bytearray(2 * nbytes))
        try:
            while not self.closed.done() and (frame := incoming.read(self._reader, self._buffers)):
                if isinstance(frame, wire.Heartbeat):
                    self._has_quorum, self.quorum_problem = frame.has_quorum, frame.problem
                elif isinstance(frame, wire.Welcome):
                    futures.resolve(self.welcomed, frame)
                elif isinstance(frame, wire.Goodbye):
                    self._close(frame)
                else:
                    self._on_frame(frame)
        except InvalidInput as error:
            self._close(wire.Goodbye(error.problem, retry=False))
