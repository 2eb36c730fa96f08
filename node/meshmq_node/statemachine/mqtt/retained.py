"""A tenant's retained messages: where the latest of each topic is in the log."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence

from msgspec import Struct

from meshmq.envelope import body_start, topic_of
from meshmq.errors import Problem
from meshmq.topics import SubscriptionTree
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.settings import TenantSettings

# In a site's interest, this takes the place of a queue's name to ask for retained messages.
INTEREST = "#RETAINED"
_CLEARED_MAX = 100_000
_INDEXED_LEVELS = 8


class Record(Struct, frozen=True, array_like=True, gc=False, forbid_unknown_fields=True):
    order: tuple[int, str, int, int]  # From the message's stamp: time, incarnation, index, ordinal.
    position: int
    size: int
    parts: tuple[int, ...]
    expiry_ms: int  # 0 for never.
    # A cleared topic's record is kept to tell other sites, and to outrank their older values.
    is_cleared: bool
    is_foreign: bool
    serial: int  # 0 for a copy, which reached no subscriber as it was published.

    @property
    def run(self) -> Run:
        return Run(self.position, [self.size], self.parts)


class RetainedMessages:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}  # In the order of arrival.
        self.serial = 0
        self.bytes = 0
        self._cleared: dict[str, None] = {}
        self._topics: list[str] = []  # Sorted, so that a search can stop and go on.
        # Sorted topics by (level, the text at that level), and by (number of levels, "/").
        self._index: dict[tuple[int, str], list[str]] = {}

    @property
    def count(self) -> int:
        return len(self.records) - len(self._cleared)

    @property
    def surplus(self) -> str | None:
        """The cleared topic that should now be forgotten, if any."""
        return next(iter(self._cleared)) if len(self._cleared) > _CLEARED_MAX else None

    def restore(self, records: dict[str, Record], serial: int) -> None:
        self.records, self.serial, self._topics = records, serial, sorted(records)
        self._index = {}
        for topic in self._topics:
            for key in _keys(topic):
                self._index.setdefault(key, []).append(topic)
        self._cleared = {topic: None for topic, record in records.items() if record.is_cleared}
        self.bytes = sum(record.size for record in records.values() if not record.is_cleared)

    def current(self, topic: str, now_ms: int) -> Record | None:
        record = self.records.get(topic)
        return (
            None
            if record is None or record.is_cleared or 0 < record.expiry_ms <= now_ms
            else record
        )

    def put(self, topic: str, record: Record) -> None:
        if not self._discount(topic):
            insort(self._topics, topic)
            for key in _keys(topic):
                insort(self._index.setdefault(key, []), topic)
        self.records[topic] = record
        if record.is_cleared:
            self._cleared[topic] = None
        else:
            self.bytes += record.size

    def remove(self, topic: str) -> None:
        if self._discount(topic):
            del self._topics[bisect_left(self._topics, topic)]
            for key in _keys(topic):
                listed = self._index[key]
                del listed[bisect_left(listed, topic)]
                if not listed:
                    del self._index[key]

    def _discount(self, topic: str) -> bool:
        if (old := self.records.pop(topic, None)) is None:
            return False
        if old.is_cleared:
            del self._cleared[topic]
        else:
            self.bytes -= old.size
        return True

    def refusal(
        self, settings: TenantSettings, envelopes: list[bytes], sizes: list[int]
    ) -> Problem | None:
        """Check the limits.

        The check is exact for one message, and errs towards refusing for more.
        """
        count = size = 0
        for envelope, new_size in zip(envelopes, sizes, strict=True):
            if new_size > body_start(envelope):
                old = self.current(topic_of(envelope).decode(), 0)
                count += old is None
                size += max(new_size - (old.size if old else 0), 0)
        if count and self.count + count > settings.retained_max_messages:
            return problems.retained_full("retained_max_messages", settings.retained_max_messages)
        if size and self.bytes + size > settings.retained_max_bytes:
            return problems.retained_full("retained_max_bytes", settings.retained_max_bytes)
        return None

    def scan(
        self, patterns: Sequence[str], after: str, count: int, *, is_indexed: bool = True
    ) -> tuple[list[str], str | None, int]:
        """Examine up to `count` topics after `after`, or from the first, for one filter's patterns.

        Returns the topics that match, the next `after`, which is None at the end, and how many were
        examined. Only the shortest list of topics that must hold all the matches is searched.
        """
        exact = [each for each in patterns if _literal_start(each) == each]
        found = [] if after else [each for each in exact if each in self.records]
        if patterns[-1] in exact:
            return found, None, len(exact)
        prefix, spans = _literal_start(patterns[-1]), []
        keys = _literal_keys(patterns[-1]) if is_indexed else []
        for topics in (self._topics, *(self._index.get(key, []) for key in keys)):
            start = bisect_right(topics, after) if after else bisect_left(topics, prefix)
            end = bisect_right(topics, prefix, start, key=lambda topic: topic[: len(prefix)])
            spans.append((start, end, topics))
        start, end, topics = min(spans, key=lambda span: span[1] - span[0])
        looked = topics[start : min(start + count, end)]
        tree: SubscriptionTree[None] = SubscriptionTree()
        for pattern in patterns if looked else ():
            tree.add(pattern, None)
        found += filter(tree.match, looked)
        return found, looked[-1] if start + count < end else None, len(looked)


def _keys(topic: str) -> list[tuple[int, str]]:
    levels = topic.split("/")
    return [*enumerate(levels[:_INDEXED_LEVELS]), (len(levels), "/")]


def _literal_keys(pattern: str) -> list[tuple[int, str]]:
    """Return the index keys of every topic that matches the pattern, with or without a last ">"."""
    keys = _keys(pattern.removesuffix("/>"))
    if pattern == ">" or pattern.endswith("/>"):
        keys.pop()
    return [key for key in keys if not key[1].endswith("*") and pattern != ">"]


def _literal_start(pattern: str) -> str:
    """What every topic that matches starts with."""
    levels = pattern.split("/")
    for at, level in enumerate(levels):
        if level.endswith("*") or (level == ">" and at == len(levels) - 1):
            return "/".join([*levels[:at], level[:-1]])
    return pattern
