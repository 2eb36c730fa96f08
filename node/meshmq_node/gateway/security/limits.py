"""Enforces a tenant's limits on connections, subscriptions and publish rate, on one node."""

from collections import Counter

from meshmq.errors import Problem, quoted
from meshmq_node.delivery.subscribers import Subscriber, Subscribers
from meshmq_node.statemachine.problems import NOWHERE
from meshmq_node.statemachine.tenant import Tenant


class Limits:
    def __init__(self) -> None:
        self.connections: Counter[str] = Counter()
        # Each tenant's token bucket: how many messages it had left, and at what time.
        self._buckets: dict[str, tuple[float, float]] = {}

    def refuse_connection(self, tenant: Tenant) -> Problem | None:
        limit = tenant.settings.max_connections
        if limit is None or self.connections[tenant.name] < limit:
            return None
        return over(tenant, "max_connections", limit)

    def refuse_subscriber(
        self, tenant: Tenant, subscriber: Subscriber, held: Subscribers
    ) -> Problem | None:
        """Enforce max_subscriptions.

        Client libraries subscribe to a reply inbox without being asked, so each connection may have
        one inbox subscription that does not count.
        """
        if (limit := tenant.settings.max_subscriptions) is None:
            return None
        ordinary, inboxes = held.counts_of(tenant.name)
        if subscriber.is_inbox:
            count = inboxes - self.connections[tenant.name]
        else:
            count = ordinary + tenant.subscription_count
        is_over = count + len(subscriber.subscriptions) > limit
        return over(tenant, "max_subscriptions", limit) if is_over else None

    def allowance(self, tenant: Tenant, count: int, now: float, *, is_whole: bool = False) -> int:
        """Return how many of `count` messages the rate allows now. A burst is a second's worth.

        With `is_whole`, that is all or none. More than a burst then passes once the bucket is full,
        and the tenant waits for longer afterwards.
        """
        if (rate := tenant.settings.max_publish_rate) is None:
            return count
        left, at = self._buckets.get(tenant.name, (rate, now))
        left = min(left + (now - at) * rate, rate)
        allowed = min(count, max(int(left), 0))
        if is_whole:
            allowed = count if left >= min(count, rate) else 0
        self._buckets[tenant.name] = left - allowed, now
        return allowed

    def refund(self, tenant: str, count: int) -> None:
        """Give back the allowance of a transaction that stored nothing. It may be large."""
        if (bucket := self._buckets.get(tenant)) is not None:
            self._buckets[tenant] = bucket[0] + count, bucket[1]


def over(tenant: Tenant, setting: str, limit: int) -> Problem:
    message = f"Tenant {quoted(tenant.name)} has reached its {setting} of {limit:,}."
    return Problem("limit-reached", message, f"Close some, or raise its {setting}.")


def too_fast(tenant: Tenant) -> Problem:
    return Problem(
        "rate-limited",
        f"Tenant {quoted(tenant.name)} is over its max_publish_rate of "
        f"{tenant.settings.max_publish_rate:,} a second. {NOWHERE}",
        "Publish it again in a moment, or raise the max_publish_rate.",
    )
