"""Adds up the room that a transaction takes and frees, so that each limit sees all of it."""

from collections import defaultdict

from meshmq.errors import Problem
from meshmq_node.statemachine import work
from meshmq_node.statemachine.queues import waiting_limits
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.delivery_attributes import DeliveryAttributes
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import Ranges
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant, queue_refusal


class _Growth:
    """What one queue or outbox would gain. The count and the size may be negative."""

    def __init__(self) -> None:
        self.count = 0
        self.size = 0
        self.largest = 0  # It stays 0 unless a message is added.
        # Acknowledging frees no room among the messages that wait, so they are counted apart.
        self.waiting = self.waiting_bytes = 0

    def add(self, count: int, size: int, largest: int) -> None:
        self.count += count
        self.size += size
        self.largest = max(self.largest, largest)

    def stop_waiting(self, count: int, body_bytes: int) -> None:
        self.waiting -= count
        self.waiting_bytes -= body_bytes


class Demand:
    def __init__(self, state: State, tenant: Tenant) -> None:
        self._state = state
        self._tenant = tenant
        self._queues: defaultdict[Queue, _Growth] = defaultdict(_Growth)
        self._outboxes: defaultdict[str, _Growth] = defaultdict(_Growth)
        self._freed: defaultdict[Queue, Ranges] = defaultdict(Ranges)
        # The sizes of the newest last values and of their bodies, by key.
        self._value_sizes: dict[tuple[Queue, int], tuple[int, int]] = {}
        self._tenant_bytes = 0

    def free(self, queue: Queue, start: int, end: int) -> None:
        """Count messages that will leave a queue."""
        freed = self._freed[queue]
        for span in list(freed.outside(start, end)):
            freed.add(*span)
            size = sum(queue.backlog.sizes(*span))
            self._queues[queue].add(span[0] - span[1], -size, 0)
            exempt = sum([sum(queue.backlog.sizes(*each)) for each in queue.exempt.within(*span)])
            self._tenant_bytes -= size - exempt

    def add(self, route: Route, run: Run, attributes: DeliveryAttributes) -> None:
        """Count messages that will be stored in every place on their route."""
        count, largest, places = (
            len(run.sizes),
            max(run.sizes),
            len(route.queues) + len(route.sites),
        )
        self._state.work.add(places * work.COPY_NS)
        self._tenant_bytes += run.size * places
        for queue in route.queues:
            growth = self._queues[queue]
            growth.add(count, run.size, largest)
            growth.waiting += count
            growth.waiting_bytes += run.size - sum(attributes.framing_bytes)
            if queue.settings.last_value != "none":
                for at, size in enumerate(run.sizes):
                    self._replace_value(queue, size, attributes.cut(at, at + 1))
        for site in route.sites:
            self._outboxes[site].add(count, run.size, largest)

    def _replace_value(self, queue: Queue, size: int, attributes: DeliveryAttributes) -> None:
        if not (key := queue.replacing_key(attributes, self._state.now_ms)):
            return
        if (earlier := self._value_sizes.get((queue, key))) is not None:
            earlier_size, earlier_body_bytes = earlier
            self._queues[queue].add(-1, -earlier_size, 0)
            self._queues[queue].stop_waiting(1, earlier_body_bytes)
            self._tenant_bytes -= earlier_size
        elif (stored := queue.keys.newest.get(key)) is not None:
            self._queues[queue].stop_waiting(*waiting_limits.share_of(queue, stored))
            # A value that a consumer holds takes the tenant's room until it is settled.
            tenant_bytes = self._tenant_bytes
            self.free(queue, stored, stored + 1)
            if stored in queue.in_flight:
                self._tenant_bytes = tenant_bytes
        self._value_sizes[queue, key] = size, size - sum(attributes.framing_bytes)

    def refusal(self) -> Problem | None:
        growing = {queue: each for queue, each in self._queues.items() if each.largest}
        for queue, each in growing.items():
            if problem := queue_refusal(queue, each.count, each.size, each.largest):
                return problem
            if problem := waiting_limits.refusal(queue, each.waiting, each.waiting_bytes):
                return problem
        for site, each in self._outboxes.items():
            if problem := self._tenant.outbox_refusal(site, each.count, each.size):
                return problem
        return self._tenant.storage_refusal(self._tenant_bytes, tuple(growing), 0)
