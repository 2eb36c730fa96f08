"""What a message must meet, beyond its topic, for a queue to store it or a rule to act on it."""

from collections.abc import Iterable, Iterator
from typing import NoReturn

from msgspec import Struct

from meshmq import envelope
from meshmq.errors import InvalidInput
from meshmq_node.base.selectors import compile_selector
from meshmq_node.base.selectors.fields import Candidate
from meshmq_node.statemachine.tenant import Tenant

QUEUES_MAX = 1000
_ANSWER_CHARACTERS_MAX = 250_000
# The limit on selector text, since compiling it blocks the event loop.
_TRIED_CHARACTERS_MAX = 10_000


class Condition(Struct, frozen=True):
    kind: str  # selector, event-filter or payload-filter
    expression: str
    rule: str | None = None  # The rule that has this filter.


def of_queues(tenant: Tenant, names: Iterable[str]) -> Iterator[tuple[str, list[Condition]]]:
    """Yield each of these queues that exists, with its selector and the filters of its rules."""
    filters: dict[str, list[Condition]] = {}
    for name, rule in sorted(tenant.rule_table.rules.items()):
        for kind, text in (
            ("event-filter", rule.event_filter),
            ("payload-filter", rule.payload_filter),
        ):
            if text:
                filters.setdefault(rule.queue_name(name), []).append(Condition(kind, text, name))
    for name in names:
        if (queue := tenant.queues.get(name)) is not None:
            own = [Condition("selector", text)] if (text := queue.settings.selector) else []
            yield name, own + filters.get(name, [])


def for_answer(tenant: Tenant, names: Iterable[str]) -> dict[str, list[Condition]]:
    """Return the conditions that fit in an answer. The asking site treats the rest as unknown."""
    answerable, room = {}, _ANSWER_CHARACTERS_MAX
    for name, conditions in of_queues(tenant, names):
        if (size := sum(len(each.expression) for each in conditions)) <= room:
            answerable[name], room = conditions, room - size
    return answerable


class TopicEvaluator:
    """Decides the conditions that the topic alone decides, such as `@topic LIKE '%/urgent'`."""

    def __init__(self, topic: str) -> None:
        self._candidate = _OnlyTopic(topic)
        self._room = _TRIED_CHARACTERS_MAX

    def evaluate(self, condition: Condition) -> bool | None:
        """Whether the topic meets the condition, or None if the rest of the message decides."""
        text = condition.expression
        if condition.kind == "payload-filter" or "@topic" not in text or len(text) > self._room:
            return None
        self._room -= len(text)
        try:
            return compile_selector(text).accepts(self._candidate)
        except (_NeedsMessage, InvalidInput):  # Another site may run a later release.
            return None


class _NeedsMessage(Exception):
    pass


class _OnlyTopic(Candidate):
    """A message with only a topic. Reading any other attribute raises `_NeedsMessage`."""

    def __init__(self, topic: str) -> None:
        self.packed = envelope.pack(topic.encode(), b"", b"")

    def __getattr__(self, name: str) -> NoReturn:
        raise _NeedsMessage
