"""Metrics of the node itself, and of its site and links as it sees them. They cover all tenants."""

from collections import Counter
from typing import Any

from meshmq.version import __version__
from meshmq_consensus.disk import FileDisk
from meshmq_consensus.replica import Replica
from meshmq_mesh.router import Router
from meshmq_node.admin.metrics.collector import MetricsCollector, Rows
from meshmq_node.base.counters import Durations
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.upgrades import Upgrade
from meshmq_node.delivery.fan_out import FanOut
from meshmq_node.delivery.subscribers import Subscribers
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.transactions import Transactions
from meshmq_node.transport import ports
from meshmq_node.transport.sockets import CONNECTIONS_MAX
from meshmq_node.transport.throttles import Throttles

_PROTOCOLS = "native", "mqtt", "amqp", "amqp091", "rest"
# A series that first appears above 0 shows no increase, so the usual reasons are always there.
_REFUSALS = (
    *("queue-full", "queue-paused", "outbox-full", "tenant-full", "disk-full", "no-match"),
    *("not-authorized", "rate-limited", "no-quorum", "overloaded", "body-too-large"),
    *("limit-reached", "site-retiring", "standby-unreachable"),
)
_TRANSACTION_REFUSALS = (
    *_REFUSALS,
    *("stale-consumer-epoch", "already-settled", "transaction-too-large", "transaction-expired"),
)
_THROTTLE_REASONS = "turn", "log", "fan-out", "memory", "disk"
_SHED_REASONS = "not-reading", "not-sending", "open-files", "connections"
_LINK_STATES = "up", "quiet", "down", "refused"


def add_traffic(
    collector: MetricsCollector,
    gateway: Gateway,
    fan_out: FanOut,
    router: Router,
    subscribers: Subscribers,
) -> None:
    publishes = gateway.publishers.counts
    by_mode = {"persistent": publishes.persistent, "direct": publishes.direct}
    collector.counter("published", "Messages accepted through this node.", _by("mode", by_mode))
    collector.counter("unroutable", "Persistent messages that no queue took.", publishes.unroutable)
    refused = dict.fromkeys(_REFUSALS, 0) | publishes.refused
    collector.counter("refused", "Messages turned away with an error.", _by("reason", refused))
    drops = {
        "slow-subscriber": fan_out.dropped,
        "overloaded": fan_out.shed,
        "between-nodes": router.counters["direct_dropped"],
        "not-allowed": gateway.access.direct_refused,
        "not-queued": gateway.publishers.promotions_shed,
    }
    collector.counter("direct_dropped", "Direct messages dropped.", _by("reason", drops))
    connections = dict.fromkeys(_PROTOCOLS, 0) | gateway.access.count_by_protocol()
    collector.gauge("connections", "Clients that are logged in.", _by("protocol", connections))
    collector.gauge("subscriptions", "Direct subscriptions on this node.", subscribers.count)
    _add_transactions(collector, gateway.transactions)


def _add_transactions(collector: MetricsCollector, transactions: Transactions) -> None:
    counts = transactions.counts
    collector.counter("transactions_committed", "Through this node.", counts.committed)
    collector.counter("transactions_rolled_back", "Ended with no commit.", counts.rolled_back)
    refused = dict.fromkeys(_TRANSACTION_REFUSALS, 0) | counts.refused
    collector.counter("transactions_refused", "Commits that did nothing.", _by("reason", refused))
    collector.gauge("transactions_open", "That this node holds.", transactions.open_count)


def add_load(collector: MetricsCollector, gateway: Gateway, throttles: Throttles) -> None:
    memory = gateway.memory
    collector.gauge("memory_budget_bytes", "The node's --memory-budget.", memory.total)
    used = {name: pool.used for name, pool in memory.pools.items()}
    collector.gauge("buffer_bytes", "What each kind of buffer holds.", _by("buffer", used))
    limits = {name: pool.limit for name, pool in memory.pools.items()}
    collector.gauge("buffer_limit_bytes", "Its share of the budget.", _by("buffer", limits))
    collector.histogram("loop_lag_seconds", "How late the event loop's timers are.", throttles.lags)
    slowed = dict.fromkeys(_THROTTLE_REASONS, 0) | gateway.slowed
    collector.counter(
        "clients_slowed", "Times that a client's input had to wait.", _by("reason", slowed)
    )
    shed = dict.fromkeys(_SHED_REASONS, 0) | gateway.shed
    collector.counter("clients_shed", "Connections closed or turned away.", _by("reason", shed))
    collector.gauge("sockets", "Clients' connections, logged in or not.", len(throttles.all))
    allowed = min(ports.clients_allowed(), CONNECTIONS_MAX)
    collector.gauge("sockets_limit", "How many it may have.", allowed)


def add_site(
    collector: MetricsCollector,
    status: NodeStatus,
    replica: Replica,
    membership_manager: MembershipManager,
    upgrade: Upgrade,
) -> None:
    members = replica.log.membership.members
    voters = replica.log.membership.voters
    followers = replica.leading.followers if replica.leading else {}
    lags = {
        member.name: replica.log.last_index - followers[member.id].match_index
        for member in members
        if member.id in followers
    }
    collector.gauge("build_info", "Always 1.", [({"version": __version__}, 1)])
    collector.gauge("site_version", "What the site's nodes store and send.", status.state.version)
    collector.gauge(
        "site_isolated", "1 from a restore until it is resumed.", status.state.is_isolated
    )
    is_retiring = status.state.retirement is not None
    collector.gauge("site_retiring", "1 from `site retire` until it is called off.", is_retiring)
    waiting = len(upgrade.waits_for())
    collector.gauge("upgrade_waiting_nodes", "Nodes that keep that below this release's.", waiting)
    collector.gauge(
        "skipped_entries", "Log entries with a skipped command.", len(status.state.skipped)
    )
    collector.gauge("ready", "Whether /readyz answers 200.", status.why_not_ready() is None)
    collector.gauge("leader", "Whether this node leads.", replica.leading is not None)
    collector.counter("elections", "The term, which rises with each election.", replica.log.term)
    collector.gauge("voters", "Nodes that vote.", len(voters))
    reachable = sum(map(membership_manager.is_reachable, voters))
    collector.gauge("voters_reachable", "Those that this node reaches, itself included.", reachable)
    unapplied = max(replica.commit_index - replica.applied_index, 0)
    collector.gauge("apply_lag_entries", "Committed entries not yet applied here.", unapplied)
    collector.gauge("follower_lag_entries", "Entries that a follower lacks.", _by("follower", lags))


def add_commits(collector: MetricsCollector, waits: Durations) -> None:
    collector.histogram("commit_seconds", "From a batch's proposal to its answer.", waits)


def add_disk(collector: MetricsCollector, replica: Replica, disk: FileDisk) -> None:
    collector.gauge("disk_free_bytes", "Room on the data folder's disk.", disk.free_bytes())
    collector.gauge("disk_capacity_bytes", "That disk's size.", disk.capacity_bytes())
    collector.gauge("disk_full", "Whether it refuses publishers.", replica.space.is_full)


def add_mesh(
    collector: MetricsCollector, status: NodeStatus, router: Router, links: list[dict[str, Any]]
) -> None:
    routes = status.routes
    reached = {name: name in routes.sites and routes.is_led(name) for name in status.known_sites()}
    collector.gauge(
        "site_reachable", "Whether it has a route and a leader.", _by("to_site", reached)
    )
    unreadable = router.counters["unreadable_frames"]
    collector.counter("unreadable_frames", "Of a later release, that were dropped.", unreadable)
    sites = status.state.sites.values()
    missed = _by("from_site", {site.name: site.missed for site in sites})
    collector.counter("site_missed_messages", "That it let go of, and this site lacks.", missed)
    unselected = _by("from_site", {site.name: site.unselected for site in sites})
    collector.counter("site_unselected_messages", "That only selectors turned down.", unselected)
    states = dict.fromkeys(_LINK_STATES, 0) | Counter(link["state"] for link in links)
    collector.gauge("links", "Links to nodes of other sites.", _by("state", states))
    # A node that is dialled at two addresses is listed twice, with the same figures.
    ends = {(link["site"], link["node"]): link for link in links if link["up"]}
    labelled = [({"to_site": site, "to_node": node}, link) for (site, node), link in ends.items()]
    trips = [
        (labels, link["round_trip_ms"] / 1000)
        for labels, link in labelled
        if link["round_trip_ms"] is not None
    ]
    collector.gauge("link_round_trip_seconds", "The latest.", trips)
    for way in ("sent", "received"):
        counts = [(labels, link["counters"][f"bytes_{way}"]) for labels, link in labelled]
        collector.counter(f"link_{way}_bytes", f"Bytes {way}, as compressed.", counts)


def add_syncs(collector: MetricsCollector, syncs: Durations) -> None:
    collector.histogram("sync_seconds", "Writing and syncing the log.", syncs)


def _by(label: str, values: dict[str, Any]) -> Rows:
    return [({label: key}, value) for key, value in values.items()]
