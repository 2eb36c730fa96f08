"""Picks, among the bindings whose patterns match a key, those that take one message."""

from collections import Counter
from collections.abc import Iterable
from typing import Final, NamedTuple

from meshmq.envelope import PropertyValue
from meshmq_node.statemachine import work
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
    """Bindings that need a test are filed under the rarest thing that a message must have."""

    def __init__(self, matchers: list[Matcher], visits: int) -> None:
        self.count = len(matchers)
        self.cost_ns = visits * work.VISIT_NS
        self.untested: list[ExchangeBinding] = []
        self.by_word: dict[object, list[Matcher]] = {}  # None stands for any word.
        self.by_header: dict[object, list[Matcher]] = {}
        self.header_tested: list[ExchangeBinding] = []
        uses = Counter([need for each in matchers for need in _needs(each)])
        for each in sorted(matchers, key=_order):
            rarest = sorted(_needs(each), key=uses.__getitem__)[:1]
            if each.key_test is not None:
                self.by_word.setdefault(rarest[0] if rarest else None, []).append(each)
            elif each.headers_test is None or each.headers_test.passes(frozenset()):
                self.untested.append(each.binding)
            else:
                self.header_tested.append(each.binding)
                for fact in rarest if each.headers_test.needs_all else _needs(each):
                    self.by_header.setdefault(fact, []).append(each)
        self.headers_ns = _most_tried(self.by_header) * _HEADERS_TEST_NS
        # Usually the key decides nothing more, so one answer serves every message.
        self.reach: Reach | None = None
        if matchers and not (self.by_word or any(x.binding.to_exchange for x in matchers)):
            names = tuple(sorted({each.binding.destination for each in matchers}))
            self.reach = Reach(names, self.cost_ns + self.headers_ns, bool(self.header_tested))


def _needs(matcher: Matcher) -> list[object]:
    if matcher.key_test is not None:
        return [*matcher.key_test.words]
    return [] if matcher.headers_test is None else [*matcher.headers_test.facts]


def _most_tried(by_header: dict[object, list[Matcher]]) -> int:
    """A message has one value for a name, so it meets only one of that name's lists."""
    longest: dict[object, int] = {}
    for fact, filed in by_header.items():
        name = fact[:1] if isinstance(fact, tuple) else fact
        longest[name] = max(longest.get(name, 0), len(filed))
    return sum(longest.values())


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
            self.cost_ns += candidates.headers_ns
            taken += candidates.header_tested
        self.cost_ns += _EXCHANGE_NS + candidates.cost_ns + len(taken) * work.COPY_NS
        return taken, is_sure

    def _by_key(self, candidates: Candidates) -> list[ExchangeBinding]:
        words, filed = self._words, candidates.by_word
        if not filed:
            return []
        tried = [each for word in dict.fromkeys([None, *words]) for each in filed.get(word, ())]
        self.cost_ns += len(tried) * (len(words) + 1) * work.VISIT_NS
        return [x.binding for x in tried if x.key_test is not None and x.key_test.passes(words)]

    def _by_headers(self, candidates: Candidates, properties: Properties) -> list[ExchangeBinding]:
        if (facts := self._facts) is None:
            facts = self._facts = header_facts(properties)
        tried = {each for fact in facts for each in candidates.by_header.get(fact, ())}
        self.cost_ns += len(facts) * work.COPY_NS + len(tried) * _HEADERS_TEST_NS
        passed = [x for x in tried if x.headers_test is not None and x.headers_test.passes(facts)]
        return [each.binding for each in sorted(passed, key=_order)]
