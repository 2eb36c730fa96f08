"""SEMP v2, Solace's management API, served by the same services as /api/v1.

This module has the HTTP handler. Read resolver.py next, which follows a path to an object, and
kinds.py, which has the base class of each kind of object. vpns.py lists the kinds in a VPN.

An object's attributes are translated into MeshMQ's settings. Those that no setting holds are stored
beside the object in a note (statemachine/semp_notes.py), so that they can be read back.
"""

from collections.abc import Awaitable
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlencode

import msgspec
from aiohttp import web

from meshmq_node.admin.semp import errors, queries
from meshmq_node.admin.semp.attributes import Values
from meshmq_node.admin.services import request_bodies
from meshmq_node.admin.services.management import Management
from meshmq_node.admin.services.messages import MessageManagement
from meshmq_node.admin.services.queues import QueueManagement
from meshmq_node.admin.services.replays import ReplayManagement
from meshmq_node.admin.services.rules import RuleManagement
from meshmq_node.admin.services.users import UserManagement
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.transport.http.web import (
    Handler,
    add_strict_route,
    json_response,
    login_of,
    read_body,
)

if TYPE_CHECKING:
    from meshmq_node.admin.semp.resolver import Resolver

_BASE = "/SEMP/v2/"


def install(
    app: web.Application, management: Management, users: UserManagement, gateway: Gateway
) -> None:
    """Call this after the authentication middlewares are added, because it rewords their errors."""

    @cache
    def resolver() -> "Resolver":
        # Imported here, so that a node that is never sent SEMP does not hold its tables in memory.
        from meshmq_node.admin.semp.kinds import Services
        from meshmq_node.admin.semp.resolver import Resolver

        queues = QueueManagement(management)
        messages = MessageManagement(management, queues, gateway)
        replays = ReplayManagement(management, queues, messages, gateway)
        rules = RuleManagement(management, gateway)
        return Resolver(Services(gateway, management, queues, messages, replays, users, rules))

    async def handle(request: web.Request) -> web.Response:
        from meshmq_node.admin.semp.resolver import Request

        raw = request.rel_url.raw_path.removesuffix("/").split("/")[3:] or [""]
        levels = [unquote(each, errors="surrogateescape") for each in raw]
        base = _origin(request) + _BASE + levels[0]
        body = await read_body(request, request_bodies.BYTES_MAX, request_bodies.too_large)
        parts, meta = await resolver().answer(
            Request(request.method, login_of(request), base, levels, request.query, body)
        )
        if paging := meta.get("paging"):
            query = urlencode({**request.query, "cursor": paging["cursorQuery"]})
            paging["nextPageUri"] = f"{_origin(request)}{request.rel_url.raw_path}?{query}"
        return _enveloped(request, 200, parts, meta)

    add_strict_route(app, "*", _BASE + r"{rest:[\s\S]*}", handle, ("tenant", *queries.PARAMETERS))
    app.middlewares.insert(0, _errors_in_envelope)


@web.middleware
def _errors_in_envelope(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
    is_semp = request.path.split("/", 2)[1:2] == ["SEMP"]
    return _reworded(request, handler) if is_semp else handler(request)


async def _reworded(request: web.Request, handler: Handler) -> web.StreamResponse:
    response = await handler(request)
    if response.status < 400:
        return response
    if not (isinstance(response, web.Response) and isinstance(response.body, bytes)):
        return response
    problem = msgspec.json.decode(response.body)
    http_status, number, status = errors.translated(problem["code"], response.status)
    description = f"{problem['message']} {problem['remedy']}".rstrip()
    error = {"code": number, "description": description, "status": status}
    enveloped = _enveloped(request, http_status, {}, {"error": error})
    if challenge := response.headers.get("WWW-Authenticate"):
        enveloped.headers["WWW-Authenticate"] = challenge
    return enveloped


def _enveloped(request: web.Request, status: int, parts: Values, meta: Values) -> web.Response:
    """Wrap a response in SEMP's envelope.

    An error does not repeat the query, which may hold the secret `opaquePassword`.
    """
    target = request.raw_path if status == 200 else request.rel_url.raw_path
    asked = {"method": request.method, "uri": _origin(request) + _valid_utf8(target)}
    return json_response(
        parts | {"meta": meta | {"request": asked, "responseCode": status}}, status
    )


def _origin(request: web.Request) -> str:
    return (
        f"{'https' if request.secure else 'http'}://{_valid_utf8(request.headers.get('Host', ''))}"
    )


def _valid_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()
