"""The tree that finds which patterns match a topic."""

import sys
from collections.abc import Hashable
from typing import Generic, TypeVar

Target = TypeVar("Target", bound=Hashable)


class _Branch(Generic[Target]):
    """One level of the tree. Its dictionaries of targets count how often each was added."""

    __slots__ = ("below", "here", "literals", "prefixes")

    def __init__(self) -> None:
        self.literals: dict[str, _Branch[Target]] = {}
        # By length first, so that a level costs one look-up for each length, not each prefix.
        self.prefixes: dict[int, dict[str, _Branch[Target]]] = {}
        self.here: dict[Target, int] = {}
        self.below: dict[Target, int] = {}  # Patterns that end in ">" after this level.

    def __bool__(self) -> bool:
        return bool(self.literals or self.prefixes or self.here or self.below)


class SubscriptionTree(Generic[Target]):
    """Finds the targets whose patterns match a topic."""

    def __init__(self) -> None:
        self._root: _Branch[Target] = _Branch()

    def __bool__(self) -> bool:
        return bool(self._root)

    def add(self, pattern: str, target: Target) -> None:
        self._count(self._root, pattern.split("/"), target, 1)

    def remove(self, pattern: str, target: Target) -> None:
        """Undo one `add`."""
        self._count(self._root, pattern.split("/"), target, -1)

    def _count(self, branch: _Branch[Target], levels: list[str], target: Target, by: int) -> None:
        if not levels or levels == [">"]:
            targets = branch.below if levels else branch.here
            targets[target] = targets.get(target, 0) + by
            if targets[target] <= 0:
                del targets[target]
            return
        key = levels[0].removesuffix("*")
        is_prefix = key != levels[0]
        children = branch.prefixes.setdefault(len(key), {}) if is_prefix else branch.literals
        if key not in children:
            children[key] = _Branch()
        self._count(children[key], levels[1:], target, by)
        if not children[key]:
            del children[key]
            if is_prefix and not children:
                del branch.prefixes[len(key)]

    def match(self, topic: str) -> list[Target]:
        """Return each matching target once."""
        found: dict[Target, int] = {}
        branches = [self._root]
        # At the first level, a bare wildcard skips "$" topics and every wildcard skips "#P2P".
        shortest_prefix = 0
        if topic.startswith("$"):
            shortest_prefix = 1
        elif topic.startswith("#P2P"):
            shortest_prefix = sys.maxsize
        for level in topic.split("/"):
            deeper = []
            for branch in branches:
                if branch.below and not shortest_prefix:
                    found.update(branch.below)
                if (child := branch.literals.get(level)) is not None:
                    deeper.append(child)
                for length, children in branch.prefixes.items():
                    child = children.get(level[:length])
                    if child is not None and length >= shortest_prefix:
                        deeper.append(child)
            branches, shortest_prefix = deeper, 0
            if not branches:
                break
        for branch in branches:
            found.update(branch.here)
        return list(found)
