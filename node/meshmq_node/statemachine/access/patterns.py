"""A list of patterns with exceptions, and how it compares with topics and with subscriptions."""

from itertools import zip_longest
from typing import Final

from meshmq.automaton import Match, TopicAutomaton
from meshmq.topics import SubscriptionTree
from meshmq_mesh.topic_list import verdict_of

USER_VARIABLE = "$client-username"

_PRIVATE: Final = "#P2P"
# Only busy users' patterns get an automaton, so that memory does not grow with the number of users.
_BUSY_AFTER: Final = 64  # Topics.
_BUSY_SIZE_MAX = 2**22  # The limit for all their automata together, in references.
_AUTOMATON_SIZE_MAX = 2**18


class Patterns:
    """Nothing is allowed unless a pattern matches, and then only if no exception does."""

    def __init__(self, patterns: tuple[str, ...], user: str, *, private: str = _PRIVATE) -> None:
        """No wildcard at the first level matches what starts with `private`."""
        self._private = private
        self._tree: SubscriptionTree[bool] = SubscriptionTree()
        self._automaton: TopicAutomaton[bool | None] | None = None
        self._asked = 0
        self._grants: list[list[str]] = []
        self._exceptions: list[list[str]] = []
        # A user's name may hold any character, and must not be able to widen a pattern.
        is_plain = bool(user) and not any(each in user for each in "/*>") and user[0] not in "!#"
        for each in patterns:
            is_grant, pattern = not each.startswith("!"), each.removeprefix("!")
            if USER_VARIABLE in pattern and not is_plain:
                if is_grant:
                    continue
                levels = pattern.split("/")
                levels = ["*" if USER_VARIABLE in level else level for level in levels]
                if "/" in user:  # The name spans several levels, so all below is taken out too.
                    first = pattern[: pattern.index(USER_VARIABLE)].count("/")
                    self._add("/".join([*levels[: first + 1], ">"]), is_grant)
                pattern = "/".join(levels)
            self._add(pattern.replace(USER_VARIABLE, user), is_grant)

    def _add(self, pattern: str, is_grant: bool) -> None:
        rooted = self._rooted(pattern)
        self._tree.add(rooted, is_grant)
        (self._grants if is_grant else self._exceptions).append(rooted.split("/"))

    def _rooted(self, text: str) -> str:
        """Add a first level, so that `>` also matches topics that start with `$`."""
        return f"private/{text}" if text.startswith(self._private) else f"public/{text}"

    def allows(self, topic: str) -> bool:
        return self._verdict(topic) is True

    def forbids(self, topic: str) -> bool:
        return self._verdict(topic) is False

    def _verdict(self, topic: str) -> bool | None:
        rooted = self._rooted(topic)
        if self._automaton is not None:
            return self._automaton.look_up(rooted)
        self._asked += 1
        if self._asked >= _BUSY_AFTER:
            self._automaton = TopicAutomaton(self._tree, self._judge, None, _AUTOMATON_SIZE_MAX)
            _busy.add(self, self._automaton.size_limit)
        return self._judge(Match(self._tree.patterns(rooted), 0))

    def _judge(self, match: Match) -> bool | None:
        return verdict_of(self._tree, match)

    def drop_automaton(self) -> None:
        self._automaton, self._asked = None, 0

    def covers(self, pattern: str) -> bool:
        """Return whether one grant matches all that a pattern does, and no exception does too."""
        levels = self._rooted(pattern).split("/")
        is_granted = any(_contains(each, levels) for each in self._grants)
        return is_granted and not any(_contains(each, levels) for each in self._exceptions)

    def has_exception_in(self, pattern: str) -> bool:
        levels = self._rooted(pattern).split("/")
        return any(_overlaps(each, levels) for each in self._exceptions)


class _BusyPatterns:
    """The patterns that have an automaton. The one that has had it longest gives way first."""

    def __init__(self) -> None:
        self._sizes: dict[Patterns, int] = {}
        self._size = 0

    def add(self, patterns: Patterns, size: int) -> None:
        self._sizes[patterns] = size
        self._size += size
        while self._size > _BUSY_SIZE_MAX:
            oldest = next(iter(self._sizes))
            self._size -= self._sizes.pop(oldest)
            oldest.drop_automaton()


_busy: Final = _BusyPatterns()


def _is_open(levels: list[str], at: int) -> bool:
    return at == len(levels) - 1 and levels[at] == ">"


def _contains(outer: list[str], inner: list[str]) -> bool:
    for at, (wide, narrow) in enumerate(zip_longest(outer, inner)):
        if wide is None or narrow is None:
            return False
        if _is_open(outer, at):
            return True
        if _is_open(inner, at) or not _level_contains(wide, narrow):
            return False
    return True


def _level_contains(wide: str, narrow: str) -> bool:
    if wide.endswith("*"):
        return narrow.removesuffix("*").startswith(wide[:-1])
    return wide == narrow


def _overlaps(one: list[str], other: list[str]) -> bool:
    for at, (left, right) in enumerate(zip_longest(one, other)):
        if left is None or right is None:
            return False
        if _is_open(one, at) or _is_open(other, at):
            return True
        if not (_level_contains(left, right) or _level_contains(right, left)):
            return False
    return True
