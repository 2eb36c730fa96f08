"""Runs a command's coroutine so that a signal lets it clean up."""

import asyncio
import logging
import math
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

import click

from meshmq_node.tools import output

Result = TypeVar("Result")


class Seconds(click.ParamType[float]):
    name = "seconds"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = float(str(value).removesuffix("s"))
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            self.fail(f"{value!r} is not a number of seconds above 0.", param, ctx)
        return seconds


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.note(record.getMessage())


def _ending_signals() -> list[int]:
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    for name in ("SIGHUP", "SIGBREAK"):  # Windows has only the second. nohup ignores the first.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            numbers.append(number)
    return numbers


def run(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Ctrl-C, SIGTERM or SIGHUP cancels the coroutine. The exit status is then 128 + the signal."""
    received: list[int] = []

    async def main() -> Result:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(coroutine)

        def interrupt(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in _ending_signals():
            try:
                loop.add_signal_handler(number, interrupt, number)
            except NotImplementedError:  # On Windows.
                signal.signal(number, lambda got, _: loop.call_soon_threadsafe(interrupt, got))
        return await task

    logging.getLogger("meshmq").handlers = [_NoteHandler()]
    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        if not received:
            raise
        raise click.exceptions.Exit(128 + received[0]) from None
