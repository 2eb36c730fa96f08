"""Runs the Celery application of tests/clients/amqp091, as processes of its own."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from subprocess import PIPE, STDOUT

from tests.support.paths import ROOT
from tests.support.waiting import eventually

TOURS = ROOT / "tests" / "clients" / "amqp091"


class CeleryApplication:
    """`source` and then `settings` make its `celeryconfig`."""

    def __init__(self, folder: Path, source: str = "", **settings: object) -> None:
        self.folder = folder
        (folder / "celeryconfig.py").write_text(source)
        (folder / "journal").touch()
        self.configure(**settings)

    def configure(self, **settings: object) -> None:
        """Change the settings of the processes that start from now on."""
        with (self.folder / "celeryconfig.py").open("a") as module:
            module.writelines(f"{name} = {value!r}\n" for name, value in settings.items())

    def journal(self) -> list[str]:
        return (self.folder / "journal").read_text().splitlines()

    def open_gate(self) -> None:
        (self.folder / "gate").touch()

    def worker_log(self) -> str:
        return (self.folder / "worker.log").read_text()

    @contextlib.asynccontextmanager
    async def worker(self, *flags: str) -> AsyncIterator[None]:
        """Enter once the worker is ready. A failure shows its log."""
        command = "celery", "-A", "celery_tasks", "worker", "-n", "worker@shop", "-c", "2"
        with (self.folder / "worker.log").open("w") as log:
            async with self._running(*command, "-l", "info", *flags, output=log) as process:

                def is_ready() -> bool:
                    return process.returncode is not None or " ready." in self.worker_log()

                try:
                    await eventually(is_ready)
                    assert process.returncode is None
                    yield
                finally:
                    print(self.worker_log()[-6000:])

    def caller(self, *parts: str):
        return self._running("with_celery", *parts, output=PIPE)

    async def call(self, *parts: str) -> None:
        async with self.caller(*parts) as process:
            output = (await process.communicate())[0].decode()
        assert (process.returncode, output.splitlines()[-1:]) == (0, ["done"]), output

    @contextlib.asynccontextmanager
    async def _running(self, *module: str, output) -> AsyncIterator[asyncio.subprocess.Process]:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", *module),
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (self.folder, TOURS)))},
            stdout=output,
            stderr=STDOUT,
            start_new_session=True,  # So that a worker's pool can be killed with it.
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                await process.communicate()
