"""The interface through which brokers are compared, and its implementation for MeshMQ."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from typing import Protocol

from benchmarks import eventload, site
from benchmarks.eventload import LoadSpec, Result
from benchmarks.results import BenchmarkFailed
from meshmq_node.tools.local import LocalSite


class Broker(Protocol):
    name: str

    async def measure(self, spec: LoadSpec, seconds: int) -> Result:
        """Run one round. In a cluster, subscribers are on the leader and publishers are not.

        Over AMQP 0-9-1 both are spread over all the nodes, as behind a load balancer.
        """

    async def lose_leader(self, spec: LoadSpec, seconds: int) -> Result:
        """Run one round that kills the leader and restarts it. The clients use the followers."""


async def settle() -> None:
    """Let the load run for a random time, so that a fault falls anywhere between heartbeats."""
    await asyncio.sleep(random.uniform(1.1, 1.6))


async def measure(nodes: LocalSite, spec: LoadSpec, seconds: int) -> Result:
    ordered = await site.leader_first(nodes)
    if spec.is_amqp091:
        ports = [node.amqp_port for node in reversed(ordered)]
        return await eventload.run_spread(
            spec, ports, seconds, lambda: sum(map(site.cpu_seconds, ordered))
        )
    return await eventload.run(spec, ordered[-1].mqtt_port, ordered[0].mqtt_port, seconds)


class MeshMQ:
    def __init__(self, nodes: LocalSite, form: str) -> None:
        self.name = f"MeshMQ {form}"
        self.form = form
        self.nodes = nodes

    async def measure(self, spec: LoadSpec, seconds: int) -> Result:
        return await measure(self.nodes, spec, seconds)

    async def lose_leader(self, spec: LoadSpec, seconds: int) -> Result:
        leader, one, other = await site.leader_first(self.nodes)
        async with eventload.started(spec, one.mqtt_port, other.mqtt_port, seconds) as load:
            await settle()
            if await self.nodes.leader() is not leader:
                raise BenchmarkFailed("The leader changed with no fault.")
            load.begin()
            await leader.kill()
            result = await load.result()
        await leader.start()
        return result


async def form() -> str:
    """Return whether the program under test is "compiled" or "pure"."""
    return "compiled" if "compiled" in await site.version() else "pure"


@contextlib.asynccontextmanager
async def meshmq(nodes: int) -> AsyncIterator[MeshMQ]:
    async with site.running(nodes) as running:
        yield MeshMQ(running, await form())
