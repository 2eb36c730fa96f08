"""Measures the memory that idle MQTT clients cost a node."""

import asyncio
import contextlib
import resource
import socket

from benchmarks import site
from benchmarks.results import BenchmarkFailed, Figure, Options, progress
from meshmq_node.tools.local import LocalNode
from meshmq_node.transport import ports

_WAIT_S_MAX = 60
_DIALLED_AT_ONCE = 250


async def run(options: Options) -> list[Figure]:
    """Connect clients with persistent sessions. Then subscribe each, which gives it a queue too."""
    count = options.connections
    ports.allow_many_connections()
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < count + 1000:
        raise BenchmarkFailed(f"{count:,} connections need more open files. Raise `ulimit -n`.")
    async with site.running(1) as nodes:
        with contextlib.ExitStack() as stack:
            progress(f"opening {count:,} connections")
            clients = [stack.enter_context(socket.socket()) for _ in range(count)]
            (before,), figures = site.memory_mb(nodes), []
            for name, step in (("idle", _connect), ("idle, subscribed at QoS 1", _subscribe)):
                for start in range(0, count, _DIALLED_AT_ONCE):
                    some = enumerate(clients[start : start + _DIALLED_AT_ONCE], start)
                    async with asyncio.timeout(_WAIT_S_MAX):
                        await asyncio.gather(*(step(nodes.nodes[0], *each) for each in some))
                tenant = await site.ask(nodes.nodes[0], "GET", "tenants/default")
                if (connected := tenant["mqtt"]["connected"]) != count:
                    raise BenchmarkFailed(f"Only {connected:,} of {count:,} clients are connected.")
                each_kb = (site.memory_mb(nodes)[0] - before) * 1000 / count
                figures.append(Figure(f"each of {count:,} {name}", each_kb, "KB", ("<", 20)))
            return figures


async def _connect(node: LocalNode, number: int, client: socket.socket) -> None:
    client.setblocking(False)
    await asyncio.get_running_loop().sock_connect(client, (node.host, node.mqtt_port))
    await _ask(client, b"\x10\x19\0\4MQTT\4\0\0\0\0\x0dclient%07d" % number, b"\x20\2\0\0")


async def _subscribe(node: LocalNode, number: int, client: socket.socket) -> None:
    await _ask(client, b"\x82\x17\0\1\0\x12devices/%07d/in\1" % number, b"\x90\3\0\1\1")


async def _ask(client: socket.socket, packet: bytes, expected: bytes) -> None:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(client, packet)
    if (answer := await loop.sock_recv(client, len(expected))) != expected:
        raise BenchmarkFailed(f"The node answered {packet!r} with {answer!r}.")
