"""Clients that do only what a test tells them: no heartbeats, no reading ahead, no resending."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator
from typing import Any

from meshmq import wire
from meshmq_node.tools.local import LocalNode
from tests.support.waiting import DEADLINE_S

PREAMBLE = wire.reader().preamble


class Raw:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self._frames = wire.reader(2**26)

    def send(self, *frames: wire.Frame) -> None:
        self.writer.write(b"".join(map(wire.encode, frames)))

    async def expect(self, kind: type) -> Any:
        """Return the next native frame of this kind, and skip all before it."""
        async with asyncio.timeout(DEADLINE_S):
            while True:
                while (payload := self._frames.take()) is None:
                    data = await self.reader.read(2**20)
                    assert data, f"the node hung up before sending {kind}"
                    self._frames.feed(data)
                if isinstance(frame := wire.decode(wire.node_frames, payload), kind):
                    return frame
                assert not isinstance(frame, wire.Goodbye), frame

    async def response(self) -> tuple[int, Any]:
        """Return the status of the next HTTP response, and its body: parsed, if it is JSON."""
        async with asyncio.timeout(DEADLINE_S):
            status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().splitlines()
            headers = dict(line.lower().split(": ", 1) for line in lines if line)
            body = await self.reader.readexactly(int(headers.get("content-length", 0)))
        is_json = "json" in headers.get("content-type", "")
        return int(status.split()[1]), json.loads(body) if is_json else body


@contextlib.asynccontextmanager
async def dialled(node: LocalNode, port: int, data: bytes = b"") -> AsyncIterator[Raw]:
    reader, writer = await asyncio.open_connection(node.host, port)
    try:
        writer.write(data)
        yield Raw(reader, writer)
    finally:
        writer.transport.abort()


@contextlib.asynccontextmanager
async def logged_in(
    node: LocalNode, producer: bytes | None = None, *, patient: bool = True
) -> AsyncIterator[Raw]:
    """Unless `patient` is false, the node is asked to put up with the lack of heartbeats."""
    timeout_ms = 600_000 if patient else 0
    hello = wire.Hello("raw", producer or os.urandom(16), heartbeat_timeout_ms=timeout_ms)
    async with dialled(node, node.port, PREAMBLE + wire.encode(hello)) as raw:
        await raw.expect(wire.Welcome)
        yield raw
