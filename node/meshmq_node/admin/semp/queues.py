"""SEMP's queues with their subscriptions, and its topic endpoints."""

from collections.abc import Collection

from msgspec.structs import asdict

from meshmq import topics
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.admin.semp import (
    actions,
    dead_message_queues,
    delivery_points,
    errors,
    queue_attributes,
)
from meshmq_node.admin.semp.attributes import Translation, Values
from meshmq_node.admin.semp.kinds import Change, Kind, ObjectRef
from meshmq_node.admin.semp.monitoring import Flows, QueueMessages, queue_at
from meshmq_node.admin.services import checks
from meshmq_node.admin.services.restrictions import OfEndpoint, recheck_rights
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.semp_notes import NO_TOPIC, Entry
from meshmq_node.statemachine.settings import (
    CONSUMERS_PER_QUEUE_MAX,
    DEAD_QUEUE_SETTINGS,
    QueueChanges,
)

_MADE = {"_made": True}
_REPLAY_STATES = {"none": "complete", "pending": "pending-complete"}
_MONITOR_ATTRIBUTES = (
    "averageRxMsgRate",
    "bindCount",
    "durable",
    "lastReplayFailureReason",
    "msgSpoolUsage",
    "redeliveredMsgCount",
    "replayState",
    "spooledMsgCount",
    "txUnackedMsgCount",
)


class _Subscriptions(Kind):
    collection = "subscriptions"
    keys = ("subscriptionTopic",)
    methods = "GET", "POST", "DELETE"

    def names(self, parent: ObjectRef) -> Collection[str]:
        return queue_at(parent).settings.subscriptions

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        return self._change(ref, QueueChanges(add_subscriptions=(ref.name,)))

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        return self._change(ref, QueueChanges(remove_subscriptions=(ref.name,)))

    def _change(self, ref: ObjectRef, changes: QueueChanges) -> Change:
        checks.queue(changes)
        return Change([commands.PutQueue(ref.tenant.name, ref.parent.name, changes, False)])


class _Endpoints(Kind):
    queue_kind = QueueKind.ORDINARY
    translation: Translation

    def names(self, parent: ObjectRef) -> Collection[str]:
        queues = parent.tenant.queues.values()
        return [self.queue_kind.short_name(each.name) for each in queues if self._has(parent, each)]

    def _has(self, ref: ObjectRef, queue: Queue) -> bool:
        raise NotImplementedError

    async def read(self, ref: ObjectRef) -> Values | None:
        tenant = ref.tenant
        queue = tenant.queues.get(self.queue_kind.queue_name(ref.name))
        if queue is None or not self._has(ref, queue):
            return None
        note = tenant.semp_notes.of("queue").get(queue.name)
        values = self.translation.read(asdict(queue.settings), note)
        if queue.settings.open_to_all and OfEndpoint.of(note or {}).permission:
            # This restriction applies even if /api/v1 has since changed other settings.
            values["permission"] = "consume"
        return {"maxMsgSize": ref.services.gateway.body_bytes_max} | dead_message_queues.shown(
            values
        )

    def monitor_values(self, ref: ObjectRef) -> Values:
        queue = ref.services.queues.describe(queue_at(ref))
        return {
            "averageRxMsgRate": round(queue["rates"]["received"]),
            "bindCount": len(queue["consumers"]),
            "durable": queue["kind"] != QueueKind.TEMPORARY.label,
            "lastReplayFailureReason": (queue["replay"] or {}).get("reason") or "",
            "msgSpoolUsage": queue["bytes"],
            "redeliveredMsgCount": queue["counters"]["redelivered"],
            "replayState": _REPLAY_STATES.get(queue["replay_state"], queue["replay_state"]),
            "spooledMsgCount": queue["counters"]["received"],
            "txUnackedMsgCount": queue["in_flight"],
        }

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        topics.check_queue_name(name := self.queue_kind.queue_name(ref.name))
        if kind_of(ref.name) is not QueueKind.ORDINARY and name != DEAD_MESSAGE_QUEUE:
            raise errors.bad_value(self.keys[0], "A first '#' is kept for the broker's own queues.")
        self._check_restrictions(ref, new)
        new = dead_message_queues.to_store(ref.tenant, name, new)
        if new.get("maxMsgSize") == ref.services.gateway.body_bytes_max:
            del new["maxMsgSize"]
        before = old and dead_message_queues.replaced(old)
        settings, note = self.translation.changes(before, new), self.translation.note(new)
        if old is None and self.queue_kind is QueueKind.TOPIC_ENDPOINT:
            settings["subscriptions"] = (NO_TOPIC,)
        checks.queue(changes := QueueChanges(**settings))
        if name == DEAD_MESSAGE_QUEUE:
            note = (note or {}) | _MADE
        command = commands.PutQueue(ref.tenant.name, name, changes, old is None)
        found: list[commands.Command] = [command]
        notes: list[Entry] = [("queue", name, note)]
        if old is None:
            linking = dead_message_queues.links_to(ref.tenant, name)
            found += [*linking.commands, *delivery_points.rules_for_new_queue(ref, name)]
            notes += linking.notes
        elif self.queue_kind is QueueKind.TOPIC_ENDPOINT and old["permission"] != new["permission"]:
            found.append(recheck_rights(ref.tenant.name))
        return Change(found, notes)

    def _check_restrictions(self, ref: ObjectRef, values: Values) -> None:
        if values.get("maxBindCount", CONSUMERS_PER_QUEUE_MAX) < CONSUMERS_PER_QUEUE_MAX:
            ref.check_can_enforce("maxBindCount")
        if self.queue_kind is QueueKind.TOPIC_ENDPOINT and values["permission"] == "consume":
            ref.check_can_enforce("permission")

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        tenant, name = ref.tenant.name, self.queue_kind.queue_name(ref.name)
        if name == DEAD_MESSAGE_QUEUE:
            reset = commands.PutQueue(tenant, name, QueueChanges(), True)
            return Change([reset], [("queue", name, None)])
        return Change([*delivery_points.unbindings(ref, name), commands.DeleteQueue(tenant, name)])


class Queues(_Endpoints):
    collection = "queues"
    keys = ("queueName",)
    translation = queue_attributes.QUEUE
    attributes = translation.attributes
    monitor_attributes = _MONITOR_ATTRIBUTES
    children = _Subscriptions(), QueueMessages(), Flows()
    actions = actions.OF_QUEUE

    def _has(self, ref: ObjectRef, queue: Queue) -> bool:
        """The config API hides the dead-message queue until it is first written.

        A tenant always has that queue, but SEMP's clients expect to create it.
        """
        if ref.api != "config" or queue.kind is QueueKind.ORDINARY:
            return queue.kind is not QueueKind.TOPIC_ENDPOINT
        return queue.kind is QueueKind.DEAD_LETTER and (
            queue.settings != DEAD_QUEUE_SETTINGS or queue.name in ref.tenant.semp_notes.of("queue")
        )


class TopicEndpoints(_Endpoints):
    collection = "topicEndpoints"
    keys = ("topicEndpointName",)
    queue_kind = QueueKind.TOPIC_ENDPOINT
    translation = queue_attributes.TOPIC_ENDPOINT
    attributes = translation.attributes
    monitor_attributes = *_MONITOR_ATTRIBUTES, "destinationTopic"
    children = QueueMessages(), Flows()
    actions = actions.OF_ENDPOINT

    def _has(self, ref: ObjectRef, queue: Queue) -> bool:
        return queue.kind is QueueKind.TOPIC_ENDPOINT

    def monitor_values(self, ref: ObjectRef) -> Values:
        topic = queue_at(ref).settings.subscriptions[0]
        return super().monitor_values(ref) | {
            "destinationTopic": "" if topic == NO_TOPIC else topic
        }
