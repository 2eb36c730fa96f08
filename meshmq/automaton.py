"""Matches topics with a deterministic automaton, which is built lazily from a subscription tree.

Business topics end in something like an order's number, so a cache by whole topic would never hit.
A state stands instead for the branches of the tree that a topic's levels so far have kept alive.
All levels that no live pattern names lead to the same next state, so new topics add no states, and
the walk ends as soon as no branch is left.
"""

from collections.abc import Callable
from typing import Any, Final, Generic, NamedTuple, TypeVar

from meshmq.matching import Branch, SubscriptionTree, bucket_of, has_wildcard, shortest_first_prefix

Value = TypeVar("Value")

# Memory is counted in references, of eight bytes each. Some sets of patterns have exponentially
# many states, so an automaton starts afresh when it outgrows its tree, or reaches this limit.
SIZE_MAX: Final = 2**21
_SIZE_MIN: Final = 2**12
_SIZE_PER_SUBSCRIPTION: Final = 2**10
_OBJECT_SIZE: Final = 72  # A state, a branch or an answer, with its dictionaries.
_UNFOLD_VISITS: Final = 4  # Making a branch for a bucket's pattern costs as much as this many.


class Match(NamedTuple):
    patterns: tuple[str, ...]
    visits: int  # About how many branches are examined to find them, when no state is built yet.


class _Answer:
    def __init__(self, value: Any) -> None:
        self.value = value


class _State:
    def __init__(
        self, depth: int, branches: list[Branch], matched: tuple[str, ...], visits: int
    ) -> None:
        self.depth = depth
        self.branches = branches
        self.matched = matched  # The patterns that end in ">", and so match whatever follows.
        self.visits = visits
        self.shortest_prefix = 0  # A wildcard with a shorter prefix cannot match the next level.
        # A level is compared only with these: the branches' literals, and the branches that have a
        # wildcard with a prefix.
        self.literals = [branch.literals for branch in branches if branch.literals]
        self.prefixed = [each for each in branches if len(each.prefixes) > (0 in each.prefixes)]
        self.by_level: dict[str, _State] = {}
        # For levels that no pattern names, by the longest wildcard's prefix that they start with.
        self.by_prefix: dict[str, _State] = {}
        self.otherwise: _State | None = None  # For levels that only a bare wildcard matches.
        self.answer: _Answer | None = None  # For a topic that ends here.


class TopicAutomaton(Generic[Value]):
    """Gives each topic a value, which is computed once for all topics that match alike.

    It follows changes to its tree by itself. Call `clear` when the values change for other reasons.
    """

    def __init__(
        self,
        tree: SubscriptionTree[Any],
        compute: Callable[[Match], Value],
        weigh: Callable[[Value], int] | None = None,
        size_max: int = SIZE_MAX,
    ) -> None:
        """`weigh` says how many references a value holds, where that can be many."""
        self.visits = 0  # A running total of the branches examined, which measures the work done.
        self.size = 0  # An owner whose values grow after they are computed adds that here.
        self._tree = tree
        self._compute = compute
        self._weigh = weigh
        self._size_max = size_max
        self._revision = -1
        self._size_limit = 0
        self._starts: dict[int, _State] = {}  # By `shortest_prefix`.
        self._answers: dict[Match, _Answer] = {}
        self._by_literal: dict[str, _Answer] = {}  # For topics that equal a pattern.

    @property
    def size_limit(self) -> int:
        return min(_SIZE_MIN + _SIZE_PER_SUBSCRIPTION * self._tree.count, self._size_max)

    def clear(self) -> None:
        self._starts, self._answers, self._by_literal = {}, {}, {}
        self._revision, self.size = self._tree.revision, 0
        self._size_limit = self.size_limit

    def look_up(self, topic: str) -> Value:
        tree = self._tree
        if self._revision != tree.revision or self.size > self._size_limit:
            self.clear()
        if tree.literal_count and topic in tree and not has_wildcard(topic):
            if (answer := self._by_literal.get(topic)) is None:
                answer = self._by_literal[topic] = self._answer(self._walk(topic), (topic,))
        else:
            state = self._walk(topic)
            if (answer := state.answer) is None:
                answer = state.answer = self._answer(state, ())
        value: Value = answer.value
        return value

    def _walk(self, topic: str) -> _State:
        state, start, size = self._start(topic), 0, len(topic)
        while state.branches and start <= size:
            if (end := topic.find("/", start)) < 0:
                end = size
            if state.literals or state.prefixed:
                level = topic[start:end]
                following = state.by_level.get(level) if state.by_level else None
            else:
                level, following = "", state.otherwise
            state, start = self._follow(state, level) if following is None else following, end + 1
        return state

    def _start(self, topic: str) -> _State:
        shortest_prefix = shortest_first_prefix(topic)
        if (state := self._starts.get(shortest_prefix)) is None:
            root = self._tree.root
            state = self._starts[shortest_prefix] = _State(
                0, [] if root.is_empty else [root], (), 0
            )
            state.shortest_prefix = shortest_prefix
        return state

    def _follow(self, state: _State, level: str) -> _State:
        """Return the state after a level that has no transition of its own yet, or never will."""
        self.visits += len(state.literals)
        for literals in state.literals:
            if level in literals:
                following = state.by_level[level] = self._build(state, level)
                return following
        longest = 0
        for branch in state.prefixed:
            self.visits += len(branch.prefixes)
            longest = max(longest, branch.longest_prefix(level))
        if not longest:
            if state.otherwise is None:
                state.otherwise = self._build(state, level)
            return state.otherwise
        if (prefix := level[:longest]) not in state.by_prefix:
            state.by_prefix[prefix] = self._build(state, level)
        return state.by_prefix[prefix]

    def _build(self, state: _State, level: str) -> _State:
        depth, visits = state.depth + 1, 0
        branches: list[Branch] = []
        below: list[str] = []
        for branch in state.branches:
            visits += 1 + len(branch.prefixes)
            if branch.below and not state.shortest_prefix:
                below.append(branch.below)
            for child in branch.children(level, state.shortest_prefix):
                if isinstance(child, Branch):
                    branches.append(child)
                    continue
                # The tree keeps these few patterns whole, so the state has its own branch for them.
                unfolded = Branch()
                for pattern in bucket_of(child):
                    unfolded.add(pattern, pattern.split("/"), depth)
                    visits += _UNFOLD_VISITS
                    self.size += _OBJECT_SIZE
                branches.append(unfolded)
        self.visits += visits + _UNFOLD_VISITS
        matched = (*state.matched, *below) if below else state.matched
        self.size += _OBJECT_SIZE + 3 * len(branches) + len(matched)
        return _State(depth, branches, matched, state.visits + visits)

    def _answer(self, state: _State, literal: tuple[str, ...]) -> _Answer:
        ending = [branch.here for branch in state.branches if branch.here]
        # Visits are rounded down to a power of two, so that few answers differ only in them.
        match = Match((*literal, *state.matched, *ending), 1 << state.visits.bit_length() >> 1)
        self.size += _OBJECT_SIZE
        self.visits += len(match.patterns)
        if (answer := self._answers.get(match)) is None:
            value = self._compute(match)
            answer = self._answers[match] = _Answer(value)
            weight = 0 if self._weigh is None else self._weigh(value)
            self.size += len(match.patterns) + weight
            self.visits += weight
        return answer
