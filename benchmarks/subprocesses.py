"""Runs other programs as subprocesses, and collects their output."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from benchmarks.results import BenchmarkFailed

WAIT_S_MAX = 60


class Running:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.name = name
        self.process = process

    async def output(self, timeout: float = WAIT_S_MAX) -> str:
        """Wait for the program's output. Raises BenchmarkFailed if it fails or times out."""
        try:
            output, errors = await asyncio.wait_for(self.process.communicate(), timeout)
        except TimeoutError:
            raise BenchmarkFailed(f"{self.name} did not end within {timeout:g} s.") from None
        if self.process.returncode:
            said = (output + errors).decode(errors="replace").strip()
            raise BenchmarkFailed(f"{self.name} failed: {said[-1000:]}")
        return output.decode(errors="replace")


@contextlib.asynccontextmanager
async def started(
    *command: str, environment: Mapping[str, str] | None = None
) -> AsyncIterator[Running]:
    """Start a program, which is killed on leaving the block."""
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=environment,
    )
    try:
        yield Running(Path(command[0]).name, process)
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


async def output_of(
    *command: str, environment: Mapping[str, str] | None = None, timeout: float = WAIT_S_MAX
) -> str:
    async with started(*command, environment=environment) as running:
        return await running.output(timeout)
