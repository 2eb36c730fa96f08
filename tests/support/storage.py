"""One replica on a simulated disk, for tests of a node's files."""

from meshmq_consensus.log import Sizes
from meshmq_consensus.recovery import open_store
from meshmq_consensus.segment import serial_of
from meshmq_node.base.context import InlineWorker
from tests.support.replicas import Replicas

SMALL = Sizes(segment_bytes=200, tail_bytes=0, follower_tail_bytes=0)


def lone_node(sizes=SMALL):
    site = Replicas("A", sizes=sizes)
    site.elect("A")
    return site, site.nodes["A"]


def reopen(disk):
    return open_store(disk, InlineWorker(), InlineWorker(), SMALL)[0]


def segments_of(disk):
    return [name for name in disk.names() if serial_of(name)]


def lived_in():
    """A node with a compacted segment, whole retired ones, a snapshot and a log beyond it."""
    site, node = lone_node()
    site.propose("A", *(b"message %02d" % number for number in range(16)))
    del node.indexes[1:8]
    site.compact("A")
    site.propose("A", b"after", b"the", b"snapshot")
    return site, node
