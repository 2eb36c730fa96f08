"""The memory that all the rules of a node share. What they have no room for waits on disk."""

from dataclasses import dataclass, field

STAGE_BYTES_MAX = 256 * 2**20


@dataclass(slots=True)
class Budget:
    held: int = 0
    holders: int = 0


@dataclass(slots=True)
class Budgets:
    """Each stage has its own, so that a full one can always drain into the next."""

    arrivals: Budget = field(default_factory=Budget)
    lookups: Budget = field(default_factory=Budget)
    posts: Budget = field(default_factory=Budget)


class Share:
    """A quarter of a budget goes to whoever comes first, and another is divided evenly.

    Rules whose receivers are dead therefore leave room for the rest. The other half is for what
    they overdraw, since a message's size is known only once it has been taken.
    """

    def __init__(self, budget: Budget, bytes_max: int) -> None:
        self._budget = budget
        self._bytes_max = bytes_max
        self._held = 0
        budget.holders += 1

    @property
    def has_room(self) -> bool:
        budget, quarter = self._budget, STAGE_BYTES_MAX // 4
        if self._held >= self._bytes_max or budget.held >= STAGE_BYTES_MAX:
            return False
        return budget.held < quarter or self._held * budget.holders < quarter

    def add(self, size: int) -> None:
        """A negative size gives memory back."""
        self._held += size
        self._budget.held += size

    def close(self) -> None:
        self.add(-self._held)
        self._budget.holders -= 1
