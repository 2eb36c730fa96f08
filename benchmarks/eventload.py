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
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import subprocesses
from benchmarks.results import BenchmarkFailed

_SPARE_S = 300  # Extra time for setting up, waiting for a signal, and the last deliveries.
_BUSY_SHARE = 0.9  # A generator that takes this much of a core holds the broker back.
_FILES = 4096  # A shell often allows only 1,024, and one row has 1,100 connections.

Result = dict[str, float]  # The line of JSON that eventload.c prints.


@dataclass(frozen=True, slots=True)
class LoadSpec:
    """The defaults are business events: many publishers, and a new topic in every message."""

    persistent: bool  # QoS 1 to persistent sessions, or else QoS 0.
    publishers: int = 100
    subscribers: int = 10
    sizes: tuple[int, int] = (200, 1200)  # The least and the most bytes in a body.
    window: int = 1000
    is_one_topic: bool = False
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
            *self.flags,
        ]


ONE_TOPIC = LoadSpec(False, publishers=1, subscribers=1, sizes=(100, 100), is_one_topic=True)


class Load:
    def __init__(self, running: subprocesses.Running, seconds: int) -> None:
        self._running = running
        self._seconds = seconds

    async def result(self) -> Result:
        result: Result = json.loads(await self._running.output(self._seconds + _SPARE_S))
        return result

    async def next_mark(self) -> None:
        """Wait until a generator that has `--marks` starts its load, ends it, or fails."""
        if stderr := self._running.process.stderr:
            await asyncio.wait_for(stderr.readline(), self._seconds + _SPARE_S)

    def begin(self) -> None:
        """Signal a generator that has `--await-signal` to start its timing from now."""
        # The generator has failed, and `result` says why.
        with contextlib.suppress(ProcessLookupError):
            self._running.process.send_signal(signal.SIGUSR1)


@contextlib.asynccontextmanager
async def started(
    spec: LoadSpec, publish_on: int, consume_on: int, seconds: int, flags: str = ""
) -> AsyncIterator[Load]:
    """Start the generator. `publish_on` and `consume_on` are ports on this machine."""
    places = f"--pub=127.0.0.1:{publish_on}", f"--sub=127.0.0.1:{consume_on}"
    program = (await asyncio.to_thread(_build)).program
    arguments = *places, f"--duration={seconds}", *spec.arguments(), *flags.split()
    async with subprocesses.started(program, *arguments) as running:
        yield Load(running, seconds)


async def run(
    spec: LoadSpec, publish_on: int, consume_on: int, seconds: int, flags: str = ""
) -> Result:
    async with started(spec, publish_on, consume_on, seconds, flags) as load:
        return await load.result()


def limit_note(rounds: Sequence[Result]) -> str:
    is_limit = median(each.get("generator_cpu", 0) for each in rounds) >= _BUSY_SHARE
    return "the generator was the limit" if is_limit else ""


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
