"""One connection from a client to one node."""

import asyncio
import ssl
from collections.abc import Callable
from typing import cast

from meshmq import futures, tls, wire
from meshmq.addresses import Address
from meshmq.errors import InvalidInput, Problem


class Connection(asyncio.Protocol):
    """Sends and receives frames. `closed` resolves to the reason, and whether to retry."""

    def __init__(self, on_frame: Callable[[wire.NodeFrame], None], on_room: Callable[[], None]):
        loop = asyncio.get_running_loop()
        self.welcomed: asyncio.Future[wire.Welcome] = loop.create_future()
        self.closed: asyncio.Future[wire.Goodbye] = loop.create_future()
        self.has_room = True
        self.silent_s = 0.0
        self.quorumless_s = 0.0
        self._has_quorum = True
        self._has_heard = False
        self._on_frame = on_frame
        self._on_room = on_room
        self._reader = wire.reader(wire.ANSWER_BYTES_MAX)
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
                self._write(self._reader.preamble + wire.encode(hello))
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

    def send(self, frames: list[wire.Frame]) -> None:
        if frames:
            self._write(b"".join(map(wire.encode, frames)))

    def _write(self, data: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)

    def beat(self) -> None:
        """Send a heartbeat and count the node's silence. Call this once in each interval.

        Silence is counted in beats, not by the clock, so a client that was frozen blames no node.
        """
        self.silent_s += wire.HEARTBEAT_INTERVAL_S
        self.quorumless_s = 0 if self._has_quorum else self.quorumless_s + wire.HEARTBEAT_INTERVAL_S
        if self.has_room:
            self.send([wire.Heartbeat()])

    def drop(self, reason: str) -> None:
        self._close(wire.Goodbye(Problem("connection-failed", reason), retry=True))

    def _close(self, goodbye: wire.Goodbye) -> None:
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
        self.has_room = False

    def resume_writing(self) -> None:
        self.has_room = True
        self._on_room()

    def data_received(self, data: bytes) -> None:
        self.silent_s, self._has_heard = 0.0, True
        self._reader.feed(data)
        try:
            while not self.closed.done() and (payload := self._reader.take()) is not None:
                match frame := wire.decode(wire.node_frames, payload):
                    case wire.Heartbeat():
                        self._has_quorum = frame.has_quorum
                    case wire.Welcome() if not self.welcomed.done():
                        self.welcomed.set_result(frame)
                    case wire.Goodbye():
                        self._close(frame)
                    case _:
                        self._on_frame(frame)
        except InvalidInput as error:
            self._close(wire.Goodbye(error.problem, retry=False))
