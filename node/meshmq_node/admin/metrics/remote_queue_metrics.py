"""Metrics of this node's part in remote queues, at either end. They cover all tenants."""

from collections import Counter

from meshmq_mesh.router import Router
from meshmq_node.admin.metrics.collector import MetricsCollector
from meshmq_node.federation.remote_queues.service import RemoteQueues


def add(collector: MetricsCollector, remote_queues: RemoteQueues, router: Router) -> None:
    remote = remote_queues.remote
    consumers = []
    for home, session in remote.sessions.items():
        active = sum(each.binding.epoch != 0 for each in session.consumers.values())
        states = {"active": active, "standing-by": len(session.consumers) - active}
        consumers += [({"home": home, "state": state}, count) for state, count in states.items()]
    collector.gauge("remote_consumers", "This node's consumers of remote queues.", consumers)
    lapses = dict.fromkeys(remote.sessions, 0) | remote.lapses
    collector.counter(
        "remote_leases_lapsed",
        "Times that they were made inactive because the home was silent.",
        [({"home": home}, count) for home, count in lapses.items()],
    )
    served: Counter[str] = Counter()
    for each in remote_queues.home.sessions.values():
        served[each.site] += len(each.proxies)
    collector.gauge(
        "remote_consumers_served",
        "Consumers that this node has bound for other sites.",
        [({"from_site": site}, count) for site, count in served.items()],
    )
    resends = router.counters["remote_queue_resends"]
    collector.counter("remote_resends", "Times that it sent such traffic again.", resends)
