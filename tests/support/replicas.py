"""A site of bare replicas, in which the test itself delivers every message and sync."""

from array import array
from collections import defaultdict, deque
from random import Random

import msgspec

from meshmq_consensus import hard_state, messages
from meshmq_consensus.log import Sizes
from meshmq_consensus.membership import Member, Membership
from meshmq_consensus.recovery import open_store
from meshmq_consensus.replica import Replica
from tests.simulator.disk import SimulatedDisk
from tests.simulator.events import Events

NO_TAIL = Sizes(segment_bytes=1, tail_bytes=0, follower_tail_bytes=0)


class HeldWorker:
    def __init__(self):
        self.jobs = deque()

    def submit(self, work, done):
        self.jobs.append((work, done))

    def finish(self):
        while self.jobs:
            work, done = self.jobs.popleft()
            done(work())


class Node:
    """A replica whose state is the list of indexes that it applied. It needs all their entries."""

    def __init__(self, name, sizes):
        self.name = name
        self.disk = SimulatedDisk(name, Events(0))
        self.is_disk_held = False
        self._sizes = sizes
        hard_state.create(self.disk, hard_state.HardState())

    def start(self, now):
        self.workers = HeldWorker(), HeldWorker()
        store, loaded = open_store(self.disk, *self.workers, self._sizes)
        self.indexes = []
        self.replica = Replica(self.name, store, self.load, Random(0), now)
        if loaded:
            self.load(loaded)

    @property
    def applied(self):
        return [self.replica.read(index) for index in self.indexes]

    def load(self, snapshot):
        self.indexes = msgspec.msgpack.decode(snapshot.state[0]) if snapshot.state else []

    def take_snapshot(self):
        captured = array("Q", self.indexes), [msgspec.msgpack.encode(self.indexes)]
        self.replica.take_snapshot(lambda: captured)


class Replicas:
    def __init__(self, voters="ABC", others="", sizes=NO_TAIL):
        self.now = 0.0
        self.mail = defaultdict(deque)  # By (from, to).
        self.nodes = {name: Node(name, sizes) for name in voters + others}
        for name in self.nodes:
            self.nodes[name].start(0)
        for name, node in self.nodes.items():
            self._connect(name)
            if name in voters:
                node.replica.found(Membership(tuple(Member(each, each, each) for each in voters)))

    def __getitem__(self, name):
        return self.nodes[name].replica

    def applied(self, name):
        return self.nodes[name].applied

    def restart(self, name, *, power_cut=False):
        if power_cut:
            self.nodes[name].disk.lose_power()
        self.nodes[name].start(self.now)
        self._connect(name)

    def step(self, name, *, timers=False):
        """The node may stand for election only with `timers`, so that the test decides who does."""
        node, replica = self.nodes[name], self[name]
        replica.now = self.now
        for _ in range(3):
            if timers or replica.leading:
                replica.advance()
            node.indexes += [index for index, _ in replica.take_committed()]
            for peer, message in replica.step():
                self.mail[name, peer].append(
                    messages.decoder.decode(msgspec.msgpack.encode(message))
                )
            if not node.is_disk_held:
                for worker in node.workers:
                    worker.finish()

    def deliver(self, sender, receiver, *chosen):
        """Deliver these messages or, with none, all that wait."""
        self[receiver].now = self.now
        for message in chosen or self.mail.pop((sender, receiver), ()):
            self[receiver].receive(sender, message)
        self.step(receiver)

    def exchange(self, group, rounds=8, seconds=0.0):
        for _ in range(rounds):
            self.now += seconds
            for name in group:
                self.step(name)
            for sender in group:
                for receiver in group.replace(sender, ""):
                    self.deliver(sender, receiver)

    def elect(self, group):
        """Have the group elect its first member. All that was on its way is lost."""
        self.mail.clear()
        for _ in range(4):
            self.now += 3
            for name in group[1:]:
                self.step(name)
            self.step(group[0], timers=True)
            self.exchange(group)
            if self[group[0]].leading:
                return
        raise AssertionError(f"{group[0]} was not elected")

    def propose(self, name, *commands):
        """Propose commands, each of which is sent in an append of its own."""
        for command in commands:
            assert self[name].propose(command)
            self.step(name)

    def compact(self, name):
        self.nodes[name].take_snapshot()
        self.step(name)

    def _connect(self, name):
        for other in self.nodes.keys() - {name}:
            self[name].connected(other)
            self[other].connected(name)
