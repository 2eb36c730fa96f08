"""Runs the brokers that MeshMQ is compared with, by the script `peer-broker`.

The first lines of that script list their ports.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from benchmarks import brokers, eventload, site
from benchmarks.eventload import ONE_TOPIC, LoadSpec, Result
from benchmarks.results import BenchmarkFailed, progress
from benchmarks.subprocesses import WAIT_S_MAX, output_of
from meshmq_node.tools.local import LaunchError, wait_for

_START_S_MAX = 180.0
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin"  # Debian puts servers there.
_PUBLISHER, _SUBSCRIBER, _THIRD = 1, 2, 3


class OtherBroker:
    title: ClassVar[str]
    kind: ClassVar[str]  # The broker's name in `peer-broker`.
    version_command: ClassVar[tuple[str, ...]]
    remedy: ClassVar[str]
    first_port: ClassVar[int]
    flags: ClassVar[str] = ""
    caveat: ClassVar[str] = ""  # It follows the broker's name in the results.

    def __init__(self, folder: Path, nodes: int) -> None:
        self.name = self.title
        self._folder = folder
        self._nodes = range(1, nodes + 1) if nodes > 1 else range(1)
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._environment = os.environ | {"PATH": _PATH}

    @classmethod
    def is_installed(cls) -> bool:
        return shutil.which(cls.version_command[0], path=_PATH) is not None

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, nodes: int) -> AsyncIterator[Self]:
        with tempfile.TemporaryDirectory(prefix=f"meshmq-{cls.kind}-") as folder:
            peer = cls(Path(folder), nodes)
            try:
                progress(f"starting {cls.title}")
                await peer._start()
                yield peer
            finally:
                await asyncio.gather(*map(peer._kill, list(peer._processes)))

    async def measure(self, spec: LoadSpec, seconds: int) -> Result:
        return await eventload.run(spec, *self._client_ports(), seconds, self.flags)

    async def lose_leader(self, spec: LoadSpec, seconds: int) -> Result:
        raise BenchmarkFailed(f"There is no way here to find the leader of {self.title}.")

    def _client_ports(self) -> tuple[int, int]:
        if len(self._nodes) == 1:
            return self.first_port, self.first_port
        return self.first_port + _PUBLISHER, self.first_port + _SUBSCRIBER

    async def _start(self) -> None:
        said = await self._run("sh", "-c", '"$@" 2>&1 || true', "-", *self.version_command)
        if not (version := re.search(r"\d+\.\d+\.\d+", said)):
            raise BenchmarkFailed(f"{self.title} does not say its version: {said}")
        self.name = f"{self.title} {version[0]}{self.caveat}"
        for node in self._nodes:
            await self._spawn(self.first_port + node, self.kind, str(node))
        for node in self._nodes:
            await self._await_port(self.first_port + node)

    async def _spawn(self, port: int, *arguments: str) -> None:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            raise BenchmarkFailed(f"Port {port} is in use. Is another run going on?") from None
        data = self._folder / str(port)
        data.mkdir(exist_ok=True)
        with data.with_suffix(".log").open("ab") as log:
            self._processes[str(port)] = await asyncio.create_subprocess_exec(
                *("bash", str(Path(__file__).with_name("peer-broker")), *arguments),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment | {"PEER_DATA": str(data)},
                cwd=self._folder,
                start_new_session=True,
            )

    async def _kill(self, port: str) -> None:
        """Kill the whole process group, since RabbitMQ's script runs the Erlang VM as a child."""
        process = self._processes.pop(port)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()

    async def _await_port(self, port: int) -> None:
        async def has_settled() -> bool:
            return await _is_listening(port) or self._processes[str(port)].returncode is not None

        with contextlib.suppress(LaunchError):
            await wait_for(has_settled, self.title, _START_S_MAX)
            if self._processes[str(port)].returncode is None:
                return
        tail = (self._folder / f"{port}.log").read_text(errors="replace")[-500:]
        raise BenchmarkFailed(f"{self.title} did not start on port {port}: {tail}")

    async def _run(self, *command: str) -> str:
        return await output_of(*command, environment=self._environment)


async def _is_listening(port: int) -> bool:
    with contextlib.suppress(OSError):
        socket.create_connection(("127.0.0.1", port), timeout=1).close()
        return True
    return False


class PeerPool:
    """Keeps a broker running while one row after another needs it, as RabbitMQ is slow to start."""

    def __init__(self) -> None:
        self._running: dict[tuple[type[OtherBroker], int], OtherBroker] = {}
        self._stacks: dict[OtherBroker, contextlib.AsyncExitStack] = {}

    async def run_only(self, kinds: Sequence[type[OtherBroker]], nodes: int) -> list[OtherBroker]:
        wanted = [(kind, nodes) for kind in kinds]
        for key in self._running.keys() - wanted:
            await self._stacks.pop(self._running.pop(key)).aclose()
        for kind in kinds:
            if (kind, nodes) not in self._running:
                stack = contextlib.AsyncExitStack()
                peer = await stack.enter_async_context(kind.running(nodes))
                self._running[kind, nodes], self._stacks[peer] = peer, stack
        return [self._running[key] for key in wanted]

    async def aclose(self) -> None:
        await self.run_only([], 0)


class Mosquitto(OtherBroker):
    title, kind, first_port = "Mosquitto", "mosquitto", 22010
    version_command = "mosquitto", "-h"
    remedy = "Install it with `apt install mosquitto`."


class Nats(OtherBroker):
    """Core NATS, over its own protocol."""

    title, kind, first_port = "NATS", "nats", 22100
    version_command = "nats-server", "-v"
    remedy = "Install it with `apt install nats-server`."
    flags = "--nats"

    async def _start(self) -> None:
        """NATS needs JetStream for MQTT, and in a cluster JetStream must first elect a leader."""
        await super()._start()

        async def is_ready() -> bool:
            with contextlib.suppress(OSError):
                return "error" not in await self._ask("INFO", timeout=1)
            return False

        await wait_for(is_ready, "JetStream to have a leader")

    async def _ask(self, subject: str, timeout: float = WAIT_S_MAX) -> dict[str, Any]:
        """Call JetStream's API. Raises OSError."""
        port = Nats.first_port + self._nodes[0]
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(f"CONNECT {{}}\r\nSUB answer 1\r\nPUB $JS.API.{subject} answer 0".encode())
            writer.write(b"\r\n\r\n")
            async with asyncio.timeout(timeout):
                while line := await reader.readline():
                    if line.startswith(b"MSG "):
                        return dict(json.loads(await reader.readexactly(int(line.split()[-1]))))
        raise ConnectionError("NATS hung up.")


class NatsOverMqtt(Nats):
    first_port, flags, caveat = 22110, "", " over MQTT"


class JetStream(Nats):
    """A work queue with a replica on each node, over NATS's own protocol."""

    title = "JetStream"
    _ATTEMPTS_MAX = 30

    async def measure(self, spec: LoadSpec, seconds: int) -> Result:
        """A stream's leader cannot be chosen, so retry until it is on the subscribers' node."""
        if len(self._nodes) == 1:
            return await super().measure(spec, seconds)
        ports, flags = self._client_ports(), f"{self.flags} --replicas {len(self._nodes)}"
        for _ in range(self._ATTEMPTS_MAX):
            async with eventload.started(spec, *ports, seconds, flags) as load:
                stream = await wait_for(self._led_stream, "JetStream to make the load's stream")
                if stream["cluster"]["leader"] == f"n{_SUBSCRIBER}":
                    return await load.result()
            await wait_for(
                partial(self._delete, stream["config"]["name"]), "a stream to be deleted"
            )
        raise BenchmarkFailed("JetStream never put the stream's leader on the subscriber's node.")

    async def _delete(self, name: str) -> bool:
        """JetStream sometimes leaves a request unanswered while a stream is new."""
        with contextlib.suppress(TimeoutError):
            return bool(await self._ask(f"STREAM.DELETE.{name}", timeout=2))
        return False

    async def _led_stream(self) -> dict[str, Any] | None:
        with contextlib.suppress(TimeoutError):  # A stream with no leader does not answer.
            for name in (await self._ask("STREAM.NAMES", timeout=1)).get("streams") or []:
                if not name.startswith("$MQTT"):
                    stream = await self._ask(f"STREAM.INFO.{name}", timeout=0.2)
                    return stream if stream.get("cluster", {}).get("leader") else None
        return None


class RabbitMQ(OtherBroker):
    """Quorum queues. A queue is first led by the node of the client that made it."""

    title, kind, first_port = "RabbitMQ", "rabbitmq", 22210
    version_command = "rabbitmqctl", "version"
    remedy = (
        "Install it with `micromamba create -p DIR -c conda-forge rabbitmq-server=4.2`, "
        "and set RABBITMQ_PREFIX=DIR."
    )
    flags = "--user guest --password guest"
    _EPMD_PORT, _FIRST_AMQP_PORT = 22369, 22200

    @classmethod
    def is_installed(cls) -> bool:
        prefix = os.environ.get("RABBITMQ_PREFIX")
        return bool(prefix) and Path(f"{prefix}/lib/rabbitmq/sbin/rabbitmq-server").exists()

    async def measure(self, spec: LoadSpec, seconds: int) -> Result:
        if not spec.is_amqp091:
            return await super().measure(spec, seconds)
        ports = [self._FIRST_AMQP_PORT + node for node in self._nodes]
        for port in ports:
            await wait_for(partial(_is_listening, port), f"RabbitMQ to listen on port {port}")
        # Each node writes the id of its Erlang VM, which is not the process that was started.
        pids = [path.read_text().strip() for path in self._folder.glob("*/*.pid")]
        return await eventload.run_spread(
            spec, ports, seconds, lambda: sum(map(site.process_cpu_seconds, pids))
        )

    async def lose_leader(self, spec: LoadSpec, seconds: int) -> Result:
        """No RabbitMQ command moves a leader to a chosen node, so this calls an Erlang function."""
        victim, port = f"r{_THIRD}@localhost", self.first_port + _THIRD
        async with eventload.started(spec, *self._client_ports(), seconds, self.flags) as load:
            await self._expect(
                f"rabbit_quorum_queue:transfer_leadership(Queue, {victim})",
                f"{{migrated,{victim}}}",
            )
            await brokers.settle()
            load.begin()
            await self._kill(str(port))
            result = await load.result()
        await self._spawn(port, self.kind, str(_THIRD))
        await self._await_port(port)
        return result

    async def _start(self) -> None:
        prefix = Path(os.environ["RABBITMQ_PREFIX"]).absolute()
        self._environment |= {
            "RABBITMQ_PREFIX": str(prefix),
            "PATH": f"{prefix}/lib/rabbitmq/sbin:{prefix}/bin:{_PATH}",
            "HOME": str(self._folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._EPMD_PORT),
            "RABBITMQ_CTL_ERL_ARGS": "-setcookie bench -kernel inet_dist_use_interface {127,0,0,1}",
        }
        await self._spawn(self._EPMD_PORT, "epmd")
        await self._await_port(self._EPMD_PORT)
        await super()._start()
        await self._check_queue()

    async def _check_queue(self) -> None:
        """Check the queue's type, leader and replicas.

        This takes a separate round, because `rabbitmqctl` would slow a measured one.
        """
        spec = replace(ONE_TOPIC, persistent=True, window=1, flags=("--await-signal",))
        async with eventload.started(spec, *self._client_ports(), 1, self.flags) as load:
            await self._expect(
                "{amqqueue:get_type(Queue), element(2, amqqueue:get_pid(Queue)), "
                "length(rabbit_amqqueue:get_quorum_nodes(Queue))}",
                f"{{rabbit_quorum_queue,r{_SUBSCRIBER}@localhost,3}}",
            )
            load.begin()
            await load.result()

    async def _expect(self, call: str, expected: str) -> None:
        """Check an Erlang expression. `Queue` is the load's queue, once that has a leader."""
        script = (
            "Await = fun Await(0) -> error(the_load_made_no_queue); Await(Tries) -> "
            "case [Each || Each <- rabbit_amqqueue:list(), is_tuple(amqqueue:get_pid(Each))] of "
            "[Only] -> Only; _ -> timer:sleep(100), Await(Tries - 1) end end, "
            f"Queue = Await(300), {call}."
        )
        answer = await self._run("rabbitmqctl", "-n", "r1@localhost", "eval", script)
        if expected not in "".join(answer.split()):
            raise BenchmarkFailed(f"RabbitMQ answered {call} with {answer}, not {expected}.")
