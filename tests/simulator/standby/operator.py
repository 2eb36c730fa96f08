"""An operator who adds a standby, chooses its mode and promotes it, while faults go on."""

from meshmq_consensus.elections import era_of
from meshmq_node.cluster.site_frames import SetMode, Swap, TakeOver
from tests.simulator.standby import salvage
from tests.simulator.world import DEADLINE_S

EPISODES = {"change_of_mode": 2, "standby_outage": 2, "planned_promotion": 5, "wiped_standby": 1}
FORCED_CHANCE = 0.75
ASYNC_CHANCE = 0.7  # For a forced promotion, in the runs whose checks can follow a fork.
LAGGING_CHANCE = 0.5
SPLIT_CHANCE = 0.25
LOADS_S = [0.03, 0.3]  # The longest pause after each burst, just before a region is lost.
STANDBY_SIZES = [1, 3]
DISTANCES_S = [0.003, 0.01, 0.025]  # One way. The network takes up to three times as long.


def _are_linked(one, other):
    return other in one.links or one in other.links


class StandbyOperator:
    def __init__(self, world):
        self._world = world
        self._site = world.sites[0]
        self._events = world.events
        self._random = world.events.random
        self._faults = world.faults
        self._has_asked_for_async = False

    def play(self):
        random = self._random
        self._add_standby()
        is_forced = random.random() < FORCED_CHANCE
        for _ in range(random.choice([0, 0, 1] if is_forced else [1, 2])):
            (name,) = random.choices(list(EPISODES), list(EPISODES.values()))
            self._perhaps_fault(0.5)
            self._events.note(f"episodes: {name.replace('_', ' ')}")
            getattr(self, name)()
        if is_forced:
            may_fork = self._world.checks.follows_names
            if may_fork and random.random() < 0.1:
                self.forced_promotion(is_async=False)  # So that the next one fails back.
            self.forced_promotion(is_async=may_fork and random.random() < ASYNC_CHANCE)
            if random.random() < 0.15:
                self.planned_promotion()

    def _add_standby(self):
        random, site = self._random, self._site
        self._events.run_for(random.uniform(0.05, 0.6))
        self._faults.inject()
        primary, distance_s = list(site.hosts), random.choice(DISTANCES_S)
        site.has_had_standby = True
        for _ in range(size := random.choice(STANDBY_SIZES)):
            host = self._world.add_host(site)
            host.is_standby, host.distance_s = True, distance_s
            host.seeds = tuple(each.address for each in primary)
            host.links = [far for each in primary for far in each.links]
            for far in self._world.hosts:
                far.links += [host] * (primary[0] in far.links)
            self._events.after(random.uniform(0, 0.2), host.start)
        self._events.note(f"standbys of {size}")

    def change_of_mode(self):
        self._wait(self._until_standby_counts)
        for _ in range(self._random.randint(1, 3)):
            self._ask(SetMode(self._random.random() < 0.6))
            self._events.run_for(self._random.uniform(0, 0.3))

    def standby_outage(self):
        """Publishers are refused, until the standby returns or the operator goes on without it."""
        self._wait(self._until_standby_counts)
        self._faults.cut_between(self._standby(), self._site.hosts, 4.5)
        self._events.run_for(self._random.choice([0.5, 3.8]))
        if self._random.random() < 0.6:
            self._ask(SetMode(is_async=True))

    def wiped_standby(self):
        """Every node of the standby loses its disk, so the site needs async until they are back."""
        self._wait(self._until_calm)
        for host in (standby := self._standby()):
            host.stop()
            host.wipe()
            host.is_standby, host.seeds = True, tuple(each.address for each in self._site.hosts)
        self._set_mode(is_async=True)
        for host in standby:
            host.start()
        self._wait(self._until_calm)

    def planned_promotion(self):
        random = self._random
        self._wait(lambda: self._until_standby_knows_itself(is_whole=False))
        self._wait(self._until_swap_is_possible)
        self._ask_for_swap(random.choice([1, 1, 2]))
        if random.random() < 0.5:
            self._events.run_for(random.uniform(0, 0.15))
            self._faults.strike_soon([self._site.leader or self._site.hosts[0], *self._site.hosts])
        self._events.run_for(random.uniform(0.1, 0.8))

    def _ask_for_swap(self, times):
        site = self._site
        standbys = site.leader.core.replica.log.membership.standbys  # Learners will not vote yet.
        site.outvotes_a_wrong_clock &= len(standbys) >= 3
        request = Swap(standbys)
        for _ in range(times):
            self._ask(request)

    def forced_promotion(self, *, is_async):
        random, world, site = self._random, self._world, self._site
        is_chosen_unheard = is_async and random.random() < 0.2
        if is_async and not is_chosen_unheard:
            self._set_mode(is_async=True)
        elif self._has_asked_for_async:
            self._wait(self._until_calm)  # No request for async can then still be on its way.
            self._set_mode(is_async=False)
            self._has_asked_for_async = False
        is_swapping = not is_chosen_unheard and random.random() < 0.3
        if is_swapping:
            self._wait(self._until_swap_is_possible)
        self._wait(lambda: self._until_standby_knows_itself(is_whole=is_async))
        heirs, incarnation = self._standby(), site.leader.core.me.incarnation
        old = [host for host in site.hosts if host not in heirs]
        self._events.note("episodes: forced promotion", *heirs)
        for host in site.hosts:
            host.is_standby = host in old
        site.outvotes_a_wrong_clock, world.network.has_lost_a_site = False, True
        if is_async:
            world.checks.allow_fork(incarnation)
        self._perhaps_fault(0.6, within_s=0.1)
        if is_chosen_unheard:
            self._faults.cut_between(old, heirs, 3)
            self._ask(SetMode(is_async=True), old)
            self._events.run_for(0.5)
        self._load(old, heirs, is_async=is_async)
        if is_swapping and not self._until_standby_counts() and self._standby() == heirs:
            self._events.note("forced promotions during a swap")
            self._ask_for_swap(1)
            self._events.run_for(random.uniform(0, 10 * max(h.distance_s for h in site.hosts)))
        self._lose_region(old, heirs)
        if self._take_over(heirs):
            self._perhaps_fault(0.3)
            self._bring_back(old, heirs)

    def _load(self, old, heirs, *, is_async):
        """Have messages on their way, which some of the standby's nodes may lack."""
        random, leader = self._random, self._site.leader
        if len(old) >= 3 and leader in old and random.random() < SPLIT_CHANCE:
            self._split_region(leader, old, heirs)
        elif random.random() < LAGGING_CHANCE:
            self._faults.cut_between(heirs if is_async else [random.choice(heirs)], old, 1)
        for _ in range(2):
            for publisher in self._world.publishers:
                publisher.burst()
            self._events.run_for(random.uniform(0.001, random.choice(LOADS_S)))

    def _split_region(self, leader, old, heirs):
        """The standby takes a deposed leader's entries, which the other voters then replace."""
        world, others = self._world, [host for host in old if host is not leader]
        self._events.note("regions split", leader)
        self._faults.cut_between(others, [leader, *heirs], 3)
        for host in others:
            world.network.reset(leader, host)
        for _ in range(3):
            for publisher in world.publishers:
                publisher.burst()
            self._events.run_for(0.1)
            self._random.choice(world.publishers).leave()
            self._events.run_for(self._random.uniform(0, 0.3))
        if self._random.random() < 0.5:  # Their outboxes then hold what only they have.
            self._faults.cut_between(others, world.hosts, 2)

    def _lose_region(self, old, heirs):
        random, faults = self._random, self._faults
        way = random.choice(["destroyed", "destroyed", "cut off", "parted", "alive"])
        seconds = random.choice([0.3, 1.5, 3.5])
        self._events.note(f"regions {way}", seconds)
        if way == "destroyed":
            faults.lose(old, seconds)
            if random.random() < 0.5:  # It returns with no path, or only one through other sites.
                faults.cut_between(old, random.choice([heirs, self._world.hosts]), seconds + 1.5)
        elif way != "alive":
            faults.cut_between(old, heirs if way == "parted" else self._world.hosts, seconds + 1)

    def _take_over(self, heirs):
        """Ask until a generation has begun. Returns False if a swap promoted the standby first."""
        random, checks = self._random, self._world.checks
        known, ask_at = len(checks.generations), 0
        is_struck = random.random() < 0.5

        def unmet():
            nonlocal ask_at, is_struck
            if len(checks.generations) > known or self._has_swapped_to(heirs):
                return None
            if self._events.now >= ask_at and (running := [each for each in heirs if each.is_up]):
                ask_at = self._events.now + random.choice([0.3, 0.8, 1.5])
                for host in random.choices(running, k=random.choice([1, 1, 2])):
                    self._ask(TakeOver(host.core.me.incarnation), [host])
                if is_struck:
                    is_struck = False
                    self._faults.strike_soon(heirs)
            return "the standby has not taken over"

        self._wait(unmet)
        if len(checks.generations) == known:
            self._wait(self._until_no_faults)
        if len(checks.generations) > known:
            return True
        # A node that voted in a takeover which came to nothing stays out until it is wiped.
        for host in heirs:
            if era_of(host.core.replica.log.term) > era_of(self._lowest_term()):
                self._events.note("nodes wiped after a failed takeover", host)
                host.stop()
                host.wipe()
                host.seeds = tuple(each.address for each in self._site.hosts)
                host.start()
        return False

    def _lowest_term(self):
        return min(host.core.replica.log.term for host in self._site.hosts if host.core)

    def _has_swapped_to(self, heirs):
        leader = self._site.leader
        if leader not in heirs or not leader.core.fencing.is_established:
            return False
        membership = leader.core.membership_manager.membership
        return bool(membership.standbys) and leader.core.me.id in membership.voters

    def _bring_back(self, old, heirs):
        """Let the old nodes be fenced, salvage their folders, and make them the new standby."""
        world, site = self._world, self._site

        def is_following(host):
            return (
                host.core and host.core.me.incarnation == world.checks.generations[-1].incarnation
            )

        def unmet():
            if not all(each.is_fenced or is_following(each) for each in heirs):
                return "a promoted node neither follows nor is fenced"
            for host in heirs:
                if host.is_fenced:
                    self._pass_links_on(host, [each for each in heirs if not each.is_fenced])
            if world.fencing.is_waiting:
                return "an old node has yet to stop"
            return self._until_no_faults() or self._until_other_sites_answer()

        self._wait(unmet)
        self._events.run_for(0.3)  # Every connection that can be made has then been made.
        self._wait(unmet)
        stopped = [host for host in site.hosts if not is_following(host)]
        for host in stopped:
            host.stop()
            host.is_retired = True
        if world.salvages:
            salvage.salvage_all(world, site, stopped)
        for host in stopped:
            salvage.empty_folder(host, self._random)
            host.seeds = tuple(each.address for each in site.hosts if each not in stopped)
            host.is_retired = False
            host.start()
            self._events.note("old nodes that joined again", host)

    def _pass_links_on(self, fenced, others):
        """In a region that was once the primary, one node may hold the only link to a site."""
        for far in self._world.hosts:
            if _are_linked(fenced, far) and not any(_are_linked(each, far) for each in others):
                for host in others:
                    host.links.append(far)

    def _until_other_sites_answer(self):
        """Salvage leaves out what they have had from the old region only once they have said so."""
        live = self._world.checks.generations[-1].incarnation
        for far in self._world.sites[1:]:
            known = far.leader and far.leader.core.state.sites.get(self._site.name)
            if not known or known.incarnation != live:
                return f"{far.name} has not heard from the new generation"
        return None

    def _set_mode(self, *, is_async):
        def unmet():
            leader = self._site.leader
            if leader and leader.core.membership_manager.membership.is_async == is_async:
                return None if is_async else self._until_calm()
            self._ask(SetMode(is_async))
            return "the mode has not changed"

        self._wait(unmet)

    def _ask(self, request, hosts=None):
        """Ask through any node, as the API does. Only the log shows what came of it."""
        if not (running := [host for host in hosts or self._site.hosts if host.is_up]):
            return
        host, kind = self._random.choice(running), type(request).__name__
        self._has_asked_for_async |= request == SetMode(is_async=True)

        def answered(problem):
            self._events.note(f"{kind} answered {problem.code if problem else 'yes'}", host)

        host.now(host.life, host.feed, host.core.standby.ask, request, answered)

    def _standby(self):
        members = self._site.leader.core.replica.log.membership.members
        names = [member.name for member in members if member.is_standby]
        return [host for host in self._site.hosts if host.name in names]

    def _until_standby_counts(self):
        leader = self._site.leader
        if leader is None or not leader.core.replica.log.membership.standbys:
            return "the site has no standby that has caught up"
        return "a swap is under way" if leader.core.replica.log.membership.is_swapping else None

    def _until_swap_is_possible(self):
        if missing := self._until_standby_counts():
            return missing
        core = self._site.leader.core
        is_settled = core.membership_manager.membership is core.replica.log.membership
        return None if is_settled and core.standby.view().state == "following" else "no swap yet"

    def _until_standby_knows_itself(self, *, is_whole):
        """Some of its nodes may still be learners, unless it must be whole.

        In async, a node that has not heard of the others could take over alone.
        """
        if missing := self._until_standby_counts():
            return missing
        for host in self._standby():
            listed = host.core.membership_manager.membership if host.core else None
            if not (listed and listed.standbys and len(listed.members) == len(self._site.hosts)):
                return f"{host} does not know all of the site's nodes"
            if is_whole and not all(member.voter for member in listed.members):
                return f"{host} knows of a learner"
        return None

    def _until_no_faults(self):
        return "faults are still under way" if self._faults.running else None

    def _until_calm(self):
        return self._until_no_faults() or (None if self._site.is_sound else "the site is not whole")

    def _wait(self, unmet):
        self._events.run_until(unmet, DEADLINE_S)

    def _perhaps_fault(self, chance, within_s=0.4):
        if self._random.random() < chance:
            self._faults.inject()
            self._events.run_for(self._random.uniform(0, within_s))
