"""The questions that protocols may ask about tenants, queues and MQTT sessions.

Each answer comes from this node's copy of the replicated state, which may lag behind the leader's.
Call `Gateway.flush` first where that matters. Nothing here checks rights or changes the state.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from meshmq.errors import Problem
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.binding import Binding
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.mqtt.session_lifecycle import refuse_other_user
from meshmq_node.statemachine.mqtt.session_table import MqttSession
from meshmq_node.statemachine.settings import QueueSettings, TenantSettings
from meshmq_node.statemachine.tenant import Tenant


class MqttCounts(NamedTuple):
    """How much one tenant has of each thing, in the whole site."""

    sessions: int
    connected: int
    filters: int
    retained: int


class Queries:
    def __init__(self, status: NodeStatus, count_connected: Callable[[Tenant], int]) -> None:
        self._status = status
        self._count_connected = count_connected

    def has_tenant(self, tenant: str) -> bool:
        return tenant in self._status.state.tenants

    def tenant_settings(self, tenant: str) -> TenantSettings | None:
        found = self._status.state.tenants.get(tenant)
        return None if found is None else found.settings

    def password_hashes(self, tenant: str, user: str) -> tuple[str, ...]:
        """Return the hashes that a user may log in with: none if it is unknown or disabled."""
        home = self._status.state.tenants.get(tenant)
        found = home.users.get(user) if home else None
        return found.password_hashes if found and found.enabled else ()

    def route_problem(self, tenant: str, topic: bytes) -> Problem | None:
        """Say why no message can go to a topic, as when the topic names a missing queue."""
        found = self._status.state.tenants.get(tenant)
        return None if found is None else found.route(topic.decode()).problem

    def queue_settings(self, tenant: str, queue: str) -> QueueSettings | None:
        found = self._status.state.find_queue(tenant, queue)
        return None if found is None else found.settings

    def arrived_end(self, tenant: str, queue: str) -> int | None:
        """Return the sequence below which no message will arrive, or None if there is no queue."""
        found = self._status.state.find_queue(tenant, queue)
        return None if found is None else found.arrived_end

    def has_standby(self, tenant: str, bindings: Collection[Binding]) -> bool:
        """Whether another client waits for an exclusive queue where one of `bindings` is active."""
        if any(each.epoch and each.at_home and each.at_home.has_standby for each in bindings):
            return True
        state, numbers = self._status.state, {each.number for each in bindings}
        for name in {each.queue for each in bindings if each.epoch}:
            queue = state.find_queue(tenant, name)
            for consumer in queue.consumers if queue and queue.is_exclusive else ():
                if consumer.node != self._status.me.id or consumer.number not in numbers:
                    return True
        return False

    def has_other_consumers(self, binding: Binding, *, only_standbys: bool) -> bool:
        """Whether another client consumes from the binding's queue.

        With `only_standbys`, the answer is false unless the queue is exclusive.
        """
        if (at_home := binding.at_home) is not None:
            return at_home.has_standby if only_standbys else at_home.has_rivals
        queue = self._status.state.find_queue(binding.tenant, binding.queue)
        if queue is None or (only_standbys and not queue.is_exclusive):
            return False
        own = self._status.me.id, binding.client_id
        return any((each.node, each.client_id) != own for each in queue.consumers)

    def mqtt_session(self, login: Login) -> MqttSession | None:
        """Return the session that is stored under the login's client id."""
        return self._status.state.tenants[login.tenant].mqtt.sessions.get(login.client_id)

    def refuse_mqtt_session(self, login: Login) -> Problem | None:
        """Refuse a client id whose stored session belongs to another user."""
        return refuse_other_user(
            self._status.state.tenants[login.tenant], login.client_id, login.user
        )

    def unacknowledged(self, session: MqttSession) -> tuple[dict[int, int], int] | None:
        """Return what a session's queue has sent and still holds, or None if it has no queue.

        The answer is the sequence of each such message by packet id, and the queue's next sequence.
        """
        if (queue := self._status.state.find_queue(session.tenant, session.queue)) is None:
            return None
        held = {id_: at for id_, at in session.outgoing.items() if at in queue.backlog.held}
        return held, queue.backlog.end

    def is_mqtt_queue_half_full(self, tenant: str, queues: Iterable[str]) -> bool:
        """Whether any of `queues` belongs to a session or a group, and is over half full."""
        found = self._status.state.tenants[tenant]
        sizes = [found.queues[name].backlog.bytes for name in queues if name in found.mqtt.members]
        return max(sizes, default=0) > found.settings.mqtt_session_max_bytes // 2

    def mqtt_counts(self, tenant: str) -> MqttCounts | None:
        if (found := self._status.state.tenants.get(tenant)) is None:
            return None
        mqtt, connected = found.mqtt, self._count_connected(found)
        return MqttCounts(len(mqtt.sessions), connected, mqtt.filter_count, mqtt.retained.count)
