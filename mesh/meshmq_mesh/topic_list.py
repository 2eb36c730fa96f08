"""A list of patterns with exceptions, such as a site's export list."""

from functools import partial
from typing import Final

from meshmq.automaton import Match, TopicAutomaton
from meshmq.topics import SubscriptionTree, pattern_of

_AUTOMATON_SIZE_MAX: Final = 2**18  # This is low, since a site may have a list for every other.


class TopicList:
    """A pattern that starts with "!" is an exception.

    None allows every topic, and an empty list allows none. A list of only exceptions allows all
    other topics.
    """

    def __init__(self, patterns: tuple[str, ...] | None) -> None:
        self.allows_all = patterns is None
        self._tree: SubscriptionTree[bool] = SubscriptionTree()
        for pattern in patterns or ():
            self._tree.add(pattern_of(pattern.removeprefix("!")), not pattern.startswith("!"))
        self._allows_the_rest = patterns is None or (
            bool(patterns) and all(pattern.startswith("!") for pattern in patterns)
        )
        self._verdicts = TopicAutomaton(
            self._tree, partial(verdict_of, self._tree), None, _AUTOMATON_SIZE_MAX
        )

    def allows(self, topic: str) -> bool:
        verdict = None if self.allows_all else self._verdicts.look_up(topic)
        return self._allows_the_rest if verdict is None else verdict

    def attracts(self, topic: str) -> bool:
        """Match as a queue's subscriptions do, where a list of only exceptions takes nothing."""
        return self._verdicts.look_up(topic) is True


def verdict_of(tree: SubscriptionTree[bool], match: Match) -> bool | None:
    """Return None if no pattern matches, and otherwise whether no exception does."""
    return all(tree.targets(match.patterns)) if match.patterns else None
