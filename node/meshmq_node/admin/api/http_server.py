"""Serves the routes of /api/v1 over HTTP, and the health checks."""

from aiohttp import web

from meshmq.errors import Problem
from meshmq_node.admin.api import openapi, preconditions
from meshmq_node.admin.api.calls import Call, Download, Route
from meshmq_node.admin.services import request_bodies
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.gateway.security import permissions
from meshmq_node.statemachine.apply.preconditions import entity_tag
from meshmq_node.transport.http.web import (
    OUTCOME,
    Handler,
    add_strict_route,
    error_response,
    json_response,
    login_of,
    read_body,
    route,
)

_PATTERNS = {"*": "[^/]+", "**": r"[\s\S]*"}


def install(app: web.Application, routes: list[Route], status: NodeStatus) -> None:
    async def alive(request: web.Request) -> web.Response:
        return json_response({"status": "alive"})

    async def ready(request: web.Request) -> web.Response:
        if (message := status.why_not_ready()) is None:
            return json_response({"status": "ready"})
        return error_response(Problem("not-ready", message, "Use another node meanwhile."))

    app.add_routes([route("GET", "/healthz", alive), route("GET", "/readyz", ready)])
    for each in openapi.described(routes):
        levels = (
            f"{{name{at}:{_PATTERNS[level]}}}" if level in _PATTERNS else level
            for at, level in enumerate(each.path.split("/"))
        )
        path = f"/api/v1/{'/'.join(levels)}"
        if each.method == "GET":
            app.add_routes([route("GET", path, _handler(each, status))])
        else:
            known = ("tenant", *(parameter.name for parameter in each.parameters))
            add_strict_route(app, each.method, path, _handler(each, status), known)


def _handler(served: Route, status: NodeStatus) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        names = served.names_in(request.rel_url.raw_path.split("/", 3)[3])
        if names is None:
            raise web.HTTPNotFound
        body = await read_body(request, served.body_bytes_max, request_bodies.too_large)
        call = Call(request.method, login_of(request), names, request.query, body)
        subject = preconditions.subject_of(served.path, call.tenant, names)
        is_read = served.method == "GET"
        wanted = None if is_read else preconditions.precondition(subject, _joined(request))
        answer = await served.serve(call, wanted)
        if isinstance(answer, Download):
            return await answer.send(request)
        request[OUTCOME] = permissions.outcome_of(answer)
        response = json_response(answer)
        # Nothing has been awaited since the answer was made, so the ETag describes the same state.
        if subject is not None and served.method != "DELETE":
            response.etag = entity_tag(status.state, subject)
            # The ETag covers only the settings, so a cache would serve stale depths and counters.
            response.headers["Cache-Control"] = "no-store"
        return response

    return handle


def _joined(request: web.Request) -> dict[str, str]:
    """Return the precondition headers, each with its repeated lines joined into one list."""
    names = (name for name in ("If-Match", "If-None-Match") if name in request.headers)
    return {name: ",".join(request.headers.getall(name)) for name in names}
