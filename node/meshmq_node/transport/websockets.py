"""Serves the protocol handlers over WebSocket, on the HTTP port.

After the handshake the socket is taken away from aiohttp. Its own WebSockets would keep a task, a
parser and a queue for each idle client, and would buffer a whole message before the login.
"""

import asyncio
import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from meshmq.errors import Problem
from meshmq_node.transport.connection import Connection
from meshmq_node.transport.http.web import error_response
from meshmq_node.transport.sockets import HandlerFactory, Sockets
from meshmq_node.transport.websocket_connection import WebSocketConnection

_ACCEPT_SUFFIX = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


@dataclass(frozen=True, slots=True)
class WebSocketRoute:
    """A protocol that is served at `path`, and at any path if the client names its subprotocol."""

    path: str
    subprotocols: tuple[str, ...]
    create_handler: HandlerFactory


def upgrades(sockets: Sockets, routes: Sequence[WebSocketRoute]) -> Middleware:
    """Put this middleware before HTTP auth, since these clients log in through their protocol."""
    by_path = {route.path: [route] for route in routes}

    @web.middleware
    async def upgrade(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in by_path and not is_upgrade(request):
            return await handler(request)
        if not is_upgrade(request) or not _is_handshake(request):
            message = f"{request.path} takes only a WebSocket handshake, of version 13."
            problem = Problem("invalid-handshake", message, "Connect with a ws:// URL.")
            response = error_response(problem, 426)
            response.headers.update({"Upgrade": "websocket", "Sec-WebSocket-Version": "13"})
            return response
        served = by_path.get(request.path, routes)
        known = {name: each for each in served for name in each.subprotocols}
        asked = _tokens(request, "Sec-WebSocket-Protocol")
        name = next((each for each in asked if each in known), None)
        if name is None and (asked or request.path not in by_path):
            message = f"The client named no subprotocol that {request.path} serves."
            remedy = f"Ask for one of: {', '.join(known)}."
            return error_response(Problem("unsupported-subprotocol", message, remedy))
        route = known[name] if name else served[0]
        _take_over(request, name, WebSocketConnection(sockets, route.create_handler))
        return web.Response()  # This is never sent, since aiohttp thinks that the client left.

    return upgrade


def is_upgrade(request: web.Request) -> bool:
    """Whether a request asks for a WebSocket. `upgrades` answers those, so none reaches a route."""
    if "Upgrade" not in request.headers:
        return False
    return "websocket" in (each.lower() for each in _tokens(request, "Upgrade"))


def _tokens(request: web.Request, header: str) -> list[str]:
    return ",".join(request.headers.getall(header, ())).replace(",", " ").split()


def _is_handshake(request: web.Request) -> bool:
    try:
        key = base64.b64decode(request.headers.get("Sec-WebSocket-Key", ""), validate=True)
    except ValueError:
        return False
    return (
        request.method == "GET"
        and len(key) == 16
        and request.headers.get("Sec-WebSocket-Version") == "13"
        and "upgrade" in (each.lower() for each in _tokens(request, "Connection"))
    )


def _take_over(request: web.Request, subprotocol: str | None, connection: Connection) -> None:
    transport, http = request.transport, request.protocol
    if transport is None or transport.is_closing():
        return
    key = request.headers["Sec-WebSocket-Key"].encode() + _ACCEPT_SUFFIX
    accept = base64.b64encode(hashlib.sha1(key, usedforsecurity=False).digest()).decode()
    lines = ["HTTP/1.1 101 Switching Protocols", "Upgrade: websocket", "Connection: Upgrade"]
    lines.append(f"Sec-WebSocket-Accept: {accept}")
    lines += [f"Sec-WebSocket-Protocol: {subprotocol}"] if subprotocol else []
    http.transport = None  # Otherwise aiohttp would close the socket in the next call.
    http.connection_lost(None)
    transport.set_protocol(cast(asyncio.Protocol, connection))
    transport.resume_reading()
    transport.write("\r\n".join([*lines, "", ""]).encode())
    connection.connection_made(transport)
