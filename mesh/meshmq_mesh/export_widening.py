"""Finds the topics that a new export list would let out and the old one kept in.

In a pattern's most general topic, each wildcard level holds text that no pattern names. A list that
allows or excepts that topic does the same to every topic of that length that the pattern matches.
So a few sample topics decide the question.
"""

from collections.abc import Iterator
from itertools import zip_longest

from meshmq.topics import pattern_of
from meshmq_mesh.topic_list import TopicList

Patterns = tuple[str, ...] | None

_UNMATCHED = "\0"  # No pattern may hold this character.
_EVERYTHING = ">", "$*", "$*/>"  # A bare wildcard skips the topics that start with "$".


class TooComplex(Exception):
    """The lists have too many new patterns and lost exceptions to compare."""


class ExportListComparer:
    def __init__(self, effort: int) -> None:
        self._effort = effort  # The budget for all comparisons, in patterns and topic levels.

    def widenings(self, old: Patterns, new: Patterns) -> Iterator[str]:
        """Yield the patterns under which `new` allows a topic that `old` did not.

        Raises TooComplex once the budget is spent.
        """
        if old == new or old is None:
            return
        (old_allowed, old_excepted), (allowed, excepted) = _parts(old), _parts(new)
        self._spend(len(old) + len(new or ()))
        before, after = TopicList(old), TopicList(new)
        depth = max(each.count("/") + 1 for each in (*old, *(new or ()), *_EVERYTHING))
        for pattern in self._suspects(allowed, old_allowed, old_excepted - excepted):
            for topic in _samples(pattern, depth):
                self._spend(topic.count("/") + 1)
                if after.allows(topic) and not before.allows(topic):
                    yield pattern
                    break

    def _suspects(self, allowed: set[str], old_allowed: set[str], freed: set[str]) -> Iterator[str]:
        yield from sorted(allowed - old_allowed, key=lambda each: (each[0] == "$", each))
        for exception in sorted(freed):
            self._spend(len(allowed))
            yield from filter(None, (_overlap(exception, each) for each in sorted(allowed)))

    def _spend(self, effort: int) -> None:
        self._effort -= effort
        if self._effort < 0:
            raise TooComplex


def _parts(patterns: Patterns) -> tuple[set[str], set[str]]:
    """Return what a list allows, and its exceptions."""
    allowed = {pattern_of(each) for each in patterns or () if not each.startswith("!")}
    excepted = {pattern_of(each[1:]) for each in patterns or () if each.startswith("!")}
    return set(_EVERYTHING) if patterns != () and not allowed else allowed, excepted


def _samples(pattern: str, depth: int) -> Iterator[str]:
    """Yield a pattern's most general topics, up to one level past the deepest pattern."""
    levels = [each[:-1] + _UNMATCHED if each.endswith("*") else each for each in pattern.split("/")]
    if levels[-1] != ">":
        yield "/".join(levels)
        return
    for length in range(len(levels), depth + 2):
        yield "/".join(levels[:-1] + [_UNMATCHED] * (length - len(levels) + 1))


def _overlap(one: str, other: str) -> str | None:
    """A pattern that matches every topic that both do, or None if there is no such topic."""
    ones, others, levels = one.split("/"), other.split("/"), list[str]()
    for at, (mine, theirs) in enumerate(zip_longest(ones, others)):
        if mine is None or theirs is None:
            return None
        if ones[at:] == [">"] or others[at:] == [">"]:
            return "/".join(levels + (others if ones[at:] == [">"] else ones)[at:])
        if not (_covers(mine, theirs) or _covers(theirs, mine)):
            return None
        levels.append(theirs if _covers(mine, theirs) else mine)
    return "/".join(levels)


def _covers(wide: str, narrow: str) -> bool:
    if not wide.endswith("*"):
        return wide == narrow
    return narrow.removesuffix("*").startswith(wide[:-1])
