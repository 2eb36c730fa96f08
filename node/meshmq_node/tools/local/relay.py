"""A TCP proxy that simulates the network between two sites: delayed, slow, cut or stalled."""

import asyncio
import socket
from collections import deque
from typing import Literal

from meshmq.addresses import Address
from meshmq_node.tools.local.ports import family_of

Direction = Literal["to_target", "from_target"]

_CHUNK_BYTES = 256 * 1024
_CONNECTIONS_MAX = 256
_DIAL_S_MAX = 5.0
# These limits are for each direction of a connection. At a delay of 50 ms, they allow 160 MB a
# second.
_IN_FLIGHT_BYTES_MAX = 8 * 2**20
_IN_FLIGHT_CHUNKS_MAX = 16_384
_SLICE_S = 0.01  # When the bandwidth is limited, connections take turns of at most this long.


class _Pipe:
    """The chunks in flight in one direction of one connection. An empty chunk marks the end."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[float, bytes]] = deque()
        self._bytes = 0
        self._changed = asyncio.Event()

    async def put(self, due_at: float, chunk: bytes) -> None:
        while self._bytes >= _IN_FLIGHT_BYTES_MAX or len(self._chunks) >= _IN_FLIGHT_CHUNKS_MAX:
            await self._change()
        self._chunks.append((due_at, chunk))
        self._bytes += len(chunk)
        self._changed.set()

    async def take(self) -> bytes:
        """Return the oldest chunk once it is due."""
        while not self._chunks:
            await self._change()
        due_at, chunk = self._chunks[0]
        await _sleep_until(due_at)
        self._chunks.popleft()
        self._bytes -= len(chunk)
        self._changed.set()
        return chunk

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class Relay:
    """A relay listens as soon as it is created, which must be inside a running event loop.

    `delay_s` and `bytes_per_s` hold for each direction, and may be changed at any time. The round
    trip is twice the delay, and the connections share the limit.
    """

    def __init__(
        self,
        address: Address,
        target: Address,
        *,
        delay_s: float = 0.0,
        bytes_per_s: float | None = None,
    ) -> None:
        self.address = address
        self.target = target
        self.delay_s = delay_s
        self.bytes_per_s = bytes_per_s
        self.is_cut = False
        self.bytes_passed: dict[Direction, int] = {"to_target": 0, "from_target": 0}
        self._line_free_at: dict[Direction, float] = {"to_target": 0.0, "from_target": 0.0}
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._connections: set[asyncio.Task[None]] = set()
        self._socket = socket.create_server(address, family=family_of(address.host))
        self._opening = asyncio.create_task(asyncio.start_server(self._accept, sock=self._socket))

    @property
    def bytes_carried(self) -> int:
        return sum(self.bytes_passed.values())

    @property
    def is_stalled(self) -> bool:
        return not self._flowing.is_set()

    def cut(self) -> None:
        """Drop every connection, and each new one until `heal`."""
        self.is_cut = True
        for connection in self._connections:
            connection.cancel()

    def stall(self) -> None:
        """Pass nothing until `heal`, not even that one end has closed.

        After `heal`, what was sent meanwhile arrives, as it would once TCP had retransmitted it.
        """
        self._flowing.clear()

    def heal(self) -> None:
        self.is_cut = False
        self._flowing.set()

    async def close(self) -> None:
        self.cut()
        (await self._opening).close()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self.is_cut or len(self._connections) >= _CONNECTIONS_MAX:
            writer.transport.abort()
            return
        connection = asyncio.create_task(self._relay_connection(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.transport.abort())

    async def _relay_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        await self._flowing.wait()
        try:
            async with asyncio.timeout(_DIAL_S_MAX):
                far_reader, far_writer = await asyncio.open_connection(*self.target)
        except OSError:
            return
        try:
            await asyncio.gather(
                self._pump(reader, far_writer, "to_target"),
                self._pump(far_reader, writer, "from_target"),
            )
        finally:
            far_writer.transport.abort()

    async def _pump(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: Direction
    ) -> None:
        # Reading goes on while earlier chunks wait, so that a delay costs no throughput.
        pipe = _Pipe()
        filling = asyncio.create_task(self._fill(pipe, reader, direction))
        try:
            while True:
                chunk = await pipe.take()
                await self._flowing.wait()
                if not chunk or writer.is_closing():
                    break
                self.bytes_passed[direction] += len(chunk)
                writer.write(chunk)
                await writer.drain()
        except OSError:
            writer.transport.abort()
        else:
            writer.close()  # This also ends the pump that runs the other way.
        finally:
            filling.cancel()

    async def _fill(self, pipe: _Pipe, reader: asyncio.StreamReader, direction: Direction) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            rate = self.bytes_per_s
            size = min(int(rate * _SLICE_S) + 1, _CHUNK_BYTES) if rate else _CHUNK_BYTES
            try:
                chunk = await reader.read(size)
            except OSError:
                chunk = b""
            sent_at = clock()
            if rate := self.bytes_per_s:
                # A sleep always lasts longer than asked, so up to one slice of lost time may be
                # made up.
                start = max(self._line_free_at[direction], sent_at - _SLICE_S)
                self._line_free_at[direction] = start + len(chunk) / rate
                sent_at = max(sent_at, self._line_free_at[direction])
            await pipe.put(sent_at + self.delay_s, chunk)
            if not chunk:
                return
            await _sleep_until(sent_at)


async def _sleep_until(moment: float) -> None:
    if (seconds := moment - asyncio.get_running_loop().time()) > 0:
        await asyncio.sleep(seconds)
