"""Holds HTTP requests open, within limits on their number and on how slowly a client reads."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from aiohttp import web

from meshmq.errors import MeshMQError, Problem
from meshmq_node.transport.http import limits

WAITS_MAX = 10_000
_POLL_S = 0.5  # aiohttp does not tell a handler that its client has gone.
_STALL_S_MAX = 30.0
_PIECE_BYTES = 2**16
_MESSAGE_COST_S = 0.00003  # The cost of encoding one message as JSON.
_PIECE_COST_S = 0.0001

_TOO_MANY = Problem(
    "overloaded",
    f"This node already holds {WAITS_MAX:,} requests open. Nothing was stored or changed.",
    "Try another node.",
)
_STOPPING = Problem("node-stopping", "This node is stopping.", "Try another node.")
_GONE = Problem("client-gone", "The client has closed its side of the connection.")


class Wait:
    def __init__(self, request: web.Request) -> None:
        self.is_stopping = False
        self.throttle = limits.throttle_for(request)
        self._request = request
        self._notified = asyncio.Event()

    def notify(self) -> None:
        self._notified.set()

    async def wait_for_scheduler(self, messages: int) -> None:
        await limits.wait_for_scheduler(self._request, _PIECE_COST_S + messages * _MESSAGE_COST_S)

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Return whether the condition came true in time.

        Raises MeshMQError if the client disconnects or the node stops.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while True:
            transport = self._request.transport
            if transport is None or transport.is_closing():
                raise MeshMQError(_GONE)
            if self.is_stopping:
                raise MeshMQError(_STOPPING)
            if condition():
                return True
            if (left_s := deadline - loop.time()) <= 0:
                return False
            self._notified.clear()
            timer = loop.call_later(min(left_s, _POLL_S), self.notify)
            await self._notified.wait()
            timer.cancel()

    async def send(self, response: web.StreamResponse, data: bytes) -> None:
        """Send data. If the client leaves or stops reading, close it and raise ConnectionError."""
        await response.prepare(self._request)
        view = memoryview(data)
        self.throttle.output.add(len(data))
        try:
            for start in range(0, len(view), _PIECE_BYTES):
                async with asyncio.timeout(_STALL_S_MAX):
                    await response.write(view[start : start + _PIECE_BYTES])
                await self.wait_for_scheduler(0)
        except TimeoutError:
            if (transport := self._request.transport) is not None:
                transport.abort()
            raise ConnectionResetError from None
        finally:
            self.throttle.output.add(-len(data))


class Waits:
    def __init__(self) -> None:
        self._open: set[Wait] = set()
        self._is_stopping = False

    @contextlib.contextmanager
    def open(self, request: web.Request) -> Iterator[Wait]:
        """Raises MeshMQError."""
        if self._is_stopping or len(self._open) >= WAITS_MAX:
            raise MeshMQError(_STOPPING if self._is_stopping else _TOO_MANY)
        self._open.add(wait := Wait(request))
        try:
            yield wait
        finally:
            self._open.remove(wait)

    def stop(self) -> None:
        self._is_stopping = True
        for wait in self._open:
            wait.is_stopping = True
            wait.notify()
