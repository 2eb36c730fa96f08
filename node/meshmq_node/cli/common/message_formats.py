"""The forms in which received messages are printed."""

import json
import os
import sys
from base64 import b64encode
from collections.abc import Callable
from datetime import datetime

import click

from meshmq import Message, units
from meshmq.envelope import PRIORITY_DEFAULT
from meshmq.properties import shown_value
from meshmq_node.base.terminal import printable
from meshmq_node.cli.common.stdout_writer import STDOUT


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
    if raw and os.isatty(STDOUT):
        raise click.UsageError("A --raw body could disturb the terminal. Send it to a file.")


def _shown_time(moment: datetime | None) -> str | None:
    return units.format_time(units.to_time_ms(moment)) if moment else None
