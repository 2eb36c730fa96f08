"""Cutting a site's nodes off from each other, while clients can still reach them all."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import pytest

from meshmq.addresses import Address
from node.local import LaunchError, LocalMesh, LocalNode, LocalSite, Relay


class _Gate(Relay):
    """Stands before a peer port. Nodes dial from their own host, which tells it who is calling."""

    def __init__(self, address: Address, target: Address) -> None:
        super().__init__(address, target)
        self._barred: set[str] = set()
        self._callers: list[tuple[str, asyncio.StreamWriter]] = []

    def bar(self, hosts: set[str]) -> None:
        self._barred = hosts
        for host, writer in self._callers:
            if host in hosts and not writer.is_closing():
                writer.transport.abort()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host = (writer.get_extra_info("peername") or ("",))[0]
        if host in self._barred:
            writer.transport.abort()
        else:
            self._callers.append((host, writer))
            super()._accept(reader, writer)


class OneWayRelay(Relay):
    """While it is deaf, what the dialler sends arrives, and every answer is lost."""

    is_deaf = False

    async def _pump(self, reader, writer, direction) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while chunk := await reader.read(65_536):
                if not (self.is_deaf and direction == "from_target"):
                    writer.write(chunk)
                    await writer.drain()


class Partition:
    def __init__(self, gates: dict[LocalNode, _Gate]) -> None:
        self._gates = gates

    def isolate(self, *nodes: LocalNode) -> None:
        """These can then reach only each other. It replaces any earlier partition."""
        for node, gate in self._gates.items():
            gate.bar({other.host for other in self._gates if (other in nodes) != (node in nodes)})

    def scatter(self) -> None:
        """No node can then reach any other."""
        for gate in self._gates.values():
            gate.bar({node.host for node in self._gates})

    def heal(self) -> None:
        self.isolate()


@contextlib.asynccontextmanager
async def partitionable(mesh: LocalMesh, site: LocalSite) -> AsyncIterator[Partition]:
    """Enter it before the site is started, and before another site is linked to it."""
    gates = {}
    try:
        for number, node in enumerate(site.nodes):
            node.host = f"127.0.0.{number + 11}"
            try:
                ports = [mesh.ports.claim(node.host) for _ in range(6)]
            except LaunchError:
                pytest.skip(f"this machine has no loopback address {node.host}")
            node.port, node.peer_port, node.http_port, gate_port = ports[:4]
            node.mqtt_port, node.amqp_port = ports[4:]
            gates[node] = _Gate(Address(node.host, gate_port), node.peer_address)
            node.flags += "--advertise", str(gates[node].address)
        for node in site.nodes:
            node.peers = [str(gate.address) for gate in gates.values()]
        yield Partition(gates)
    finally:
        await asyncio.gather(*(gate.close() for gate in gates.values()))
