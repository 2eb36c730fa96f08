"""The part of /api/v1 that is about tenants, the site, and the mesh."""

from meshmq_mesh.policy import Policy
from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Download, Route
from meshmq_node.admin.api.parameters import CONFIRM, DISCARD, DRY_RUN, PAGING, page_of
from meshmq_node.admin.services import request_bodies
from meshmq_node.admin.services.link_secrets import LinkRequest
from meshmq_node.admin.services.management import Document
from meshmq_node.admin.services.mesh import MeshManagement
from meshmq_node.admin.services.nodes import NodeManagement
from meshmq_node.admin.services.tenants import TenantManagement
from meshmq_node.admin.services.tracing import TraceManagement
from meshmq_node.statemachine.settings import TenantSettings

_TENANT_READ_ONLY = frozenset(("name", "bytes", "queues", "mqtt"))
_LINK_READ_ONLY = frozenset(("name", "connections", "has_secret", "has_old_secret"))
_POLICY_READ_ONLY = frozenset(("pending_sites", "warnings"))


def routes(
    tenants: TenantManagement,
    nodes: NodeManagement,
    mesh: MeshManagement,
    tracing: TraceManagement,
    backup: Download,
) -> list[Route]:
    return [
        *_tenant_routes(tenants),
        *_node_routes(nodes, backup),
        *_mesh_routes(mesh, tracing),
        *_link_routes(mesh),
    ]


def _tenant_routes(management: TenantManagement) -> list[Route]:
    async def tenants(call: Call) -> Document:
        return await management.tenants(page_of(call.query), call.login.scope)

    async def tenant(call: Call) -> Document:
        return await management.tenant(call.names[0])

    async def put(call: Call) -> Document:
        settings = request_bodies.parse(call.body, TenantSettings, _TENANT_READ_ONLY)
        return await management.put_tenant(call.names[0], settings)

    async def patch(call: Call) -> Document:
        settings = request_bodies.parse(call.body, TenantSettings, _TENANT_READ_ONLY)
        given = request_bodies.load(call.body).keys()
        only = [field for field in settings.__struct_fields__ if field in given]
        return await management.put_tenant(call.names[0], settings, only)

    async def delete(call: Call) -> Document:
        discard_max, dry_run = DISCARD.number(call.query) or 0, DRY_RUN.flag(call.query)
        return await management.delete_tenant(call.names[0], discard_max, dry_run=dry_run)

    one, listed, careful = (
        "tenants/*",
        schemas.listing("tenants", schemas.Tenant),
        (DRY_RUN, DISCARD),
    )
    return [
        Route("GET", "tenants", tenants, "List the tenants", None, PAGING, listed),
        Route("GET", one, tenant, "Show a tenant", returns=schemas.Tenant),
        Route("PUT", one, put, "Make or replace a tenant", TenantSettings, (), schemas.Tenant),
        Route("PATCH", one, patch, "Change a tenant", TenantSettings, (), schemas.Tenant),
        Route("DELETE", one, delete, "Delete a tenant", None, careful, schemas.TenantDeleted),
    ]


def _node_routes(nodes: NodeManagement, backup: Download) -> list[Route]:
    async def remove(call: Call) -> Document:
        return await nodes.remove_node(call.names[0])

    async def back_up(call: Call) -> Download:
        return backup

    return [
        Route(
            "GET",
            "site",
            lambda call: nodes.site(),
            "Show the site and its nodes",
            returns=schemas.Site,
        ),
        Route(
            "DELETE",
            "site/nodes/*",
            remove,
            "Remove a node from the site",
            returns=schemas.NodeRemoved,
        ),
        Route("GET", "backup", back_up, "Take a consistent copy of the site", returns=bytes),
    ]


def _mesh_routes(mesh: MeshManagement, tracing: TraceManagement) -> list[Route]:
    async def put_policy(call: Call) -> Document:
        policy = request_bodies.parse(call.body, Policy, _POLICY_READ_ONLY)
        return await mesh.put_policy(policy, is_confirmed=CONFIRM.flag(call.query))

    async def forget(call: Call) -> Document:
        return await mesh.forget(call.names[0])

    async def trace(call: Call) -> Document:
        return await tracing.trace(call.login, call.names[0])

    async def forecast(call: Call) -> Document:
        return await tracing.forecast(call.tenant, call.names[0])

    return [
        Route(
            "GET",
            "mesh",
            lambda call: mesh.mesh(call.login.scope),
            "Show the other sites, and the links",
            returns=schemas.Mesh,
        ),
        Route(
            "GET",
            "mesh/policy",
            lambda call: mesh.policy(),
            "Show the site's policy",
            returns=schemas.SitePolicy,
        ),
        Route(
            "PUT",
            "mesh/policy",
            put_policy,
            "Replace the site's policy",
            Policy,
            (CONFIRM,),
            returns=schemas.SitePolicy,
        ),
        Route(
            "DELETE",
            "mesh/sites/*",
            forget,
            "Forget a site, and dead-letter its outboxes' messages",
            returns=schemas.Forgotten,
        ),
        Route(
            "POST",
            "site/resume",
            lambda call: mesh.resume(),
            "Let a restored site link to others, and post to receivers",
            returns=schemas.Resumed,
        ),
        Route(
            "GET", "messages/*", trace, "Trace a message through the mesh", returns=schemas.Trace
        ),
        Route(
            "GET",
            "routes/**",
            forecast,
            "Say where a message on a topic would go",
            returns=schemas.Forecast,
        ),
    ]


def _link_routes(mesh: MeshManagement) -> list[Route]:
    async def links(call: Call) -> Document:
        return await mesh.links(page_of(call.query))

    async def put(call: Call) -> Document:
        settings = request_bodies.parse(call.body, LinkRequest, _LINK_READ_ONLY)
        return await mesh.put_link(call.names[0], settings)

    listed = schemas.listing("links", schemas.Link)
    return [
        Route("GET", "links", links, "List the links", None, PAGING, listed),
        Route(
            "GET",
            "links/*",
            lambda call: mesh.link(call.names[0]),
            "Show a link",
            returns=schemas.Link,
        ),
        Route("PUT", "links/*", put, "Make or replace a link", LinkRequest, returns=schemas.Link),
        Route(
            "DELETE",
            "links/*",
            lambda call: mesh.delete_link(call.names[0]),
            "Delete a link",
            returns=schemas.Named,
        ),
    ]
