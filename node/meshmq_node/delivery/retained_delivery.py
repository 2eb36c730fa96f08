"""Gives subscriptions their retained messages, in slices, and no faster than clients take them."""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from meshmq.envelope import Stamp
from meshmq.topics import SubscriptionTree
from meshmq_node.cluster.admission import Source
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

    def recalled(self, parsed: Filter, stamp: Stamp, envelope: bytes) -> None: ...


class CopyListener(Protocol):
    def copy_arrived(self, topic: str) -> None:
        """Another site's retained message has arrived, perhaps long after the search for it."""


@dataclass(slots=True, eq=False)
class Recall:
    """Retained messages that one subscription has yet to be given."""

    source: Source
    client: int
    filter: Filter
    sink: RetainedSink | None  # If None, the messages go through the session's queue.
    after: str | None  # The last topic searched, or None when the search is complete.
    finished: Callable[["Recall"], None]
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
        self._busy: dict[Recall, None] = {}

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

    def start(self, recall: Recall) -> None:
        tenant = self._state().tenants.get(recall.source[0])
        if tenant is not None and tenant.mqtt.retained.records:
            self._busy[recall] = None
        else:
            recall.finished(recall)

    def stop(self, recall: Recall) -> None:
        self._busy.pop(recall, None)

    def add(self, recall: Recall, topic: str) -> None:
        # Otherwise the search will still find the topic.
        if recall.after is None or topic <= recall.after:
            recall.found = recall.found or deque()
            recall.found.append(topic)
            self._busy[recall] = None

    def copies_arrived(self, tenant: str, topics: list[str]) -> None:
        for topic in topics if tenant in self._trees else ():
            for listener in self._trees[tenant].match(topic):
                listener.copy_arrived(topic)

    def step(self) -> bool:
        """Returns whether more could be done at once."""
        work_max = self._reader.work + WORK_PER_STEP
        ready = deque(filter(self._has_room, self._busy))
        while ready and self._reader.work < work_max:
            recall = ready.popleft()
            del self._busy[recall]
            self._advance(recall, work_max)
            if not recall.found and recall.after is None:
                recall.finished(recall)
                continue
            self._busy[recall] = None
            if self._has_room(recall):
                ready.append(recall)
        return bool(ready)

    def _has_room(self, recall: Recall) -> bool:
        if recall.sink is not None:
            return recall.sink.has_room
        if (
            recall.is_in_log
            or self._batcher.is_full(recall.source)
            or not (session := self._find(recall.client))
        ):
            return False
        queue = self._state().find_queue(session.tenant, session.queue)
        last = next(reversed(session.recalled), None)
        return queue is not None and (last is None or last not in queue.ready)

    def _advance(self, recall: Recall, work_max: int) -> None:
        state = self._state()
        if (tenant := state.tenants.get(recall.source[0])) is None:
            recall.found = recall.after = None
            return
        store = tenant.mqtt.retained
        if not recall.found and recall.after is not None:
            patterns = recall.filter.patterns
            matched, recall.after, looked = store.scan(patterns, recall.after, _SLICE_TOPICS)
            recall.found = deque(matched)
            self._reader.work += (looked + _SEARCH_TOPICS) * _TOPIC_WORK
        topics: list[str] = []
        size = 0
        while recall.found and size < _SLICE_BYTES and len(topics) < _SLICE_TOPICS:
            topic = recall.found.popleft()
            record = store.current(topic, state.now_ms)
            if not record or not recall.filter.matches(topic) or topic in (recall.heard or ()):
                continue
            if recall.sink is None:
                topics.append(topic)
                size += record.size
                continue
            stamp, (envelope,) = self._reader.run_at(array("Q", [record.position]), 0, record.parts)
            recall.sink.recalled(recall.filter, stamp, envelope)
            if not recall.sink.has_room or self._reader.work >= work_max:
                return
        if topics:
            recall.is_in_log = True
            command = commands.Recall(recall.client, recall.filter.text, topics, recall.serial)
            self._batcher.submit(
                command,
                lambda _: setattr(recall, "is_in_log", False),
                len(topics) * work.RUN_NS,
                source=recall.source,
            )
