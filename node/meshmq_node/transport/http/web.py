"""What all HTTP routes share: bounded bodies, and errors as JSON."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Middleware

from meshmq.errors import MeshMQError, Problem, invalid, nearest, quoted
from meshmq_node.gateway.gateway import Login
from meshmq_node.transport.http import limits
from meshmq_node.transport.http.origins import is_webhook_sender

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

LOGIN = web.RequestKey("login", Login)
# Checks the login again after the body is read, since a slow sender may have lost its rights by
# then.
CHECK_AGAIN = web.RequestKey[Callable[[], None]]("check-again")
OUTCOME = web.RequestKey("outcome", str)  # For the audit log, if there is more to say than "done".
ACCESS_TOKEN = "access_token"  # The parameter in which a webhook's sender may put its token.
_PARAMETERS = ("tenant",)
_OWN_PARAMETERS = web.AppKey("parameters", dict[Handler, tuple[str, ...]])
_BODY_SILENCE_S_MAX = 30.0

_STATUS_BY_CODE = {
    "login-failed": 401,
    "not-authorized": 403,
    "foreign-origin": 403,
    "user-not-found": 404,
    "profile-not-found": 404,
    "profile-in-use": 409,
    "rate-limited": 429,
    "queue-protected": 403,
    "site-not-listed": 403,
    "not-exported": 403,
    "tenant-protected": 403,
    "client-not-found": 404,
    "messages-would-be-lost": 409,
    "queue-not-found": 404,
    "exchange-not-found": 404,
    "exchange-protected": 403,
    "exchange-in-use": 409,
    "tenant-not-found": 404,
    "no-match": 404,
    "message-not-found": 404,
    "replay-log-not-found": 404,
    "replay-unavailable": 409,
    "request-timeout": 408,
    "queue-in-use": 409,
    "queue-locked": 409,
    "ambiguous-message": 409,
    "limit-reached": 409,
    "node-not-found": 404,
    "no-standby": 409,
    "not-standby": 409,
    "promotion-under-way": 409,
    "standby-behind": 409,
    "site-not-found": 404,
    "link-not-found": 404,
    "rule-not-found": 404,
    "receiver-not-found": 404,
    "topic-template-not-found": 404,
    "event-not-found": 404,
    "part-in-use": 409,
    "object-replaced": 409,
    "upgrade-unfinished": 409,
    "node-needed": 409,
    "membership-busy": 409,
    "consent-needed": 409,
    "stale-receipt": 409,
    "precondition-failed": 412,
    "body-too-large": 413,
    "idempotency-key-reused": 422,
    "headers-too-large": 431,
    "no-reply": 504,
    "outcome-unknown": 504,
}


def application(logins: Middleware) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json, limits.limits, logins, _known_parameters])
    app[_OWN_PARAMETERS] = {}
    logging.getLogger("aiohttp.server").addFilter(_hide_malformed_request)
    return app


def _hide_malformed_request(record: logging.LogRecord) -> bool:
    """Make aiohttp's error about a malformed request a warning, without the line that it quotes.

    That line may hold a password, and the fault is the client's and not the node's.
    """
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args, record.exc_info = "refused a malformed HTTP request", (), None
        record.levelno = min(record.levelno, logging.WARNING)
        record.levelname = logging.getLevelName(record.levelno)
    return True


def json_response(document: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(document) + b"\n"
    return web.Response(body=body, status=status, content_type="application/json")


def error_response(problem: Problem, status: int | None = None) -> web.Response:
    is_malformed = problem.code.startswith(("invalid-", "unsupported-"))
    status = status or _STATUS_BY_CODE.get(problem.code, 400 if is_malformed else 503)
    response = json_response(msgspec.structs.asdict(problem), status)
    if status == 401:
        response.headers["WWW-Authenticate"] = 'Basic realm="MeshMQ", charset="UTF-8"'
    elif status == 429 or problem.code == "overloaded":
        response.headers["Retry-After"] = "1"  # Rate limits are renewed within a second.
    return response


@web.middleware
def _known_parameters(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
    if (unserved := request.match_info.http_exception) is not None:
        raise unserved  # Report a wrong path or method before any wrong parameter.
    if has_parameters(request):
        own = request.app[_OWN_PARAMETERS].get(request.match_info.handler)
        if own or request.method not in ("GET", "HEAD"):
            _check_parameters(request, own or _PARAMETERS)
    return handler(request)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except MeshMQError as error:
        response = error_response(error.problem)
        if response.status == 401 and is_console(request):  # Basic opens the browser's own dialog.
            response.headers["WWW-Authenticate"] = 'Bearer realm="MeshMQ"'
        return response
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        message = f"{quoted(request.path)} does not take {request.method}."
        response = error_response(Problem("method-not-allowed", message, f"Use {allowed}."), 405)
        response.headers["Allow"] = allowed
        return response
    except web.HTTPNotFound:
        remedy = "Publish to /TOPIC/<topic>, or see /api/v1/site. In a name, write '/' as %2F."
        message = f"There is nothing at {quoted(request.path)}."
        if request.method == "POST":
            message += " It looks like a misspelt call, so it was not taken for a topic."
        return error_response(Problem("not-found", message, remedy), 404)


def _check_parameters(request: web.Request, known: tuple[str, ...]) -> None:
    """Refuse unknown parameters, or a misspelt `tenant` would act on the default tenant."""
    # The webhook specification of CloudEvents lets a sender add parameters of its own.
    is_webhook = ACCESS_TOKEN in known and (
        ACCESS_TOKEN in request.query or is_webhook_sender(request.headers)
    )
    for name in request.query:
        if name not in known and (not is_webhook or _is_misspelt(name, known)):
            message = f"There is no parameter {quoted(name)}. Nothing was stored or changed."
            remedy = f"Did you mean {nearest(name, known)!r}? In a name, write '?' as %3F."
            raise invalid("setting", message, remedy)


def _is_misspelt(name: str, known: tuple[str, ...]) -> bool:
    return bool(nearest(name, known, 0.8))


def has_parameters(request: web.Request) -> bool:
    """Ask this first on a busy route, since `request.query` is slow to make even when empty."""
    return bool(request.rel_url.raw_query_string)


def is_publishing(request: web.Request) -> bool:
    """Whether a request publishes, or is the handshake that a webhook's sender makes first."""
    return ACCESS_TOKEN in request.app[_OWN_PARAMETERS].get(request.match_info.handler, ())


def is_console(request: web.Request) -> bool:
    """Whether the console sent a request. Only then is a cookie accepted.

    Another site's page cannot make a browser send this header.
    """
    return request.headers.get("X-Requested-With") == "MeshMQ"


def login_of(request: web.Request) -> Login:
    return request[LOGIN]


def path_after(request: web.Request, levels: int) -> str:
    """Return the rest of the path, decoded once. Invalid UTF-8 is kept for checks to report."""
    raw = request.rel_url.raw_path.split("/", levels + 1)[-1]
    return unquote(raw, errors="surrogateescape")


async def read_body(
    request: web.Request, bytes_max: int, too_large: Callable[[int], Problem]
) -> bytes:
    """A declared length is checked before anything is read, and a chunked body as it comes."""
    content, declared = request.content, request.content_length or 0
    if declared > bytes_max:
        raise MeshMQError(too_large(declared))
    arrived = min(content.total_bytes, declared)
    if declared:
        await limits.reserve_body(request, arrived, declared)
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # Otherwise aiohttp thinks that the response has begun.
    pieces: list[bytes] = []
    size = 0
    try:
        while piece := content.read_nowait() or await _next_piece(content):
            pieces.append(piece)
            size += len(piece)
            if size > bytes_max:
                raise MeshMQError(too_large(size))
            if size > arrived:
                await limits.reserve_body(request, size, declared or 1 << size.bit_length())
        if not declared:
            await limits.reserve_body(request, size, size)
        if CHECK_AGAIN in request:
            request[CHECK_AGAIN]()
        return b"".join(pieces)
    except TimeoutError:
        message = f"The body stopped coming for {_BODY_SILENCE_S_MAX:g} s. Nothing was stored."
        raise MeshMQError(Problem("request-timeout", message, "Send it again.")) from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise invalid("body", "The body was cut short or malformed. Nothing was stored.") from None
    finally:
        # The stream's error refers to this frame, and would keep the pieces until a garbage
        # collection.
        pieces.clear()


async def _next_piece(content: StreamReader) -> bytes:
    """Wait for more of a body, and return nothing at its end. Raises TimeoutError."""
    if content.at_eof():
        return b""
    async with asyncio.timeout(_BODY_SILENCE_S_MAX):
        return await content.readany()


async def _leave_to_handler(request: web.Request) -> None:
    """Stop aiohttp from sending 100 Continue. `read_body` does, after checking login and length."""


def route(method: str, path: str, handler: Handler) -> web.RouteDef:
    options: dict[str, Any] = {"expect_handler": _leave_to_handler}
    return web.RouteDef(method, path, handler, options)


def add_strict_route(
    app: web.Application,
    method: str,
    path: str | web.Resource,
    handler: Handler,
    parameters: tuple[str, ...],
) -> None:
    """Add a route that accepts only these parameters and this method, so a GET serves no HEAD."""
    resource = app.router.add_resource(path) if isinstance(path, str) else path
    resource.add_route(method, handler, expect_handler=_leave_to_handler)
    app[_OWN_PARAMETERS][handler] = parameters
