"""Picks, among the bindings whose patterns match a key, those that take one message."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from meshmq.envelope import PropertyValue
from meshmq_node.statemachine import work
from meshmq_node.statemachine.exchanges.patterns import HeaderFacts, Matcher, header_facts
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding

Properties = Iterable[tuple[str, PropertyValue]]

_EXCHANGE_NS: Final = 4000  # For a message to pass one exchange.


class Reach(NamedTuple):
    """Where the bindings lead a message."""

    queues: tuple[str, ...]
    cost_ns: int
    # If true, headers decide and none were given, so these are all the queues that it might reach.
    needs_headers: bool = False
    is_too_far: bool = False


class Candidates:
    """Bindings that need a test are filed under what a message must have, so few are tried."""

    def __init__(self, matchers: list[Matcher], visits: int) -> None:
        self.count = len(matchers)
        self.cost_ns = visits * work.VISIT_NS
        self.untested: list[ExchangeBinding] = []
        self.by_last_word: dict[str | None, list[Matcher]] = {}  # None stands for any word.
        self.by_header: dict[object, list[Matcher]] = {}
        self.header_tested: list[ExchangeBinding] = []
        for each in sorted(matchers, key=_order):
            if each.key_test is not None:
                self.by_last_word.setdefault(each.key_test.last_word, []).append(each)
            elif each.headers_test is None or each.headers_test.passes(frozenset()):
                self.untested.append(each.binding)
            else:
                self.header_tested.append(each.binding)
                for fact in each.headers_test.telltales:
                    self.by_header.setdefault(fact, []).append(each)
        # Usually the key decides nothing more, so one answer serves every message.
        self.reach: Reach | None = None
        if matchers and not (self.by_last_word or any(x.binding.to_exchange for x in matchers)):
            names = tuple(sorted({each.binding.destination for each in matchers}))
            self.reach = Reach(names, self.cost_ns, bool(self.header_tested))


def _order(matcher: Matcher) -> tuple[str, str]:
    return matcher.binding.destination, matcher.binding.key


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
        taken = candidates.untested + self._by_key(candidates)
        if self._properties is not None and candidates.header_tested:
            taken += self._by_headers(candidates, self._properties)
        is_sure = bool(taken)
        if self._properties is None and candidates.header_tested:
            self.needs_headers = True
            taken += candidates.header_tested
        self.cost_ns += _EXCHANGE_NS + candidates.cost_ns + len(taken) * work.COPY_NS
        return taken, is_sure

    def _by_key(self, candidates: Candidates) -> list[ExchangeBinding]:
        words, filed = self._words, candidates.by_last_word
        if not filed:
            return []
        tried = filed.get(None, []) + (filed.get(words[-1], []) if words else [])
        self.cost_ns += len(tried) * (len(words) + 1) * work.VISIT_NS
        return [x.binding for x in tried if x.key_test is not None and x.key_test.passes(words)]

    def _by_headers(self, candidates: Candidates, properties: Properties) -> list[ExchangeBinding]:
        if (facts := self._facts) is None:
            facts = self._facts = header_facts(properties)
        tried = {each for fact in facts for each in candidates.by_header.get(fact, ())}
        self.cost_ns += (len(facts) + len(tried)) * work.COPY_NS
        return [
            each.binding
            for each in sorted(tried, key=_order)
            if each.headers_test is not None and each.headers_test.passes(facts)
        ]
