"""HTTP auth: checks each request's origin, login and role before it reaches its route."""

import asyncio
import base64
import contextlib
from collections.abc import Iterator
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
from meshmq_node.gateway.security.login import METRICS_TOKEN, Credentials, Login
from meshmq_node.statemachine.access.users import ADMIN
from meshmq_node.transport import tls, waiting, websockets
from meshmq_node.transport.http import limits, origins
from meshmq_node.transport.http.cookies import TOKEN_PREFIX, Cookies
from meshmq_node.transport.http.web import (
    ACCESS_TOKEN,
    CHECK_AGAIN,
    LOGIN,
    OUTCOME,
    Handler,
    error_response,
    is_console,
    is_publishing,
)

OPEN_PATHS = ("/healthz", "/readyz", "/", "/session")
OPEN_FOLDER = "/console/"
_LOGIN_S_MAX = 15.0


def origin_check(gateway: Gateway, own_host: str) -> Middleware:
    """Refuse requests from other sites' web pages. Put this first, even before WebSockets."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open, headers = gateway.authenticator.is_open, request.headers
        # A WebSocket protocol has its own login, which a browser never supplies automatically. A
        # browser does supply a client certificate, so a request with one is not exempt.
        is_exempt = (
            not is_open
            and (request.path in ("/", "/mqtt", "/amqp") or websockets.is_upgrade(request))
            and not tls.certificate_name(request.transport)
        )
        is_page = request.path == "/" and request.method == "GET" and "Upgrade" not in headers
        if (
            problem := None
            if is_exempt
            else origins.refusal(headers, own_host, is_open=is_open, is_page=is_page)
        ):
            action = f"{request.method} {request.rel_url.raw_path}"
            gateway.access.auditor.refusal(
                "denial", "", "", request.remote or "", action, problem.code
            )
            return error_response(problem)
        return await handler(request)

    return check


def login_check(gateway: Gateway, cookies: Cookies) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in OPEN_PATHS or request.rel_url.raw_path.startswith(OPEN_FOLDER):
            return await handler(request)
        if _is_anonymous_handshake(request):
            await limits.wait_for_scheduler(request)
            return await handler(request)
        login = request[LOGIN] = await log_in(gateway, cookies, request)
        # This token works only for /metrics, and has no user whose rights could change.
        if login.method == METRICS_TOKEN:
            return await handler(request)
        if gateway.queries.has_tenant(login.tenant):
            limits.throttle_for(request).set_tenant(login.tenant)
        await limits.wait_for_scheduler(request)
        levels = [
            unquote(each, errors="surrogateescape") for each in request.rel_url.raw_path.split("/")
        ]
        is_management = levels[1:2] in (["api"], ["SEMP"])
        rest = levels[3:] if levels[1:2] == ["api"] else levels[1:]

        def check_again() -> None:
            gateway.wake()
            if problem := gateway.access.lapse(login):
                raise MeshMQError(problem)
            if is_management:
                permissions.check(gateway.access, login, request.method, rest)

        request[CHECK_AGAIN] = check_again
        with _registered(gateway, request, login):
            if not is_management:
                response = await handler(request)
                if ACCESS_TOKEN in request.query and not response.prepared:
                    response.headers["Cache-Control"] = "private"  # As RFC 6750 asks.
                return response
            source, path = request.remote or "", request.rel_url.raw_path
            with permissions.audited(
                gateway.access, login, request.method, rest, source, path
            ) as outcome:
                response = await handler(request)
                success = request.get(OUTCOME, "done")
                outcome.text = success if response.status < 400 else f"status {response.status}"
                return response

    return check


def _is_anonymous_handshake(request: web.Request) -> bool:
    if request.method != "OPTIONS" or not is_publishing(request):
        return False
    given = credentials(request)
    return not (given.user or given.password or given.certificate)


@contextlib.contextmanager
def _registered(gateway: Gateway, request: web.Request, login: Login) -> Iterator[None]:
    """Register a running request. A stream or long poll counts as a connection.

    Such a request is cut off if its login ends.
    """

    def end(_: Problem) -> None:
        if is_long_lived and request.transport is not None:
            request.transport.abort()

    is_long_lived = request.path.lower().startswith(("/events/", "/pull/")) and not is_publishing(
        request
    )
    facts = "rest", request.remote or ""
    if problem := gateway.access.enter(end, login, end, *facts, is_connection=is_long_lived):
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
