"""Writes to standard output without blocking the event loop that keeps the connection alive."""

import asyncio
import concurrent.futures
import errno
import os
import select
import stat
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from meshmq_node.tools.output import unwritable

STDOUT = 1

_POLL_S = 0.005
_READER_S_MAX = 1.0
_CONSOLE_BYTES_MAX = 2**14  # Windows' console refuses a much larger write.
_NOTHING_LOST = "A queue keeps every message that was not printed."


class Printer(Protocol):
    """Unbuffered standard output. Its methods raise BrokenPipeError or MeshMQError."""

    async def write(self, data: bytes) -> None: ...

    async def wait_until_read(self, *, is_counted: bool) -> None:
        """Wait until the reader of a pipe has taken what was written.

        A write succeeds even if the reader, such as `head -1`, will never read it. Acknowledging
        that message would lose it. With `--count` (`is_counted`) the wait is limited, because such
        a reader may read only after this program has ended.
        """


def open_printer() -> Printer:
    if sys.stdout is None:  # File descriptor 1 may by now belong to a socket.
        raise unwritable("it is closed", _NOTHING_LOST)
    is_pipe = stat.S_ISFIFO(os.fstat(STDOUT).st_mode)
    try:
        return _PollingPrinter(is_pipe)
    except ImportError:
        return _ThreadPrinter(is_pipe)


class _PollingPrinter:
    """For Linux and macOS. Elsewhere, making one raises ImportError."""

    def __init__(self, is_pipe: bool) -> None:
        import fcntl
        import termios

        self._count_unread: Callable[[], bytes] = lambda: fcntl.ioctl(
            STDOUT, termios.FIONREAD, bytes(4)
        )
        self._is_pipe = is_pipe
        self._reader_keeps_up = True

    async def write(self, data: bytes) -> None:
        await asyncio.sleep(0)  # A backlog of messages must not starve the heartbeats.
        self._reader_keeps_up = self._reader_keeps_up or not self._unread_bytes()
        rest = memoryview(data)
        while rest:
            while not select.select([], [STDOUT], [], 0)[1]:
                await asyncio.sleep(_POLL_S)
            try:
                # A pipe that is ready takes this much without blocking.
                rest = rest[os.write(STDOUT, rest[: select.PIPE_BUF]) :]
            except BlockingIOError:
                await asyncio.sleep(_POLL_S)
            except BrokenPipeError:
                raise
            except OSError as error:
                raise unwritable(error.strerror, _NOTHING_LOST) from None

    async def wait_until_read(self, *, is_counted: bool) -> None:
        started = time.monotonic()
        while self._is_pipe and self._unread_bytes():
            if self._reader_is_gone() and self._unread_bytes():
                raise BrokenPipeError
            waited_s = time.monotonic() - started
            if is_counted and (waited_s > _READER_S_MAX or not self._reader_keeps_up):
                self._reader_keeps_up = False
                return
            if waited_s < _POLL_S:
                time.sleep(0.00005)  # The event loop cannot sleep for less than a millisecond.
            else:
                await asyncio.sleep(_POLL_S)

    def _unread_bytes(self) -> int:
        return int.from_bytes(self._count_unread(), sys.byteorder)

    def _reader_is_gone(self) -> bool:
        poll = select.poll()
        poll.register(STDOUT, select.POLLERR | select.POLLHUP)
        return bool(poll.poll(0))


class _ThreadPrinter:
    """For Windows, which can poll only sockets."""

    def __init__(self, is_pipe: bool) -> None:
        self._is_pipe = is_pipe

    async def write(self, data: bytes) -> None:
        try:
            await _in_thread(lambda: _write_all(data))
        except OSError as error:
            # Windows reports a pipe whose reader has gone in either way.
            if self._is_pipe and error.errno in (errno.EPIPE, errno.EINVAL):
                raise BrokenPipeError from None
            raise unwritable(error.strerror, _NOTHING_LOST) from None

    async def wait_until_read(self, *, is_counted: bool) -> None:
        """Syncing a pipe waits for its reader and cannot time out, so `--count` skips it."""
        if self._is_pipe and not is_counted:
            try:
                await _in_thread(lambda: os.fsync(STDOUT))
            except OSError as error:
                if error.errno != errno.EINVAL:  # That means a kind of pipe which cannot be synced.
                    raise BrokenPipeError from None


def _write_all(data: bytes) -> None:
    rest = memoryview(data)
    # Only Python's own stream has the console show UTF-8 as text.
    stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    while rest:
        rest = rest[stream.write(rest[:_CONSOLE_BYTES_MAX]) :]


async def _in_thread(work: Callable[[], None]) -> None:
    """Use a daemon thread: Python joins an executor's threads at exit, which would block Ctrl-C."""
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                work()
            except OSError as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    await asyncio.wrap_future(outcome)
