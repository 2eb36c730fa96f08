"""What queues' selectors will cost the state machine, worked out before messages enter the log.

An entry is applied in one go, on every node, so a long one silences the whole site. Costs are
nanoseconds at worst, by a rough count. They decide where entries are cut, and never what matches.
"""

from collections.abc import Iterator

from meshmq.envelope import body_start, split_by_size, topic_of
from meshmq.errors import Problem
from node.batching import ENTRY_BYTES, ENTRY_COST_NS
from node.broker.problems import NOWHERE
from node.broker.tenant import Tenant

_SEARCH_NS_MAX = 250_000_000  # For one message, which no cut can shorten.

TOO_COSTLY = Problem(
    "limit-reached",
    f"The message's header is too long for the LIKE patterns of its topic's queues. {NOWHERE}",
    "Move long properties to the body, or give the queues fewer or shorter patterns.",
)


def cost_ns(tenant: Tenant, envelope: bytes) -> int:
    route = tenant.routes[topic_of(envelope)]
    return route.selector_ns + route.search_ns * body_start(envelope)


def is_too_costly(tenant: Tenant, envelope: bytes) -> bool:
    return tenant.routes[topic_of(envelope)].search_ns * body_start(envelope) > _SEARCH_NS_MAX


def screen(tenant: Tenant | None, envelopes: list[bytes], faults: dict[int, Problem]) -> None:
    """Add to `faults` the messages that would take too long by themselves."""
    if tenant is not None and tenant.has_had_selectors:
        for at, each in enumerate(envelopes):
            if at not in faults and is_too_costly(tenant, each):
                faults[at] = TOO_COSTLY


def split(tenant: Tenant | None, envelopes: list[bytes]) -> Iterator[tuple[list[bytes], int]]:
    """Yield runs that each fit an entry, with their costs."""
    for run in split_by_size(envelopes, ENTRY_BYTES):
        if tenant is None or not tenant.has_had_selectors:
            yield run, 0
            continue
        start = total = 0
        for end, each in enumerate(run):
            cost = cost_ns(tenant, each)
            if total + cost > ENTRY_COST_NS and end > start:
                yield run[start:end], total
                start, total = end, 0
            total += cost
        yield run[start:], total
