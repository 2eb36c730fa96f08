"""Turns a binding into patterns for the subscription tree, and a test of what they cannot decide.

The patterns match every topic that the binding takes. They match more than that if its key has a
`#` before its end, or has a word that a subscription would read otherwise, or if headers decide.
"""

from collections.abc import Iterable
from typing import Final

from meshmq.envelope import PropertyValue
from meshmq.matching import has_wildcard
from meshmq_node.base.exchange_topics import (
    PRIVATE_PREFIXES,
    TOPIC_EXCHANGE,
    exchange_root,
    swap_separators,
)
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding, ExchangeType

MATCH_ARGUMENT: Final = "x-match"
MATCH_MODES: Final = ("all", "any", "all-with-x", "any-with-x")

# A name alone stands for a header that is present, and a pair for one that has this value.
HeaderFacts = frozenset[str | tuple[str, object]]

_TOPIC_ROOT: Final = exchange_root(TOPIC_EXCHANGE)


def header_facts(properties: Iterable[tuple[str, PropertyValue]]) -> HeaderFacts:
    latest = dict(properties)
    return frozenset([*latest, *[(name, _comparable(value)) for name, value in latest.items()]])


def _comparable(value: PropertyValue) -> object:
    """AMQP 0-9-1 does not tell text from bytes, and Python does not tell True from 1."""
    if isinstance(value, str):
        return value.encode()
    return str(value) if isinstance(value, bool) else value


class HeadersTest:
    def __init__(self, arguments: tuple[tuple[str, PropertyValue], ...]) -> None:
        mode = str(dict(arguments).get(MATCH_ARGUMENT, "all"))
        self.needs_all = mode.startswith("all")
        wanted: list[str | tuple[str, object]] = [
            name if value is None else (name, _comparable(value))
            for name, value in arguments
            if name != MATCH_ARGUMENT and (mode.endswith("-with-x") or not name.startswith("x-"))
        ]
        self._wanted = frozenset(wanted)
        self.facts = wanted

    def passes(self, facts: HeaderFacts) -> bool:
        return self._wanted <= facts if self.needs_all else not self._wanted.isdisjoint(facts)


class KeyTest:
    """Matches a key in one pass, however many `#` the binding has, where backtracking could not.

    Bit n of a mask stands for the first n words of the binding's key having matched.
    """

    def __init__(self, levels: list[str], *, has_wildcards: bool) -> None:
        self._by_level: dict[str, int] = {}
        self._any_level = self._repeating = 0
        bit = 1
        for level in levels:
            if has_wildcards and level == "#":
                self._repeating |= bit
                continue
            bit <<= 1
            if has_wildcards and level == "*":
                self._any_level |= bit
            else:
                self._by_level[level] = self._by_level.get(level, 0) | bit
        self._whole = bit
        self.words = list(self._by_level)  # A key must have all of these.

    def passes(self, levels: list[str]) -> bool:
        alive = 1
        for level in levels:
            fitting = self._any_level | self._by_level.get(level, 0)
            if not (alive := (alive << 1) & fitting | alive & self._repeating):
                return False
        return bool(alive & self._whole)


class Matcher:
    """A binding, as its exchange's type reads it."""

    def __init__(self, binding: ExchangeBinding, exchange_type: ExchangeType) -> None:
        self.binding = binding
        self.key_test: KeyTest | None = None
        self.headers_test = HeadersTest(binding.arguments) if exchange_type == "headers" else None
        root = exchange_root(binding.source)
        levels = swap_separators(binding.key).split("/") if binding.key else []
        if exchange_type == "direct":
            self.patterns = ["/".join([root, *levels])]
            if has_wildcard(self.patterns[0]):
                self.key_test = KeyTest(levels, has_wildcards=False)
        elif exchange_type == "topic":
            self.patterns = self._topic_patterns(root, levels)
        else:
            self.patterns = [root, f"{root}/>"]

    @property
    def is_tested(self) -> bool:
        """Arguments count too, even where they decide nothing, so that their memory is bounded."""
        return bool(self.key_test or self.headers_test or self.binding.arguments)

    def _topic_patterns(self, root: str, levels: list[str]) -> list[str]:
        end = levels.index("#") if "#" in levels else len(levels)
        fixed, rest = levels[:end], levels[end:]
        is_exact = all(each == "#" for each in rest) and not any(
            each == ">" or (each != "*" and each.endswith("*")) for each in fixed
        )
        if fixed and fixed[0].startswith(("!", "#")):
            # At the start of another site's subscription, these would be an exception or a prefix.
            fixed[0], is_exact = "*", False
        if not is_exact:
            self.key_test = KeyTest(levels, has_wildcards=True)
        start = "/".join([root, *fixed])
        return [start, f"{start}/>"] if rest else [start]


def exported_forms(pattern: str) -> list[str]:
    """Return the subscriptions by which other sites find the messages that a pattern matches."""
    if not pattern.startswith(f"{_TOPIC_ROOT}/") or not (plain := pattern[len(_TOPIC_ROOT) + 1 :]):
        return [pattern]
    if plain.startswith(PRIVATE_PREFIXES):
        return [pattern]
    # A wildcard also matches the keys that amq.topic keeps under its own name.
    return [plain, pattern] if has_wildcard(plain.partition("/")[0]) else [plain]
