"""A tenant's exchanges and bindings, and the way that a message takes through them."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from meshmq.automaton import Match, TopicAutomaton
from meshmq.matching import SubscriptionTree
from meshmq.topics import EXCHANGE_PREFIX, level_count
from meshmq_node.base.exchange_topics import PRIVATE_PREFIXES, TOPIC_EXCHANGE, exchange_root
from meshmq_node.statemachine.exchanges.binding_index import BindingIndex, needs_test
from meshmq_node.statemachine.exchanges.candidates import (
    Candidates,
    Properties,
    Reach,
    Selection,
    binding_order,
)
from meshmq_node.statemachine.exchanges.dead_letters import FormerAddresses
from meshmq_node.statemachine.exchanges.patterns import (
    Matcher,
    exported_forms,
)
from meshmq_node.statemachine.exchanges.settings import (
    BUILT_IN,
    EXCHANGES_PASSED_MAX,
    ExchangeBinding,
    ExchangeSettings,
)
from meshmq_node.statemachine.exchanges.snapshot import ExchangeTableSnapshot

# Where another site's interest has the name of a queue, a binding has this and its exchange's.
INTEREST_PREFIX: Final = "#EXCHANGE/"


class Exchange:
    def __init__(self, name: str, settings: ExchangeSettings) -> None:
        self.name = name
        self.settings = settings
        self.root = exchange_root(name)
        self.bindings: dict[ExchangeBinding, Matcher] = {}  # Those that lead from it.


class Step(NamedTuple):
    """An exchange that a message passes, and those of its bindings that take the message."""

    exchange: Exchange
    bindings: list[ExchangeBinding]
    alternate: Exchange | None  # Where the message goes on to, because no binding takes it.


class ExchangeTable:
    def __init__(self) -> None:
        self.by_name: dict[str, Exchange] = {}
        self.binding_count = 0
        self.tested_count = 0
        self.levels = 0
        self.former_addresses = FormerAddresses()
        self._by_root: dict[str, Exchange] = {}
        self._by_destination: dict[tuple[str, bool], dict[ExchangeBinding, None]] = {}
        self._tree: SubscriptionTree[Matcher | BindingIndex] = SubscriptionTree()
        self._indexes: dict[tuple[str, ...], BindingIndex] = {}  # By their bindings' patterns.
        self._candidates = TopicAutomaton(self._tree, self._find_candidates, _weight)
        for name, settings in BUILT_IN.items():
            self.put(name, settings)
        self.topic_exchange = self.by_name[TOPIC_EXCHANGE]

    def put(self, name: str, settings: ExchangeSettings) -> None:
        """Create an exchange or change it. One that has bindings must keep its type."""
        if (exchange := self.by_name.get(name)) is None:
            exchange = self.by_name[name] = Exchange(name, settings)
            self._by_root[exchange.root] = exchange
        exchange.settings = settings

    def delete(self, name: str) -> None:
        """Remove an exchange that is not built in, and that no binding names."""
        del self._by_root[self.by_name.pop(name).root]

    def add(self, matcher: Matcher) -> list[str]:
        """Add a new binding. Returns those of its patterns that no other binding has."""
        binding = matcher.binding
        self.by_name[binding.source].bindings[binding] = matcher
        destination = binding.destination, binding.to_exchange
        self._by_destination.setdefault(destination, {})[binding] = None
        self._count(matcher, 1)
        new = [each for each in matcher.patterns if each not in self._tree]
        target: Matcher | BindingIndex = matcher
        if needs_test(matcher):
            fresh = BindingIndex(is_by_headers=matcher.headers_test is not None)
            target = self._indexes.setdefault(tuple(matcher.patterns), fresh)
            target.add(matcher)
        # The tree counts how often it has an index, so it drops one with its last binding.
        for pattern in matcher.patterns:
            self._tree.add(pattern, target)
        return new

    def remove(self, matcher: Matcher) -> list[str]:
        """Remove a binding. Returns those of its patterns that no other binding has."""
        binding = matcher.binding
        del self.by_name[binding.source].bindings[binding]
        destination = binding.destination, binding.to_exchange
        del self._by_destination[destination][binding]
        if not self._by_destination[destination]:
            del self._by_destination[destination]
        self._count(matcher, -1)
        target: Matcher | BindingIndex = matcher
        # A dry run's copy has indexed only the bindings that were added to it.
        index = self._indexes.get(tuple(matcher.patterns))
        if index is not None and matcher in index.places:
            target = index
            index.remove(matcher)
            if not index.places:
                del self._indexes[tuple(matcher.patterns)]
        for pattern in matcher.patterns:
            self._tree.remove(pattern, target)
        return [each for each in matcher.patterns if each not in self._tree]

    def _count(self, matcher: Matcher, sign: int) -> None:
        self.binding_count += sign
        self.tested_count += sign * matcher.is_tested
        self.levels += sign * level_count(matcher.patterns)

    def bindings_to(self, name: str, to_exchange: bool = False) -> list[ExchangeBinding]:
        return list(self._by_destination.get((name, to_exchange), ()))

    def entrance(self, topic: str) -> Exchange | None:
        """Return the exchange that a topic's messages enter, if there is one."""
        if not topic.startswith(PRIVATE_PREFIXES):
            return self.topic_exchange
        end = topic.find("/", len(EXCHANGE_PREFIX))
        exchange = self._by_root.get(topic if end < 0 else topic[:end])
        # Any other key of amq.topic is a plain topic, whose rights a second spelling would evade.
        if exchange is self.topic_exchange and end >= 0:
            return exchange if topic.startswith(PRIVATE_PREFIXES, end + 1) else None
        return exchange

    def reach(self, entrance: Exchange, topic: str, properties: Properties | None) -> Reach:
        """Return the queues that a message's bindings lead it to, in the order of their names."""
        path = _path(entrance, topic)
        reach = self._candidates.look_up(entrance.root + path).reach
        if reach is not None and (
            not reach.needs_headers or (properties is None and not entrance.settings.alternate)
        ):
            return reach
        selection = Selection(path, properties)
        if len(steps := self._walk(entrance, path, selection)) > EXCHANGES_PASSED_MAX:
            return Reach((), selection.cost_ns, is_too_far=True)
        queues = {
            binding.destination
            for step in steps
            for binding in step.bindings
            if not binding.to_exchange
        }
        return Reach(tuple(sorted(queues)), selection.cost_ns, selection.needs_headers)

    def follow(self, topic: str, properties: Properties | None) -> list[Step]:
        """Return the exchanges that a message passes. Without properties, all that it might."""
        if (entrance := self.entrance(topic)) is None:
            return []
        path = _path(entrance, topic)
        steps = self._walk(entrance, path, Selection(path, properties))
        for step in steps:
            step.bindings.sort(key=binding_order)
        return steps

    def may_turn_down(self, topic: str) -> bool:
        """Whether other sites are asked for such messages, and bindings then decide on each."""
        if (entrance := self.entrance(topic)) is None or not entrance.settings.mesh:
            return False
        candidates = self._candidates.look_up(entrance.root + _path(entrance, topic))
        return candidates.count > 0 and not self.reach(entrance, topic, None).is_too_far

    def _walk(self, entrance: Exchange, path: str, selection: Selection) -> list[Step]:
        """Each exchange is passed once at most, so a cycle ends. It stops just past the limit."""
        steps: list[Step] = []
        waiting, seen = [entrance], {entrance.name}
        while len(steps) < len(waiting) and len(steps) <= EXCHANGES_PASSED_MAX:
            exchange = waiting[len(steps)]
            taken, is_sure = selection.select(self._candidates.look_up(exchange.root + path))
            alternate = None if is_sure else self.by_name.get(exchange.settings.alternate or "")
            steps.append(Step(exchange, taken, alternate))
            onward = sorted([each.destination for each in taken if each.to_exchange])
            for name in onward if alternate is None else [*onward, alternate.name]:
                if name not in seen:
                    seen.add(name)
                    waiting.append(self.by_name[name])
        return steps

    def _find_candidates(self, match: Match) -> Candidates:
        return Candidates(self._tree.targets(match.patterns), match.visits)

    def capture(self) -> ExchangeTableSnapshot | None:
        """Returns None for a table that is as every tenant has it, which version 1 can store."""
        former = self.former_addresses.capture()
        exchanges = {name: each.settings for name, each in self.by_name.items()}
        if exchanges == BUILT_IN and not (self.binding_count or former):
            return None
        bindings = [binding for each in self.by_name.values() for binding in each.bindings]
        return ExchangeTableSnapshot(exchanges, bindings, former)

    def restore(self, snapshot: ExchangeTableSnapshot) -> None:
        for name, settings in snapshot.exchanges.items():
            self.put(name, settings)
        for binding in snapshot.bindings:
            self.add(Matcher(binding, self.by_name[binding.source].settings.type))
        self.former_addresses.restore(snapshot.former_addresses)

    def copy_definitions(self) -> "ExchangeTable":
        """Return a copy for a dry run. It is quick to make, because it cannot route."""
        copy = ExchangeTable()
        for name, exchange in self.by_name.items():
            copy.put(name, exchange.settings)
            copy.by_name[name].bindings = dict(exchange.bindings)
        copy._by_destination = {key: dict(each) for key, each in self._by_destination.items()}
        copy.binding_count, copy.tested_count = self.binding_count, self.tested_count
        copy.levels = self.levels
        return copy


def _weight(candidates: Candidates) -> int:
    return 16 * candidates.count


def _path(entrance: Exchange, topic: str) -> str:
    """Return what follows an exchange's root for this topic's key: nothing, or a slash and more."""
    return topic[len(entrance.root) :] if topic.startswith(EXCHANGE_PREFIX) else f"/{topic}"


def interest_of(
    tenant: str, exchange: Exchange, patterns: Iterable[str] | None = None
) -> list[tuple[str, str, str]]:
    """Return what other sites are told of these patterns of an exchange, or else of all."""
    if not exchange.settings.mesh:
        return []
    if patterns is None:
        patterns = {each: None for made in exchange.bindings.values() for each in made.patterns}
    name = INTEREST_PREFIX + exchange.name
    return [(tenant, name, form) for pattern in patterns for form in exported_forms(pattern)]
