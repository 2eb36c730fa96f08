"""The actions on queues and topic endpoints: replays, purging and copying."""

from meshmq.envelope import TIME_MS_MAX
from meshmq.errors import MeshMQError
from meshmq.wire import ReplayRequest
from meshmq_node.admin.semp import errors
from meshmq_node.admin.semp.attributes import Attribute, Values, one_of, text
from meshmq_node.admin.semp.kinds import Action, Place
from meshmq_node.admin.semp.monitoring import queue_at
from meshmq_node.admin.semp.replay_logs import ReplayLogs
from meshmq_node.statemachine import problems


async def _start_replay(place: Place, values: Values) -> None:
    logs, vpn, tenant = ReplayLogs(), place.parent, place.tenant.name
    if not (name := values["replayLogName"] or next(iter(logs.names(vpn)), "")):
        raise MeshMQError(problems.replay_log_not_found(tenant))
    if not (await vpn.inside(logs, name).values())["egressEnabled"]:
        raise errors.not_allowed("The replay log is shut.", "Set its egressEnabled.")
    request = ReplayRequest(values["fromTime"] * 1000 or None, values["afterMsg"] or None)
    await place.services.replays.start(tenant, queue_at(place).name, request, dry_run=False)


async def _cancel_replay(place: Place, values: Values) -> None:
    await place.services.replays.cancel(place.tenant.name, queue_at(place).name)


async def _purge(place: Place, values: Values) -> None:
    await place.services.queues.purge(place.tenant.name, queue_at(place).name)


async def _copy(place: Place, values: Values) -> None:
    for name in ("sourceQueueName", "replicationGroupMsgId"):
        if not values[name]:
            raise errors.missing(name)
    source, message_id = values["sourceQueueName"], values["replicationGroupMsgId"]
    await place.services.messages.move(
        place.tenant.name, source, message_id, place.name, is_copy=True
    )


OF_ENDPOINT = {
    "startReplay": Action(
        _start_replay,
        {
            "replayLogName": text(),
            "fromTime": Attribute(0, maximum=TIME_MS_MAX // 1000),
            "afterMsg": text(),
        },
    ),
    # A cancelled replay never waits for a consumer, so there is nothing to force.
    "cancelReplay": Action(_cancel_replay, {"forceComplete": one_of(False, True)}),
    "deleteMsgs": Action(_purge),
}
OF_QUEUE = OF_ENDPOINT | {
    "copyMsgFromQueue": Action(_copy, {"sourceQueueName": text(), "replicationGroupMsgId": text()})
}
