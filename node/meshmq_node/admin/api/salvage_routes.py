"""The part of /api/v1 that `meshmq standby salvage` uses. Its documents are that command's own."""

from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.parameters import DRY_RUN
from meshmq_node.admin.services.management import Document
from meshmq_node.admin.services.salvage import BODY_BYTES_MAX, SalvageManagement
from meshmq_node.gateway.security import permissions

_PATH = "standby/salvage"


def routes(salvage: SalvageManagement) -> list[Route]:
    async def describe(call: Call) -> Document:
        permissions.check_operator(call.login)
        return await salvage.describe()

    async def take(call: Call) -> Document:
        permissions.check_operator(call.login)
        return await salvage.take(call.body, is_dry_run=DRY_RUN.flag(call.query))

    summary = "For `meshmq standby salvage`: "
    return [
        Route("GET", _PATH, describe, summary + "say where earlier generations were left"),
        Route(
            "POST",
            _PATH,
            take,
            summary + "store an earlier generation's messages",
            Document,
            (DRY_RUN,),
            body_bytes_max=BODY_BYTES_MAX,
        ),
    ]
