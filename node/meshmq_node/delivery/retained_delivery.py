"""Gives subscriptions their retained messages, in slices, and no faster than clients take them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from meshmq.envelope import Stamp
from meshmq.topics import SubscriptionTree
from meshmq_node.cluster.admission import ClientKey
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.message_reader import WORK_PER_STEP, MessageReader
from meshmq_node.statemachine import work
from meshmq_node.statemachine.mqtt import commands
from meshmq_node.statemachine.mqtt.filters import Filter
from meshmq_node.statemachine.mqtt.session_table import MqttSession
from meshmq_node.statemachine.state import State

_SLICE_TOPICS = 500
_SLICE_BYTES = 4 * 2**20
_TOPIC_WORK = 1024  # Checking a topic costs about as much as reading this many bytes.
_SEARCH_TOPICS = 5  # Starting a search costs as much as checking this many topics.
_HEARD_MAX = 100_000


class RetainedSink(Protocol):
    @property
    def has_room(self) -> bool: ...

    def send_retained(self, parsed: Filter, stamp: Stamp, envelope: bytes) -> None: ...


class CopyListener(Protocol):
    def copy_arrived(self, topic: str) -> None:
        """Another site's retained message has arrived, perhaps long after the search for it."""


@dataclass(slots=True, eq=False)
class RetainedDelivery:
    """Retained messages that one subscription has yet to be given."""

    source: ClientKey
    client: int
    filter: Filter
    sink: RetainedSink | None  # If None, the messages go through the session's queue.
    after: str | None  # The last topic searched, or None when the search is complete.
    finished: Callable[["RetainedDelivery"], None]
    serial: int = 0
    found: deque[str] | None = None
    # Topics for which the sink has meanwhile been sent a newer message.
    heard: set[str] | None = None
    is_in_log: bool = False  # Whether its command is in flight.

    def hear(self, topic: str) -> None:
        if self.after is not None or self.found:
            self.heard = self.heard or set()
            if len(self.heard) < _HEARD_MAX:
                self.heard.add(topic)


class RetainedDeliveries:
    def __init__(
        self,
        batcher: Batcher,
        reader: MessageReader,
        state: Callable[[], State],
        find: Callable[[int], MqttSession | None],
    ) -> None:
        self._batcher = batcher
        self._reader = reader
        self._state = state
        self._find = find
        self._trees: dict[str, SubscriptionTree[CopyListener]] = {}  # By tenant.
        self._busy: dict[RetainedDelivery, None] = {}

    def listen(self, tenant: str, parsed: Filter, listener: CopyListener) -> None:
        if tenant not in self._trees:
            self._trees[tenant] = SubscriptionTree()
        for pattern in parsed.patterns:
            self._trees[tenant].add(pattern, listener)

    def stop_listening(self, tenant: str, parsed: Filter, listener: CopyListener) -> None:
        for pattern in parsed.patterns:
            self._trees[tenant].remove(pattern, listener)
        if not self._trees[tenant]:
            del self._trees[tenant]

    def start(self, delivery: RetainedDelivery) -> None:
        tenant = self._state().tenants.get(delivery.source[0])
        if tenant is not None and tenant.mqtt.retained.records:
            self._busy[delivery] = None
        else:
            delivery.finished(delivery)

    def stop(self, delivery: RetainedDelivery) -> None:
        self._busy.pop(delivery, None)

    def add(self, delivery: RetainedDelivery, topic: str) -> None:
        # Otherwise the search will still find the topic.
        if delivery.after is None or topic <= delivery.after:
            delivery.found = delivery.found or deque()
            delivery.found.append(topic)
            self._busy[delivery] = None

    def copies_arrived(self, tenant: str, topics: list[str]) -> None:
        for topic in topics if tenant in self._trees else ():
            for listener in self._trees[tenant].match(topic):
                listener.copy_arrived(topic)

    def step(self) -> bool:
        """Returns whether more could be done at once."""
        work_max = self._reader.work + WORK_PER_STEP
        ready = deque(filter(self._has_room, self._busy))
        while ready and self._reader.work < work_max:
            delivery = ready.popleft()
            del self._busy[delivery]
            self._advance(delivery, work_max)
            if not delivery.found and delivery.after is None:
                delivery.finished(delivery)
                continue
            self._busy[delivery] = None
            if self._has_room(delivery):
                ready.append(delivery)
        return bool(ready)

    def _has_room(self, delivery: RetainedDelivery) -> bool:
        if delivery.sink is not None:
            return delivery.sink.has_room
        if (
            delivery.is_in_log
            or self._batcher.is_full(delivery.source)
            or not (session := self._find(delivery.client))
        ):
            return False
        queue = self._state().find_queue(session.tenant, session.queue)
        last = next(reversed(session.recalled), None)
        return queue is not None and (last is None or last not in queue.ready)

    def _advance(self, delivery: RetainedDelivery, work_max: int) -> None:
        state = self._state()
        if (tenant := state.tenants.get(delivery.source[0])) is None:
            delivery.found = delivery.after = None
            return
        store = tenant.mqtt.retained
        if not delivery.found and delivery.after is not None:
            patterns = delivery.filter.patterns
            matched, delivery.after, looked = store.scan(patterns, delivery.after, _SLICE_TOPICS)
            delivery.found = deque(matched)
            self._reader.work += (looked + _SEARCH_TOPICS) * _TOPIC_WORK
        topics: list[str] = []
        size = 0
        while delivery.found and size < _SLICE_BYTES and len(topics) < _SLICE_TOPICS:
            topic = delivery.found.popleft()
            record = store.current(topic, state.now_ms)
            if not record or not delivery.filter.matches(topic) or topic in (delivery.heard or ()):
                continue
            if delivery.sink is None:
                topics.append(topic)
                size += record.size
                continue
            stamp, (envelope,) = self._reader.run_at([record.position], 0, record.parts)
            delivery.sink.send_retained(delivery.filter, stamp, envelope)
            if not delivery.sink.has_room or self._reader.work >= work_max:
                return
        if topics:
            delivery.is_in_log = True
            command = commands.Recall(
                delivery.client, delivery.filter.text, topics, delivery.serial
            )
            self._batcher.submit(
                command,
                lambda _: setattr(delivery, "is_in_log", False),
                len(topics) * work.RUN_NS,
                source=delivery.source,
            )
