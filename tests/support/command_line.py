"""Runs the `meshmq` command as a user does."""

import asyncio
import contextlib
import json
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE
from typing import Any, NamedTuple

PROGRAM = (sys.executable, "-P", "-m", "meshmq_node.cli")
DEADLINE_S = 120.0


class Ended(NamedTuple):
    status: int
    stdout: bytes
    stderr: str

    @property
    def text(self) -> str:
        assert self.status == 0, self.stderr
        return self.stdout.decode()

    @property
    def documents(self) -> list[Any]:
        return [json.loads(line) for line in self.text.splitlines()]

    @property
    def document(self) -> Any:
        (document,) = self.documents
        return document

    @property
    def error(self) -> str:
        """The one line with which the command failed."""
        assert self.status in (1, 2), self
        (line,) = self.stderr.splitlines()
        return line


@contextlib.asynccontextmanager
async def started(*words, program=PROGRAM, environment=None, **options):
    """Yield the running process, which does not outlive the block."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("MESHMQ_")}
    process = await asyncio.create_subprocess_exec(
        *program,
        *map(os.fspath, words),
        env=inherited | (environment or {}),
        **{"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE} | options,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await ended(process)


async def ended(process, given: bytes | None = None) -> Ended:
    stdout, stderr = await asyncio.wait_for(process.communicate(given), DEADLINE_S)
    return Ended(process.returncode, stdout or b"", (stderr or b"").decode())


async def run(*words, given: bytes | None = None, **options) -> Ended:
    options = options if given is None else options | {"stdin": PIPE}
    async with started(*words, **options) as process:
        return await ended(process, given)


async def line_with(stream: asyncio.StreamReader, text: str) -> str:
    """Read on to the first line that holds the text."""
    skipped = []
    async with asyncio.timeout(DEADLINE_S):
        async for line in stream:
            if text in line.decode():
                return line.decode()
            skipped.append(line)
    raise AssertionError(f"the output ended without {text!r}: {skipped}")


def own_host() -> str:
    """A loopback address whose default ports no other test process uses."""
    number = os.getpid()
    return f"127.{64 + (number >> 16)}.{number >> 8 & 255}.{number & 255}"
