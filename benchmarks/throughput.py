"""Persistent messages from publisher to acknowledging consumer, beside RabbitMQ."""

import contextlib
from statistics import median

import meshmq
from benchmarks import rabbitmq, site
from benchmarks.results import BenchmarkFailed, Figure, Options, progress
from benchmarks.traffic import WINDOW, Flow
from node.local import LocalSite

# RabbitMQ puts a queue's leader on the node of the consumer that declares it. So on both brokers
# the consumer is on the leader, and the publisher on a follower.
_PUBLISHER_NODE, _CONSUMER_NODE = 1, 2


async def run(options: Options) -> list[Figure]:
    ours: list[float] = []
    theirs: list[float] = []
    async with contextlib.AsyncExitStack() as stack:
        peer = await stack.enter_async_context(rabbitmq.cluster()) if options.with_peer else None
        nodes = await stack.enter_async_context(site.three_nodes())
        progress("warming up")
        await _our_round(nodes, 1)
        if peer:
            await check_peer(peer)
        for number in range(1, options.rounds + 1):
            ours.append(await _our_round(nodes, options.round_seconds))
            progress(f"round {number} of {options.rounds}: MeshMQ {ours[-1]:,.0f} a second")
            if peer:
                theirs.append(await peer_round(peer, options.round_seconds))
                progress(f"round {number} of {options.rounds}: RabbitMQ {theirs[-1]:,.0f} a second")
        figures = [Figure("MeshMQ", median(ours), "msg/s", samples=tuple(ours))]
        if peer:
            name = f"RabbitMQ {await peer.version()}"
            figures.append(Figure(name, median(theirs), "msg/s", samples=tuple(theirs)))
            figures.append(Figure("ratio", median(ours) / median(theirs), "x", (">=", 1)))
        return figures


async def _our_round(nodes: LocalSite, seconds: int) -> float:
    leader, follower, _ = await site.leader_first(nodes)
    async with (
        meshmq.connect(follower.url) as publisher,
        meshmq.connect(leader.url) as client,
        client.consume(site.QUEUE, credit=WINDOW) as consumer,
    ):
        rate = await Flow(publisher, consumer).run(seconds=seconds)
    await site.expect_depth(nodes, 0)
    return rate


async def check_peer(peer: rabbitmq.Cluster) -> None:
    """In a round of its own, because RabbitMQ's command line would slow a measured one."""
    async with peer.load(_PUBLISHER_NODE, _CONSUMER_NODE, 5) as load:
        _, leader = await peer.replicated_queue()
        if leader != _CONSUMER_NODE:
            raise BenchmarkFailed("RabbitMQ did not put the queue's leader on the consumer's node.")
        await load
    progress("RabbitMQ's queue is a quorum queue with three members")


async def peer_round(peer: rabbitmq.Cluster, seconds: int) -> float:
    async with peer.load(_PUBLISHER_NODE, _CONSUMER_NODE, seconds) as load:
        return float((await load)["msgs_per_s"])
