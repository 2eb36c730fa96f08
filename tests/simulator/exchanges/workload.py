"""The exchange workload: applications at two sites declare, bind, publish, consume and reject."""

from itertools import permutations
from math import inf

from meshmq_node.statemachine.commands import DeleteQueue
from tests.simulator.events import Violation
from tests.simulator.exchanges import choices
from tests.simulator.exchanges.clients import Application
from tests.simulator.exchanges.letters import TENANT
from tests.simulator.exchanges.model import SiteModel
from tests.simulator.exchanges.queues import GRACE_MS
from tests.simulator.exchanges.replica import ReloadedReplica
from tests.simulator.world import DEADLINE_S

PATIENT_CHANCE = 0.04  # To wait until the queues of lost clients end, which takes a minute.


class ExchangeWorkload:
    """To its clients, it stands in for the world."""

    def __init__(self, world):
        self.events, self.checks = world.events, world.checks
        self.models = {site: SiteModel(site.name, self.events.counts) for site in world.sites[:2]}
        for one, other in permutations(self.models.values()):
            one.crossing.others[other.name] = other.crossing
        self._world = world
        self._replicas, self._terms = {}, {}
        self._applications = []
        world.checks.on_new_entry.append(self._applied)
        world.keep_to_one_log()
        self.events.counts["runs with exchanges"] += 1

    def _applied(self, host, index, entry, batch):
        if host.site in self._replicas:
            if self._terms.get(host.site) != (term := host.core.replica.log.term_at(index)):
                self._terms[host.site] = term
                pending = self.models[host.site].pending
                self.events.counts["dead letters that a new leader found pending"] += len(pending)
            results = self._replicas[host.site].apply(host, index, entry)
            self.models[host.site].apply(index, batch, results, host.core.state)
        elif host.site in self.models:
            self._replicas[host.site] = ReloadedReplica(host.core.state)

    def define(self):
        def unmet():
            is_old = any(host.core.state.version < 2 for host in self._hosts())
            return "a site has not raised its version" if is_old else None

        self.events.run_until(unmet, DEADLINE_S)
        for site in self.models:
            for command in choices.definitions():
                site.leader.feed(site.leader.core.batcher.submit, command)

    def _hosts(self):
        return [host for site in self.models for host in site.live_hosts]

    def open(self):
        """Add the clients to the world, so that its faults strike them too."""
        home, far = self.models
        sites = home, home, far
        self._applications = [Application(self, site, f"app{n}") for n, site in enumerate(sites)]
        for crowd in (self._world.publishers, self._world.consumers, self._world.clients):
            crowd += self._applications

    def finish(self, until_settled):
        """Close every connection, drain every queue, and check what is left."""

        def wait(unmet=lambda: None, seconds=DEADLINE_S):
            self.events.run_for(0.05)
            self.events.run_until(lambda: until_settled() or unmet(), seconds)

        wait(self._until_answered)
        self._check_owners(open_ids={each.socket.id for each in self._applications})
        for application in self._applications:
            application.leave()
        wait()
        self._check_owners(open_ids=set())
        if self.events.random.random() < PATIENT_CHANCE and self._abandoned():
            self.events.counts["runs that waited for lost clients' queues to end"] += 1
            # After its clocks were set back, a site's time goes at half speed.
            seconds = 2 * GRACE_MS / 1000 + DEADLINE_S
            wait(lambda: "a lost client's queue stays" if self._abandoned() else None, seconds)
        for site, queue in self._abandoned():
            site.leader.feed(site.leader.core.batcher.submit, DeleteQueue(TENANT, queue.name))
        wait(self._until_drained)
        for model in self.models.values():
            model.finish()

    def _queues(self):
        return [
            (site, each) for site, x in self.models.items() for each in x.queues.by_name.values()
        ]

    def _abandoned(self):
        return [(site, queue) for site, queue in self._queues() if queue.ends_ms < inf]

    def _until_answered(self):
        if any(each.socket is None or each.socket.unanswered for each in self._applications):
            return "an application awaits an answer"
        return None

    def _check_owners(self, open_ids):
        for site, queue in self._queues():
            is_open, is_kept = queue.connection in open_ids, queue.unowned_ends_ms == inf
            if queue.connection is not None and is_open != is_kept:
                fault = "will end under its connection" if is_open else "outlives its connection"
                raise Violation(f"lifetime: {queue.name} {fault}, at {site.name}")

    def _until_drained(self):
        for application in self._applications[1:]:
            application.sweep()
        for model in self.models.values():
            if model.pending or any(model.crossing.in_transit.values()):
                return f"{model.name} has dead letters or exports on their way"
        for host in self._hosts():
            tenant = host.core.state.tenants[TENANT]
            if tenant.queued_bytes or tenant.outbox_bytes:
                return f"{host} still has messages of exchanges"
        return None
