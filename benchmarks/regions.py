"""One site whose nodes are far apart."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from benchmarks import site
from benchmarks.results import BenchmarkFailed
from meshmq.addresses import Address
from meshmq_node.tools.local import LocalMesh, LocalSite, Relay

ROUND_TRIP_S = 0.08


@contextlib.asynccontextmanager
async def stretched_site(mesh: LocalMesh) -> AsyncIterator[LocalSite]:
    """Three running nodes and a queue. Each node is known to the others only by a relay."""
    nodes = mesh.add_site("region", nodes=3)
    relays = [
        Relay(
            Address(node.host, mesh.ports.claim(node.host)),
            node.peer_address,
            delay_s=ROUND_TRIP_S / 2,
        )
        for node in nodes.nodes
    ]
    try:
        addresses = [str(relay.address) for relay in relays]
        for node, address in zip(nodes.nodes, addresses, strict=True):
            node.peers = list(addresses)
            node.flags += "--advertise", address
        await mesh.start()
        await site.put_queue(nodes)
        for node in nodes.nodes:  # A node dials its peers and the members, and nothing else.
            members = {each["address"] for each in (await site.ask(node, "GET", "site"))["nodes"]}
            if members != set(addresses):
                raise BenchmarkFailed(f"{node.name} dials {sorted(members)}, not only the relays.")
        yield nodes
    finally:
        await asyncio.gather(*(relay.close() for relay in relays))
