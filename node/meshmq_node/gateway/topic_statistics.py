"""Counts messages by topic on this node, between its reports to the site's topic catalogue."""

from collections.abc import Container
from heapq import nlargest
from itertools import islice
from typing import Final

from meshmq.envelope_bytes import count_topics
from meshmq_node.statemachine.rules.seen_topics import is_listed

_INTERVAL_S: Final = 2.0
_REPORTED_MAX: Final = 500  # Topics per tenant in one report. The busiest are chosen.
_COUNTED_MAX: Final = 5000


class TopicStatistics:
    def __init__(self) -> None:
        self._counts: dict[str, dict[bytes, int]] = {}
        self._due_at = 0.0

    def record(self, tenant: str, envelopes: list[bytes]) -> None:
        if (counts := self._counts.get(tenant)) is None:
            counts = self._counts[tenant] = {}
        count_topics(envelopes, counts)
        if len(counts) > _COUNTED_MAX:
            # Most business topics are used once, and setting those aside spares a long sort.
            kept = dict(_busiest({topic: count for topic, count in counts.items() if count > 1}))
            for topic in islice(counts, _REPORTED_MAX - len(kept)):
                kept[topic] = counts[topic]
            self._counts[tenant] = kept

    def keep_only(self, tenants: Container[str]) -> None:
        """Drop deleted tenants' counts, or a new tenant of the same name would inherit them."""
        self._counts = {name: each for name, each in self._counts.items() if name in tenants}

    def report_soon(self) -> None:
        self._due_at = 0.0

    def take(self, now: float) -> list[tuple[str, list[tuple[bytes, int]]]]:
        if now < self._due_at:
            return []
        taken, self._counts, self._due_at = self._counts, {}, now + _INTERVAL_S
        reported = {
            tenant: _busiest({topic: count for topic, count in counts.items() if is_listed(topic)})
            for tenant, counts in taken.items()
        }
        # The busiest topics go last, because the catalogue evicts the earliest first.
        return [(tenant, counts[::-1]) for tenant, counts in reported.items() if counts]


def _busiest(counts: dict[bytes, int]) -> list[tuple[bytes, int]]:
    return nlargest(_REPORTED_MAX, counts.items(), key=lambda each: each[1])
