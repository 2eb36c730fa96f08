"""The tree that finds which patterns match a topic.

A node may hold hundreds of thousands of patterns, so the tree makes as few branches as it can. A
pattern with no wildcard is only a key in a dictionary. Any other is kept whole in a small bucket,
at the level where it first differs from the rest. Messages are matched through automaton.py, which
is built from this tree.
"""

from typing import Any, Final, Generic, TypeVar

Target = TypeVar("Target")  # A target must be hashable.

_BUCKET_PATTERNS_MAX: Final = 4
_NO_PREFIX: Final = 2**16  # This is longer than any pattern.


class Branch:
    """One level of the tree. A child is a branch, a bucket, or a lone pattern."""

    __slots__ = ("below", "here", "initials", "literals", "prefixes")

    def __init__(self) -> None:
        self.literals: dict[str, Branch | tuple[str, ...] | str] = {}
        # By length first, so that a level costs one look-up for each length, not each prefix.
        self.prefixes: dict[int, dict[str, Branch | tuple[str, ...] | str]] = {}
        # A bit for the first character of each prefix that it has had, so that most levels which
        # match none need no look-up.
        self.initials = 0
        self.here = ""  # The pattern that ends with this level.
        self.below = ""  # The pattern that ends in ">" after this level.

    @property
    def is_empty(self) -> bool:
        return not (self.literals or self.prefixes or self.here or self.below)

    def children(self, level: str, shortest_prefix: int) -> "list[Branch | tuple[str, ...] | str]":
        """Return the children that match a level, leaving out wildcards with too short a prefix."""
        found = []
        if (child := self.literals.get(level)) is not None:
            found.append(child)
        for length, by_prefix in self.prefixes.items():
            if length >= shortest_prefix and (child := by_prefix.get(level[:length])) is not None:
                found.append(child)
        return found

    def longest_prefix(self, level: str) -> int:
        """Return the length of the longest wildcard's prefix that a level starts with, or 0."""
        longest = 0
        if self.initials & _initial_bit(level):
            for length, by_prefix in self.prefixes.items():
                if length > longest and level[:length] in by_prefix:
                    longest = length
        return longest

    def add(self, pattern: str, levels: list[str], depth: int) -> None:
        if depth == len(levels):
            self.here = pattern
            return
        if levels[depth] == ">" and depth == len(levels) - 1:
            self.below = pattern
            return
        key = levels[depth].removesuffix("*")
        children = self.literals if key == levels[depth] else self.prefixes.setdefault(len(key), {})
        if children is not self.literals:
            self.initials |= _initial_bit(key)
        child = children.get(key)
        if child is None:
            children[key] = pattern
        elif isinstance(child, Branch):
            child.add(pattern, levels, depth + 1)
        elif len(bucket := (*bucket_of(child), pattern)) <= _BUCKET_PATTERNS_MAX:
            children[key] = bucket
        else:
            branch = children[key] = Branch()
            for each in bucket:
                branch.add(each, each.split("/"), depth + 1)

    def remove(self, pattern: str, levels: list[str], depth: int) -> bool:
        """Remove a pattern, and return whether this branch is now empty."""
        if pattern == self.here:
            self.here = ""
        elif pattern == self.below:
            self.below = ""
        else:
            key = levels[depth].removesuffix("*")
            children = self.literals if key == levels[depth] else self.prefixes[len(key)]
            child = children[key]
            if isinstance(child, Branch):
                if child.remove(pattern, levels, depth + 1):
                    del children[key]
            elif left := tuple(each for each in bucket_of(child) if each != pattern):
                children[key] = left
            else:
                del children[key]
            if not children and children is not self.literals:
                del self.prefixes[len(key)]
        return self.is_empty


class SubscriptionTree(Generic[Target]):
    """Finds the targets whose patterns match a topic."""

    def __init__(self) -> None:
        self.revision = 0  # Rises with every change.
        self.count = 0  # How many subscriptions it holds.
        self.literal_count = 0  # How many distinct patterns have no wildcard.
        self.root = Branch()
        # By pattern: its only target, or a dictionary of how often each was added.
        self._targets: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._targets)

    def __contains__(self, pattern: str) -> bool:
        return pattern in self._targets

    def add(self, pattern: str, target: Target) -> None:
        self.revision += 1
        self.count += 1
        if pattern not in self._targets:
            self._targets[pattern] = target
            if has_wildcard(pattern):
                self.root.add(pattern, pattern.split("/"), 0)
            else:
                self.literal_count += 1
            return
        counts = self._targets[pattern]
        if not isinstance(counts, dict):
            counts = self._targets[pattern] = {counts: 1}
        counts[target] = counts.get(target, 0) + 1

    def remove(self, pattern: str, target: Target) -> None:
        """Undo one `add`."""
        held = self._targets.get(pattern, {})
        counts = held if isinstance(held, dict) else {held: 1}
        if target not in counts:
            return
        self.revision += 1
        self.count -= 1
        counts[target] -= 1
        if not counts[target]:
            del counts[target]
        if not counts:
            del self._targets[pattern]
            if has_wildcard(pattern):
                self.root.remove(pattern, pattern.split("/"), 0)
            else:
                self.literal_count -= 1

    def match(self, topic: str) -> list[Target]:
        """Return each matching target once."""
        return self.targets(self.patterns(topic))

    def targets(self, patterns: tuple[str, ...]) -> list[Target]:
        found: dict[Target, int] = {}
        for pattern in patterns:
            held = self._targets[pattern]
            if isinstance(held, dict):
                found.update(held)
            else:
                found[held] = 1
        return list(found)

    def patterns(self, topic: str) -> tuple[str, ...]:
        """Return the matching patterns."""
        found = [topic] if topic in self._targets and not has_wildcard(topic) else []
        branches, levels = [self.root], topic.split("/")
        shortest_prefix = shortest_first_prefix(topic)
        for depth, level in enumerate(levels, 1):
            children = []
            for branch in branches:
                if branch.below and not shortest_prefix:
                    found.append(branch.below)
                children += branch.children(level, shortest_prefix)
            branches, shortest_prefix = [], 0
            for child in children:
                if isinstance(child, Branch):
                    branches.append(child)
                    continue
                for pattern in bucket_of(child):
                    if _matches_from(depth, pattern.split("/"), levels):
                        found.append(pattern)
            if not branches:
                break
        found += [branch.here for branch in branches if branch.here]
        return tuple(found)


def shortest_first_prefix(topic: str) -> int:
    """Return how long a wildcard's prefix must be to match the topic's first level.

    A bare wildcard skips "$" topics, and every wildcard skips "#P2P".
    """
    if topic.startswith("$"):
        return 1
    return _NO_PREFIX if topic.startswith("#P2P") else 0


def _initial_bit(text: str) -> int:
    return 1 << ord(text[0]) % 61 if text else 0  # With 61, the bits fit a machine's word.


def bucket_of(child: tuple[str, ...] | str) -> tuple[str, ...]:
    return (child,) if isinstance(child, str) else child


def has_wildcard(pattern: str) -> bool:
    return "*/" in pattern or pattern.endswith(("*", "/>")) or pattern == ">"


def _matches_from(depth: int, wanted: list[str], levels: list[str]) -> bool:
    if len(wanted) > len(levels):
        return False
    for at in range(depth, len(wanted)):
        level = wanted[at]
        if level == ">" and at == len(wanted) - 1:
            return True
        if not (levels[at].startswith(level[:-1]) if level.endswith("*") else level == levels[at]):
            return False
    return len(wanted) == len(levels)
