"""Reads a receiver's response, so that its status counts even if the rest is malformed.

aiohttp parses the response, but it reports no status if a header is malformed, or if a bad chunk
arrives in the same packet as the headers. The receiver has accepted the event all the same, and a
retry would post it twice. That is why the status line is also parsed by hand here.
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

_RESPONSE_HEAD_BYTES_MAX = 256 * 2**10
_HEADERS_MAX = 4096

# A body that nobody needs is read only so that its connection can be used again.
_UNNEEDED_BODY_WAIT_S = 0.25
_UNNEEDED_BODY_BYTES_MAX = 64 * 2**10
_STATUS_LINE = re.compile(rb"[\r\n]{0,4}HTTP/1\.[01] {1,4}([1-9][0-9]{2})[ \r\n]")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_BODY_ANNOUNCED = re.compile(rb"\n(content-length: *[1-9]|transfer-encoding:)", re.IGNORECASE)


class StatusParser:
    """Finds the final status in the bytes of a response, and measures the response's head."""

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
            if (status := int(found[1])) >= 200:  # A 1xx status is interim, and another follows.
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


class _ResponseState:
    """The state of the response to one request, including the deadline for reading it."""

    def __init__(self, ends_at: float, needs_body: bool) -> None:
        self.head = StatusParser()
        self.deadline = asyncio.timeout_at(ends_at)
        self.is_over = False
        self._ends_at = ends_at
        self._needs_body = needs_body

    @property
    def is_decided(self) -> bool:
        """Whether the status alone settles the outcome, so that the body is not needed."""
        status = self.head.status
        return bool(status) and not (self._needs_body and status < 300)

    def feed(self, data: bytes) -> None:
        was_decided = self.is_decided
        self.head.feed(data)
        if self.is_decided and not (was_decided or self.deadline.expired()):
            soon = asyncio.get_running_loop().time() + _UNNEEDED_BODY_WAIT_S
            self.deadline.reschedule(min(soon, self._ends_at))


_response_state = ContextVar[_ResponseState]("response_state")


class _Protocol(ResponseHandler):
    """Shows the raw bytes of each response to a StatusParser, and watches for stray bytes.

    Bytes past the end of one response corrupt the next response on that connection, and an event
    that the receiver has accepted is then posted again. So once a receiver is seen to send such
    bytes, none of its connections is reused.
    """

    def __init__(self, connector: "Connector") -> None:
        super().__init__(asyncio.get_running_loop())
        self._connector = connector
        self._current: _ResponseState | None = None
        self._is_reused = False

    def set_response_params(self, **parameters: Any) -> None:
        """aiohttp calls this in the task of each request, just before it sends the request."""
        self._is_reused, self._current = self._current is not None, _response_state.get()
        super().set_response_params(**parameters)

    def data_received(self, data: bytes) -> None:
        if (state := self._current) is not None and not state.is_over:
            is_stray = self._is_reused and not (state.head.size or data.startswith(b"H"))
            state.feed(data)
            if is_stray or state.head.has_forbidden_body:
                self._connector.gets_stray_bytes = True
            if self._connector.gets_stray_bytes:
                self.force_close()
            if state.head.size > _RESPONSE_HEAD_BYTES_MAX:
                self.abort()
                return
        super().data_received(data)


class Connector(aiohttp.TCPConnector):
    """A connector that uses `_Protocol`. Its sessions must send only through `send_request`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.gets_stray_bytes = False
        # aiohttp has no public way to choose the protocol of its connections.
        protocol: Callable[[Connector], ResponseHandler] = _Protocol
        self._factory = partial(protocol, self)


async def _unless_answered(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Stop aiohttp from repeating a PUT or a GET that lost its connection after the status."""
    if _response_state.get().is_decided:
        raise aiohttp.ServerDisconnectedError
    return await send(request)


async def send_request(
    session: aiohttp.ClientSession, ends_at: float, body_bytes_max: int | None, **request: Any
) -> Reply:
    """Send one request, and return its reply.

    With `body_bytes_max`, a success counts only if its whole body arrives. Otherwise the status is
    enough. Raises aiohttp's errors, or TimeoutError once the loop's clock reaches `ends_at`.
    """
    state, reply = _ResponseState(ends_at, needs_body=body_bytes_max is not None), None
    _response_state.set(state)
    limits = {"max_line_size": _RESPONSE_HEAD_BYTES_MAX, "max_field_size": _RESPONSE_HEAD_BYTES_MAX}
    options: dict[str, Any] = {"allow_redirects": False, "max_headers": _HEADERS_MAX, **limits}
    options["middlewares"] = (_unless_answered,)
    try:
        async with state.deadline, session.request(**request, **options) as response:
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
        if not state.is_decided:
            raise
        return reply or Reply(state.head.status)
    finally:
        state.is_over = True
