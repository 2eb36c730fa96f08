"""One run: a mesh of sites, their clients, some faults, and then the final checks."""

from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from meshmq_consensus.log import Sizes
from meshmq_mesh.policy import Policy
from meshmq_node.statemachine.commands import PutPolicy, PutQueue
from meshmq_node.statemachine.history.history_page import Page
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from meshmq_node.statemachine.settings import QueueChanges
from tests.simulator import fault_free_delivery, mesh_checks
from tests.simulator.checks import Checks, Queue
from tests.simulator.clients import Consumer, Publisher, Subscriber
from tests.simulator.events import Events, Violation
from tests.simulator.faults import Faults
from tests.simulator.host import Host
from tests.simulator.mqtt_workload import MqttWorkload
from tests.simulator.network import Network
from tests.simulator.queue_workload import QueueWorkload
from tests.simulator.rule_workload import RuleWorkload

ACCEPTED_MIN = 200
DEADLINE_S = 40
SITES_MAX = 12
SNAPSHOTS_AFTER_BYTES = [15_000, 50_000, 150_000]


class Site:
    def __init__(self, name):
        self.name = name
        self.hosts = []
        self.outvotes_a_wrong_clock = False
        self.wrong_clock = None
        self.clock_lead_ms = 0  # The furthest that the wrong clock was ever set ahead.
        self.has_had_full_disk = False
        self.has_had_standby = False
        self.keeps_rare_from = None  # The site that its export list keeps rare orders from.
        self.hides_damage = False  # A fault has taken data, and no node has noticed yet.
        self.leaving = None
        self.barred_relay = None  # The one site that may not carry this one's traffic.

    @property
    def live_hosts(self):
        return [host for host in self.hosts if not host.is_retired]

    @property
    def leader(self):
        leaders = [host for host in self.hosts if host.is_up and host.core.replica.leading]
        return max(leaders, key=lambda host: host.core.replica.log.term, default=None)

    @property
    def voters(self):
        ids = self.leader.core.membership_manager.membership.voters if self.leader else ()
        return [host for host in self.hosts if host.core and host.core.me.id in ids]

    @property
    def counted(self):
        """The voters, and the standby's nodes that have caught up."""
        listed = self.leader.core.membership_manager.membership.members if self.leader else ()
        ids = [member.id for member in listed if member.voter]
        return [host for host in self.hosts if host.core and host.core.me.id in ids]

    @property
    def is_sound(self):
        """Whether the site can afford to lose one node's data. No broker survives losing all."""
        leader, counted = self.leader, self.counted
        if self.hides_damage or self.leaving or leader is None or counted != self.live_hosts:
            return False
        membership = leader.core.replica.log.membership
        if membership.is_swapping or len(membership.members) != len(counted):
            return False
        return all(
            host.core.membership_manager.membership == membership
            and host.core.replica.log.last >= host.core.replica.log.floor
            for host in counted
        )


class World:
    checks_type, faults_type = Checks, Faults

    def __init__(self, seed):
        events = self.events = Events(seed)
        random = self._random = events.random
        # The sizes are tiny, so that a few hundred messages cause many new segments, snapshots and
        # compactions.
        self.sizes = Sizes(
            segment_bytes=random.choice([2_000, 8_000]),
            cache_bytes=random.choice([0, 20_000]),
            tail_bytes=random.choice([0, 8_000]),
            follower_tail_bytes=30_000,
            snapshot_after_bytes=random.choice(SNAPSHOTS_AFTER_BYTES),
            free_bytes_min=40_000,
            reserve_bytes=10_000,
        )
        self.checks = self.checks_type(events)
        # Most runs have two sites, where a second of simulation is cheapest.
        count = random.randint(3, SITES_MAX) if random.random() < 0.12 else 2
        self.hosts = []
        self.sites = [Site("eu"), Site("us"), *(Site(f"s{n}-") for n in range(3, count + 1))]
        events.counts[f"runs with {count:2} sites"] += 1
        self.network = Network(events, self.hosts)
        self.faults = self.faults_type(self)
        self.publishers, self.consumers, self.clients = [], [], []
        eu, us, *others = self.sites
        self.queues = [Queue(eu, "orders", "orders/>"), Queue(us, "far", "orders/>")]
        self.queues += [Queue(site, "far", "orders/>") for site in others[-2:]]
        if random.random() < 0.3:
            self.queues.append(Queue(eu, "shared", "orders/>", "non-exclusive"))
        if random.random() < 0.3:
            self.queues.append(Queue(eu, "small", "orders/rare", max_messages=2))
        self.checks.limited += [queue for queue in self.queues if queue.max_messages]
        self.queue_workload = (
            QueueWorkload(self, random.choice([eu, eu, us])) if random.random() < 0.3 else None
        )
        self.mqtt_workload = None
        self.has_mqtt_workload = seed % 5 == 4
        self.rules = RuleWorkload(self) if seed % 5 == 3 else None
        self.transactions = self.exchanges = None  # The runner may add these workloads.

    def keep_to_one_log(self):
        """A workload calls this if its checks cannot follow a site whose log forks."""

    def add_host(self, site):
        host = Host(self, site, f"{site.name}{len(site.hosts) + 1}")
        site.hosts.append(host)
        self.hosts.append(host)
        return host

    def run(self):
        """Raises Violation. Returns a digest of all that happened, the same for the same seed."""
        events, random = self.events, self._random
        self._found_sites()
        self._define_queues()
        if self.has_mqtt_workload:
            self.mqtt_workload = MqttWorkload(self)
            events.run_until(
                lambda: self.mqtt_workload.until_subscribed() or self._until_subscriptions_spread(),
                DEADLINE_S,
            )
            self.mqtt_workload.start()
        self._add_clients()
        self._inject_faults()
        events.run_until(self._until_enough, DEADLINE_S)
        for publisher in self.publishers:
            publisher.is_publishing = False
        self.checks.on_accepted = None
        if self.mqtt_workload is not None:
            events.run_until(
                lambda: self._until_sound() or self.mqtt_workload.until_done(), DEADLINE_S
            )
            self.mqtt_workload.check_absent_member(DEADLINE_S)
            self.mqtt_workload.finish()
            events.run_until(self.mqtt_workload.until_gone, DEADLINE_S)
        if self.queue_workload is not None:
            events.run_until(
                lambda: self.queue_workload.until_drained() or self._until_settled(), DEADLINE_S
            )
        if self.transactions is not None:
            self._finish_transactions()
        if self.exchanges is not None:
            self.exchanges.finish(self._until_settled)
        events.run_until(self._until_settled, DEADLINE_S)
        events.run_until(lambda: mesh_checks.stale_table(self.sites), DEADLINE_S)
        fault_free_delivery.check_delivery(self)
        events.run_until(self._until_settled, DEADLINE_S)
        self.checks.finish(self.queues)
        self.checks.check_unpromised(self.queues)
        if self.rules is not None:
            self.rules.finish()
        if self.queue_workload is not None:
            self.queue_workload.finish()
        accepted = [
            (name, id_)
            for name, (fate, id_) in self.checks.fates.items()
            if fate == "accepted" and not self.checks.is_in_doubt(name)
        ]
        asker = random.choice(random.choice(self.sites).live_hosts)
        mesh_checks.check_trace(self, asker, *random.choice(accepted))
        events.run_until(self._until_settled, DEADLINE_S)
        for site in self.sites:
            for host in site.live_hosts:
                self.checks.compare_state(host, host.core.replica.applied_index)
        if random.random() < 0.02:
            self._check_disk_is_freed()
        return events.digest(self.checks.fates)

    def _finish_transactions(self):
        def unmet():
            return self._until_settled() or self.transactions.until_drained()

        self.events.run_until(unmet, DEADLINE_S)
        self.transactions.replay()
        self.events.run_until(unmet, DEADLINE_S)
        self.transactions.finish()

    def _inject_faults(self):
        for _ in range(self._random.randint(3, 7)):
            self.events.run_for(self._random.uniform(0.05, 1.2))
            self.faults.inject()

    def _node_counts(self):
        first = self._random.choices([1, 3, 5], [15, 75, 10])
        return first + self._random.choices([1, 3], [88, 12], k=len(self.sites) - 1)

    def _found_sites(self):
        random = self._random
        for site, size in zip(self.sites, self._node_counts(), strict=True):
            hosts = [self.add_host(site) for _ in range(size)]
            site.outvotes_a_wrong_clock = size >= 3
            for host in hosts:
                host.seeds = tuple(each.address for each in hosts)
                self.events.after(random.uniform(0, 0.1), host.start)
        self._link_sites()
        if random.random() < 0.2:
            host = random.choice(self.hosts)
            self.events.run_for(random.uniform(0.05, 0.15))
            self.events.note("power cut", host, "while founding")
            host.stop(power_cut=True)
            self.events.after(0.1, host.start)
        self.events.run_until(self._until_sound, DEADLINE_S)

    def _link_sites(self):
        """Link the sites as a random tree plus extra links, which gives chains, stars and rings."""
        random = self._random
        order = random.sample(self.sites, len(self.sites))
        reach = random.choice([1, 2, SITES_MAX])
        pairs = [(site, random.choice(order[:at][-reach:])) for at, site in enumerate(order) if at]
        pairs += [random.sample(order, 2) for _ in range(random.randint(0, len(order) - 2))]
        for dialler, listener in pairs:
            for host in dialler.hosts[: random.choice([1, 2])]:
                host.links += listener.hosts[: random.choice([1, 3])]

    def is_connected(self):
        count = len(self.sites)
        has_routes = len(mesh_checks.fresh_routes(self.sites)) == count * (count - 1)
        return has_routes and mesh_checks.rare_orders_have_routes(self.sites)

    def _define_policy(self):
        random, (eu, us, *others) = self._random, self.sites
        policy = Policy()
        if random.random() < (0.8 if others else 0.2):
            eu.keeps_rare_from = us
            if self.is_connected():
                policy = Policy(export_to={us.name: ("!orders/rare",)})
                self.queues[1].kept_from = eu
                self.events.counts["runs with an export list"] += 1
            else:
                eu.keeps_rare_from = None
        if others and random.random() < 0.6:
            eu.barred_relay = random.choice(others)
            if self.is_connected():
                relays = tuple(site.name for site in self.sites if site is not eu.barred_relay)
                policy = replace(policy, relays=relays)
                self.events.counts["runs with a barred relay"] += 1
            else:
                eu.barred_relay = None
        eu.leader.feed(eu.leader.core.batcher.submit, PutPolicy(policy))

    def _define_queues(self):
        self._define_policy()
        for queue in self.queues:
            changes = QueueChanges(queue.access, (queue.subscription,), None, queue.max_messages)
            leader = queue.site.leader
            leader.feed(leader.core.batcher.submit, PutQueue("default", queue.name, changes, True))

        for command in self.rules.definitions() if self.rules else ():
            leader = self.rules.site.leader
            leader.feed(leader.core.batcher.submit, command)

        for command in self.queue_workload.definitions() if self.queue_workload else ():
            leader = self.queue_workload.site.leader
            leader.feed(leader.core.batcher.submit, command)

        if self.transactions is not None:
            self.transactions.define()
        if self.exchanges is not None:
            self.exchanges.define()

        self.events.run_until(self._until_subscriptions_spread, DEADLINE_S)
        self.events.run_for(0.02)  # Every node has then applied the policy.
        if self.sites[0].barred_relay or self.sites[0].keeps_rare_from:
            self.network.on_crossing = partial(mesh_checks.check_crossing, self.sites)

    def _add_clients(self):
        random, eu = self._random, self.sites[0]
        for number, site in enumerate([eu, random.choice([eu, *self.sites])]):
            timeout = random.choice([2, 30, 30])
            self.publishers.append(Publisher(self, site, f"publisher{number}", timeout))
        for queue in self.queues:
            for number in range(2 if queue.site is eu else 1):
                self.consumers.append(Consumer(self, queue.site, f"{queue.name}{number}", queue))
        subscriptions = ["orders/>", *["#share/group/orders/rare"] * random.choice([0, 2])]
        subscribers = [Subscriber(self, random.choice(self.sites), each) for each in subscriptions]
        self.clients = [*self.publishers, *self.consumers, *subscribers]
        self.clients += self.mqtt_workload.clients if self.mqtt_workload else ()
        self.clients += self.rules.open() if self.rules else ()
        if self.queue_workload is not None:
            self.clients += (clients := self.queue_workload.open())
            self.publishers.append(clients[0])
        if self.transactions is not None:
            self.transactions.open()
        if self.exchanges is not None:
            self.exchanges.open()

    def _until_subscriptions_spread(self):
        for site in self.sites:
            state = site.leader.core.state
            held = [other.holds_version for other in state.sites.values()]
            if not site.leader.core.batcher.is_idle or held != [state.interest_version] * (
                len(self.sites) - 1
            ):
                return f"{site.name}'s subscriptions have not spread"
        return None

    def _until_sound(self):
        for site in self.sites:
            if not site.is_sound or not all(host.core.status.is_ready for host in site.live_hosts):
                return f"site {site.name} is not whole"
        return None

    def _until_enough(self):
        if self.faults.running:
            return "faults are still under way"
        return None if self.checks.accepted >= ACCEPTED_MIN else "too few messages were accepted"

    def _until_settled(self):
        if missing := self._until_enough() or self._until_sound():
            return missing
        if any(publisher.producer for publisher in self.publishers):
            return "messages are unanswered"
        for site in self.sites:
            for host in site.live_hosts:
                core = host.core
                if (
                    not core.batcher.is_idle
                    or core.replica.applied_index < site.leader.core.replica.log.last_index
                ):
                    return f"{host} has not caught up"
                tenant = core.state.tenants["default"]
                if tenant.queued_bytes or tenant.outbox_bytes:
                    return f"{host} has messages in its queues or its outboxes"
        return None

    def _check_disk_is_freed(self):
        """This check needs half a minute of idle time, so only some runs make it."""
        self.events.run_for(32)
        self.events.counts["runs whose disk use was checked"] += 1
        sizes = self.sizes
        bound = sizes.follower_tail_bytes + 3 * sizes.segment_bytes + 25_000
        for site in self.sites:
            for host in site.live_hosts:
                store = host.core.replica.store
                # The newest segments stay, and the last entry of one may be a large message's part.
                large = sum(each.size for each in store.log.segments[:2] if each.size > 30_000)
                # A damaged file is kept for the operator, who removes it.
                set_aside = sum(host.disk.size(n) for n in host.disk.names() if ".damaged" in n)
                if (used := host.disk.used - large - set_aside - _kept_bytes(host.core)) > bound:
                    raise Violation(f"bounds: {host} keeps {used} bytes with every queue empty")


def _kept_bytes(core):
    """Return the bytes that empty queues do not free: history, audit log, retained messages."""
    stores = [tenant.mqtt.retained for tenant in core.state.tenants.values()]
    indexes = {each.position >> ORDINAL_BITS for store in stores for each in store.records.values()}
    entries = sum(len(core.replica.read(index)) for index in indexes)
    pages, open_page = core.state.history.capture()
    history = sum(len(page.packed) for page in [*pages, Page.pack(*open_page)])
    return entries + history + len(msgpack.encode(core.state.audit.entries()))
