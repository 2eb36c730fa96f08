"""Sockets for the native protocol."""

import asyncio
import contextlib
from typing import cast

from meshmq import wire
from meshmq.errors import Problem
from node.gateway import Gateway
from node.protocols.native.conversation import Conversation

_CLOSING_S_MAX = 2.0
_CONNECTIONS_MAX = 50_000

STOPPING = Problem("node-stopping", "The node is stopping.", "Connect to another node.")
_TOO_MANY = Problem("limit-reached", f"The node has {_CONNECTIONS_MAX:,} connections already.")


class NativeListener:
    def __init__(self, gateway: Gateway, heartbeat_timeout_s: float) -> None:
        self.gateway = gateway
        self.heartbeat_timeout_s = heartbeat_timeout_s
        self.connections: dict[_Connection, None] = {}
        self.unflushed: list[_Connection] = []
        self.paused: dict[_Connection, None] = {}
        self._heart = asyncio.create_task(self._beat())

    def accept(self) -> asyncio.Protocol:
        return _Connection(self)

    def flush(self) -> None:
        """Call after each step of the core: all that it sent a client then shares one write."""
        unflushed, self.unflushed = self.unflushed, []
        for connection in unflushed:
            connection.flush()
        while self.paused and not self.gateway.is_full:
            next(iter(self.paused)).resume()  # The one that has waited longest.

    def close(self) -> None:
        self._heart.cancel()
        for connection in list(self.connections):
            connection.conversation.end(STOPPING, retry=True)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(wire.HEARTBEAT_INTERVAL_S)
            for connection in list(self.connections):
                if not connection.conversation.is_over:
                    connection.conversation.beat(is_reading=connection not in self.paused)


class _Connection(asyncio.Protocol):
    conversation: Conversation
    _transport: asyncio.Transport

    def __init__(self, listener: NativeListener) -> None:
        self._listener = listener
        self._pieces: list[bytes] = []
        self._piece_bytes = 0

    @property
    def unwritten_bytes(self) -> int:
        return self._piece_bytes + self._transport.get_write_buffer_size()

    def write(self, data: bytes) -> None:
        if not self._pieces:
            self._listener.unflushed.append(self)
            self._listener.gateway.wake()
        self._pieces.append(data)
        self._piece_bytes += len(data)

    def flush(self) -> None:
        pieces, self._pieces, self._piece_bytes = self._pieces, [], 0
        if pieces and not self._transport.is_closing():
            self._transport.write(b"".join(pieces))

    def pause(self) -> None:
        self._listener.paused[self] = None
        self._transport.pause_reading()

    def resume(self) -> None:
        self._listener.paused.pop(self, None)
        self._transport.resume_reading()
        self.conversation.resume()

    def close(self) -> None:
        # Closing with input unread would reset the connection, and the client might never see
        # why. So the input is thrown away until the client hangs up, or its time is over.
        self.flush()
        self.resume()
        if not self._transport.is_closing():
            with contextlib.suppress(OSError):
                self._transport.write_eof()
            asyncio.get_running_loop().call_later(_CLOSING_S_MAX, self._transport.abort)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        listener = self._listener
        self._transport = cast(asyncio.Transport, transport)
        self.conversation = Conversation(listener.gateway, self, listener.heartbeat_timeout_s)
        listener.connections[self] = None
        if len(listener.connections) > _CONNECTIONS_MAX:
            self.conversation.end(_TOO_MANY, retry=True)

    def connection_lost(self, exc: Exception | None) -> None:
        del self._listener.connections[self]
        self._listener.paused.pop(self, None)
        self.conversation.disconnected()

    def data_received(self, data: bytes) -> None:
        if not self.conversation.is_over:
            self.conversation.receive(data)

    def resume_writing(self) -> None:
        self._listener.gateway.wake()
