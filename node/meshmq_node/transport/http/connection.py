"""One HTTP connection: limits the head of each request, and answers what cannot be parsed."""

import asyncio
import re

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import BadHttpMessage, HttpProcessingError, LineTooLong

from meshmq.errors import Problem
from meshmq_node.transport.http.web import error_response

# This is large because an identity provider that lists a user's groups issues tokens of tens of
# kilobytes.
_LINE_BYTES_MAX = 2**16
_HEADERS_MAX = 128
_HEAD_BYTES_MAX = 2**20
_IDLE_S_MAX = 75

# The parser gives its reason first, and then quotes the line, which may hold a password.
_REASON = re.compile(r"[A-Z][\w' /-]{0,80}(?=:|\.?$)")
_TOO_LARGE = Problem(
    "headers-too-large",
    f"A request may have {_HEADERS_MAX} headers, and {_HEAD_BYTES_MAX:,} bytes of them. Each "
    f"header, and the URL, may have {_LINE_BYTES_MAX:,}. Nothing was stored or changed.",
    "Move data into the body, or ask the token's issuer for fewer claims.",
)


class HttpConnection(web.RequestHandler):
    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # None is documented, but not annotated.
            auto_decompress=False,  # Bodies are opaque, so one that is compressed stays so.
            keepalive_timeout=_IDLE_S_MAX,
            max_line_size=_LINE_BYTES_MAX,
            max_field_size=_LINE_BYTES_MAX,
            max_headers=_HEADERS_MAX,
        )
        self._body: StreamReader | None = None  # The body of the latest request.
        self._head_bytes = 0

    def data_received(self, data: bytes) -> None:
        """Limit the size of a request's head, as aiohttp limits each line but not their sum.

        Bytes count towards the head if they yield neither a new request nor more of a body.
        """
        body = self._body
        body_bytes = 0 if body is None else body.total_bytes
        requests = self._request_count
        super().data_received(data)
        if self._request_count != requests:
            self._body, self._head_bytes = self._messages[-1][1], 0
        elif body is not None and body.total_bytes != body_bytes:
            self._head_bytes = 0
        else:
            self._head_bytes += len(data)
        if self._head_bytes <= _HEAD_BYTES_MAX:
            return
        if body is None or body.is_eof():
            # A zero byte is invalid in a head, so the parser fails, and aiohttp sends the error
            # after its answers to earlier requests.
            super().data_received(b"\0")
        else:
            self.force_close()  # These are the trailers of a chunked body.

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        response = super().handle_error(request, status, exc, message)
        if isinstance(exc, HttpProcessingError):
            is_large = self._head_bytes > _HEAD_BYTES_MAX or _is_over_limit(exc)
            response = error_response(_TOO_LARGE if is_large else _malformed(exc))
            response.force_close()
        return response


def _is_over_limit(error: HttpProcessingError) -> bool:
    is_many = type(error) is BadHttpMessage and error.message.startswith("Too many headers")
    return is_many or isinstance(error, LineTooLong)


def _malformed(error: HttpProcessingError) -> Problem:
    reason = f": {found[0]}" if (found := _REASON.match(error.message)) else ""
    message = f"The request is not valid HTTP{reason}. Nothing was stored or changed."
    return Problem("invalid-request", message, "In a URL, write a space as %20.")
