"""The part of /api/v1 that takes this site out of the mesh."""

from typing import Literal

from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.parameters import CONFIRM
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.retirement import RetirementManagement
from meshmq_node.gateway.gateway import Gateway

_Retirement = schemas.shape(
    "Retirement",
    name=str,
    stage=Literal["active", "retiring", "retired"],
    finished=bool,
    started_at=schemas.Time | None,
    sites=list[schemas.JsonObject],
    queued_messages=int,
    queues_with_messages=int,
    queues=list[schemas.JsonObject],
    warnings=list[str],
)
_CalledOff = schemas.shape("CalledOff", name=str, was_retiring=bool, pending_sites=list[str])


def routes(management: Management, gateway: Gateway, link_state: LinkStateDatabase) -> list[Route]:
    retirement = RetirementManagement(management, gateway, link_state)

    async def show(call: Call) -> Document:
        return await retirement.show()

    async def start(call: Call) -> Document:
        return await retirement.start(is_confirmed=CONFIRM.flag(call.query))

    async def call_off(call: Call) -> Document:
        return await retirement.call_off()

    path = "site/retirement"
    return [
        Route("GET", path, show, "Show what the site's retirement waits for", returns=_Retirement),
        Route("POST", path, start, "Start to retire the site", None, (CONFIRM,), _Retirement),
        Route("DELETE", path, call_off, "Call off the site's retirement", returns=_CalledOff),
    ]
