"""A whole one-node site that runs in memory, on a clock that the test advances."""

from random import Random
from types import SimpleNamespace

from meshmq import envelope
from meshmq_consensus.log import Sizes
from meshmq_consensus.recovery import open_store
from meshmq_node.base.context import Clock, InlineWorker
from meshmq_node.cluster import identity
from meshmq_node.cluster.founding import NodeAddresses
from meshmq_node.core.node import Core
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine.commands import PutQueue
from meshmq_node.statemachine.settings import QueueChanges
from tests.simulator.disk import SimulatedDisk
from tests.simulator.events import Events

STAMP = envelope.Stamp("site", 1, 0, 1_800_000_000_000, "", "")


class MemoryNode:
    def __init__(self, password=""):
        disk, self.clock = SimulatedDisk("node", Events(0)), Clock()
        self.clock.wall_ms = STAMP.time_ms
        me = identity.start(disk, "site", "node", "0" * 16)
        worker = InlineWorker()
        store, loaded = open_store(disk, worker, worker, Sizes.for_disk(2**30))
        place, network = NodeAddresses("node:1", "node:2", ()), SimpleNamespace()
        self.core = Core(me, place, store, loaded, network, self.clock, Random(0), worker)
        self.gateway = Gateway(self.core, lambda: None, password, 100_000)
        self.core.membership_manager.founding.address_reached("node:1", me.id)
        while not self.core.status.is_ready:
            self.step(0.1)
        for name, access in (("a", "exclusive"), ("b", "non-exclusive")):
            self.core.batcher.submit(PutQueue("default", name, QueueChanges(access), True))
        self.settle()

    def step(self, seconds=0.001):
        self.clock.now += seconds
        self.core.step()

    def settle(self):
        """Step until the node has nothing left to do. It fails if that never comes."""
        idle = 0
        for _ in range(1000):
            self.step()
            is_idle = self.core.batcher.is_idle and self.core.due_at > self.clock.now
            if (idle := idle + 1 if is_idle else 0) == 2:
                return
        raise AssertionError("the node does not come to rest")
