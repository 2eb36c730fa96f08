"""The actions on queues and topic endpoints: replays, purging and copying."""

from meshmq.envelope import TIME_MS_MAX
from meshmq.errors import MeshMQError
from meshmq.wire import ReplayRequest
from meshmq_node.admin.semp import errors
from meshmq_node.admin.semp.attributes import Attribute, Values, one_of, text
from meshmq_node.admin.semp.kinds import Action, ObjectRef
from meshmq_node.admin.semp.monitoring import queue_at
from meshmq_node.admin.semp.replay_logs import ReplayLogs
from meshmq_node.statemachine import problems


async def _start_replay(ref: ObjectRef, values: Values) -> None:
    logs, vpn, tenant = ReplayLogs(), ref.parent, ref.tenant.name
    if not (name := values["replayLogName"] or next(iter(logs.names(vpn)), "")):
        raise MeshMQError(problems.replay_log_not_found(tenant))
    if not (await vpn.inside(logs, name).values())["egressEnabled"]:
        raise errors.not_allowed("The replay log is shut.", "Set its egressEnabled.")
    request = ReplayRequest(values["fromTime"] * 1000 or None, values["afterMsg"] or None)
    await ref.services.replays.start(tenant, queue_at(ref).name, request, dry_run=False)


async def _cancel_replay(ref: ObjectRef, values: Values) -> None:
    await ref.services.replays.cancel(ref.tenant.name, queue_at(ref).name)


async def _purge(ref: ObjectRef, values: Values) -> None:
    await ref.services.queues.purge(ref.tenant.name, queue_at(ref).name)


async def _copy(ref: ObjectRef, values: Values) -> None:
    for name in ("sourceQueueName", "replicationGroupMsgId"):
        if not values[name]:
            raise errors.missing(name)
    source, message_id = values["sourceQueueName"], values["replicationGroupMsgId"]
    await ref.services.messages.move(ref.tenant.name, source, message_id, ref.name, is_copy=True)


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
