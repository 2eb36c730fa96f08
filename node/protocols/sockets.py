"""Sockets for every protocol whose clients stay connected.

A protocol supplies a `Conversation`, which does no I/O, and sees its socket as a `Wire`.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Protocol, cast

import structlog

from meshmq import wire
from meshmq.addresses import Address
from meshmq.errors import Problem
from node import tls
from node.gateway import Gateway

log = structlog.get_logger()

BEAT_S = wire.HEARTBEAT_INTERVAL_S
LOGIN_S_MAX = 10.0
LOGIN_BYTES_MAX = 64 * 2**10
_CLOSING_S_MAX = 2.0
_CONNECTIONS_MAX = 50_000

STOPPING = Problem("node-stopping", "The node is stopping.", "Connect to another node.")
TOO_MANY = Problem("limit-reached", f"The node has {_CONNECTIONS_MAX:,} connections already.")


class Wire(Protocol):
    """The socket, as a conversation sees it."""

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
        """It is for the conversation to keep this within a bound."""

    def write(self, data: bytes) -> None:
        """All that is written during one step of the core leaves together."""

    def pause(self) -> None:
        """Stop reading until the gateway is no longer full. The conversation is then resumed."""

    def hold(self, is_held: bool) -> None:
        """Stop reading for a reason of the conversation's own, or go on."""

    def close(self) -> None:
        """Write what is left, within a bound, and hang up. Set `is_over` first."""


class Conversation(Protocol):
    """One client's protocol, as its socket sees it."""

    @property
    def is_over(self) -> bool:
        """Once it is, it gets neither input nor beats."""

    def receive(self, data: bytes) -> None: ...

    def resume(self) -> None:
        """Go on with the input that was left at the pause."""

    def beat(self, *, is_reading: bool) -> None:
        """Called every `BEAT_S`. A paused client is not to blame for its silence."""

    def end(self, problem: Problem, *, retry: bool) -> None:
        """Tell the client why, as far as the protocol can, and close the wire."""

    def disconnected(self) -> None:
        """The client has gone: set `is_over`. This may come twice, and comes after `end` too."""


Start = Callable[[Wire], Conversation]


class Sockets:
    """All the connections of a node's clients."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.connections: dict[Connection, None] = {}
        self.unflushed: list[Connection] = []
        self.paused: dict[Connection, None] = {}
        self.is_closed = False
        self._heart = asyncio.create_task(self._beat())

    def acceptor(self, start: Start) -> Callable[[], asyncio.Protocol]:
        """For `loop.create_server`."""
        return lambda: Connection(self, start)

    def flush(self) -> None:
        """Call after each step of the core: all that it sent a client then shares one write."""
        unflushed, self.unflushed = self.unflushed, []
        for connection in unflushed:
            connection.flush()
        while self.paused and not self.gateway.is_full:
            connection = next(iter(self.paused))  # The one that has waited longest.
            try:
                connection.resume()
            except Exception:
                connection.fail()

    def close(self) -> None:
        self.is_closed = True
        self._heart.cancel()
        for connection in list(self.connections):
            if not connection.conversation.is_over:
                connection.conversation.end(STOPPING, retry=True)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_S)
            for connection in list(self.connections):
                try:
                    if not connection.conversation.is_over:
                        connection.conversation.beat(is_reading=connection not in self.paused)
                except Exception:
                    connection.fail()


class Connection(asyncio.Protocol):
    """A `Wire` over TCP."""

    conversation: Conversation
    _transport: asyncio.Transport

    def __init__(self, sockets: Sockets, start: Start) -> None:
        self._sockets = sockets
        self._start = start
        self._pieces: list[bytes] = []
        self._piece_bytes = 0
        self._is_closed = self._is_held = False

    @property
    def peer(self) -> str:
        address = self._transport.get_extra_info("peername")
        return str(Address(*address[:2])) if address else "unknown"

    @property
    def source(self) -> str:
        address = self._transport.get_extra_info("peername")
        return str(address[0]) if address else "unknown"

    @property
    def certificate_name(self) -> str:
        return tls.certificate_name(self._transport)

    @property
    def unwritten_bytes(self) -> int:
        return self._piece_bytes + self._transport.get_write_buffer_size()

    def write(self, data: bytes) -> None:
        if self._is_closed:
            return
        if not self._pieces:
            self._sockets.unflushed.append(self)
            self._sockets.gateway.wake()
        self._pieces.append(data)
        self._piece_bytes += len(data)

    def flush(self) -> None:
        pieces, self._pieces, self._piece_bytes = self._pieces, [], 0
        if pieces and not self._transport.is_closing():
            self._send(pieces)

    def pause(self) -> None:
        if not self._is_closed:
            self._sockets.paused[self] = None
            self._transport.pause_reading()

    def hold(self, is_held: bool) -> None:
        if is_held != self._is_held and not self._is_closed:
            self._is_held = is_held
            if is_held:
                self._transport.pause_reading()
            elif self not in self._sockets.paused:
                self._transport.resume_reading()

    def resume(self) -> None:
        self._sockets.paused.pop(self, None)
        if not self._is_held:
            self._transport.resume_reading()
        if not self.conversation.is_over:
            self.conversation.resume()

    def close(self) -> None:
        # Closing with input unread would reset the connection, and the client might never see
        # why. So the input is thrown away until the client hangs up, or its time is over.
        if self._is_closed:
            return
        self.flush()
        self._is_closed = True
        self._sockets.paused.pop(self, None)
        self._transport.resume_reading()
        if not self._transport.is_closing():
            with contextlib.suppress(OSError):
                self._send_end()
            asyncio.get_running_loop().call_later(_CLOSING_S_MAX, self._transport.abort)

    def fail(self) -> None:
        """A fault in one conversation must not stop the beats or the writes of the others."""
        log.exception("dropped a connection after an internal error", client=self.peer)
        self._sockets.paused.pop(self, None)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        sockets = self._sockets
        self._transport = cast(asyncio.Transport, transport)
        self.conversation = self._start(self)
        sockets.connections[self] = None
        if sockets.is_closed or len(sockets.connections) > _CONNECTIONS_MAX:
            self.conversation.end(STOPPING if sockets.is_closed else TOO_MANY, retry=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        del self._sockets.connections[self]
        self._sockets.paused.pop(self, None)
        self.conversation.disconnected()

    def data_received(self, data: bytes) -> None:
        if not self.conversation.is_over:
            self.conversation.receive(data)

    def eof_received(self) -> None:
        # The transport now closes, but only once its output is read, which may be never.
        if self._transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(_CLOSING_S_MAX, self._transport.abort)

    def resume_writing(self) -> None:
        self._sockets.gateway.wake()

    def _send(self, pieces: list[bytes]) -> None:
        self._transport.write(b"".join(pieces))

    def _send_end(self) -> None:
        self._transport.write_eof()
