"""Weighted fair queuing, in which each waiting party gets an equal share of the total cost.

The standard library has only the heap that this is built on, and no fair queue.
"""

import heapq
from typing import Generic, TypeVar

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    """Holds each party's next piece of work. A party pushes again for the piece after that.

    Items leave in the order in which they would finish if all were worked on at once. So a cheap
    one overtakes costly ones, and a costly one is still reached, since virtual time advances.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, float, Item]] = []
        self._now = 0.0
        self._pushes = 0

    def __len__(self) -> int:
        return len(self._heap)

    def push(self, item: Item, cost: float) -> None:
        self._pushes += 1
        heapq.heappush(self._heap, (self._now + cost, self._pushes, cost, item))

    def peek(self) -> Item:
        return self._heap[0][3]

    def next_cost(self) -> float:
        return self._heap[0][2]

    def pop(self) -> Item:
        self._now += self.next_cost() / len(self._heap)
        return heapq.heappop(self._heap)[3]


class TenantQueue(Generic[Item]):
    """Shares between tenants first, so that opening more connections gains a tenant nothing."""

    def __init__(self) -> None:
        self._tenants: FairQueue[str] = FairQueue()
        self._items: dict[str, FairQueue[Item]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def has(self, tenant: str) -> bool:
        return tenant in self._items

    def push(self, tenant: str, item: Item, cost: float) -> None:
        if tenant not in self._items:
            self._items[tenant] = FairQueue()
            self._tenants.push(tenant, cost)
        self._items[tenant].push(item, cost)
        self._count += 1

    def pop(self) -> Item:
        tenant = self._tenants.pop()
        items = self._items[tenant]
        cost, item = items.next_cost(), items.pop()
        self._count -= 1
        if items:
            # Charge the tenant for the item just taken, which may cost more than the one for which
            # it was queued.
            self._tenants.push(tenant, cost)
        else:
            del self._items[tenant]
        return item
