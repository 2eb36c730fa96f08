"""Reads the body and the properties of a message from the command line or standard input."""

import os
from typing import BinaryIO

import click

from meshmq.envelope import BODY_BYTES_CEILING
from meshmq.errors import Problem, error_for, invalid, quoted
from meshmq_node.tools import output


def property_of(pair: str) -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    if not (name and equals):
        raise click.UsageError(f"Write --property as NAME=VALUE, not {quoted(pair)}.")
    return name, value


def read_body(file: BinaryIO | None) -> bytes:
    if file is None and os.isatty(0):
        ending = "Ctrl-Z and Enter" if os.name == "nt" else "Ctrl-D"
        output.note(f"Type the body, and end it with {ending}.")
    try:
        with file or open(0, "rb", closefd=False) as source:
            body = source.read(BODY_BYTES_CEILING + 1)
    except OSError as error:
        message = f"The body cannot be read: {error.strerror}."
        raise invalid("body", message, "Give it as an argument, or with --file.") from None
    if len(body) > BODY_BYTES_CEILING:
        message = "The body is over 30 MB, which no node accepts. Nothing was sent."
        raise error_for(Problem("body-too-large", message, "Send it in parts."))
    return body
