"""Cutting a site's nodes off from each other, while clients can still reach them all."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import pytest

from meshmq.addresses import Address
from meshmq_node.tools.local import LaunchError, LocalMesh, LocalNode, LocalSite, Relay
from meshmq_node.tools.local.relay import Direction


class _Call:
    """One connection through a gate."""

    def __init__(self, host: str, writer: asyncio.StreamWriter) -> None:
        self.host, self.writer = host, writer
        self.losing: set[Direction] = set()


class _LossyReader:
    def __init__(self, reader: asyncio.StreamReader, call: _Call, direction: Direction) -> None:
        self._reader, self._call, self._direction = reader, call, direction

    async def read(self, size: int) -> bytes:
        while (chunk := await self._reader.read(size)) and self._direction in self._call.losing:
            pass
        return chunk


class _Gate(Relay):
    """A relay in front of a peer port. Each node dials from its own host, which identifies it."""

    def __init__(self, address: Address, target: Address) -> None:
        super().__init__(address, target)
        self._barred: set[str] = set()
        self._calls: dict[object, _Call] = {}  # By the caller's reader, and by its writer.

    def bar(self, hosts: set[str]) -> None:
        """Refuse and close these hosts' connections, and close any that has lost bytes."""
        self._barred = hosts
        for call in self._calls.values():
            if (call.host in hosts or call.losing) and not call.writer.is_closing():
                call.writer.transport.abort()

    def lose(self, hosts: set[str], *directions: Direction) -> None:
        """Drop these hosts' bytes while their connections stay open, and refuse new ones."""
        self._barred = hosts
        for call in self._calls.values():
            if call.host in hosts:
                call.losing.update(directions)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host = (writer.get_extra_info("peername") or ("",))[0]
        if host in self._barred:
            writer.transport.abort()
        else:
            self._calls[reader] = self._calls[writer] = _Call(host, writer)
            super()._accept(reader, writer)

    async def _pump(self, reader, writer, direction) -> None:
        call = self._calls[reader if direction == "to_target" else writer]
        await super()._pump(_LossyReader(reader, call, direction), writer, direction)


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
        """Let these nodes reach only each other. This replaces any earlier partition."""
        for node, gate in self._gates.items():
            gate.bar({other.host for other in self._gates if (other in nodes) != (node in nodes)})

    def scatter(self) -> None:
        """No node can then reach any other."""
        for gate in self._gates.values():
            gate.bar({node.host for node in self._gates})

    def silence(self, node: LocalNode) -> None:
        """Drop all that the node sends and is sent. No socket closes, so this is noticed late."""
        self._lose(node, ("to_target", "from_target"), ("to_target", "from_target"))

    def deafen(self, node: LocalNode) -> None:
        """Like `silence`, but what the node sends still arrives."""
        self._lose(node, ("to_target",), ("from_target",))

    def throttle(self, bytes_per_s: float | None) -> None:
        for gate in self._gates.values():
            gate.bytes_per_s = bytes_per_s

    def delay(self, seconds: float) -> None:
        for gate in self._gates.values():
            gate.delay_s = seconds

    def heal(self) -> None:
        self.isolate()

    def _lose(
        self, node: LocalNode, at_own: tuple[Direction, ...], at_others: tuple[Direction, ...]
    ) -> None:
        others = [other for other in self._gates if other is not node]
        self._gates[node].lose({other.host for other in others}, *at_own)
        for other in others:
            self._gates[other].lose({node.host}, *at_others)


@contextlib.asynccontextmanager
async def partitionable(mesh: LocalMesh, site: LocalSite) -> AsyncIterator[Partition]:
    """Enter this before the site is started, and before another site is linked to it."""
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
