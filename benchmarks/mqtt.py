"""MQTT, driven by `mqttload`: QoS 0 beside Mosquitto, QoS 1 beside RabbitMQ, and idle clients."""

import asyncio
import contextlib
import json
import os
import resource
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

from benchmarks import rabbitmq, site, throughput
from benchmarks.results import BenchmarkFailed, Figure, Options, median_of, progress
from benchmarks.traffic import BODY_BYTES, WINDOW
from node import ports
from node.local import LocalNode, LocalSite

Round = Callable[[int], Awaitable[float]]  # From seconds, to messages a second.

_HERE = Path(__file__).parent
_MOSQUITTO_PORT = 22010
_WAIT_S_MAX = 60
_DIALLED_AT_ONCE = 250


async def run(options: Options) -> list[Figure]:
    if shutil.which("cc") is None:
        raise BenchmarkFailed("The load generator needs a C compiler, `cc`. Install gcc.")
    if options.with_peer and shutil.which("mosquitto") is None:
        raise BenchmarkFailed("There is no `mosquitto` to compare. Install it, or pass --no-peer.")
    with tempfile.TemporaryDirectory(prefix="meshmq-mqtt-") as folder:
        program = f"{folder}/mqttload"
        await _output_of("cc", "-O2", "-o", program, f"{_HERE}/mqttload.c")
        figures = await _qos_0(options, program, folder)
        figures += await _qos_1(options, program)
    return figures + await _idle(options.connections)


async def _qos_0(options: Options, program: str, folder: str) -> list[Figure]:
    """Mosquitto is one process, so the site is too."""
    async with contextlib.AsyncExitStack() as stack:
        port = (await stack.enter_async_context(_one_node())).nodes[0].mqtt_port
        rounds: dict[str, Round] = {"MeshMQ": partial(_load, program, 0, port, port)}
        if options.with_peer:
            name = await stack.enter_async_context(_mosquitto(folder))
            rounds[name] = partial(_load, program, 0, _MOSQUITTO_PORT, _MOSQUITTO_PORT)
        return await _compare("QoS 0, one node", rounds, options)


async def _qos_1(options: Options, program: str) -> list[Figure]:
    """On both brokers the session lasts, and is on the leader. The publisher is on a follower."""
    async with contextlib.AsyncExitStack() as stack:
        peer = await stack.enter_async_context(rabbitmq.cluster()) if options.with_peer else None
        nodes = (await stack.enter_async_context(site.empty_mesh())).add_site("bench", nodes=3)
        await site.restart(nodes)

        async def our_round(seconds: int) -> float:
            leader, follower, _ = await site.leader_first(nodes)
            return await _load(program, 1, follower.mqtt_port, leader.mqtt_port, seconds)

        rounds: dict[str, Round] = {"MeshMQ": our_round}
        if peer:
            await throughput.check_peer(peer)
            rounds[f"RabbitMQ {await peer.version()}"] = partial(throughput.peer_round, peer)
        return await _compare("QoS 1, three nodes", rounds, options)


async def _compare(title: str, rounds: dict[str, Round], options: Options) -> list[Figure]:
    rates: dict[str, list[float]] = {name: [] for name in rounds}
    for one_round in rounds.values():
        await one_round(1)  # To warm up.
    for number in range(1, options.rounds + 1):
        for name, one_round in rounds.items():
            rates[name].append(await one_round(options.round_seconds))
            progress(f"{title}, round {number}: {name} {rates[name][-1]:,.0f} a second")
    figures = [median_of(f"{title}: {name}", each, "msg/s") for name, each in rates.items()]
    if len(figures) == 2:
        ratio = figures[0].value / figures[1].value
        figures.append(Figure(f"{title}: ratio", ratio, "x", (">=", 1)))
    return figures


async def _load(program: str, qos: int, publish_on: int, consume_on: int, seconds: int) -> float:
    """It fails unless every message arrives once, whole and in order."""
    arguments = (
        f"--pub 127.0.0.1:{publish_on} --sub 127.0.0.1:{consume_on} --qos {qos} "
        f"--size {BODY_BYTES} --window {WINDOW} --count 1000000000 --duration {seconds} "
        f"--timeout {seconds + _WAIT_S_MAX} {'--persistent' * qos}"
    )
    return float(json.loads(await _output_of(program, *arguments.split()))["msgs_per_s"])


async def _idle(count: int) -> list[Figure]:
    """Each has a lasting session. Then each subscribes, which gives it a queue too."""
    ports.allow_many_connections()
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < count + 1000:
        raise BenchmarkFailed(f"{count:,} connections need more open files. Raise `ulimit -n`.")
    async with _one_node() as nodes:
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


@contextlib.asynccontextmanager
async def _one_node() -> AsyncIterator[LocalSite]:
    async with site.empty_mesh() as mesh:
        nodes = mesh.add_site("bench", nodes=1)
        await mesh.start()
        yield nodes


@contextlib.asynccontextmanager
async def _mosquitto(folder: str) -> AsyncIterator[str]:
    """Yields its name and version."""
    try:
        socket.create_server(("127.0.0.1", _MOSQUITTO_PORT)).close()
    except OSError:
        raise BenchmarkFailed(f"Port {_MOSQUITTO_PORT} is in use. Is another run on?") from None
    process = await asyncio.create_subprocess_exec(
        *("bash", f"{_HERE}/peer-broker", "mosquitto"),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | {"PEER_DATA": folder},
    )
    try:
        line = b""
        async with asyncio.timeout(_WAIT_S_MAX):
            while not line.endswith(b" running\n"):  # ...: mosquitto version 2.0.11 running
                if not (process.stdout and (more := await process.stdout.readline())):
                    raise BenchmarkFailed(f"Mosquitto did not start: {line.decode().strip()}")
                line = more
        yield f"Mosquitto {line.split()[-2].decode()}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def _output_of(*command: str) -> str:
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise BenchmarkFailed(f"{Path(command[0]).name} failed: {output.decode()}")
    return output.decode()
