"""The part of /api/v1 that is about connected clients."""

from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.parameters import (
    PAGING,
    page_of,
)
from meshmq_node.admin.services.clients import ClientManagement
from meshmq_node.admin.services.management import Document


def routes(clients: ClientManagement) -> list[Route]:
    async def listed(call: Call) -> Document:
        return await clients.clients(call.tenant, page_of(call.query))

    async def show(call: Call) -> Document:
        return await clients.client(call.tenant, call.names[0])

    async def disconnect(call: Call) -> Document:
        return await clients.client(call.tenant, call.names[0], disconnect=True)

    every = schemas.listing("clients", schemas.Client, unanswered_nodes=list[str])
    return [
        Route("GET", "clients", listed, "List connected clients", None, PAGING, every),
        Route("GET", "clients/*", show, "Show a connected client", returns=schemas.Client),
        Route("DELETE", "clients/*", disconnect, "Disconnect a client", returns=schemas.Client),
    ]
