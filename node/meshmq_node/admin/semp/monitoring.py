"""The objects that only the monitor and action APIs have: stored messages and bound consumers."""

import re
from collections.abc import Collection
from types import MappingProxyType

from meshmq import envelope
from meshmq.errors import MeshMQError
from meshmq_node.admin.semp import errors, queries
from meshmq_node.admin.semp.attributes import Values
from meshmq_node.admin.semp.kinds import Action, Kind, ObjectRef, Row
from meshmq_node.delivery.scanning import browsing
from meshmq_node.delivery.scanning.jobs import Job
from meshmq_node.gateway.security import permissions
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.access.rights import denied, may_not_use
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Queue

_MESSAGE_ID = re.compile(r"[1-9][0-9]{0,17}")


def queue_at(ref: ObjectRef) -> Queue:
    """Return the queue behind a SEMP queue or topic endpoint. Raises MeshMQError."""
    kind = (
        QueueKind.TOPIC_ENDPOINT if ref.kind.collection == "topicEndpoints" else QueueKind.ORDINARY
    )
    return ref.services.queues.find(ref.tenant.name, kind.queue_name(ref.name))


def _describe(seen: browsing.Seen) -> Values:
    """Describe a message. Its `msgId` is its position in the queue or the log, counted from 1."""
    stamp, header = seen.stamp, envelope.header_of(seen.envelope)
    header_bytes = envelope.body_start(seen.envelope)
    return {
        "attachmentSize": len(seen.envelope) - header_bytes,
        "contentSize": 0,
        "deliveryEligibleTime": (envelope.due_ms(header, stamp.time_ms) or 0) // 1000,
        "dmqEligible": True,
        "expiryTime": (envelope.expiry_ms(header, stamp.time_ms) or 0) // 1000,
        "msgId": seen.sequence + 1,
        "partitionKey": header.key or "",
        "priority": envelope.PRIORITY_DEFAULT if header.priority is None else header.priority,
        "redeliveryCount": seen.history.failures,
        "replicationGroupMsgId": envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal),
        "spooledTime": seen.arrival_ms // 1000,
        "undelivered": not seen.history.redelivered and seen.stage != "in-flight",
    }


class Messages(Kind):
    collection = "msgs"
    keys = ("msgId",)
    apis: tuple[str, ...] = "monitor", "action"
    monitor_attributes = (
        "attachmentSize",
        "contentSize",
        "deliveryEligibleTime",
        "dmqEligible",
        "expiryTime",
        "partitionKey",
        "priority",
        "redeliveryCount",
        "replicationGroupMsgId",
        "spooledTime",
        "undelivered",
    )

    def backlog(self, parent: ObjectRef) -> Backlog:
        raise NotImplementedError

    def job(self, parent: ObjectRef, query: browsing.Query) -> Job[browsing.Page]:
        raise NotImplementedError

    def count(self, parent: ObjectRef) -> int:
        return self.backlog(parent).count

    async def page(self, parent: ObjectRef, after: str, limit: int) -> tuple[list[Row], bool]:
        if after and not _MESSAGE_ID.fullmatch(after):
            raise queries.bad_cursor(queries.cursor_after(after))
        job = self.job(parent, browsing.Query(int(after or 0), limit))
        page = await parent.services.management.read(job)
        rows: list[Row] = [(str(each.sequence + 1), _describe(each)) for each in page.messages]
        return rows, page.next_cursor is not None

    async def read(self, ref: ObjectRef) -> Values | None:
        if not _MESSAGE_ID.fullmatch(ref.name):
            return None
        rows, _ = await self.page(ref.parent, str(int(ref.name) - 1 or ""), 1)
        return dict(rows).get(ref.name)


async def _delete(ref: ObjectRef, values: Values) -> None:
    queue = queue_at(ref.parent)
    command = commands.Remove(queue.tenant, queue.name, queue.id, int(ref.name) - 1)
    if not await ref.services.management.commit(command):
        raise errors.not_found("msgId", ref.name)


class QueueMessages(Messages):
    actions = MappingProxyType({"delete": Action(_delete)})

    def backlog(self, parent: ObjectRef) -> Backlog:
        return queue_at(parent).backlog

    def job(self, parent: ObjectRef, query: browsing.Query) -> Job[browsing.Page]:
        queue, gateway = queue_at(parent), parent.services.gateway
        if not permissions.visible(gateway.access, parent.login).may_use(queue.name):
            raise MeshMQError(gateway.access.refuse(parent.login, may_not_use(queue.name)))
        return gateway.queues.page(parent.tenant.name, queue.backlog, queue, query)


class LoggedMessages(Messages):
    apis = ("monitor",)

    def backlog(self, parent: ObjectRef) -> Backlog:
        if (log := parent.tenant.replay_log) is None:
            raise MeshMQError(problems.replay_log_not_found(parent.tenant.name))
        return log.backlog

    def job(self, parent: ObjectRef, query: browsing.Query) -> Job[browsing.Page]:
        """The replay log holds every topic's messages, so only an administrator may list it."""
        gateway = parent.services.gateway
        if not permissions.visible(gateway.access, parent.login).is_unlimited:
            problem = denied("list the replay log's messages through SEMP", "role")
            raise MeshMQError(gateway.access.refuse(parent.login, problem))
        return gateway.queues.page(parent.tenant.name, self.backlog(parent), None, query)


class Flows(Kind):
    """A `flowId` is a consumer's place in the order of binding, counted from 1."""

    collection = "txFlows"
    keys = ("flowId",)
    apis = ("monitor",)
    monitor_attributes = "activityState", "clientName", "selector", "unackedMsgCount", "windowSize"

    def names(self, parent: ObjectRef) -> Collection[str]:
        return [str(at + 1) for at in range(len(queue_at(parent).consumers))]

    def monitor_values(self, ref: ObjectRef) -> Values:
        consumer = queue_at(ref.parent).consumers[int(ref.name) - 1]
        return {
            "activityState": "active-consumer" if consumer.epoch else "inactive",
            "clientName": consumer.client_id,
            "flowId": int(ref.name),
            "selector": consumer.selector,
            "unackedMsgCount": consumer.in_flight.count,
            "windowSize": consumer.credit,
        }
