"""One run of two sites that operators change, back up, restore and recover, during faults."""

from itertools import count, permutations

from meshmq.topics import DEAD_MESSAGE_QUEUE, MQTT_PREFIXES
from meshmq_consensus.log import Sizes
from meshmq_node.rules.requests import Reply
from meshmq_node.rules.supervisor import Supervisor
from tests.simulator.events import Events
from tests.simulator.faults import Faults
from tests.simulator.host import Host
from tests.simulator.network import Network
from tests.simulator.operations.checks import WORK_QUEUES, OperationChecks
from tests.simulator.operations.consumers import QueueConsumer
from tests.simulator.operations.operator import Operator
from tests.simulator.operations.random_commands import HISTORY, TENANTS
from tests.simulator.operations.recoveries import Recoveries
from tests.simulator.operations.scenarios import Scenarios
from tests.simulator.operations.short_lived_clients import ShortLivedClients
from tests.simulator.operations.view import LATEST
from tests.simulator.world import ACCEPTED_MIN, DEADLINE_S, Site


class WorldWithOperators:
    def __init__(self, seed):
        events = self.events = Events(seed)
        random = self._random = events.random
        # A node that catches up from a snapshot drops the batches that it had sent, so most runs
        # keep enough of the log to avoid that.
        tail_bytes = random.choice([0, 8_000, 500_000, 500_000, 500_000])
        self.sizes = Sizes(
            segment_bytes=8_000,
            cache_bytes=random.choice([0, 20_000]),
            tail_bytes=tail_bytes,
            follower_tail_bytes=max(tail_bytes, 30_000),
            snapshot_after_bytes=random.choice([15_000, 50_000, 150_000]),
            free_bytes_min=40_000,
            reserve_bytes=10_000,
        )
        self.checks = OperationChecks(events)
        self.hosts, self.sites = [], [Site("eu"), Site("us")]
        self.node_counts = dict(zip(self.sites, [3, random.choice([1] * 7 + [3])], strict=True))
        self.network = Network(events, self.hosts)
        self.faults = Faults(self)
        self.rules = _Receivers()
        self.operator, self.short_lived_clients, self.recoveries = (
            Operator(self),
            ShortLivedClients(self),
            Recoveries(self),
        )
        self.publishers, self.consumers, self.clients = [self.short_lived_clients], [], []
        self.is_closing = False
        self._host_numbers = {site: count(1) for site in self.sites}

    def add_host(self, site):
        host = Host(self, site, f"{site.name}{next(self._host_numbers[site])}")
        site.hosts.append(host)
        self.hosts.append(host)
        return host

    def link_sites(self):
        eu, us = self.sites
        for host in self.hosts:
            host.links = us.live_hosts[:2] if host in eu.live_hosts[:2] else []

    def is_connected(self):
        return True

    def run(self):
        """Raises Violation. Returns a digest of all that happened, the same for the same seed."""
        events = self.events
        events.counts["runs with operators"] += 1
        self._open()
        scenarios = Scenarios(self)
        scenarios.play()
        events.run_until(self._until_enough, DEADLINE_S)
        self.operator.is_sending_commands = self.short_lived_clients.is_publishing = False
        self.checks.on_accepted, self.is_closing = None, True
        self._settle()
        scenarios.play_last()
        self._settle()
        for host in (host for site in self.sites for host in site.live_hosts):
            self.checks.compare_state(host, host.core.replica.applied_index)
        for site, origin in permutations(self.sites):
            events.counts["messages missed"] += site.leader.core.state.sites[origin.name].missed
        return events.digest(self.checks.fates)

    def _open(self):
        for site, size in self.node_counts.items():
            hosts = [self.add_host(site) for _ in range(size)]
            site.outvotes_a_wrong_clock = size >= 3
            for host in hosts:
                host.seeds = tuple(each.address for each in hosts)
                self.events.after(self._random.uniform(0, 0.1), host.start)
        self.link_sites()
        self.events.run_until(self._until_whole, DEADLINE_S)
        self.operator.start()
        self.events.run_until(self.operator.until_tenants_complete, DEADLINE_S)
        self.consumers += [
            QueueConsumer(self, site, tenant, queue)
            for site in self.sites
            for tenant in TENANTS
            for queue in (*WORK_QUEUES, HISTORY, DEAD_MESSAGE_QUEUE)
        ]
        self.clients += self.consumers
        self.operator.is_sending_commands = self.short_lived_clients.is_publishing = True

    def _settle(self):
        def unmet():
            return (
                self._until_enough()
                or self._until_whole()
                or self.operator.until_tenants_complete()
                or self._until_drained()
                or self._until_sites_agree()
            )

        self.events.run_until(unmet, DEADLINE_S)

    def _until_enough(self):
        if self.faults.running:
            return "faults are still under way"
        if self.checks.accepted < ACCEPTED_MIN:
            self.short_lived_clients.burst()
            return "too few messages were accepted"
        return None

    def _until_whole(self):
        for site in self.sites:
            if not site.is_sound or not all(host.core.status.is_ready for host in site.live_hosts):
                return f"site {site.name} is not whole"
            if any(host.core.state.version < 2 for host in site.live_hosts):
                return f"site {site.name} has not raised its version"
        return None

    def _until_drained(self):
        for site in self.sites:
            last_index = site.leader.core.replica.log.last_index
            for host in site.live_hosts:
                if not host.core.batcher.is_idle or host.core.replica.applied_index < last_index:
                    return f"{host} has not caught up"
            view = self.checks.present[site].view
            if view.outgoing:
                return f"{site.name} has {min(view.outgoing)} in an outbox"
            # An MQTT session is left to expire with what it has, as its client has gone for good.
            kept = (LATEST, *MQTT_PREFIXES)
            if left := [each for each in view.queued if not each[1].startswith(kept)]:
                return f"{site.name} has {min(left)} in a queue"
        return None

    def _until_sites_agree(self):
        for site, origin in permutations(self.sites):
            known, state = site.leader.core.state.sites.get(origin.name), origin.leader.core.state
            if known is None or known.incarnation != state.incarnation:
                return f"{site.name} has not heard from {origin.name}'s present incarnation"
            if set(known.interest) != set(state.interest()):
                return f"{site.name} has the wrong durable subscriptions of {origin.name}"
            if wrong := self.checks.wrong_missed(site, origin):
                return wrong
        return None


class _Receivers:
    """Runs rules on each node, with receivers that accept every request."""

    def install(self, host):
        core = host.core
        parts = host.gateway, core.status, core.batcher, core.consumers
        core.step_rules = Supervisor(*parts, lambda receiver: _AcceptingReceiver(host)).step


class _AcceptingReceiver:
    def __init__(self, host):
        self._host = host
        self._is_closed = False

    def send(self, request, done):
        self._host.later(0.005, self._answer, done)

    def close(self):
        self._is_closed = True

    def _answer(self, done):
        if not self._is_closed:
            self._host.feed(done, Reply(200))
