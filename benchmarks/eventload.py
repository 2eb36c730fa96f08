"""Builds and runs `eventload.c`, which fails unless every message arrives whole and in order."""

import asyncio
import contextlib
import functools
import json
import resource
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import subprocesses
from benchmarks.results import BenchmarkFailed

_SPARE_S = 300  # Extra time for setting up, waiting for a signal, and the last deliveries.
_BUSY_SHARE = 0.9  # A generator that takes this much of a core holds the broker back.
_FILES = 4096  # A shell often allows only 1,024, and one row has 1,100 connections.

Result = dict[str, float]  # The line of JSON that eventload.c prints.
Ports = int | Sequence[int]  # Of this machine. Connections take several in turn.


@dataclass(frozen=True, slots=True)
class LoadSpec:
    """The defaults are business events: many publishers, and a new topic in every message."""

    persistent: bool  # QoS 1 to persistent sessions, or else QoS 0.
    publishers: int = 100
    subscribers: int = 10
    sizes: tuple[int, int] = (200, 1200)  # The least and the most bytes in a body.
    window: int = 1000
    is_one_topic: bool = False
    is_amqp091: bool = False
    flags: tuple[str, ...] = ()

    def arguments(self) -> list[str]:
        return [
            f"--qos={self.persistent:d}",
            f"--publishers={self.publishers}",
            f"--subscribers={self.subscribers}",
            f"--size-min={self.sizes[0]}",
            f"--size-max={self.sizes[1]}",
            f"--window={self.window}",
            *["--one-topic"] * self.is_one_topic,
            *["--amqp091"] * self.is_amqp091,
            *self.flags,
        ]


ONE_TOPIC = LoadSpec(False, publishers=1, subscribers=1, sizes=(100, 100), is_one_topic=True)


class Load:
    def __init__(self, running: subprocesses.Running, seconds: int) -> None:
        self._running = running
        self._seconds = seconds
        self._last_mark = ""

    async def result(self) -> Result:
        try:
            result: Result = json.loads(await self._running.output(self._seconds + _SPARE_S))
        except BenchmarkFailed as error:
            # A broker's reason for a refusal comes in place of a mark.
            raise BenchmarkFailed(f"{error} {self._last_mark}".strip()) from None
        return result

    async def next_mark(self) -> None:
        """Wait until a generator that has `--marks` starts its load, ends it, or fails."""
        if stderr := self._running.process.stderr:
            line = await asyncio.wait_for(stderr.readline(), self._seconds + _SPARE_S)
            self._last_mark = line.decode(errors="replace") or self._last_mark

    def begin(self) -> None:
        """Signal a generator that has `--await-signal` to start its timing from now."""
        # The generator has failed, and `result` says why.
        with contextlib.suppress(ProcessLookupError):
            self._running.process.send_signal(signal.SIGUSR1)


@contextlib.asynccontextmanager
async def started(
    spec: LoadSpec, publish_on: Ports, consume_on: Ports, seconds: int, flags: str = ""
) -> AsyncIterator[Load]:
    places = f"--pub={_addresses(publish_on)}", f"--sub={_addresses(consume_on)}"
    program = (await asyncio.to_thread(_build)).program
    arguments = *places, f"--duration={seconds}", *spec.arguments(), *flags.split()
    async with subprocesses.started(program, *arguments) as running:
        yield Load(running, seconds)


def _addresses(ports: Ports) -> str:
    return ",".join(f"127.0.0.1:{port}" for port in ([ports] if isinstance(ports, int) else ports))


async def run(
    spec: LoadSpec, publish_on: int, consume_on: int, seconds: int, flags: str = ""
) -> Result:
    async with started(spec, publish_on, consume_on, seconds, flags) as load:
        return await load.result()


async def run_spread(
    spec: LoadSpec, ports: Sequence[int], seconds: int, cpu_seconds: Callable[[], float]
) -> Result:
    """Spread the clients over all nodes, and add the CPU time that a message cost the broker."""
    async with started(spec, ports, ports, seconds, "--marks") as load:
        await load.next_mark()
        before = cpu_seconds()
        await load.next_mark()
        used = cpu_seconds() - before
        result = await load.result()
    return result | {"broker_cpu_us": used * 1e6 / result["sent"]}


def limit_note(rounds: Sequence[Result], states_share: bool = False) -> str:
    share = median(each.get("generator_cpu", 0) for each in rounds)
    if share >= _BUSY_SHARE:
        return "the generator was the limit"
    return f"the generator took {share:.0%} of a core" if states_share else ""


def allow_many_connections() -> None:
    """Raise this process's limit of open files, which the generator and the brokers inherit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _FILES:
        wanted = _FILES if hard == resource.RLIM_INFINITY else min(hard, _FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def has_tls() -> bool:
    return _build().has_tls


class _Build:
    """The generator, compiled into a temporary folder that is deleted when this process ends."""

    def __init__(self) -> None:
        if shutil.which("cc") is None:
            raise BenchmarkFailed("The load generator needs a C compiler, `cc`. Install gcc.")
        self._folder = tempfile.TemporaryDirectory(prefix="meshmq-eventload-")
        self.program = f"{self._folder.name}/eventload"
        self.has_tls = not self._compile("-DWITH_TLS", "-lssl", "-lcrypto").returncode
        if not self.has_tls and (done := self._compile()).returncode:
            raise BenchmarkFailed(f"The load generator did not compile: {done.stderr}")

    def _compile(self, *options: str) -> subprocess.CompletedProcess[str]:
        command = "cc", "-O2", "-o", self.program, str(Path(__file__).with_suffix(".c")), *options
        return subprocess.run(
            command, capture_output=True, text=True, timeout=subprocesses.WAIT_S_MAX
        )


_build = functools.cache(_Build)
