"""Accepts and dials TLS connections, with handshakes limited in number, size and time.

asyncio's own TLS does not serve here. It computes handshakes on the event loop, does not limit
their number or size, and cannot take both TLS and plain connections on one port.
"""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import structlog

from meshmq import tls
from meshmq.addresses import Address
from meshmq.errors import MeshMQError, Problem
from meshmq_mesh.tls_state import TlsState
from meshmq_mesh.tls_stream import TlsStream

log = structlog.get_logger()

Accept = Callable[[], asyncio.Protocol]

HANDSHAKES_MAX = 1024
HANDSHAKE_S_MAX = 10.0
HANDSHAKE_BYTES_MAX = 64 * 2**10
_HANDSHAKE_RECORD = 0x16  # None of the plain protocols starts with this byte.
_LINGER_S = 1.0
_REPORTS_MAX, _REPORTS_S = 32, 10.0

_TOO_MANY = Problem("limit-reached", f"{HANDSHAKES_MAX:,} connections are in their TLS handshake.")
_TOO_SLOW = Problem("closed", "It did not finish the TLS handshake in time.")
_TOO_LARGE = Problem("invalid-handshake", "Its TLS handshake is over 64 KiB.")
_CLOSED = Problem("closed", "The connection closed during the TLS handshake.")


def failure(error: ssl.SSLError) -> Problem:
    remedy = "Check the certificates, and the authorities that each end trusts."
    return Problem("tls-failed", f"TLS failed: {tls.explain(error)}.", remedy)


class TlsAcceptor:
    """Runs TLS handshakes. Each acceptor has its own thread and limit, so none delays another."""

    def __init__(self, caller: str) -> None:
        self.context: ssl.SSLContext | None = None  # A new context applies from the next handshake.
        self._caller = caller
        self._thread = ThreadPoolExecutor(1, "tls")
        self._pending: dict[str, dict[_PendingHandshake, None]] = {}  # By source, the oldest first.
        self._count = 0
        self._reported: set[tuple[str, Problem]] = set()
        self._reported_since = 0.0

    def guard(self, accept: Accept, no_plain: Problem | None, answer: bytes = b"") -> Accept:
        """Wrap a protocol factory so that each connection first goes through TLS.

        A caller without TLS is let through, unless `no_plain` is set. It is then sent `answer` and
        refused with that problem.
        """
        return lambda: (
            _PendingHandshake(self, accept, no_plain, answer) if self.context else accept()
        )

    async def dial(
        self, protocol: asyncio.Protocol, address: Address, source: tuple[str, int] | None
    ) -> None:
        """Connect `protocol` to an address, with TLS if there is a context.

        Raises OSError or MeshMQError.
        """
        connect = asyncio.get_running_loop().create_connection
        if self.context is None:
            await connect(lambda: protocol, *address, local_addr=source)
            return
        pending = _PendingHandshake(self, lambda: protocol, server_name=address.host.rstrip("."))
        await connect(lambda: pending, *address, local_addr=source)
        try:
            await pending.settled.wait()
        except asyncio.CancelledError:
            pending.fail(_CLOSED)
            raise
        if pending.problem is not None:
            raise MeshMQError(pending.problem)

    def close(self) -> None:
        for pending in [each for held in self._pending.values() for each in held]:
            pending.fail(_CLOSED)

    def _enter(self, pending: "_PendingHandshake") -> None:
        own = self._pending.setdefault(pending.source, {})
        own[pending] = None
        self._count += 1
        if self._count > HANDSHAKES_MAX:
            # Drop a handshake of the address that has the most, so that one address cannot keep the
            # others out. If that is the newcomer's address, drop the newcomer, or else in a rush no
            # handshake would ever finish.
            most = max(self._pending.values(), key=len)
            (pending if len(own) == len(most) else next(iter(most))).fail(_TOO_MANY)

    def _leave(self, pending: "_PendingHandshake") -> None:
        held = self._pending[pending.source]
        del held[pending]
        self._count -= 1
        if not held:
            del self._pending[pending.source]

    def _report(self, source: str, problem: Problem) -> None:
        if time.monotonic() - self._reported_since > _REPORTS_S:
            self._reported, self._reported_since = set(), time.monotonic()
        if len(self._reported) < _REPORTS_MAX and (source, problem) not in self._reported:
            self._reported.add((source, problem))
            log.warning(f"refused a {self._caller}", address=source, reason=str(problem))


class _PendingHandshake(asyncio.Protocol):
    """A socket's protocol until its handshake is over."""

    _socket: asyncio.Transport
    _deadline: asyncio.TimerHandle

    def __init__(
        self,
        acceptor: TlsAcceptor,
        accept: Accept,
        no_plain: Problem | None = None,
        answer: bytes = b"",
        server_name: str | None = None,
    ) -> None:
        self.source = ""
        self.settled = asyncio.Event()
        self.problem: Problem | None = None
        self._acceptor = acceptor
        self._context = cast(ssl.SSLContext, acceptor.context)
        self._accept = accept
        self._no_plain = no_plain
        self._answer = answer
        self._server_name = server_name
        self._state: TlsState | None = None
        self._step: asyncio.Future[bool | ssl.SSLError] | None = None
        self._bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self.source = (transport.get_extra_info("peername") or ("unknown",))[0]
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(HANDSHAKE_S_MAX, self.fail, _TOO_SLOW)
        self._acceptor._enter(self)
        if self._server_name and not self.settled.is_set():
            self._advance_handshake(b"")

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(_CLOSED)
        self._deadline.cancel()

    def data_received(self, data: bytes) -> None:
        if self.settled.is_set():
            return
        if self._state is not None or data[0] == _HANDSHAKE_RECORD:
            self._advance_handshake(data)
        elif self._no_plain is not None:
            self.fail(self._no_plain, self._answer)
        else:
            self._settle()
            protocol = self._accept()
            self._socket.set_protocol(protocol)
            protocol.connection_made(self._socket)
            protocol.data_received(data)

    def fail(self, problem: Problem, reply: bytes = b"") -> None:
        if self.settled.is_set():
            return
        self.problem, self._state = problem, None
        self._settle()
        if problem is not _CLOSED and not self._server_name:  # A dialler has its own report.
            self._acceptor._report(self.source, problem)
        if not reply:
            self._socket.abort()
            return
        # Closing with input unread would reset the connection, and lose the reason on its way.
        self._socket.write(reply)
        with contextlib.suppress(OSError):
            self._socket.write_eof()
        self._deadline = asyncio.get_running_loop().call_later(_LINGER_S, self._socket.abort)

    def _settle(self) -> None:
        self.settled.set()
        self._deadline.cancel()
        self._acceptor._leave(self)
        if self._step is not None:
            self._step.cancel()

    def _advance_handshake(self, data: bytes) -> None:
        state = self._state = self._state or TlsState(self._context, self._server_name)
        # Much data may arrive with the handshake's end, and must not count towards its limit.
        room = HANDSHAKE_BYTES_MAX - self._bytes
        self._bytes += len(data)
        state.incoming.write(data[:room])
        self._socket.pause_reading()  # The thread owns the TLS state until the step is done.
        self._step = asyncio.get_running_loop().run_in_executor(
            self._acceptor._thread, state.advance_handshake
        )
        self._step.add_done_callback(lambda step: self._step_done(step, state, data[room:]))

    def _step_done(
        self, step: "asyncio.Future[bool | ssl.SSLError]", state: TlsState, rest: bytes
    ) -> None:
        self._step = None
        if self.settled.is_set() or self._socket.is_closing():
            return None
        self._socket.resume_reading()
        if isinstance(outcome := step.result(), ssl.SSLError):
            return self.fail(failure(outcome), state.outgoing.read())
        self._socket.write(state.outgoing.read())
        if not outcome:
            if self._bytes >= HANDSHAKE_BYTES_MAX:
                self.fail(_TOO_LARGE)
            return None
        self._settle()
        protocol = self._accept()
        stream = TlsStream(self._socket, state, protocol)
        self._socket.set_protocol(stream)
        try:
            protocol.connection_made(stream)
            stream.data_received(rest)
        except Exception:
            stream.abort()  # As asyncio does when it is the caller.
            raise
