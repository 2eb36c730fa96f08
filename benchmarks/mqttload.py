"""Builds and runs `mqttload.c`, which fails unless every message arrives whole and in order."""

import asyncio
import contextlib
import functools
import json
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import subprocesses
from benchmarks.results import BenchmarkFailed
from benchmarks.traffic import BODY_BYTES, WINDOW

_SPARE_S = 120  # Extra time for setting up, waiting for a signal, and the last deliveries.

Result = dict[str, float]  # The fields are described in mqttload.c.


@dataclass(frozen=True, slots=True)
class LoadSpec:
    persistent: bool  # QoS 1 to a persistent session, or else QoS 0.
    size: int = BODY_BYTES
    window: int = WINDOW
    flags: str = ""


class Load:
    def __init__(self, running: subprocesses.Running, seconds: int) -> None:
        self._running = running
        self._seconds = seconds

    async def result(self) -> Result:
        output = await self._running.output(self._seconds + _SPARE_S + subprocesses.WAIT_S_MAX)
        result: Result = json.loads(output)
        return result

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
    # With --latency the generator stores a sample for each message, so it gets fewer.
    count = 10**7 if "--latency" in spec.flags else 10**9
    arguments = (
        f"--pub 127.0.0.1:{publish_on} --sub 127.0.0.1:{consume_on} --size {spec.size} "
        f"--window {spec.window} --count {count} --duration {seconds} "
        f"--timeout {seconds + _SPARE_S} {'--qos 1 --persistent' * spec.persistent} "
        f"{spec.flags} {flags}"
    )
    folder = await asyncio.to_thread(_build)
    async with subprocesses.started(f"{folder.name}/mqttload", *arguments.split()) as running:
        yield Load(running, seconds)


async def run(
    spec: LoadSpec, publish_on: int, consume_on: int, seconds: int, flags: str = ""
) -> Result:
    async with started(spec, publish_on, consume_on, seconds, flags) as load:
        return await load.result()


@functools.cache
def _build() -> tempfile.TemporaryDirectory[str]:
    """Compile the generator into a temporary folder, which is deleted when this process ends."""
    if shutil.which("cc") is None:
        raise BenchmarkFailed("The load generator needs a C compiler, `cc`. Install gcc.")
    folder, source = tempfile.TemporaryDirectory(prefix="meshmq-mqttload-"), Path(__file__)
    command = "cc", "-O2", "-o", f"{folder.name}/mqttload", str(source.with_suffix(".c"))
    done = subprocess.run(command, capture_output=True, text=True, timeout=subprocesses.WAIT_S_MAX)
    if done.returncode:
        raise BenchmarkFailed(f"The load generator did not compile: {done.stderr}")
    return folder
