"""Runs the `meshmq` command as a user does."""

import asyncio
import contextlib
import json
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE
from functools import partial
from typing import Any, NamedTuple

from meshmq_node.tools.local.process import own_environment
from tests.support import forking
from tests.support.forking import PROGRAM
from tests.support.waiting import eventually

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
    process = await asyncio.create_subprocess_exec(
        *program,
        *map(os.fspath, words),
        env=own_environment() | (environment or {}),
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
    environment = own_environment() | (options.get("environment") or {})
    is_usual = given is None and options.keys() <= {"environment", "cwd"}
    if is_usual and forking.commands.suits(environment):
        return await _run_forked(words, environment, options.get("cwd") or ".")
    options = options if given is None else options | {"stdin": PIPE}
    async with started(*words, **options) as process:
        return await ended(process, given)


async def _run_forked(words, environment, folder) -> Ended:
    loop, readers = asyncio.get_running_loop(), (asyncio.StreamReader(), asyncio.StreamReader())
    with contextlib.ExitStack() as our_ends:
        with contextlib.ExitStack() as its_ends:
            streams = [its_ends.enter_context(open(os.devnull))]
            for reader in readers:
                reading, writing = os.pipe()
                streams.append(its_ends.enter_context(os.fdopen(writing, "wb")))
                protocol = partial(asyncio.StreamReaderProtocol, reader)
                pipe, _ = await loop.connect_read_pipe(protocol, os.fdopen(reading, "rb"))
                our_ends.callback(pipe.close)
            process = forking.commands.fork(words, environment, streams, folder=folder)
        try:
            async with asyncio.timeout(DEADLINE_S):
                stdout, stderr = await asyncio.gather(*(each.read() for each in readers))
                await eventually(lambda: process.poll() is not None)
        finally:
            if process.poll() is None:
                os.kill(process.pid, signal.SIGKILL)
                await eventually(lambda: process.poll() is not None)
    return Ended(process.returncode, stdout, stderr.decode())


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
