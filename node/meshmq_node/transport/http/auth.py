"""HTTP auth: checks each request's origin, login and role before it reaches its route."""

import asyncio
import base64
import contextlib
from collections.abc import Awaitable, Iterator
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Middleware

from meshmq.errors import MeshMQError, Problem
from meshmq.futures import resolve
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security import permissions
from meshmq_node.gateway.security.bearer import token_in
from meshmq_node.gateway.security.login import METRICS_TOKEN, NOT_CAUGHT_UP, Credentials, Login
from meshmq_node.statemachine.access.users import ADMIN
from meshmq_node.transport import tls, waiting, websockets
from meshmq_node.transport.http import limits, origins
from meshmq_node.transport.http.cookies import TOKEN_PREFIX, Cookies
from meshmq_node.transport.http.recent_logins import RecentLogins
from meshmq_node.transport.http.web import (
    ACCESS_TOKEN,
    CHECK_AGAIN,
    LOGIN,
    OUTCOME,
    Handler,
    error_response,
    has_parameters,
    is_console,
    is_publishing,
)

OPEN_PATHS = ("/healthz", "/readyz", "/", "/session")
OPEN_FOLDER = "/console/"
_LOGIN_S_MAX = 15.0


def origin_check(gateway: Gateway, own_host: str) -> Middleware:
    """Refuse requests from other sites' web pages. Put this first, even before WebSockets."""

    def is_exempt(request: web.Request) -> bool:
        # A WebSocket protocol has its own login, which a browser never supplies automatically. A
        # browser does supply a client certificate, so a request with one is not exempt.
        return (
            not gateway.authenticator.is_open
            and (request.path in ("/", "/mqtt", "/amqp") or websockets.is_upgrade(request))
            and not tls.certificate_name(request.transport)
        )

    async def refuse(request: web.Request, problem: Problem) -> web.StreamResponse:
        action = f"{request.method} {request.rel_url.raw_path}"
        gateway.access.auditor.refusal("denial", "", "", request.remote or "", action, problem.code)
        return error_response(problem)

    @web.middleware
    def check(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
        is_open, headers = gateway.authenticator.is_open, request.headers
        is_page = request.method == "GET" and request.path == "/" and "Upgrade" not in headers
        problem = origins.refusal(headers, own_host, is_open=is_open, is_page=is_page)
        if problem is None or is_exempt(request):
            return handler(request)
        return refuse(request, problem)

    return check


def login_check(gateway: Gateway, cookies: Cookies) -> Middleware:
    recent = RecentLogins(gateway.authenticator, partial(log_in, gateway, cookies))

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in OPEN_PATHS or request.rel_url.raw_path.startswith(OPEN_FOLDER):
            return await handler(request)
        if _is_anonymous_handshake(request):
            await limits.wait_for_scheduler(request)
            return await handler(request)
        login = request[LOGIN] = recent.find(request) or await recent.check(request)
        # This token works only for /metrics, and has no user whose rights could change.
        if login.method == METRICS_TOKEN:
            return await handler(request)
        if gateway.queries.has_tenant(login.tenant):
            limits.throttle_for(request).set_tenant(login.tenant)
        publishes = is_publishing(request)
        cost_s = limits.PUBLISH_COST_S if publishes else limits.REQUEST_COST_S
        await limits.wait_for_scheduler(request, cost_s)
        request[CHECK_AGAIN] = lambda: _check_lapse(gateway, login)
        if not (login.is_operator or gateway.access.knows_users):
            raise MeshMQError(NOT_CAUGHT_UP)
        _check_lapse(gateway, login)
        if publishes:
            response = await handler(request)
        elif request.path.lower().startswith(("/events/", "/pull/")):
            with _as_connection(gateway, request, login):
                response = await handler(request)
        elif (levels := _management_levels(request)) is not None:
            return await _manage(gateway, request, handler, levels)
        else:
            response = await handler(request)
        if has_parameters(request) and ACCESS_TOKEN in request.query and not response.prepared:
            response.headers["Cache-Control"] = "private"  # As RFC 6750 asks.
        return response

    return check


def _check_lapse(gateway: Gateway, login: Login) -> None:
    gateway.wake()
    if problem := gateway.access.lapse(login):
        raise MeshMQError(problem)


def _management_levels(request: web.Request) -> list[str] | None:
    """Return the levels by which a management call's rights are judged, if it is one."""
    levels = [
        unquote(each, errors="surrogateescape") for each in request.rel_url.raw_path.split("/")
    ]
    if levels[1:2] == ["api"]:
        return levels[3:]
    return levels[1:] if levels[1:2] == ["SEMP"] else None


async def _manage(
    gateway: Gateway, request: web.Request, handler: Handler, levels: list[str]
) -> web.StreamResponse:
    """Authorize a management call, run it, and audit it."""
    access, login = gateway.access, request[LOGIN]

    def check_again() -> None:
        _check_lapse(gateway, login)
        permissions.check(access, login, request.method, levels)

    request[CHECK_AGAIN] = check_again
    source, path = request.remote or "", request.rel_url.raw_path
    with permissions.audited(access, login, request.method, levels, source, path) as outcome:
        response = await handler(request)
        success = request.get(OUTCOME, "done")
        outcome.text = success if response.status < 400 else f"status {response.status}"
        return response


def _is_anonymous_handshake(request: web.Request) -> bool:
    if request.method != "OPTIONS" or not is_publishing(request):
        return False
    given = credentials(request)
    return not (given.user or given.password or given.certificate)


@contextlib.contextmanager
def _as_connection(gateway: Gateway, request: web.Request, login: Login) -> Iterator[None]:
    """Count a stream or a long poll as a connection, and cut it off if its login ends."""

    def end(_: Problem) -> None:
        if request.transport is not None:
            request.transport.abort()

    if problem := gateway.access.enter(end, login, end, "rest", request.remote or ""):
        raise MeshMQError(problem)
    try:
        yield
    finally:
        gateway.access.leave(end)


async def log_in(gateway: Gateway, cookies: Cookies, request: web.Request) -> Login:
    """Raises MeshMQError."""
    given = credentials(request)
    may_use_cookie = is_console(request) and "Authorization" not in request.headers
    cookie = cookies.joined(request.cookies) if may_use_cookie else ""
    if cookie.startswith(TOKEN_PREFIX):
        tenant, _, token = cookie.removeprefix(TOKEN_PREFIX).partition(":")
        given = replace(given, password=unquote(token), tenant=given.tenant or tenant)
    elif cookie:
        if (password := cookies.password_behind(cookie)) is not None:
            result = await _check(gateway, replace(given, user=ADMIN, password=password))
            if isinstance(result, Problem) and result.code != "login-failed":
                raise MeshMQError(result)
        gateway.wake()
        if isinstance(login := cookies.verify(cookie, given.tenant, given.client_id), Problem):
            raise MeshMQError(login)
        return replace(login, source=given.source)
    if isinstance(result := await _check(gateway, given), Problem):
        raise MeshMQError(result)
    return result


async def _check(gateway: Gateway, given: Credentials) -> Login | Problem:
    future: asyncio.Future[Login | Problem] = asyncio.get_running_loop().create_future()
    gateway.wake()
    gateway.authenticator.check(given, partial(resolve, future))
    try:
        return future.result() if future.done() else await asyncio.wait_for(future, _LOGIN_S_MAX)
    except TimeoutError:
        return waiting.OVERLOADED


def credentials(request: web.Request) -> Credentials:
    user, password = _user_and_password(request)
    source, certificate = request.remote or "", tls.certificate_name(request.transport)
    tenant = request.query.get("tenant", "")
    client_id = f"{'console' if is_console(request) else 'http'}-{source}"
    is_scrape = request.rel_url.raw_path == "/metrics"
    connection = str(request.get_extra_info("peername"))
    return Credentials(
        user, password, tenant, client_id, source, certificate, is_scrape, "http", connection
    )


def _user_and_password(request: web.Request) -> tuple[str, str]:
    """Return the user and the password of a request. A token is a password with no user."""
    scheme, _, rest = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        return _basic(rest)
    token = rest.strip()
    if not is_publishing(request):
        return "", token
    token = token or request.query.get(ACCESS_TOKEN, "")
    # Many senders of webhooks can only be given a fixed token, so "user:password" is accepted as
    # one.
    user, colon, password = token.partition(":")
    return (user, password) if colon and not token_in(token) else ("", token)


def _basic(encoded: str) -> tuple[str, str]:
    try:
        raw = base64.b64decode(encoded)
    except ValueError:
        # Empty credentials might be let in as anonymous, so return some that will fail.
        return "", encoded
    try:
        text = raw.decode()
    except UnicodeError:
        text = raw.decode("latin-1")  # Many HTTP libraries still send this encoding.
    user, _, password = text.partition(":")
    return user, password
