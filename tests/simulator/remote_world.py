"""A run in which other sites consume the first site's queues, and publish to them by name."""

from dataclasses import fields
from functools import partial

from meshmq import envelope, wire
from meshmq.topics import QUEUE_PREFIX
from meshmq_mesh import frames as mesh_frames
from meshmq_node.federation.remote_queues import frames
from meshmq_node.statemachine.commands import PutQueue
from meshmq_node.statemachine.settings import QueueChanges
from tests.simulator import mesh_checks
from tests.simulator.checks import Queue
from tests.simulator.clients import Consumer, Publisher
from tests.simulator.events import Violation
from tests.simulator.world import DEADLINE_S, Site, World

SITES_MAX = 4
ALIAS = "remote-"  # Starts the name of each remote queue.
BY_NAME = f"{QUEUE_PREFIX}{ALIAS}orders"
RARE = b"orders/rare"


class NamedQueue(Queue):
    """Knows that a message sent by name goes to one queue alone."""

    def takes(self, topic, origin):
        return self.name == "orders" if topic == BY_NAME else super().takes(topic, origin)


class RemotePublisher(Publisher):
    def publish(self, topic, size, *, persistent=True):
        return super().publish(BY_NAME, size, persistent=persistent)


class WatchedConsumer(Consumer):
    """A consumer at the home or at another site, which checks that it never has a rival."""

    def __init__(self, world, site, name, queue):
        super().__init__(world, site, name, queue)
        self.is_remote = site is not queue.site
        self.has_gone = False
        self._world = world
        self._was_frozen = False  # A node that does not run can tell its client nothing.

    def _watch(self):
        if not self.has_gone:
            self._was_frozen |= self.socket is not None and self.socket.host.is_paused
            super()._watch()

    def welcomed(self):
        name = ALIAS * self.is_remote + self.queue.name
        self.socket.send(wire.Consume(1, name, self._random.choice([8, 40, 1000])))

    def receive(self, frame):
        if isinstance(frame, wire.Activity) and frame.epoch:
            self._was_frozen = False
            self._events.counts["remote consumers activated"] += self.is_remote
            if self.queue.access == "exclusive":
                self._check_ownership(frame.epoch)
        if isinstance(frame, wire.Deliver) and self.is_remote:
            self._events.counts["remote deliveries"] += len(frame.envelopes)
            if self.queue.site.keeps_rare_from and RARE in map(envelope.topic_of, frame.envelopes):
                # It was passed over if its only paths led through a site that it may not enter.
                self.queue.last_first_delivery.pop(frame.epoch, None)
        super().receive(frame)

    def _check_ownership(self, epoch):
        if self.is_remote and epoch < max(self.queue.epochs, default=0):
            raise Violation(f"ownership: {self.name} became active after its successor")
        for other in self._world.consumers:
            if other is not self and other.queue is self.queue and other.holds_a_lease:
                raise Violation(
                    f"ownership: two active consumers at two sites, {other.name} and {self.name}"
                )

    @property
    def holds_a_lease(self):
        if not (self.is_remote and self._epoch) or self._was_frozen:
            return False
        return self.socket.host.is_up and self.socket.host.life == self.socket.life


class RemoteWorld(World):
    def __init__(self, seed):
        super().__init__(seed)
        random = self._random
        # The other workloads and most of the sites would only make the run longer.
        self.queue_workload = self.rules = None
        self.has_mqtt_workload = False
        self.sites += [] if len(self.sites) > 2 or random.random() < 0.6 else [Site("s3-")]
        del self.sites[SITES_MAX:]
        self.queues = [
            NamedQueue(*(getattr(queue, each.name) for each in fields(queue)))
            for queue in self.queues
            if queue.site in self.sites and not queue.max_messages
        ]
        self.checks.limited.clear()
        self.events.counts["runs with remote queues"] += 1

    @property
    def _shared(self):
        return [queue for queue in self.queues if queue.site is self.sites[0]]

    def _define_queues(self):
        super()._define_queues()
        home, *others = self.sites
        names = tuple(site.name for site in others)
        for queue in self._shared:
            timeout_ms = self._random.choice([None, None, 700])
            changes = QueueChanges(remote_sites=names, ack_timeout_ms=timeout_ms)
            self._submit(home, PutQueue("default", queue.name, changes, False))
            for site in others:
                changes = QueueChanges(home=home.name, home_queue=queue.name)
                self._submit(site, PutQueue("default", ALIAS + queue.name, changes, True))
        self.events.run_until(self._until_subscriptions_spread, DEADLINE_S)
        self.events.run_for(0.02)  # Every node has then applied them.
        if home.barred_relay or home.keeps_rare_from:
            self.network.on_crossing = partial(_check_crossing, self.sites)

    def _submit(self, site, command):
        site.leader.feed(site.leader.core.batcher.submit, command)

    def _add_clients(self):
        random, (home, *others) = self._random, self.sites
        self.publishers += [
            Publisher(self, home, "publisher0", 30),
            RemotePublisher(self, random.choice(others), "sender", 30),
        ]
        for queue in self._shared:
            for number in range(2):
                site = random.choice(others)
                self.consumers.append(
                    WatchedConsumer(self, site, f"far-{queue.name}{number}", queue)
                )
        self.events.run_for(0.1)  # So that a remote consumer is the first to be active.
        for queue in self.queues:
            self.consumers.append(WatchedConsumer(self, queue.site, queue.name, queue))
        self.clients = [*self.publishers, *self.consumers]
        self.events.after(random.uniform(0.1, 1), self._cut_off_the_active_consumer)
        self.events.after(1.5, self._hand_back)

    def _hand_back(self):
        """Keep the remote consumers busy, as the home's own would otherwise stay active."""
        if self._until_enough():
            self.events.after(1.5, self._hand_back)
            for consumer in self.consumers:
                if consumer.queue is self.queues[0] and not consumer.is_remote:
                    consumer.leave()

    def _cut_off_the_active_consumer(self):
        """Few of the usual faults outlast a lease. The home's node may be lost meanwhile, too."""
        random, home = self._random, self.sites[0]
        active = [each for each in self.consumers if each.holds_a_lease]
        if not active or random.random() < 0.3:
            return
        host = active[0].socket.host
        self.events.note("remote consumer cut off", host)
        self.faults._cut(self.faults._around(host.site.hosts, self.hosts), random.choice([2, 6]))
        if home.leader is not None and random.random() < 0.5:
            self.faults._halt([home.leader], power_cut=False)

    def _until_settled(self):
        if self.sites[0].keeps_rare_from and not self._until_enough():
            # What may not leave the home waits for a consumer there.
            for consumer in self.consumers:
                if consumer.is_remote and consumer.socket and not self._has_ordinary_orders():
                    consumer.has_gone = True
                    consumer.leave()
        return super()._until_settled()

    def _has_ordinary_orders(self):
        """Whether the remote consumers have yet to be sent something that they may have."""
        unseen = self.checks.fates.keys() - self.queues[0].acknowledged
        accepted = [name for name in unseen if self.checks.fates[name][0] == "accepted"]
        return any(self.checks.topics[name][0] != RARE.decode() for name in accepted)


def _check_crossing(sites, target, payload):
    mesh_checks.check_crossing(sites, target, payload)
    frame, home = wire.decode(mesh_frames.decoder, payload), sites[0]
    is_ours = getattr(frame, "subject", None) is mesh_frames.Subject.QUEUES
    if not (is_ours and frame.origin.site == home.name and home.keeps_rare_from is target):
        return
    items = getattr(getattr(frames.decoder.decode(frame.payload), "body", None), "items", b"")
    for event in frames.events.decode(items) if items else ():
        for _, run in getattr(event, "runs", ()):
            if RARE in map(envelope.topic_of, run):
                raise Violation(f"policy: a rare order entered {target.name}, for a consumer")
