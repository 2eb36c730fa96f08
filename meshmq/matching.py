"""The tree that finds which patterns match a topic.

A node may hold hundreds of thousands of patterns, so the tree makes as few branches as it can. A
pattern with no wildcard is only a key in a dictionary. Any other is kept whole in a small bucket,
at the level where it first differs from the rest.
"""

import sys
from typing import Any, Generic, TypeVar

Target = TypeVar("Target")  # A target must be hashable.

_BUCKET_PATTERNS_MAX = 4


class _Branch:
    """One level of the tree. A child is a branch, a bucket, or a lone pattern."""

    __slots__ = ("below", "here", "literals", "prefixes")

    def __init__(self) -> None:
        self.literals: dict[str, _Branch | tuple[str, ...] | str] = {}
        # By length first, so that a level costs one look-up for each length, not each prefix.
        self.prefixes: dict[int, dict[str, _Branch | tuple[str, ...] | str]] = {}
        self.here = ""  # The pattern that ends with this level.
        self.below = ""  # The pattern that ends in ">" after this level.

    def add(self, pattern: str, levels: list[str], depth: int) -> None:
        if depth == len(levels):
            self.here = pattern
            return
        if levels[depth] == ">" and depth == len(levels) - 1:
            self.below = pattern
            return
        key = levels[depth].removesuffix("*")
        children = self.literals if key == levels[depth] else self.prefixes.setdefault(len(key), {})
        child = children.get(key)
        if child is None:
            children[key] = pattern
        elif isinstance(child, _Branch):
            child.add(pattern, levels, depth + 1)
        elif len(bucket := (*_bucket(child), pattern)) <= _BUCKET_PATTERNS_MAX:
            children[key] = bucket
        else:
            branch = children[key] = _Branch()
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
            if isinstance(child, _Branch):
                if child.remove(pattern, levels, depth + 1):
                    del children[key]
            elif left := tuple(each for each in _bucket(child) if each != pattern):
                children[key] = left
            else:
                del children[key]
            if not children and children is not self.literals:
                del self.prefixes[len(key)]
        return not (self.literals or self.prefixes or self.here or self.below)


class SubscriptionTree(Generic[Target]):
    """Finds the targets whose patterns match a topic."""

    def __init__(self) -> None:
        self.visits = 0  # Counts the branches and patterns examined, to measure the cost.
        self._root = _Branch()
        # By pattern: its only target, or a dictionary of how often each was added.
        self._targets: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._targets)

    def __contains__(self, pattern: str) -> bool:
        return pattern in self._targets

    def add(self, pattern: str, target: Target) -> None:
        if pattern not in self._targets:
            self._targets[pattern] = target
            if _has_wildcard(pattern):
                self._root.add(pattern, pattern.split("/"), 0)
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
        counts[target] -= 1
        if not counts[target]:
            del counts[target]
        if not counts:
            del self._targets[pattern]
            if _has_wildcard(pattern):
                self._root.remove(pattern, pattern.split("/"), 0)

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
        """Return the matching patterns. Topics with the same result can share a cached route."""
        found = [topic] if topic in self._targets and not _has_wildcard(topic) else []
        branches, levels = [self._root], topic.split("/")
        # At the first level, a bare wildcard skips "$" topics and every wildcard skips "#P2P".
        shortest_prefix = 0
        if topic.startswith("$"):
            shortest_prefix = 1
        elif topic.startswith("#P2P"):
            shortest_prefix = sys.maxsize
        for depth, level in enumerate(levels, 1):
            children = []
            for branch in branches:
                if branch.below and not shortest_prefix:
                    found.append(branch.below)
                if (child := branch.literals.get(level)) is not None:
                    children.append(child)
                for length, by_prefix in branch.prefixes.items():
                    child = by_prefix.get(level[:length])
                    if child is not None and length >= shortest_prefix:
                        children.append(child)
                self.visits += 1 + len(branch.prefixes)
            branches, shortest_prefix = [], 0
            for child in children:
                if isinstance(child, _Branch):
                    branches.append(child)
                    continue
                for pattern in _bucket(child):
                    self.visits += len(levels)
                    if _matches_from(depth, pattern.split("/"), levels):
                        found.append(pattern)
            if not branches:
                break
        found += [branch.here for branch in branches if branch.here]
        return tuple(found)


def _bucket(child: tuple[str, ...] | str) -> tuple[str, ...]:
    return (child,) if isinstance(child, str) else child


def _has_wildcard(pattern: str) -> bool:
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
