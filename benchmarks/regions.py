"""Starts one site whose nodes are far apart, as if in three regions."""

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
    """Start three nodes and a queue. The nodes reach each other only through delaying relays."""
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
        # A node dials only its --peer addresses and the members' addresses, so check that the
        # latter are the relays too.
        for node in nodes.nodes:
            members = {each["address"] for each in (await site.ask(node, "GET", "site"))["nodes"]}
            if members != set(addresses):
                raise BenchmarkFailed(f"{node.name} dials {sorted(members)}, not only the relays.")
        yield nodes
    finally:
        await asyncio.gather(*(relay.close() for relay in relays))
