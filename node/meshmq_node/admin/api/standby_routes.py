"""The part of /api/v1 that is about the site's standby."""

from typing import Literal

from msgspec import Struct

from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.parameters import DRY_RUN
from meshmq_node.admin.services import request_bodies
from meshmq_node.admin.services.management import Document
from meshmq_node.admin.services.standby import StandbyManagement
from meshmq_node.cluster.standby.standby import StandbyView


class StandbyMode(Struct, forbid_unknown_fields=True):
    mode: Literal["sync", "async"]


class Promotion(Struct, forbid_unknown_fields=True):
    force: bool = False


class Promoted(StandbyView):
    warnings: list[str]
    dry_run: bool


def routes(standby: StandbyManagement) -> list[Route]:
    async def show(call: Call) -> Document:
        return standby.show()

    async def set_mode(call: Call) -> Document:
        asked = request_bodies.parse(call.body, StandbyMode)
        return await standby.set_mode(is_async=asked.mode == "async")

    async def promote(call: Call) -> Document:
        asked = request_bodies.parse(call.body, Promotion)
        return await standby.promote(force=asked.force, dry_run=DRY_RUN.flag(call.query))

    return [
        Route("GET", "standby", show, "Show the site's standby", returns=StandbyView),
        Route("POST", "standby/mode", set_mode, "Choose the mode", StandbyMode, (), StandbyView),
        Route(
            "POST",
            "standby/promote",
            promote,
            "Promote the standby",
            Promotion,
            (DRY_RUN,),
            Promoted,
        ),
    ]
