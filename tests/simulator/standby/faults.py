"""The usual faults, with their limits applied to each of a site's two regions."""

from tests.simulator.faults import Faults


class StandbyFaults(Faults):
    def _may_lose_data(self, site, host):
        """The voters and the standby may swap roles at any time, so each must survive alone."""
        if not site.has_had_standby:
            return True
        voters = site.voters
        group = voters if host in voters else [each for each in site.counted if each not in voters]
        return len(group) >= 3

    def flipped_bit(self, site, host):
        # A lone voter that has been given a standby no longer stops for its operator to mend it.
        is_lone = site is self._world.sites[0] and len(site.hosts) == 1
        return not is_lone and self._may_lose_data(site, host) and super().flipped_bit(site, host)

    def wiped_node(self, site, host):
        if not (site.is_sound and self._may_lose_data(site, host) and len(site.hosts) >= 3):
            return False
        self._wipe(site, host)
        return self._lasting(host.start)

    def node_added(self, site, host):
        """Either region may become the standby, which has three nodes at most."""
        return site is not self._world.sites[0] and super().node_added(site, host)

    def node_removed(self, site, host):
        return site is not self._world.sites[0] and super().node_removed(site, host)

    def cut_between(self, group, others, seconds=None):
        self._cut(self._around(group, others), seconds)

    def lose(self, hosts, seconds):
        """Take hosts away for a time, in which no other fault's end starts them."""

        def bring_back():
            for host in hosts:
                host.is_retired = False
                host.start()

        for host in hosts:
            host.stop(power_cut=self._random.random() < 0.7)
            host.is_retired = True
        self._lasting(bring_back, seconds=seconds)

    def strike_soon(self, hosts):
        """Stop or cut off one of the hosts, within the few round trips that a promotion takes."""
        random, host = self._random, self._random.choice(hosts)
        delay_s = random.uniform(0, random.choice([0.004, 0.015, 0.2]))
        self._events.note("promotions struck", host)
        if random.random() < 0.3:
            self._lasting(self.cut_between, [host], host.site.hosts, seconds=delay_s)
        else:
            is_cut = random.random() < 0.7
            self._lasting(lambda: self._halt([host], power_cut=is_cut), seconds=delay_s)
