"""Picks, among the bindings whose patterns match a key, those that take one message."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from meshmq.envelope import PropertyValue
from meshmq_node.statemachine import work
from meshmq_node.statemachine.exchanges.binding_index import BindingIndex
from meshmq_node.statemachine.exchanges.patterns import HeaderFacts, Matcher, header_facts
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding

Properties = Iterable[tuple[str, PropertyValue]]

_EXCHANGE_NS: Final = 4000  # For a message to pass one exchange.
_HEADERS_TEST_NS: Final = 500


class Reach(NamedTuple):
    """Where the bindings lead a message."""

    queues: tuple[str, ...]
    cost_ns: int
    # If true, headers decide and none were given, so these are all the queues that it might reach.
    needs_headers: bool = False
    is_too_far: bool = False


class Candidates:
    """The bindings whose patterns match a key: those that take it, and indexes of those to test."""

    def __init__(self, found: list[Matcher | BindingIndex], visits: int) -> None:
        self.cost_ns = visits * work.VISIT_NS
        self.untested = [each.binding for each in found if isinstance(each, Matcher)]
        indexes = [each for each in found if isinstance(each, BindingIndex)]
        self.by_words = [each for each in indexes if not each.is_by_headers]
        self.by_headers = [each for each in indexes if each.is_by_headers]
        self.headers_ns = sum([each.most_tried for each in self.by_headers]) * _HEADERS_TEST_NS
        destinations = {(each.destination, each.to_exchange) for each in self.untested}
        for index in self.by_headers:
            destinations.update(index.destinations)
        self.count = len(found) + len(destinations)
        # Usually the key decides nothing more, so one answer serves every message.
        self.reach: Reach | None = None
        if found and not (self.by_words or any(to_exchange for _, to_exchange in destinations)):
            names = tuple(sorted([name for name, _ in destinations]))
            self.reach = Reach(names, self.cost_ns + self.headers_ns, bool(self.by_headers))


class Selection:
    """One message, as each exchange on its way tries it."""

    def __init__(self, path: str, properties: Properties | None) -> None:
        self.cost_ns = 0
        self.needs_headers = False
        self._words = path.split("/")[1:]
        self._properties = properties
        self._facts: HeaderFacts | None = None

    def select(self, candidates: Candidates) -> tuple[list[ExchangeBinding], bool]:
        """Return the bindings that take the message or might, and whether any surely does."""
        taken = candidates.untested.copy()
        for index in candidates.by_words:
            taken += self._by_key(index)
        if self._properties is not None:
            for index in candidates.by_headers:
                taken += self._by_headers(index, self._properties)
        is_sure = bool(taken)
        if self._properties is None and candidates.by_headers:
            self.needs_headers = True
            self.cost_ns += candidates.headers_ns
            taken += [each.binding for index in candidates.by_headers for each in index.places]
        self.cost_ns += _EXCHANGE_NS + candidates.cost_ns + len(taken) * work.COPY_NS
        return taken, is_sure

    def _by_key(self, index: BindingIndex) -> list[ExchangeBinding]:
        words, filed = self._words, index.filed
        tried = [each for word in dict.fromkeys([None, *words]) for each in filed.get(word, ())]
        self.cost_ns += (len(tried) + 1) * (len(words) + 1) * work.VISIT_NS
        return [x.binding for x in tried if x.key_test is not None and x.key_test.passes(words)]

    def _by_headers(self, index: BindingIndex, properties: Properties) -> list[ExchangeBinding]:
        if (facts := self._facts) is None:
            facts = self._facts = header_facts(properties)
        tried = {each for fact in facts for each in index.filed.get(fact, ())}
        self.cost_ns += len(facts) * work.COPY_NS + len(tried) * _HEADERS_TEST_NS
        passed = [x for x in tried if x.headers_test is not None and x.headers_test.passes(facts)]
        return sorted([each.binding for each in passed], key=binding_order)


def binding_order(binding: ExchangeBinding) -> tuple[str, bool, str]:
    return binding.destination, binding.to_exchange, binding.key
