"""Estimates what commands will cost the state machine, before they enter the log.

Every node applies an entry without a break, so all of a site's clients wait for a long entry. A
"run" is a series of consecutive messages that have the same route.
"""

from typing import Final

from meshmq.envelope_bytes import body_start, by_topic, size_of, split_by_size, topic_of
from meshmq.errors import Problem
from meshmq_node.statemachine import work
from meshmq_node.statemachine.problems import NOWHERE
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.tenant import Tenant

ENTRY_BYTES: Final = 256 * 2**10
ENTRY_COST_NS = 15_000_000
# A transaction's bodies stay in its own entry up to this size, where they cost its queues less.
TRANSACTION_ENTRY_BYTES: Final = 4 * ENTRY_BYTES

# These limits are for a single message, whose work cannot be split between entries.
QUEUES_REACHED_MAX = 25_000
_SELECTING_NS_MAX = 250_000_000
_TRANSACTION_NS_MAX = 500_000_000  # Nor can the work of a transaction.
# A transaction's topics and headers are all in one entry, which any of its deliveries may read.
_TRANSACTION_HEADS_BYTES_MAX = 5_000_000

TOO_WIDE = Problem(
    "limit-reached",
    f"The message's topic leads to more than {QUEUES_REACHED_MAX:,} queues and MQTT sessions. "
    f"{NOWHERE}",
    "Spread them over several topics, and publish to each.",
)
TOO_COSTLY = Problem(
    "limit-reached",
    f"The selectors of its topic's queues would take too long over this message. {NOWHERE}",
    "Move long properties to the body, or give the queues fewer or shorter selectors.",
)
_TRANSACTION_TOO_COSTLY = Problem(
    "transaction-too-large",
    "Its messages lead to so many queues or selectors that storing them would hold up the site.",
    "Commit more often.",
)
_HEADS_TOO_LARGE = Problem(
    "transaction-too-large",
    f"Its topics, properties and headers may take at most {_TRANSACTION_HEADS_BYTES_MAX:,} bytes.",
    "Commit more often, or move long properties to the body.",
)


def refusal(route: Route, envelope: bytes) -> Problem | None:
    if len(route.queues) > QUEUES_REACHED_MAX:
        return TOO_WIDE
    selecting_ns = route.selector_ns + route.search_ns * body_start(envelope)
    return TOO_COSTLY if selecting_ns > _SELECTING_NS_MAX else None


def add_refusals(tenant: Tenant | None, envelopes: list[bytes], faults: dict[int, Problem]) -> None:
    """Add to `faults` each message that would take too long even in an entry of its own."""
    if tenant is not None and (tenant.has_had_selectors or len(tenant.queues) > QUEUES_REACHED_MAX):
        for at, each in enumerate(envelopes):
            if at not in faults and (
                problem := refusal(tenant.route(topic_of(each).decode()), each)
            ):
                faults[at] = problem


def run_ns(route: Route) -> int:
    """Return the fixed cost of a run, however few messages it has."""
    return (len(route.queues) + len(route.sites)) * (work.RUN_NS + work.DISPATCH_NS)


def entry_ns_max(first_ns: int) -> int:
    """Return the cost limit of an entry that holds a run whose fixed cost is `first_ns`.

    If that alone is near or over the usual limit, a few more messages add little to it.
    """
    return max(ENTRY_COST_NS, first_ns * 3 // 2)


def message_ns(route: Route, envelope: bytes) -> int:
    """What one more message adds to a run."""
    searching_ns = route.search_ns * body_start(envelope) if route.search_ns else 0
    is_apart = route.is_selective or route.tracks_keys or route.needs_headers
    each_ns = work.RUN_NS if is_apart else work.COPY_NS
    copies_ns = (len(route.queues) + len(route.sites)) * each_ns
    return work.MESSAGE_NS + route.match_cost.ns + copies_ns + route.selector_ns + searching_ns


def transaction_ns(tenant: Tenant, envelopes: list[bytes]) -> int:
    """Return the cost of storing all of these messages in one entry."""
    has_parts = size_of(envelopes) > TRANSACTION_ENTRY_BYTES  # Each message is then a run.
    total_ns = 0
    for route, at, end in by_topic(envelopes, tenant.route):
        longest = max(envelopes[at:end], key=body_start) if route.search_ns else b""
        runs = (len(route.queues) + len(route.sites)) * (end - at if has_parts else 1)
        total_ns += runs * work.RUN_NS + (end - at) * message_ns(route, longest)
    return total_ns


def transaction_refusal(envelopes: list[bytes], cost_ns: int) -> Problem | None:
    if sum([body_start(each) for each in envelopes]) > _TRANSACTION_HEADS_BYTES_MAX:
        return _HEADS_TOO_LARGE
    return _TRANSACTION_TOO_COSTLY if cost_ns > _TRANSACTION_NS_MAX else None


def split(
    tenant: Tenant | None, envelopes: list[bytes], *, is_retained: bool = False
) -> list[tuple[list[bytes], int]]:
    """Cut messages into lists that each fit an entry, and give the cost of each."""
    pieces: list[tuple[list[bytes], int]] = []
    for some in split_by_size(envelopes, ENTRY_BYTES):
        pieces += [(some, 0)] if tenant is None else _split_by_cost(tenant, some, is_retained)
    return pieces


def _split_by_cost(
    tenant: Tenant, envelopes: list[bytes], is_retained: bool
) -> list[tuple[list[bytes], int]]:
    pieces: list[tuple[list[bytes], int]] = []
    start = total_ns = 0
    for route, at, end in by_topic(envelopes, tenant.route):
        first_ns = run_ns(route)
        longest = max(envelopes[at:end], key=body_start) if route.search_ns else b""
        each_ns = message_ns(route, longest) + (work.RETAIN_NS if is_retained else 0)
        limit_ns = entry_ns_max(first_ns)
        while at < end:
            count = min((limit_ns - total_ns - first_ns) // each_ns, end - at)
            if at > start and (count < 1 or first_ns > ENTRY_COST_NS):
                pieces.append((envelopes[start:at], total_ns))
                start, total_ns = at, 0
                continue
            at += max(count, 1)
            total_ns += first_ns + max(count, 1) * each_ns
    return [*pieces, (envelopes[start:], total_ns)]
