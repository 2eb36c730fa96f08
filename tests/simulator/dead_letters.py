"""Checks the dead letters that replays and absent MQTT sessions leave in the queue workload."""

from collections import defaultdict
from itertools import count

from meshmq.topics import DEAD_MESSAGE_QUEUE, SESSION_PREFIX
from meshmq.wire import MessageDisposition
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.mqtt import commands as mqtt
from meshmq_node.statemachine.queues.departures import NOT_REPLAYED, SESSION_OVER_QUOTA
from meshmq_node.statemachine.settings import TenantSettings
from tests.simulator.events import Violation
from tests.support.invariants import members

UNREPLAYED = "unreplayed"  # The dead-letter queue of the queues that are replayed into.
_QUOTA_BYTES = 300
_FIRST_CONNECTION = 1_000_000  # Higher than any connection number that a node gives out.


class DeadLetters:
    def __init__(self, workload, tenant, events):
        self._workload, self._tenant, self._counts = workload, tenant, events.counts
        self._unreplayed = defaultdict(set)  # By the queue that they came from.
        self._left_by_sessions = {}  # The sequence of each message that a session left.
        self._owed = set()  # What sessions held when they passed their quota.
        self._sessions = {}  # What each session held after the last entry.
        self._over_quota = 0
        self._connections = count(_FIRST_CONNECTION)

    def quota(self):
        settings = TenantSettings(mqtt_session_max_bytes=_QUOTA_BYTES)
        return commands.PutTenant(self._tenant, settings, ["mqtt_session_max_bytes"])

    def leave_sessions(self, core, topic):
        """Two clients subscribe to the same topic, disconnect, and never come back."""
        for client in (next(self._connections), next(self._connections)):
            who = client, self._tenant, "", f"sleeper{client}"
            core.batcher.submit(mqtt.Open(*who, core.state.now_ms, 0, False, 2**31, None))
            core.batcher.submit(mqtt.Subscribe(client, [mqtt.Subscription(topic, 1)]))
            core.batcher.submit(mqtt.Close(client))

    def applied(self, tenant):
        name_at = self._workload.log.name_at
        sessions = {
            name: {name_at(queue.backlog, each) for each in members(queue.backlog.held)}
            for name, queue in tenant.queues.items()
            if name.startswith(f"{SESSION_PREFIX}sleeper")
        }
        ended = self._sessions.keys() - sessions.keys()
        # The operator deletes the sessions that are left at the end of the run. That discards their
        # messages, so only sessions that ended over their quota owe dead letters.
        if len(ended) <= tenant.mqtt.counters.over_quota - self._over_quota:
            self._owed.update(*(self._sessions[name] for name in ended))
        self._sessions, self._over_quota = sessions, tenant.mqtt.counters.over_quota

    def delivered(self, queue, name, sequence, dead_letter):
        if queue == UNREPLAYED:
            may_expire = self._workload.headers[name].ttl_ms
            if dead_letter.reason != NOT_REPLAYED and not (
                dead_letter.reason == "expired" and may_expire
            ):
                raise Violation(f"dead letter: {name} came with {dead_letter}")
            self._unreplayed[dead_letter.queue].add(name)
            self._counts["messages that a replay dead-lettered"] += (
                dead_letter.reason == NOT_REPLAYED
            )
        elif queue == DEAD_MESSAGE_QUEUE:
            if dead_letter.reason != SESSION_OVER_QUOTA:
                raise Violation(f"dead letter: {name} came with {dead_letter}")
            if self._left_by_sessions.setdefault(name, sequence) != sequence:
                raise Violation(f"duplicate: sessions left two dead letters of {name}")

    def finish(self, stored):
        """`stored` has the messages of each queue that is replayed into."""
        for queue, names in stored.items():
            dispositions = self._workload.dispositions[queue]
            for name in names:
                if (
                    MessageDisposition.ACK not in dispositions[name]
                    and name not in self._unreplayed[queue]
                ):
                    raise Violation(f"loss: a replay took {name} from {queue}, for good")
        if lost := self._owed - self._left_by_sessions.keys():
            raise Violation(f"loss: sessions over their quota ended with {sorted(lost)}")
        self._counts["messages that sessions dead-lettered"] += len(self._left_by_sessions)
