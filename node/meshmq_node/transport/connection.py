"""One client's TCP connection: it feeds a protocol handler, and buffers what the handler writes.

Reading pauses while the node has no room for more from this client, and TCP then slows the client.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Final, Protocol, cast

import structlog

from meshmq.addresses import Address
from meshmq.errors import Problem
from meshmq_node.base.memory import SMALL_BYTES, Piece
from meshmq_node.cluster.admission import SITE, ClientKey
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.transport import tls
from meshmq_node.transport.output_buffer import OutputBuffer
from meshmq_node.transport.protocol_handler import ClientSocket, ProtocolHandler
from meshmq_node.transport.throttle import Throttle, throttle_of
from meshmq_node.transport.throttles import Throttles

log = structlog.get_logger()

_CLOSING_S_MAX: Final = 2.0
_WRITE_BYTES_MAX: Final = 2**18
_WRITE_COST_S: Final = 0.00002
_WRITE_BYTE_S: Final = 1e-9


class ConnectionSet(Protocol):
    """What a connection shares with all the others. `Sockets` implements this."""

    gateway: Gateway
    throttles: Throttles
    connections: "dict[Connection, None]"
    unflushed: "list[Connection]"
    paused: "dict[Connection, None]"

    def add(self, connection: "Connection", *, is_spare: bool) -> Problem | None: ...


class Connection:
    """Implements `ClientSocket` over TCP. It is an `asyncio.Protocol` in all but its base class."""

    handler: ProtocolHandler
    _transport: asyncio.Transport
    _throttle: Throttle
    _output: OutputBuffer

    def __init__(
        self, sockets: ConnectionSet, create_handler: Callable[[ClientSocket], ProtocolHandler]
    ) -> None:
        self._sockets = sockets
        self._gateway = sockets.gateway
        self._create_handler = create_handler
        self._client: ClientKey = SITE
        self._writes = sockets.throttles.writes
        self._is_closed = self._is_held = self._is_blocked = self._has_sent_eof = False
        self._is_flush_due = self._is_resuming = self._awaits_log = self._has_received_eof = False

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
        return self._output.size + self._throttle.buffered_bytes

    @property
    def has_memory(self) -> bool:
        return self._throttle.has_memory

    def write(self, data: Piece) -> None:
        if self._is_closed or not len(data):
            return
        if not self._output.size:
            self._flush_soon()
        self._output.add(data)

    def hold_output(self, size: int) -> None:
        self._throttle.output.add(size)

    def acknowledge_input(self) -> None:
        raw = self._transport.get_extra_info("socket")
        if raw is not None and hasattr(socket, "TCP_QUICKACK"):  # Only Linux has it.
            with contextlib.suppress(OSError):  # The client may have gone.
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def schedule_flush(self) -> None:
        cost_s = _WRITE_COST_S + min(self.unwritten_bytes, _WRITE_BYTES_MAX) * _WRITE_BYTE_S
        self._writes.run(self._throttle.tenant, self._flush, cost_s)

    def pause(self) -> None:
        self._awaits_log = True
        self._wait("log")

    def defer(self) -> None:
        if self._is_resuming:
            return
        self._is_resuming, throttle = True, self._throttle
        if not self._is_closed:
            self._sockets.paused.setdefault(self)
            self._transport.pause_reading()
        throttle.throttles.reads.defer(throttle.tenant, self._resume, throttle.cost_s)

    def may_resume(self) -> bool:
        return not self._is_resuming and self._reason_to_wait() is None

    def tick(self) -> None:
        if self.handler.is_over:
            return
        try:
            is_slowed = self in self._sockets.paused or self._throttle.is_slowed
            self.handler.tick(is_reading=not is_slowed)
            if self._throttle.input.account.held:
                # The handler may have consumed input since the last read, after an answer from the
                # log.
                self._count_input()
        except Exception:
            self.fail()

    def hold(self, is_held: bool) -> None:
        if is_held != self._is_held and not self._is_closed:
            self._is_held = is_held
            if is_held:
                self._transport.pause_reading()
            elif self not in self._sockets.paused:
                self._transport.resume_reading()

    def close(self) -> None:
        # Closing with unread input would reset the connection, and the client might never see the
        # reason. So input is discarded until the client closes, or `_CLOSING_S_MAX` passes.
        if self._is_closed:
            return
        self._is_closed = True
        self._sockets.paused.pop(self, None)
        self._throttle.reserve(0, 0)
        self._transport.resume_reading()
        self._flush()
        if not self._transport.is_closing():
            asyncio.get_running_loop().call_later(_CLOSING_S_MAX, self._transport.abort)

    def fail(self) -> None:
        """Drop this connection after a bug in its handler, so that other clients are unaffected."""
        log.exception("dropped a connection after an internal error", client=self.peer)
        self._sockets.paused.pop(self, None)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Keep output in `_output`, where connections can share it, and not in asyncio's buffer.
        self._transport.set_write_buffer_limits(0)
        self._throttle = throttle_of(transport)
        self._output = OutputBuffer(self._gateway.memory.output, self._throttle.output)
        self._throttle.on_shed = self._shed
        self.handler = self._create_handler(self)
        if (refusal := self._sockets.add(self, is_spare=self._throttle.is_spare)) is not None:
            self.handler.end(refusal, retry=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self._output.clear()
        del self._sockets.connections[self]
        self._sockets.paused.pop(self, None)
        self.handler.disconnected()

    def data_received(self, data: bytes) -> None:
        if not self.handler.is_over:
            self.handler.receive(data)
            self._after_input()

    def eof_received(self) -> bool:
        # asyncio closes a transport only once the client has read its output, which may be never.
        has_output = self._output.size > 0
        if not self._has_received_eof and (has_output or self._transport.get_write_buffer_size()):
            asyncio.get_running_loop().call_later(_CLOSING_S_MAX, self._transport.abort)
        self._has_received_eof = True
        return has_output

    def pause_writing(self) -> None:
        self._is_blocked = True

    def resume_writing(self) -> None:
        self._is_blocked = False
        self._gateway.wake()
        if self._output.size:
            self._flush_soon()

    def _reason_to_wait(self) -> str | None:
        if self._awaits_log and self._gateway.is_full(self._client):
            return "log"
        if self._gateway.is_behind(self._client):
            return "fan-out"
        # Stop reading from a client that does not read, or its answers would grow without bound.
        return "memory" if self._is_blocked and self._throttle.output.room <= 0 else None

    def _wait(self, reason: str) -> None:
        if not self._is_closed and self not in self._sockets.paused:
            self._gateway.slowed[reason] += 1
            self._sockets.paused[self] = None
            self._transport.pause_reading()

    def _resume(self) -> None:
        self._is_resuming = False
        if self.handler.is_over or (self in self._sockets.paused and not self.may_resume()):
            return  # A connection that must still wait keeps its place in `paused`.
        self._awaits_log = False
        self._sockets.paused.pop(self, None)
        try:
            self.handler.resume()
            self._after_input()
        except Exception:
            self.fail()
        if not (self._is_held or self in self._sockets.paused):
            self._transport.resume_reading()

    def _after_input(self) -> None:
        if not self._is_closed:
            self._notice_login()
            self._count_input()
            if (reason := self._reason_to_wait()) is not None:
                self._wait(reason)

    def _count_input(self) -> None:
        held, wanted = self.handler.input_bytes
        if wanted or self._throttle.input.account.held:
            self._throttle.reserve(held, wanted)

    def _notice_login(self) -> None:
        if (client := self.handler.client) != self._client:
            self._client = client
            self._output.move_to(client[0])
            self._throttle.set_tenant(client[0])
            self._throttle.reserve(*self.handler.input_bytes)

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._sockets.unflushed.append(self)
            self._gateway.wake()

    def _flush(self) -> None:
        self._is_flush_due = False
        if self._throttle.is_closing():
            self._output.clear()
            return
        if not self._is_closed:
            self._notice_login()
        if self._output.size and not self._is_blocked:
            # Take little if memory is low, as asyncio copies what it cannot send at once.
            size = min(max(self._throttle.output.room // 128, SMALL_BYTES), _WRITE_BYTES_MAX)
            self._send(self._output.take(size))
            if self._output.size and not self._is_blocked:
                self._flush_soon()
        if self._is_closed and not self._output.size and not self._has_sent_eof:
            self._has_sent_eof = True
            with contextlib.suppress(OSError):
                self._send_eof()
        if self._has_received_eof and not self._output.size:
            self._transport.close()

    def _shed(self, problem: Problem) -> None:
        if not self.handler.is_over:
            self.handler.end(problem, retry=True)
        self._output.clear()

    def _send(self, data: bytes) -> None:
        self._transport.write(data)

    def _send_eof(self) -> None:
        self._transport.write_eof()
