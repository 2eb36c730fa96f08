"""Reads a receiver's answer so that its status counts, whatever is wrong with the rest.

aiohttp reports no status if a header is malformed, or a bad chunk comes in the same packet as
the headers. The receiver has taken the event all the same, so the status line is read here too.
"""

import asyncio
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

from meshmq_node.rules.requests import Reply

HEAD_BYTES_MAX = 256 * 2**10
HEADERS_MAX = 4096

# A body that nobody needs is read only so that its connection can be used again.
_UNNEEDED_BODY_WAIT_S = 0.25
_UNNEEDED_BODY_BYTES_MAX = 64 * 2**10
_STATUS_LINE = re.compile(rb"[\r\n]{0,4}HTTP/1\.[01] {1,4}([1-9][0-9]{2})[ \r\n]")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_BODY_ANNOUNCED = re.compile(rb"\n(content-length: *[1-9]|transfer-encoding:)", re.IGNORECASE)


class StatusParser:
    """Finds the final status in the bytes of an answer, and measures what precedes its body."""

    def __init__(self) -> None:
        self.status = 0
        self.size = 0
        self.has_forbidden_body = False
        self._is_whole = False
        self._pending = bytearray()

    def feed(self, data: bytes) -> None:
        if self._is_whole:
            return
        searched = max(len(self._pending) - 2, 0)
        self._pending += data
        self.size += len(data)
        while found := _STATUS_LINE.match(self._pending):
            if (status := int(found[1])) >= 200:  # Any other is interim, and more will follow.
                self.status = status
            if not (end := _BLANK_LINE.search(self._pending, searched)):
                return
            if status == 204 and _BODY_ANNOUNCED.search(self._pending, 0, end.end()):
                self.has_forbidden_body = True
            del self._pending[: end.end()]
            searched = 0
            if self.status:
                self.size -= len(self._pending)
                self._is_whole, self._pending = True, bytearray()


class _Reading:
    def __init__(self, ends_at: float, needs_body: bool) -> None:
        self.head = StatusParser()
        self.deadline = asyncio.timeout_at(ends_at)
        self.is_over = False
        self._ends_at = ends_at
        self._needs_body = needs_body

    @property
    def is_decided(self) -> bool:
        status = self.head.status
        return bool(status) and not (self._needs_body and status < 300)

    def feed(self, data: bytes) -> None:
        was_decided = self.is_decided
        self.head.feed(data)
        if self.is_decided and not (was_decided or self.deadline.expired()):
            soon = asyncio.get_running_loop().time() + _UNNEEDED_BODY_WAIT_S
            self.deadline.reschedule(min(soon, self._ends_at))


_reading = ContextVar[_Reading]("reading")


class _Protocol(ResponseHandler):
    """Bytes past the end of an answer spoil the next answer on its connection.

    The receiver has then taken an event that is posted again. So once a receiver is seen to send
    such bytes, none of its connections is used twice.
    """

    def __init__(self, connector: "Connector") -> None:
        super().__init__(asyncio.get_running_loop())
        self._connector = connector
        self._current: _Reading | None = None
        self._is_reused = False

    def set_response_params(self, **parameters: Any) -> None:
        """aiohttp calls this in the task of each request, just before it sends the request."""
        self._is_reused, self._current = self._current is not None, _reading.get()
        super().set_response_params(**parameters)

    def data_received(self, data: bytes) -> None:
        if (reading := self._current) is not None and not reading.is_over:
            is_stray = self._is_reused and not (reading.head.size or data.startswith(b"H"))
            reading.feed(data)
            if is_stray or reading.head.has_forbidden_body:
                self._connector.gets_stray_bytes = True
            if self._connector.gets_stray_bytes:
                self.force_close()
            if reading.head.size > HEAD_BYTES_MAX:
                self.abort()
                return
        super().data_received(data)


class Connector(aiohttp.TCPConnector):
    """Its sessions must make every request through `ask`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.gets_stray_bytes = False
        # aiohttp has no public way to choose the protocol of its connections.
        protocol: Callable[[Connector], ResponseHandler] = _Protocol
        self._factory = partial(protocol, self)


async def _unless_answered(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp repeats a PUT or a GET whose connection is lost, even after its status has come."""
    if _reading.get().is_decided:
        raise aiohttp.ServerDisconnectedError
    return await send(request)


async def ask(
    session: aiohttp.ClientSession, ends_at: float, body_bytes_max: int | None, **request: Any
) -> Reply:
    """With `body_bytes_max`, a success must have a whole body. Otherwise the status is enough.

    Raises what aiohttp does, or TimeoutError once the loop's clock reaches `ends_at`.
    """
    reading, reply = _Reading(ends_at, needs_body=body_bytes_max is not None), None
    _reading.set(reading)
    limits = {"max_line_size": HEAD_BYTES_MAX, "max_field_size": HEAD_BYTES_MAX}
    options: dict[str, Any] = {"allow_redirects": False, "max_headers": HEADERS_MAX, **limits}
    options["middlewares"] = (_unless_answered,)
    try:
        async with reading.deadline, session.request(**request, **options) as response:
            reply = Reply(
                response.status,
                retry_after=response.headers.get("Retry-After", ""),
                content_type=response.headers.get("Content-Type"),
            )
            bytes_max = body_bytes_max or _UNNEEDED_BODY_BYTES_MAX
            content = bytearray()
            while len(content) <= bytes_max and (piece := await response.content.readany()):
                content += piece
            return reply._replace(body=bytes(content) if len(content) <= bytes_max else None)
    except Exception:
        if not reading.is_decided:
            raise
        return reply or Reply(reading.head.status)
    finally:
        reading.is_over = True
