"""Limits the time and memory that one client's socket may take, whatever protocol it speaks.

A throttle sits between the socket and everything above it, TLS and HTTP included. It reads in small
slices, each when the scheduler allows, and counts the connection's buffers against the node's
memory budget. What is not read stays with the kernel, and TCP then slows the client.

asyncio's own flow control is not enough: it limits each connection by itself, and shares neither
time nor memory between tenants.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol, cast

import structlog

from meshmq.errors import Problem
from meshmq_node.base.memory import SMALL_BYTES, Account, MemoryBudget, Reservation
from meshmq_node.transport.scheduler import FairScheduler

log = structlog.get_logger()

READ_BYTES_MAX = 2**18

_FIRST_READ_BYTES = 2**14
_SLICE_S = 0.004  # Reads are sized to take about this long.
_FIRST_COST_S = 0.0002
# The most that the paused connections may have read in total, at one slice each.
_ALL_SLICES_BYTES = 4 * 2**20


class ThrottleGroup(Protocol):
    """What a throttle shares with all the others. `Throttles` implements this."""

    memory: MemoryBudget
    reads: FairScheduler
    slowed: Counter[str]
    wake: Callable[[], None]
    paused: int
    buffer: memoryview

    def enter(self, throttle: "Throttle") -> None: ...

    def leave(self, throttle: "Throttle") -> None: ...


def throttle_of(transport: asyncio.BaseTransport) -> "Throttle":
    return cast(Throttle, transport.get_extra_info("throttle"))


class Throttle(asyncio.Transport, asyncio.BufferedProtocol):
    """Acts as the protocol of the socket below, and as the transport of the protocol above."""

    _socket: asyncio.Transport

    def __init__(
        self, throttles: ThrottleGroup, above: asyncio.Protocol, read_cost_s: float
    ) -> None:
        """`read_cost_s` estimates the work that a read causes after `data_received` returns."""
        self.throttles = throttles
        self.tenant = ""
        self.input = Reservation(throttles.memory.input, self._granted)
        self.output = Account(throttles.memory.output)
        self.is_spare = False  # Whether it uses a file descriptor kept for health checks.
        self.is_expecting = False  # Whether it holds memory for input that has yet to come.
        self.read_bytes = self.written_bytes = 0  # Totals since the connection was made.
        self.buffered_bytes = 0
        self.cost_s = _FIRST_COST_S  # How long its last slice took to process.
        self.on_granted: Callable[[], None] | None = None
        self.on_shed: Callable[[Problem], None] | None = None
        self._above = above
        self._read_cost_s = read_cost_s
        self._slice_bytes = _FIRST_READ_BYTES
        self._missing_bytes = 0
        self._unparsed = b""
        self._is_paused = self._is_socket_paused = self._is_scheduled = False
        self._loss: tuple[Exception | None] | None = None

    @property
    def is_slowed(self) -> bool:
        """Whether the node is delaying reads, so that silence is not the client's fault."""
        return self._is_scheduled or self.input.is_waiting

    @property
    def has_memory(self) -> bool:
        """Whether more may be sent. A client with a backlog must leave a reserve for the others."""
        output = self.output
        return output.room > (output.pool.reserve if output.held else 0)

    def set_tenant(self, tenant: str) -> None:
        if tenant != self.tenant:
            self.throttles.memory.input.add(self.tenant, -len(self._unparsed))
            self.throttles.memory.input.add(tenant, len(self._unparsed))
            self.tenant = tenant
            self.input.move_to(tenant)
            self.output.move_to(tenant)

    def reserve(self, held: int, wanted: int) -> bool:
        """Reserve memory for `wanted` bytes of input, of which `held` have arrived.

        If there is no room, this returns False, and reading pauses until there is.
        """
        was_waiting = self.input.is_waiting
        is_granted = self.input.resize(held, wanted) if self._loss is None else True
        self._missing_bytes = wanted - held
        self.is_expecting = is_granted and wanted > max(held, SMALL_BYTES)
        if not (is_granted or was_waiting):
            self.throttles.slowed["memory"] += 1
            self.throttles.wake()
        self._update_reading()
        return is_granted

    def shed(self, problem: Problem) -> None:
        if self.on_shed is not None:
            self.on_shed(problem)
        self.output.close()  # Free the memory now, so that a sweep closes no more than it must.
        self.abort()

    def count_buffer(self) -> None:
        size = 0 if self._loss is not None else self._socket.get_write_buffer_size()
        if size != self.buffered_bytes:
            self.output.add(size - self.buffered_bytes)
            self.buffered_bytes = size

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self.throttles.enter(self)
        self._above.connection_made(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        throttles = self.throttles
        share = min(_ALL_SLICES_BYTES // (1 + throttles.paused), self.input.account.room // 64)
        size = min(self._slice_bytes, max(share, self._missing_bytes, SMALL_BYTES))
        return throttles.buffer[:size]

    def buffer_updated(self, nbytes: int) -> None:
        throttles, self._unparsed = self.throttles, bytes(self.throttles.buffer[:nbytes])
        self.read_bytes += nbytes
        throttles.memory.input.add(self.tenant, nbytes)
        if not throttles.reads.has_time:
            throttles.slowed["turn"] += 1
        self._schedule_feed()

    def eof_received(self) -> bool | None:
        return self._above.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        """Cleaning up after a client can be much work, so it is scheduled just as a read is."""
        self._loss = (exc,)
        self.input.close()
        self.output.close()
        self.throttles.leave(self)
        self._granted()
        self._schedule_feed()

    def pause_writing(self) -> None:
        self._above.pause_writing()

    def resume_writing(self) -> None:
        self.count_buffer()
        self._above.resume_writing()

    def write(self, data: "bytes | bytearray | memoryview[Any]") -> None:
        if self._loss is None:
            self.written_bytes += len(data)
            self._socket.write(data)
            self.count_buffer()

    def pause_reading(self) -> None:
        self._is_paused = True
        self._update_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        # Schedule the data instead of feeding it now, since the caller may be in the middle of a
        # read.
        if self._unparsed and not self._is_scheduled:
            self._is_scheduled = True
            self.throttles.reads.queue.push(self.tenant, self._feed, self.cost_s)
            self.throttles.wake()
        self._update_reading()

    def is_reading(self) -> bool:
        return not self._is_paused

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._above = cast(asyncio.Protocol, protocol)

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._above

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self if name == "throttle" else self._socket.get_extra_info(name, default)

    def is_closing(self) -> bool:
        return self._socket.is_closing()

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        self._socket.write_eof()

    def close(self) -> None:
        self._socket.close()

    def abort(self) -> None:
        if self._loss is None:
            self._socket.abort()

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._socket.get_write_buffer_limits()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._socket.set_write_buffer_limits(high, low)

    def _schedule_feed(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self.throttles.reads.run(self.tenant, self._feed, self.cost_s)
            self._update_reading()

    def _feed(self) -> None:
        self._is_scheduled = False
        try:
            if self._unparsed and (self._loss is not None or not self._is_paused):
                self._feed_slice()
        except Exception:
            log.exception("dropped a connection after an internal error")
            self.abort()
        if self._loss is None:
            self._update_reading()
            return
        # Break the reference cycle, so that both objects are freed at once.
        above, self._above = self._above, asyncio.Protocol()
        self.on_granted = self.on_shed = None
        try:
            above.connection_lost(self._loss[0])
        except Exception:
            log.exception("failed to let go of a connection")

    def _feed_slice(self) -> None:
        reads, data, self._unparsed = self.throttles.reads, self._unparsed, b""
        self.throttles.memory.input.add(self.tenant, -len(data))
        started_at = reads.timer()
        self._above.data_received(data)
        reads.charge(self._read_cost_s)
        self.cost_s = reads.timer() - started_at + self._read_cost_s
        if self.cost_s > _SLICE_S:
            self._slice_bytes = max(int(len(data) * _SLICE_S / self.cost_s), SMALL_BYTES // 4)
        elif len(data) >= self._slice_bytes and self.cost_s < _SLICE_S * 0.75:
            self._slice_bytes = min(2 * self._slice_bytes, READ_BYTES_MAX)

    def _granted(self) -> None:
        self.is_expecting = self._missing_bytes > 0
        self._update_reading()
        if self.on_granted is not None:
            self.on_granted()

    def _update_reading(self) -> None:
        is_paused = self._loss is None and (
            self._is_paused or bool(self._unparsed) or self.input.is_waiting
        )
        if is_paused != self._is_socket_paused:
            self._is_socket_paused = is_paused
            self.throttles.paused += 1 if is_paused else -1
            if self._loss is None:
                self._socket.pause_reading() if is_paused else self._socket.resume_reading()
