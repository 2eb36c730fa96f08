"""The faults that a run injects. Each fault schedules its own end.

The method for a kind of fault has that kind's name, and returns False if it cannot apply now.
"""

from functools import partial

from meshmq_consensus import hard_state, snapshot
from meshmq_consensus.segment import serial_of
from tests.simulator.mesh_checks import linked_pairs

KINDS = {
    "crash": 10,
    "power cut": 8,
    "site power cut": 5,
    "pause": 7,
    "one-way partition": 6,
    "full partition": 8,
    "long partition": 1,
    "leader cut off": 4,
    "temporary consumer cut off": 8,
    "cut link": 6,
    "link removed": 10,
    "link added": 10,
    "reset connection": 4,
    "delay": 4,
    "reordering": 4,
    "slow disk": 4,
    "clock jump": 4,
    "flipped bit": 7,
    "full disk": 6,
    "wiped node": 5,
    "wiped node, with the only other copy away": 5,
    "client dropped": 6,
    "stalled consumer": 3,
    "consumer frozen with its node": 3,
    "handover": 3,
    "node added": 2,
    "node removed": 4,
}


class Faults:
    def __init__(self, world):
        self.running = 0
        self._world = world
        self._events = world.events
        self._random = world.events.random
        self._network = world.network

    def inject(self):
        """Start one fault. Some need a site of a certain size, so it may take a few tries."""
        while True:
            (kind,) = self._random.choices(list(KINDS), list(KINDS.values()))
            first, *others = self._world.sites
            is_first = self._random.random() < 1.5 / len(self._world.sites)
            site = first if is_first else self._random.choice(others)
            hosts = [host for host in site.hosts if not host.is_retired]
            host = (self._random.random() < 0.5 and site.leader) or self._random.choice(hosts)
            method = kind.replace(",", "").replace("-", "_").replace(" ", "_")
            if getattr(self, method)(site, host) is not False:
                self._events.note(kind, host)
                return

    def _lasting(self, end, *arguments, seconds=None):
        """Schedule a fault's end. Most faults are shorter than any time-out, and some longer."""

        def over():
            self.running -= 1
            end(*arguments)

        self.running += 1
        self._events.after(seconds or self._random.choice([0.05, 0.3, 0.8, 2.0, 4.5]), over)

    def _mid_burst(self, strike):
        """Strike while messages are in flight, since an idle site has nothing to lose."""
        for publisher in self._world.publishers:
            publisher.burst()
        self._lasting(strike, seconds=self._random.uniform(0.001, 0.02))

    def _halt(self, hosts, *, power_cut):
        for host in hosts:
            host.stop(power_cut=power_cut)
            self._lasting(host.start)

    def _mid_job(self, host, strike):
        """Strike while the host is writing: its log, or now and then a snapshot or the like."""
        worker = int(self._random.random() < 0.3)

        def strike_once():
            if host.on_job[worker] is strike_once:
                host.on_job[worker] = None
                strike()

        host.on_job[worker] = strike_once
        self._lasting(strike_once, seconds=1.5)
        self._mid_burst(lambda: None)

    def crash(self, site, host):
        strike = partial(self._halt, [host], power_cut=False)
        return (
            self._mid_job(host, strike) if self._random.random() < 0.5 else self._mid_burst(strike)
        )

    def power_cut(self, site, host):
        self._mid_job(host, partial(self._halt, [host], power_cut=True))

    def site_power_cut(self, site, host):
        self._world.checks.on_accepted = lambda: self._halt(site.hosts, power_cut=True)
        self._mid_burst(lambda: None)

    def pause(self, site, host):
        def strike():
            host.is_paused = host.core is not None
            self._lasting(host.resume)

        self._mid_burst(strike)

    def _cut(self, pairs, seconds=None):
        self._network.cuts += pairs
        self._lasting(lambda: list(map(self._network.cuts.remove, pairs)), seconds=seconds)

    def _around(self, group, others):
        pairs = [(host, other) for host in group for other in others if other not in group]
        return pairs + [pair[::-1] for pair in pairs]

    def one_way_partition(self, site, host):
        others = [other for other in self._world.hosts if other is not host]
        pairs = [(host, other) for other in others if self._random.random() < 0.8]
        pairs = pairs if self._random.random() < 0.5 else [pair[::-1] for pair in pairs]
        self._mid_burst(lambda: self._cut(pairs))

    def full_partition(self, site, host):
        if len(site.hosts) == 1:
            return False
        group = [host, self._random.choice(site.hosts)][: self._random.randint(1, 2)]
        others = site.hosts if self._random.random() < 0.5 else self._world.hosts
        return self._mid_burst(lambda: self._cut(self._around(group, others)))

    def long_partition(self, site, host):
        """Cut off one node or one site for longer than the ten seconds that a request waits."""
        group = [host] if self._random.random() < 0.7 else site.hosts
        seconds = self._random.uniform(10.5, 13)
        self._mid_burst(lambda: self._cut(self._around(group, self._world.hosts), seconds))

    def leader_cut_off(self, site, host):
        """Break the leader's connections at once, so it reports the others lost while it leads."""
        if (leader := site.leader) is None or len(site.voters) < 3:
            return False

        def strike():
            self._cut(self._around([leader], site.hosts), self._random.choice([1.2, 2.0, 4.5]))
            for other in site.hosts:
                self._network.reset(leader, other)

        return self._mid_burst(strike)

    def temporary_consumer_cut_off(self, site, host):
        """The consumer waits until its node has queued a new Bind, and then moves to another."""
        queue_workload = getattr(self._world, "queue_workload", None)
        consumer = queue_workload and queue_workload.temporary_consumer
        if not consumer or consumer.socket is None or len(consumer.socket.host.site.voters) < 3:
            return False
        host = consumer.socket.host
        self._cut(self._around([host], host.site.hosts), seconds=4.5)
        return self._lasting(consumer.leave, consumer.socket, seconds=3)

    def cut_link(self, site, host):
        """Cut one of the site's links, or all of them."""
        sites = self._world.sites
        linked = [other for other in sites if (site, other) in linked_pairs(sites)]
        far = self._random.choice([self._random.choice(linked).hosts, self._world.hosts])
        self._mid_burst(lambda: self._cut(self._around(site.hosts, far)))

    def link_removed(self, site, host):
        """Remove a link permanently, so that traffic has to take another path."""
        if len(self._world.sites) == 2 or not host.links:
            return False
        before, far = host.links, self._random.choice(host.links).site
        host.links = [each for each in before if each.site is not far]
        if not self._world.is_connected():
            host.links = before
            return False
        return self._mid_burst(lambda: [self._network.reset(host, each) for each in far.hosts])

    def link_added(self, site, host):
        far = self._random.choice(self._random.choice(self._world.sites).live_hosts)
        if len(self._world.sites) == 2 or far.site is site or site.leaving or far.site.leaving:
            return False
        return host.links.append(far)

    def reset_connection(self, site, host):
        others = [other for other in self._world.hosts if self._random.random() < 0.7]
        self._mid_burst(lambda: [self._network.reset(host, other) for other in others])

    def delay(self, site, host):
        self._network.slow.append(host)
        self._lasting(self._network.slow.remove, host)

    def reordering(self, site, host):
        network = self._network
        network.reordering += 1
        self._lasting(lambda: setattr(network, "reordering", network.reordering - 1), seconds=1.5)

    def slow_disk(self, site, host):
        host.disk_seconds = self._random.choice([0.05, 0.3])
        self._lasting(setattr, host, "disk_seconds", 0.002, seconds=2)

    def clock_jump(self, site, host):
        if site.wrong_clock not in (None, host):
            return False
        site.wrong_clock = host
        host.clock_error_ms = self._random.choice([-1, 1]) * self._random.choice(
            [5_000, 86_400_000]
        )
        site.clock_lead_ms = max(site.clock_lead_ms, host.clock_error_ms)
        return self._lasting(setattr, host, "clock_error_ms", 0)

    def full_disk(self, site, host):
        disk, site.has_had_full_disk = host.disk, True
        # Fill the disk to its last bytes, or only so far that the node refuses publishers.
        free = self._random.choice([0, 300, self._world.sizes.free_bytes_min // 2])
        disk.capacity = disk.used + disk.reserve + free
        self._lasting(setattr, disk, "capacity", 2**40)

    def flipped_bit(self, site, host):
        names = [
            n for n in host.disk.names() if serial_of(n) or n in (snapshot.NAME, hard_state.NAME)
        ]
        # A site of two voters survives no damage: the intact node cannot tell what the other has
        # lost.
        if not names or not site.is_sound or len(site.voters) == 2:
            return False
        file = host.disk.files[self._random.choice(names)]
        if not file.data or file.unsynced:
            return False
        offset, bit = self._random.randrange(len(file.data)), 1 << self._random.randrange(8)

        def flip():
            file.data[offset] ^= bit

        def restart():
            host.stop()
            host.start()
            site.hides_damage = False

        flip()
        site.hides_damage = True
        self._world.checks.may_be_damaged.add(host)
        host.on_lone_damage = flip  # As an operator would put the file back.
        return self._lasting(restart)

    def _may_wipe(self, site):
        return site.is_sound and len(site.voters) >= 3

    def _wipe(self, site, host):
        host.stop()
        host.wipe()
        host.seeds = tuple(each.address for each in site.hosts if not each.is_retired)

    def wiped_node(self, site, host):
        if not self._may_wipe(site):
            return False
        self._wipe(site, host)
        return self._lasting(host.start)

    def wiped_node_with_the_only_other_copy_away(self, site, host):
        """Two nodes commit while the third lags. One is wiped, and the other stops."""
        if not self._may_wipe(site) or len(site.voters) != 3:
            return False
        leader = site.leader
        wiped, lagging = (each for each in site.voters if each is not leader)

        def strike():
            self._network.reset(leader, lagging)
            self._wipe(site, wiped)
            wiped.start()
            leader.stop()
            site.hides_damage = False
            self._lasting(leader.start, seconds=2)

        site.hides_damage = True
        self._cut(self._around([lagging], site.hosts), seconds=0.5)
        self._mid_burst(lambda: None)
        return self._lasting(strike, seconds=0.45)

    def client_dropped(self, site, host):
        self._mid_burst(self._random.choice(self._world.clients).leave)

    def stalled_consumer(self, site, host):
        consumer = self._random.choice(self._world.consumers)
        consumer.is_stalled = True
        self._lasting(setattr, consumer, "is_stalled", False, seconds=self._random.choice([1, 5]))

    def consumer_frozen_with_its_node(self, site, host):
        """Both wake after they have been replaced, and acknowledge what they were working on."""
        consumer = self._random.choice(self._world.consumers)
        if consumer.socket is None or not consumer.socket.host.is_up:
            return False
        host, consumer.is_stalled = consumer.socket.host, True

        def strike():
            host.is_paused = host.core is not None
            self._lasting(host.resume, seconds=4.5)
            self._lasting(setattr, consumer, "is_stalled", False, seconds=5.5)

        self._mid_burst(lambda: None)
        return self._lasting(strike, seconds=0.05)

    def handover(self, site, host):
        if site.leader is None or len(site.hosts) == 1:
            return False
        leader = site.leader
        life, replica = leader.life, leader.core.replica
        return self._mid_burst(lambda: leader.now(life, leader.feed, replica.transfer_leadership))

    def node_added(self, site, host):
        if len(site.hosts) >= 5 or not site.is_sound:
            return False
        added = self._world.add_host(site)
        added.seeds = (host.address,)
        return added.start()

    def node_removed(self, site, host):
        holds_link = host.links or any(host in other.links for other in self._world.hosts)
        if len(site.voters) < 3 or holds_link or not site.is_sound:
            return False
        node, site.leaving = host.core.me.id, host

        def ask():
            leader = site.leader
            if (
                leader
                and leader is not host
                and not leader.core.membership_manager.membership.find(node)
            ):
                host.is_retired, site.leaving = True, None
                host.stop()
                return
            if leader:
                leader.feed(leader.core.membership_manager.remove, node)
            self._lasting(ask, seconds=0.1)

        return ask()
