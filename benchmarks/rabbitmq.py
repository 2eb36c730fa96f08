"""Three RabbitMQ nodes with quorum queues, started by `peer-broker` and driven by `mqttload`."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from benchmarks.results import BenchmarkFailed, progress
from benchmarks.traffic import BODY_BYTES, WINDOW

NODES = 1, 2, 3

_HERE = Path(__file__).parent
_EPMD_PORT = 22369
_START_S_MAX = 180.0
_COMMAND_S_MAX = 60.0
_INSTALL = (
    "Install it with `micromamba create -p DIR -c conda-forge rabbitmq-server=4.2` and set "
    "RABBITMQ_PREFIX=DIR, or pass --no-peer to measure MeshMQ alone."
)


def _mqtt_port(node: int) -> int:
    return 22210 + node


def find_installation() -> Path:
    """Raises BenchmarkFailed, saying what to install."""
    if not (given := os.environ.get("RABBITMQ_PREFIX")):
        raise BenchmarkFailed(f"RABBITMQ_PREFIX does not name a RabbitMQ to compare. {_INSTALL}")
    prefix = Path(given).absolute()
    if not (prefix / "lib/rabbitmq/sbin/rabbitmq-server").exists():
        raise BenchmarkFailed(f"There is no RabbitMQ in {prefix}. {_INSTALL}")
    if shutil.which("cc") is None:
        raise BenchmarkFailed("RabbitMQ's load generator needs a C compiler, `cc`. Install gcc.")
    return prefix


@contextlib.asynccontextmanager
async def cluster() -> AsyncIterator["Cluster"]:
    prefix = find_installation()
    with tempfile.TemporaryDirectory(prefix="meshmq-rabbitmq-") as folder:
        rabbitmq = Cluster(prefix, Path(folder))
        try:
            await rabbitmq.start()
            yield rabbitmq
        finally:
            await rabbitmq.close()


class Cluster:
    def __init__(self, prefix: Path, folder: Path) -> None:
        self._prefix = prefix
        self._folder = folder
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._environment = os.environ | {
            "RABBITMQ_PREFIX": str(prefix),
            "PATH": f"{prefix}/lib/rabbitmq/sbin:{prefix}/bin:{os.environ['PATH']}",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(_EPMD_PORT),
            "RABBITMQ_CTL_ERL_ARGS": "-setcookie bench -kernel inet_dist_use_interface {127,0,0,1}",
        }

    async def start(self) -> None:
        for port in (_EPMD_PORT, *map(_mqtt_port, NODES)):
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                raise BenchmarkFailed(f"Port {port} is in use. Is another run going on?") from None
        progress("starting three RabbitMQ nodes")
        await self._run("cc", "-O2", "-o", f"{self._folder}/mqttload", f"{_HERE}/mqttload.c")
        await self._spawn("epmd", "epmd")
        await self._await_port("epmd", _EPMD_PORT)
        for node in NODES:
            await self._spawn_node(node)
        for node in NODES:
            await self._await_port(f"r{node}", _mqtt_port(node))

    async def close(self) -> None:
        await asyncio.gather(*map(self._kill, list(self._processes)))

    async def version(self) -> str:
        return (await self._run("rabbitmqctl", "version")).strip()

    @contextlib.asynccontextmanager
    async def load(
        self, publish_on: int, consume_on: int, seconds: int
    ) -> AsyncIterator["asyncio.Task[dict[str, Any]]"]:
        """Run `mqttload`. The task ends with its result, once every delivery is verified."""
        command = (
            f"--pub 127.0.0.1:{_mqtt_port(publish_on)} --sub 127.0.0.1:{_mqtt_port(consume_on)} "
            f"--user guest --password guest --qos 1 --persistent --size {BODY_BYTES} "
            f"--window {WINDOW} --count 1000000000 --duration {seconds} --timeout {seconds + 50}"
        )

        async def run() -> dict[str, Any]:
            program = f"{self._folder}/mqttload"
            output = await self._run(program, *command.split(), timeout=seconds + _COMMAND_S_MAX)
            result: dict[str, Any] = json.loads(output)
            return result

        task = asyncio.create_task(run())
        try:
            yield task
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def replicated_queue(self) -> tuple[str, int]:
        """Wait for the load's queue, and return its name and its leader's node.

        Raises BenchmarkFailed unless it is a quorum queue on all three nodes.
        """
        columns = "name", "type", "leader", "members"
        for _ in range(5):
            command = "rabbitmqctl", "-n", "r1@localhost", "list_queues", "--formatter=json"
            if queues := json.loads(await self._run(*command, *columns)):
                queue = queues[0]
                if len(queues) > 1 or queue["type"] != "quorum" or len(queue["members"]) != 3:
                    raise BenchmarkFailed(f"Expected one quorum queue of three members: {queues}")
                return queue["name"], int(queue["leader"].removeprefix("r").partition("@")[0])
        raise BenchmarkFailed("RabbitMQ made no queue for the load.")

    async def move_leader(self, queue: str, node: int) -> None:
        """RabbitMQ has no command that names the new leader, so this calls its function."""
        call = (
            "[Queue] = rabbit_amqqueue:list(), "
            f"rabbit_quorum_queue:transfer_leadership(Queue, r{node}@localhost)."
        )
        answer = await self._run("rabbitmqctl", "-n", "r1@localhost", "eval", call)
        if f"{{migrated,r{node}@localhost}}" not in answer:
            raise BenchmarkFailed(f"RabbitMQ did not move the leader of {queue}: {answer}")

    async def kill(self, node: int) -> None:
        await self._kill(f"r{node}")

    async def revive(self, node: int) -> None:
        await self._spawn_node(node)
        await self._await_port(f"r{node}", _mqtt_port(node))

    async def _spawn_node(self, node: int) -> None:
        await self._spawn(f"r{node}", "rabbitmq", str(node))

    async def _spawn(self, name: str, *arguments: str) -> None:
        data = self._folder / name
        data.mkdir(exist_ok=True)
        with (self._folder / f"{name}.log").open("ab") as log:
            self._processes[name] = await asyncio.create_subprocess_exec(
                *("bash", f"{_HERE}/peer-broker", *arguments),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment | {"PEER_DATA": str(data)},
                cwd=self._folder,
                start_new_session=True,
            )

    async def _kill(self, name: str) -> None:
        """The start script does not become the Erlang machine, so its whole group must go."""
        process = self._processes.pop(name)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()

    async def _await_port(self, name: str, port: int) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _START_S_MAX
        while self._processes[name].returncode is None and loop.time() < deadline:
            with contextlib.suppress(OSError):
                _, writer = await asyncio.open_connection("127.0.0.1", port)
                writer.close()
                return
            await asyncio.sleep(0.1)
        tail = (self._folder / f"{name}.log").read_text(errors="replace")[-500:]
        raise BenchmarkFailed(f"RabbitMQ's {name} did not start: {tail}")

    async def _run(self, *command: str, timeout: float = _COMMAND_S_MAX) -> str:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=self._environment,
            cwd=self._folder,
        )
        try:
            output, errors = await asyncio.wait_for(process.communicate(), timeout)
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise BenchmarkFailed(f"{Path(command[0]).name} failed: {(output + errors).decode()}")
        return output.decode()
