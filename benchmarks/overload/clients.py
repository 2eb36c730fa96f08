"""Minimal clients, which are so cheap that one process can run thousands of them."""

import asyncio
import contextlib
import socket
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Self, TypeVar

from benchmarks.results import BenchmarkFailed
from meshmq import tls
from meshmq_node.protocols.mqtt.fields import text, varying_number
from meshmq_node.protocols.mqtt.packets import Kind
from meshmq_node.tools.local import LocalNode
from meshmq_node.transport import websocket_frames

Value = TypeVar("Value")

WAIT_S_MAX = 600

_AT_ONCE = 200
# Without this limit, a thousand flooding sockets would take gigabytes of kernel memory.
_SOCKET_BYTES = 2**16
_HANDSHAKE = (
    b"GET /mqtt HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


async def each_of(count: int, make: Callable[[int], Awaitable[Value]]) -> list[Value]:
    made: list[Value] = []
    for start in range(0, count, _AT_ONCE):
        made += await asyncio.gather(*map(make, range(start, min(start + _AT_ONCE, count))))
    return made


async def dial(node: LocalNode, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    context = tls.client_context(node.tls_files) if node.tls_files else None
    reader, writer = await asyncio.open_connection(node.host, port, ssl=context)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    return reader, writer


def packet(first: int, rest: bytes) -> bytes:
    return bytes([first]) + varying_number(len(rest)) + rest


def publish(topic: str, body: bytes, qos: int = 0, number: int = 1, retain: bool = False) -> bytes:
    packet_id = number.to_bytes(2) if qos else b""
    return packet(0x30 | qos << 1 | retain, text(topic) + packet_id + body)


class CountingClient(ABC):
    """Reads a connection in the background, and counts each kind of packet."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.counts: Counter[int] = Counter()
        self.writer = writer
        self._reader = reader
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._read())
        self._task.add_done_callback(lambda _: self._changed.set())

    async def until(self, kind: int, count: int) -> None:
        async with asyncio.timeout(WAIT_S_MAX):
            while self.counts[kind] < count:
                self.check()
                self._changed.clear()
                await self._changed.wait()

    def check(self) -> None:
        if self._task.done():
            raise self._task.exception() or BenchmarkFailed("The node closed a connection.")

    def stop_reading(self) -> None:
        self._task.cancel()
        self.writer.transport.pause_reading()  # type: ignore[attr-defined]

    def close(self) -> None:
        self._task.cancel()
        self.writer.transport.abort()

    async def _read(self) -> None:
        unread = bytearray()
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while data := await self._next_data():
                unread += data
                del unread[: self._take(unread)]
                self._changed.set()

    async def _next_data(self) -> bytes:
        return await self._reader.read(2**16)

    @abstractmethod
    def _take(self, data: bytearray) -> int:
        """Handle the complete packets in `data`, and return how many bytes they took."""


class Mqtt(CountingClient):
    """An MQTT 3.1.1 client that acknowledges what it receives."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, is_websocket: bool
    ) -> None:
        super().__init__(reader, writer)
        self._is_websocket = is_websocket

    @classmethod
    async def connect(
        cls, node: LocalNode, name: str, *, persistent: bool = False, is_websocket: bool = False
    ) -> Self:
        reader, writer = await dial(node, node.http_port if is_websocket else node.mqtt_port)
        if is_websocket:
            writer.write(_HANDSHAKE)
            await reader.readuntil(b"\r\n\r\n")
        client = cls(reader, writer, is_websocket)
        client.send(
            packet(0x10, b"\0\4MQTT\4" + bytes([0 if persistent else 2, 0, 0]) + text(name))
        )
        await client.until(Kind.CONNACK, 1)
        return client

    def send(self, data: bytes) -> None:
        if self._is_websocket:  # A mask of zeros leaves the data as it is.
            head = websocket_frames.header(websocket_frames.BINARY, len(data))
            data = bytes([head[0], head[1] | 0x80]) + head[2:] + bytes(4) + data
        self.writer.write(data)

    async def subscribe(self, filters: Iterable[str], qos: int) -> None:
        wanted = self.counts[Kind.SUBACK] + 1
        self.send(packet(0x82, b"\0\1" + b"".join(text(each) + bytes([qos]) for each in filters)))
        await self.until(Kind.SUBACK, wanted)

    async def _next_data(self) -> bytes:
        if not self._is_websocket:
            return await super()._next_data()
        _, size = await self._reader.readexactly(2)
        size = int.from_bytes(await self._reader.readexactly(2)) if size == 126 else size
        return await self._reader.readexactly(size)

    def _take(self, data: bytearray) -> int:
        start, answers = 0, []
        while (found := _span(data, start)) is not None:
            first, (at, start) = data[start], found
            self.counts[kind := first >> 4] += 1
            if kind == Kind.PUBLISH and first & 6:
                at += 2 + int.from_bytes(data[at : at + 2])
                answers.append(b"\x40\2" + data[at : at + 2])
            elif kind == Kind.PUBREC:
                answers.append(b"\x62\2" + data[at:start])
            elif (kind == Kind.CONNACK and data[at + 1]) or (
                kind == Kind.SUBACK and 0x80 in data[at + 2 : start]
            ):
                raise BenchmarkFailed(f"The node refused a client in its {Kind(kind).name}.")
        if answers:
            self.send(b"".join(answers))
        return start


def _span(data: bytearray, start: int) -> tuple[int, int] | None:
    """Return where a packet's content starts and ends, or None if the packet is incomplete."""
    size = 0
    for at in range(start + 1, len(data)):
        size |= (data[at] & 0x7F) << 7 * (at - start - 1)
        if data[at] < 0x80:
            return (at + 1, at + 1 + size) if at + 1 + size <= len(data) else None
    return None
