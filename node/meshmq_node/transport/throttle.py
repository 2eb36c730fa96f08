"""Limits the time and memory that one client's socket may take, whatever protocol it speaks.

A throttle sits between the socket and everything above it, TLS and HTTP included. It reads in small
slices, each when the scheduler allows, and counts the connection's buffers against the node's
memory budget. What is not read stays with the kernel, and TCP then slows the client.

asyncio's own flow control is not enough: it limits each connection by itself, and shares neither
time nor memory between tenants. So asyncio's transport only writes and closes, and the throttle
reads the socket itself.
"""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Final, Protocol, cast

import structlog

from meshmq.errors import Problem
from meshmq_node.base.memory import SMALL_BYTES, Account, MemoryBudget, Reservation
from meshmq_node.transport.poller import Poller
from meshmq_node.transport.scheduler import FairScheduler

log = structlog.get_logger()

_READ_BYTES_MAX: Final = 2**18
# A read allocates all that it asks for, and malloc takes system calls for much more than this.
_CHEAP_READ_BYTES: Final = 2**16
_FIRST_READ_BYTES: Final = 2**14
_SLICE_S: Final = 0.004  # Reads are sized to take about this long.
_FIRST_COST_S: Final = 0.0002
# The most that the paused connections may have read in total, at one slice each.
_ALL_SLICES_BYTES: Final = 4 * 2**20


class ThrottleGroup(Protocol):
    """What a throttle shares with all the others. `Throttles` implements this."""

    memory: MemoryBudget
    reads: FairScheduler
    slowed: Counter[str]
    wake: Callable[[], None]
    paused: int
    poller: Poller

    def enter(self, throttle: "Throttle") -> None: ...

    def leave(self, throttle: "Throttle") -> None: ...


def throttle_of(transport: asyncio.BaseTransport) -> "Throttle":
    return cast(Throttle, transport.get_extra_info("throttle"))


class Throttle:
    """Acts as the protocol of the socket below, and as the transport of the protocol above.

    It inherits from neither of asyncio's classes, since it could then not be compiled.
    """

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
        self._reads = throttles.reads
        self._descriptor = -1
        self._is_paused = self._is_scheduled = self._is_counted_as_paused = False
        self._has_stopped_reading = False
        self._may_have_input = False  # Whether input may wait that the poller has already reported.
        self._distrusts_short_reads = False
        self._last_input = b""  # What was waiting for its turn when the connection broke.
        self._read_error: OSError | None = None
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
        self._descriptor = transport.get_extra_info("socket").fileno()
        # Before Python 3.11.4, asyncio ignores a pause that is asked for within this call.
        asyncio.get_running_loop().call_soon(self._socket.pause_reading)
        self.throttles.enter(self)
        self._above.connection_made(cast(asyncio.Transport, self))
        self.throttles.poller.add(self._descriptor, self._input_arrived)

    def connection_lost(self, exc: Exception | None) -> None:
        """Cleaning up after a client can be much work, so it is scheduled just as a read is."""
        if self._is_scheduled and self._wants_input:
            # A write has failed, perhaps because the client said goodbye and left.
            with contextlib.suppress(OSError):
                self._last_input = os.read(self._descriptor, self._next_read_bytes())
                self.throttles.memory.input.add(self.tenant, len(self._last_input))
        self._loss, self._has_stopped_reading = (exc or self._read_error,), True
        self.throttles.poller.remove(self._descriptor)
        self.input.close()
        self.output.close()
        self.throttles.leave(self)
        self._granted()
        if not self._is_scheduled:
            self._is_scheduled = True
            # Its last read says nothing of this work, so it must not seem cheaper than others'.
            self._reads.run(self.tenant, self._take_turn, _SLICE_S)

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

    def writelines(self, pieces: "Iterable[bytes | bytearray | memoryview[Any]]") -> None:
        self.write(b"".join(pieces))

    def pause_reading(self) -> None:
        self._is_paused = True
        self._update_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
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
        self._has_stopped_reading = True
        self._socket.close()

    def abort(self) -> None:
        self._has_stopped_reading = True
        if self._loss is None:
            self._socket.abort()

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._socket.get_write_buffer_limits()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._socket.set_write_buffer_limits(high, low)

    @property
    def _wants_input(self) -> bool:
        return not (self._is_paused or self._has_stopped_reading or self.input.is_waiting)

    def _input_arrived(self, distrusts_short_reads: bool) -> None:
        if distrusts_short_reads:
            self._distrusts_short_reads = True
        if self._is_scheduled or not self._wants_input:
            self._may_have_input = True
            self.throttles.poller.mute(self._descriptor)
        elif self._reads.has_time:
            self._read()
            self._reads.charge(self.cost_s)
        else:
            self._is_scheduled = True
            self.throttles.slowed["turn"] += 1
            self._reads.defer(self.tenant, self._take_turn, self.cost_s)
        self._update_reading()

    def _take_turn(self) -> None:
        self._is_scheduled = False
        if self._loss is not None:
            self._let_go(self._loss[0])
        elif self._wants_input:
            self._read()
            self._reads.charge(self._read_cost_s)  # The scheduler times the rest.
        else:
            self._may_have_input = True
        self._update_reading()

    def _read(self) -> None:
        """Pass one slice of input to the protocol above, and note what that cost."""
        started_at, size = self._reads.timer(), self._next_read_bytes()
        try:
            data = os.read(self._descriptor, size)
        except BlockingIOError:
            return
        except OSError as error:
            self._read_error = error
            self.abort()
            return
        self.read_bytes += len(data)
        if len(data) == size or self._distrusts_short_reads:
            self._may_have_input = True
        self._feed(data)
        self.cost_s = self._reads.timer() - started_at + self._read_cost_s
        self._resize_slice(len(data))

    def _next_read_bytes(self) -> int:
        share = min(_ALL_SLICES_BYTES // (1 + self.throttles.paused), self.input.account.room // 64)
        return min(self._slice_bytes, max(max(share, self._missing_bytes), SMALL_BYTES))

    def _resize_slice(self, read_bytes: int) -> None:
        if self.cost_s > _SLICE_S:
            self._slice_bytes = max(int(read_bytes * _SLICE_S / self.cost_s), SMALL_BYTES // 4)
        elif read_bytes >= self._slice_bytes and self.cost_s < _SLICE_S * 0.75:
            self._slice_bytes = min(2 * self._slice_bytes, _READ_BYTES_MAX)
        elif read_bytes < _FIRST_READ_BYTES and self._slice_bytes > _CHEAP_READ_BYTES:
            self._slice_bytes = max(self._slice_bytes * 7 // 8, _CHEAP_READ_BYTES)

    def _feed(self, data: bytes) -> None:
        """Empty data stands for the end of the input."""
        try:
            if data:
                self._above.data_received(data)
            else:
                self._has_stopped_reading = True
                if not self._above.eof_received():
                    self.close()
        except Exception:
            log.exception("dropped a connection after an internal error")
            self.abort()

    def _let_go(self, error: Exception | None) -> None:
        if self._last_input:
            self.throttles.memory.input.add(self.tenant, -len(self._last_input))
            self._feed(self._last_input)
        # Break the reference cycle, so that both objects are freed at once.
        above, self._above = self._above, asyncio.Protocol()
        self.on_granted = self.on_shed = None
        try:
            above.connection_lost(error)
        except Exception:
            log.exception("failed to let go of a connection")

    def _granted(self) -> None:
        self.is_expecting = self._missing_bytes > 0
        self._update_reading()
        if self.on_granted is not None:
            self.on_granted()

    def _update_reading(self) -> None:
        is_reading = self._wants_input and not self._is_scheduled
        is_paused = not is_reading and self._loss is None
        if is_paused != self._is_counted_as_paused:
            self._is_counted_as_paused = is_paused
            self.throttles.paused += 1 if is_paused else -1
        if is_reading and self._may_have_input:
            self._may_have_input = False
            self.throttles.poller.remind(self._descriptor)
