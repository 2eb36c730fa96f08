"""The usual run, or one with remote queues, in which the first site gains a standby."""

from tests.simulator.fencing import FencingWatch
from tests.simulator.remote_world import RemoteWorld
from tests.simulator.standby.checks import StandbyChecks
from tests.simulator.standby.faults import StandbyFaults
from tests.simulator.standby.operator import StandbyOperator
from tests.simulator.world import World

SITES_MAX = 3


class StandbyWorld(World):
    checks_type, faults_type = StandbyChecks, StandbyFaults

    def __init__(self, seed):
        super().__init__(seed)
        del self.sites[SITES_MAX:]
        self.queues = [queue for queue in self.queues if queue.site in self.sites]
        self.fencing = FencingWatch(self)
        if self.rules or self.has_mqtt_workload or self._random.random() < 0.5:
            self.queue_workload = None  # It is the costliest.
            self.checks.on_new_entry.clear()
        # The other workloads' checks know of one log, and not of salvaged messages. Their runs are
        # promoted only in sync, and the operator then empties the old folders.
        others = self.rules, self.has_mqtt_workload, self.queue_workload
        self.salvages = not (any(others) or isinstance(self, RemoteWorld))
        self.checks.site, self.checks.follows_names = self.sites[0], self.salvages
        self.events.counts["runs with a standby"] += 1

    def keep_to_one_log(self):
        self.salvages = self.checks.follows_names = False

    def _node_counts(self):
        return [self._random.choice([1, 3]), *[1] * (len(self.sites) - 1)]

    def _inject_faults(self):
        StandbyOperator(self).play()


class RemoteStandbyWorld(StandbyWorld, RemoteWorld):
    """Other sites consume the queues of a home that is promoted."""
