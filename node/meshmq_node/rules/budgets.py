"""Memory budgets that all the rules of a node share. Messages that do not fit wait on disk."""

from dataclasses import dataclass

from meshmq_node.base.memory import Pool


@dataclass(slots=True)
class Budget:
    pool: Pool
    limit: int
    held: int = 0
    holders: int = 0


class Budgets:
    """One budget for each stage of a rule, so that a full stage can always drain into the next."""

    def __init__(self, pool: Pool) -> None:
        self.arrivals, self.lookups, self.posts = (Budget(pool, pool.limit // 6) for _ in range(3))


class Share:
    """One rule's share of a budget.

    A quarter of the budget goes to whichever rules come first, and another quarter is divided
    evenly, so rules whose receivers are down leave room for the others. The remaining half absorbs
    overdrafts, because a message's size is known only once it has been taken. Large messages can
    fill that half too, so a rule that holds nothing may continue as long as its tenant has room in
    the pool.
    """

    def __init__(self, budget: Budget, tenant: str, bytes_max: int) -> None:
        self._tenant = tenant
        self._budget = budget
        self._bytes_max = bytes_max
        self._held = 0
        budget.holders += 1

    @property
    def has_room(self) -> bool:
        budget, quarter = self._budget, self._budget.limit // 4
        if self._held >= self._bytes_max or budget.held >= budget.limit:
            return not self._held and budget.pool.room(self._tenant) > 0
        return budget.held < quarter or self._held * budget.holders < quarter

    def add(self, size: int) -> None:
        """Count `size` more bytes as held. A negative size releases memory."""
        self._held += size
        self._budget.held += size
        self._budget.pool.add(self._tenant, size)

    def close(self) -> None:
        self.add(-self._held)
        self._budget.holders -= 1
