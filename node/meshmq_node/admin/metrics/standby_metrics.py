"""Metrics of the site's generation and its standby, as this node sees them."""

from typing import get_args

from meshmq_node.admin.metrics.collector import MetricsCollector
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.standby.standby import Condition, StandbyView


def add(collector: MetricsCollector, status: NodeStatus, view: StandbyView) -> None:
    collector.gauge("site_generation", "The one that this node follows.", view.generation)
    is_standby = status.membership.is_standby(status.me.id)
    collector.gauge("standby", "Whether this node is in the standby.", is_standby)
    collector.gauge("standby_nodes", "Nodes in the site's standby.", len(view.nodes))
    reachable = sum(node.reachable for node in view.nodes)
    collector.gauge("standby_nodes_reachable", "Those that this node reaches.", reachable)
    is_blocking = status.standby_problem is not None
    collector.gauge("standby_blocking", "Whether the site has stopped for want of it.", is_blocking)
    mode: dict[str, str] = {"mode": view.mode}
    states = [(mode | {"state": each}, each == view.state) for each in get_args(Condition)]
    collector.gauge("standby_state", "1 for the state that it is in.", states)
    # A lag that is not known is left out, since 0 would say that nothing can be lost.
    if view.lag_entries is not None and view.lag_seconds is not None:
        entries, seconds = [(mode, view.lag_entries)], [(mode, view.lag_seconds)]
        collector.gauge("standby_lag_entries", "Committed entries that it lacks.", entries)
        collector.gauge("standby_lag_seconds", "The age of the oldest of those.", seconds)
