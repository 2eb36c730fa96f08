"""Metrics of tenants, their queues and their outboxes. Every node of a site has the same."""

from collections.abc import Callable, Iterable
from heapq import nlargest

from meshmq_node.admin.metrics.collector import MetricsCollector, Rows
from meshmq_node.statemachine.exchanges.settings import BUILT_IN
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

# The most queues, tenants or outboxes in a scrape. The fullest are chosen, because alerts need
# those.
SHOWN_MAX = 500
_COUNTERS = "received", "delivered", "redelivered", "acknowledged", "dead_lettered", "discarded"
_DROPS = {"expired": "expired", "dropped": "full", "superseded": "superseded", "removed": "removed"}


def add(collector: MetricsCollector, state: State, tenants: list[Tenant], now_ms: int) -> None:
    queues = [
        queue for tenant in tenants for queue in tenant.queues.values() if _has_metrics(queue)
    ]
    collector.gauge(
        "queues_omitted", "Queues past the limit of a scrape.", max(len(queues) - SHOWN_MAX, 0)
    )
    _add_queues(collector, nlargest(SHOWN_MAX, queues, key=lambda each: each.backlog.count), now_ms)
    _add_tenants(collector, nlargest(SHOWN_MAX, tenants, key=_bytes_of))
    _add_outboxes(collector, state, {tenant.name for tenant in tenants}, now_ms)


def _has_metrics(queue: Queue) -> bool:
    """Clients declare short-lived queues at will, and each would leave a series behind."""
    return queue.kind.has_metrics and (queue.declaration is None or queue.lifetime is None)


def _add_queues(collector: MetricsCollector, queues: list[Queue], now_ms: int) -> None:
    labelled = [({"tenant": each.tenant, "queue": each.name}, each) for each in queues]

    def rows(read: Callable[[Queue], float]) -> Rows:
        return [(labels, read(each)) for labels, each in labelled]

    def fullness(queue: Queue) -> float:
        held, limits = queue.backlog, queue.settings
        return _fullness([(held.bytes, limits.max_bytes), (held.count, limits.max_messages)])

    gauges: dict[str, tuple[str, Callable[[Queue], float]]] = {
        "depth": ("Messages not yet acknowledged.", lambda each: each.backlog.count),
        "bytes": ("Their size.", lambda each: each.backlog.bytes),
        "in_flight": ("Those that are with consumers.", lambda each: each.in_flight.count),
        "scheduled": ("Those that are not yet due.", lambda each: each.scheduled.count),
        "failing": ("Those that have failed five times or more.", lambda each: each.failing.count),
        "consumers": ("Consumers, active or standing by.", lambda each: len(each.consumers)),
        "fullness_ratio": ("How much of its nearer limit the queue uses.", fullness),
        "oldest_age_seconds": ("Its oldest message's age.", lambda q: _age_s(q.backlog, now_ms)),
    }
    for name, (help_text, read) in gauges.items():
        collector.gauge(f"queue_{name}", help_text, rows(read))
    for name in _COUNTERS:
        counts = [(labels, getattr(each.counters, name)) for labels, each in labelled]
        help_text = f"Messages {name.replace('_', '-')} since the queue was made."
        collector.counter(f"queue_{name}", help_text, counts)
    missed = rows(lambda each: each.counters.missed)
    collector.counter("queue_missed", "Direct messages and wills that it could not take.", missed)
    drops = [
        (labels | {"reason": reason}, getattr(each.counters, name))
        for labels, each in labelled
        for name, reason in _DROPS.items()
    ]
    collector.counter("queue_dropped", "Messages that were taken out unconsumed.", drops)


def _add_tenants(collector: MetricsCollector, tenants: list[Tenant]) -> None:
    def rows(read: Callable[[Tenant], float]) -> Rows:
        return [({"tenant": each.name}, read(each)) for each in tenants]

    collector.gauge("tenant_bytes", "What all its queues and outboxes hold.", rows(_bytes_of))
    collector.gauge(
        "tenant_queues", "Its queues, of every kind.", rows(lambda each: len(each.queues))
    )
    collector.gauge(
        "tenant_exchanges",
        "Its exchanges, apart from the built-in ones.",
        rows(lambda each: len(each.exchanges.by_name) - len(BUILT_IN)),
    )
    collector.gauge(
        "tenant_bindings", "Its bindings.", rows(lambda each: each.exchanges.binding_count)
    )
    collector.gauge(
        "tenant_fullness_ratio",
        "How much of its limit the tenant uses.",
        rows(lambda each: _fullness([(_bytes_of(each), each.settings.max_bytes)])),
    )
    counters: dict[str, tuple[str, Callable[[Tenant], float]]] = {
        "missed": ("What its queues and outboxes missed.", lambda each: each.missed),
        "sessions_over_quota": (
            "Absent MQTT sessions that were ended for want of room.",
            lambda each: each.mqtt.counters.over_quota,
        ),
        "session_dead_lettered": (
            "Their messages that became dead letters.",
            lambda each: each.mqtt.counters.dead_lettered_messages,
        ),
        "session_discarded": (
            "Messages that ended with an MQTT session, unasked by its client.",
            lambda each: each.mqtt.counters.discarded_messages,
        ),
    }
    for name, (help_text, read) in counters.items():
        collector.counter(f"tenant_{name}", help_text, rows(read))


def _add_outboxes(
    collector: MetricsCollector, state: State, tenants: set[str], now_ms: int
) -> None:
    found = (
        ({"tenant": tenant, "to_site": site.name}, outbox.backlog)
        for site in state.sites.values()
        for tenant, outbox in site.outboxes.items()
        if tenant in tenants and site.is_known
    )
    shown = nlargest(SHOWN_MAX, found, key=lambda each: each[1].count)
    policy = state.remote_sites.policy

    def rows(read: Callable[[Backlog], float]) -> Rows:
        return [(labels, read(backlog)) for labels, backlog in shown]

    def fullness(held: Backlog) -> float:
        return _fullness(
            [(held.bytes, policy.outbox_max_bytes), (held.count, policy.outbox_max_messages)]
        )

    collector.gauge("outbox_depth", "Messages waiting for another site.", rows(lambda b: b.count))
    collector.gauge("outbox_bytes", "Their size.", rows(lambda held: held.bytes))
    collector.gauge(
        "outbox_oldest_age_seconds", "The oldest's age.", rows(lambda b: _age_s(b, now_ms))
    )
    collector.gauge(
        "outbox_fullness_ratio", "How much of its nearer limit it uses.", rows(fullness)
    )
    collector.counter("outbox_received", "Messages put in an outbox.", rows(lambda held: held.end))
    missed = [
        (labels, state.tenants[labels["tenant"]].outboxes_missed.get(labels["to_site"], 0))
        for labels, _ in shown
    ]
    collector.counter("outbox_missed", "Direct messages and wills that it could not take.", missed)


def _bytes_of(tenant: Tenant) -> int:
    return tenant.queued_bytes + tenant.outbox_bytes


def _age_s(backlog: Backlog, now_ms: int) -> float:
    return max(now_ms - backlog.arrival_ms(backlog.lowest), 0) / 1000 if backlog.count else 0.0


def _fullness(uses: Iterable[tuple[int, int | None]]) -> float:
    return max((used / limit for used, limit in uses if limit), default=0.0)
