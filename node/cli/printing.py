"""Prints received messages, without blocking the event loop that keeps the connection alive."""

import asyncio
import fcntl
import json
import os
import select
import stat
import sys
import termios
import time
from base64 import b64encode
from collections.abc import Callable
from datetime import datetime

import click

from meshmq import Message, units
from meshmq.client.stored import shown_value
from meshmq.envelope import PRIORITY_DEFAULT
from node.cli.output import unwritable
from node.terminal import printable

_STDOUT = 1
_POLL_S = 0.005
_READER_S_MAX = 1.0
_NOTHING_LOST = "A queue keeps every message that was not printed."


def as_text(message: Message) -> bytes:
    body = message.body.decode(errors="backslashreplace")
    line = f"{printable(message.topic)}\t{printable(body)}\n"
    return line.encode(sys.stdout.encoding, errors="backslashreplace")


def as_body(message: Message) -> bytes:
    line = f"{printable(message.body.decode(errors='backslashreplace'))}\n"
    return line.encode(sys.stdout.encoding, errors="backslashreplace")


def as_raw(message: Message) -> bytes:
    return message.body


def as_json(message: Message) -> bytes:
    try:
        body = {"body": message.body.decode()}
    except UnicodeError:
        body = {"body_base64": b64encode(message.body).decode()}
    dead = message.dead_letter
    optional = {
        "content_type": message.content_type,
        "key": message.key,
        "reply_to": message.reply_to,
        "correlation_id": message.correlation_id,
        "priority": None if message.priority == PRIORITY_DEFAULT else message.priority,
        "deliver_at": _shown_time(message.deliver_at),
        "expires_at": _shown_time(message.expires_at),
        "failures": message.failures or None,
        "dead_letter": dead and {"reason": dead.reason, "queue": dead.queue},
    }
    document = {
        "id": message.id,
        "topic": message.topic,
        **body,
        "properties": {name: shown_value(value) for name, value in message.properties.items()},
        "time": _shown_time(message.time),
        "redelivered": message.redelivered,
        "epoch": message.epoch,
        **{name: value for name, value in optional.items() if value is not None},
    }
    return f"{json.dumps(document)}\n".encode()


def renderer(
    raw: bool, wants_json: bool, usual: Callable[[Message], bytes] = as_text
) -> Callable[[Message], bytes]:
    check_raw(raw, wants_json)
    return as_raw if raw else as_json if wants_json else usual


def check_raw(raw: bool, wants_json: bool) -> None:
    if raw and wants_json:
        raise click.UsageError("Choose one of --raw and --json.")
    if raw and os.isatty(_STDOUT):
        raise click.UsageError("A --raw body could disturb the terminal. Send it to a file.")


def _shown_time(moment: datetime | None) -> str | None:
    return units.format_time(units.to_time_ms(moment)) if moment else None


class Printer:
    """Writes to standard output, unbuffered. Methods raise BrokenPipeError or MeshMQError."""

    def __init__(self) -> None:
        if sys.stdout is None:  # Its number may by now be that of a socket.
            raise unwritable("it is closed", _NOTHING_LOST)
        self._is_pipe = stat.S_ISFIFO(os.fstat(_STDOUT).st_mode)
        self._reader_keeps_up = True

    async def write(self, data: bytes) -> None:
        await asyncio.sleep(0)  # A backlog of messages must not starve the heartbeats.
        self._reader_keeps_up = self._reader_keeps_up or not self._unread_bytes()
        rest = memoryview(data)
        while rest:
            while not select.select([], [_STDOUT], [], 0)[1]:
                await asyncio.sleep(_POLL_S)
            try:
                # A pipe that is ready takes this much without blocking.
                rest = rest[os.write(_STDOUT, rest[: select.PIPE_BUF]) :]
            except BlockingIOError:
                await asyncio.sleep(_POLL_S)
            except BrokenPipeError:
                raise
            except OSError as error:
                raise unwritable(error.strerror, _NOTHING_LOST) from None

    async def taken(self, *, is_counted: bool) -> None:
        """Wait until the reader of a pipe has taken what was written.

        A write succeeds although `head -1` will never read it, and the message would be lost. A
        reader that asked for a count may look only once this program has ended, so it may lag.
        """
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
        return int.from_bytes(fcntl.ioctl(_STDOUT, termios.FIONREAD, bytes(4)), sys.byteorder)

    def _reader_is_gone(self) -> bool:
        poll = select.poll()
        poll.register(_STDOUT, select.POLLERR | select.POLLHUP)
        return bool(poll.poll(0))
