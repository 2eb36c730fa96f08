"""The routes of /api/v1, and the health checks."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from mesh.policy import Policy
from meshmq.errors import Problem
from node.admin import backup, documents
from node.admin.calls import Call, Route
from node.admin.mesh import MeshManagement
from node.admin.service import Document, Management
from node.broker.settings import LinkSettings, TenantSettings
from node.core import Core
from node.web import Handler, error_response, json_response, login_of, path_after, read_body, route

_TENANT_FACTS = frozenset(("name", "bytes", "queues", "mqtt"))
_LINK_FACTS = frozenset(("name", "connections"))
_POLICY_FACTS = frozenset(("pending_sites",))


def routes(
    management: Management, mesh: MeshManagement, shared: list[Route], core: Core
) -> list[web.RouteDef]:
    async def put_tenant(request: web.Request) -> Document:
        settings = documents.parse(await _body(request), TenantSettings, _TENANT_FACTS)
        return await management.put_tenant(_name(request), settings)

    async def put_policy(request: web.Request) -> Document:
        return await mesh.put_policy(documents.parse(await _body(request), Policy, _POLICY_FACTS))

    async def put_link(request: web.Request) -> Document:
        settings = documents.parse(await _body(request), LinkSettings, _LINK_FACTS)
        return await mesh.put_link(_name(request), settings)

    async def alive(request: web.Request) -> web.Response:
        return json_response({"status": "alive"})

    async def ready(request: web.Request) -> web.Response:
        if core.is_ready:
            return json_response({"status": "ready"})
        message = core.roster.waiting_for or "The node has not caught up with a quorum of its site."
        return error_response(Problem("not-ready", message, "Use another node meanwhile."))

    tenant, link = "tenants/{name:[^/]+}", "links/{name:[^/]+}"
    table: list[tuple[str, str, Callable[[web.Request], Awaitable[Document]]]] = [
        ("GET", "tenants", lambda request: management.tenants()),
        ("GET", tenant, lambda request: management.tenant(_name(request))),
        ("PUT", tenant, put_tenant),
        ("GET", "site", lambda request: management.site()),
        (
            "DELETE",
            "site/nodes/{name:[^/]+}",
            lambda request: management.remove_node(path_after(request, 4)),
        ),
        ("GET", "mesh", lambda request: mesh.mesh()),
        ("GET", "mesh/policy", lambda request: mesh.policy()),
        ("PUT", "mesh/policy", put_policy),
        ("DELETE", "mesh/sites/{name:[^/]+}", lambda request: mesh.forget(path_after(request, 4))),
        ("GET", "links", lambda request: mesh.links()),
        ("GET", link, lambda request: mesh.link(_name(request))),
        ("PUT", link, put_link),
        ("DELETE", link, lambda request: mesh.delete_link(_name(request))),
        (
            "GET",
            "messages/{id:[^/]+}",
            lambda request: mesh.trace(_tenant(request), _name(request)),
        ),
        (
            "GET",
            r"routes/{topic:[\s\S]*}",
            lambda request: mesh.forecast(_tenant(request), _name(request)),
        ),
    ]
    return [
        route("GET", "/healthz", alive),
        route("GET", "/readyz", ready),
        route("GET", "/api/v1/backup", partial(backup.send, management, core)),
        *(route(method, f"/api/v1/{path}", _as_json(answer)) for method, path, answer in table),
        *map(_over_http, shared),
    ]


def _over_http(shared: Route) -> web.RouteDef:
    async def answer(request: web.Request) -> Document:
        names = shared.names_in(request.rel_url.raw_path.split("/", 3)[3]) or []
        call = Call(request.method, _tenant(request), names, request.query, await _body(request))
        return await shared.answer(call)

    levels = enumerate(shared.path.split("/"))
    path = "/".join(f"{{name{at}:[^/]+}}" if level == "*" else level for at, level in levels)
    return route(shared.method, f"/api/v1/{path}", _as_json(answer))


def _as_json(answer: Callable[[web.Request], Awaitable[Document]]) -> Handler:
    async def handler(request: web.Request) -> web.Response:
        return json_response(await answer(request))

    return handler


def _tenant(request: web.Request) -> str:
    return login_of(request).tenant


def _name(request: web.Request) -> str:
    return path_after(request, 3)


async def _body(request: web.Request) -> bytes:
    return await read_body(request, documents.BYTES_MAX, documents.too_large)
