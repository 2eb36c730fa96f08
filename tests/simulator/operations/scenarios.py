"""The scenarios that make up a run. Each returns False if it cannot be played at the moment."""

from functools import partial

from meshmq_mesh.policy import Policy
from meshmq_node.statemachine import commands
from tests.simulator.operations.checks import WORK_QUEUES
from tests.simulator.operations.random_commands import TENANTS, whole_move

SCENARIOS = {
    "late_commands": 10,
    "remade_tenant": 4,
    "emptied_outbox": 3,
    "moved_outbox": 2,
    "retirement": 3,
    "restore": 4,
    "restore_twice": 2,
    "recovery": 4,
    "late_interest": 2,
}
SCENARIO_COUNTS = [2, 2, 3]
# Partitions that are shorter than a request's time-out, and one that is longer.
PARTITIONS_S = [4.5, 6, 12.5]
# What is deleted and made again while a node is cut off.
REMADE = ["tenant", "queue", "queue", "nothing"]
LAST_RESTORE_CHANCE = 0.3


class Scenarios:
    def __init__(self, world):
        self._world = world
        self._events = world.events
        self._random = world.events.random
        self._operator, self._clients, self._recoveries = (
            world.operator,
            world.short_lived_clients,
            world.recoveries,
        )

    def play(self):
        """Play a few scenarios, with backups and the usual faults between them."""
        events, random, world = self._events, self._random, self._world
        for _ in range(random.choice(SCENARIO_COUNTS)):
            events.run_for(random.uniform(0.2, 1))
            self._recoveries.back_up(random.choice(world.sites))
            events.run_for(random.uniform(0.2, 1))
            if random.random() < 0.4:
                world.faults.inject()
            self._play_one()
            world.faults.inject()

    def _play_one(self):
        for _ in range(5):
            (name,) = self._random.choices(list(SCENARIOS), list(SCENARIOS.values()))
            if getattr(self, name)(self._random.choice(self._world.sites)) is not False:
                self._events.note(f"episodes: {name.replace('_', ' ')}")
                return
            self._events.run_for(0.3)

    def play_last(self):
        """Perhaps restore a site at the very end, when no later message can reveal the loss."""
        sites = [site for site, backups in self._recoveries.backups.items() if backups]
        if sites and self._random.random() < LAST_RESTORE_CHANCE:
            self.restore(self._random.choice(sites))

    def late_commands(self, site):
        """A cut-off node takes requests and clients, while the others change what they name."""
        random, world = self._random, self._world
        site = site if len(site.voters) >= 3 else world.sites[0]
        if len(site.voters) < 3 or not (hosts := [each for each in site.voters if each.is_up]):
            return False
        host, tenant, queue = map(random.choice, (hosts, TENANTS, WORK_QUEUES))
        seconds, remade = random.choice(PARTITIONS_S), random.choice(REMADE)
        self._events.note(f"partitions of {seconds:4} s", host)
        self._cut([host], world.hosts, seconds)
        for action in self._clients.actions:
            self._clients.log_in_and_run(host, tenant, action)
        deletion = commands.DeleteQueue(tenant, queue)
        destructive = deletion, commands.Purge(tenant, queue), commands.DeleteTenant(tenant)
        self._operator.ask(host, random.choice(destructive))
        for _ in range(4):
            self._operator.ask_anything(host, tenant)
        self._events.run_for(2)
        if remade != "nothing":
            deletion = deletion if remade == "queue" else commands.DeleteTenant(tenant)
            self._operator.ask(
                site.leader, deletion, partial(self._operator.recreate_missing, site, tenant)
            )
        self._events.run_for(1)
        for action in [self._clients.set_value] * 2 + [self._clients.publish]:
            if site.leader is not None:
                self._clients.log_in_and_run(site.leader, tenant, action)
        return None

    def remade_tenant(self, site):
        """The other site gathers a backlog for a tenant that is deleted and made again."""
        far, tenant = self._other(site), self._random.choice(TENANTS)
        if site.leader is None or far.leader is None:
            return False
        self._cut(site.hosts, far.hosts, 1.5)
        self._clients.log_in_and_run(far.leader, tenant, self._clients.publish)
        self._events.run_for(0.3)
        recreate_missing = partial(self._operator.recreate_missing, site, tenant)
        return self._operator.ask(site.leader, commands.DeleteTenant(tenant), recreate_missing)

    def emptied_outbox(self, site):
        """A backlog gathers. Then the export list is narrowed, and the site may be forgotten."""
        far = self._other(site)
        if site.leader is None:
            return False
        self._operator.ask(site.leader, commands.PutPolicy(Policy()))
        self._gather_backlogs(site, far, 2)
        self._operator.ask(site.leader, commands.PutPolicy(Policy(("!data/a",))))
        self._events.run_for(self._random.uniform(0, 0.2))
        if self._random.random() < 0.5:
            self._operator.ask(site.leader, commands.ForgetSite(far.name, keeps_messages=True))
        return None

    def moved_outbox(self, site):
        """A backlog gathers and is moved to a queue, at about the time that the link returns."""
        far, tenant = self._other(site), self._random.choice(TENANTS)
        target = self._random.choice(WORK_QUEUES)
        self._gather_backlogs(site, far, self._random.uniform(0.5, 1))
        hold = commands.MoveBacklog(tenant, f"#OUTBOX/{far.name}", 0, target, [], False)
        self._operator.ask(site.leader, hold)
        self._events.run_for(0.1)
        known = site.leader and site.leader.core.state.sites.get(far.name)
        if not (known and tenant in known.outboxes):
            return False
        return self._operator.ask(site.leader, whole_move(known.outboxes[tenant], target))

    def retirement(self, site):
        """A site retires with backlogs in both directions. The operator later calls that off."""
        self._gather_backlogs(site, self._other(site), self._random.uniform(0.5, 1.5))
        return self._operator.ask(site.leader, commands.SetRetiring(True))

    def _gather_backlogs(self, site, far, cut_s):
        self._cut(site.hosts, far.hosts, cut_s)
        self._events.run_for(0.1)
        self._clients.burst()
        self._events.run_for(0.4)

    def restore(self, site):
        if not (self._recoveries.backups[site] and self._recoveries.may_lose(site)):
            return False
        return self._recoveries.restore(
            site, self._random.choice(self._recoveries.backups[site][-2:])
        )

    def restore_twice(self, site):
        if not (self._recoveries.may_lose(site) and self._recoveries.back_up(site)):
            return False
        backup = self._recoveries.backups[site][-1]
        for pause_s in (2, 0):
            if self._recoveries.may_lose(site):
                self._recoveries.restore(site, backup)
                self._events.run_for(pause_s)
        return None

    def recovery(self, site):
        """Messages are on their way, so the survivor may lack some, or have some uncommitted."""
        self._clients.burst()
        self._events.run_for(self._random.uniform(0.001, 0.01))
        return self._recoveries.may_lose(site) and self._recoveries.recover(site)

    def late_interest(self, site):
        """A leader gets a site's interest and is cut off. That site is restored or recovered."""
        site = site if len(site.voters) >= 3 else self._world.sites[0]
        far, leader = self._other(site), site.leader
        if len(site.voters) < 3 or leader is None or far.leader is None:
            return False
        if not self._recoveries.may_lose(far):
            return False
        leader.links.append(far.leader)
        self._events.run_for(0.4)
        # A forgotten site sends all its interest, and only a whole set can replace another.
        self._operator.ask(leader, commands.ForgetSite(far.name, keeps_messages=True))
        self._world.faults._cut([(one, other) for one in far.hosts for other in site.hosts], 0.1)
        self._events.run_for(0.09)  # The answer is held up until the leader is alone.
        self._cut([leader], site.hosts, 5.5)
        self._events.run_for(0.35)
        self._cut([leader], far.hosts, 5)
        is_restored = self._random.random() < 0.5 and self.restore(far) is not False
        return None if is_restored else self.recovery(far)

    def _other(self, site):
        return next(each for each in self._world.sites if each is not site)

    def _cut(self, group, others, seconds):
        faults = self._world.faults
        faults._cut(faults._around(group, others), seconds)
