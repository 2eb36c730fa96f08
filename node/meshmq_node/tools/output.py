"""Prints for every command: results on standard output, and notes and errors on stderr."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from meshmq.errors import MeshMQError, Problem
from meshmq_node.base.terminal import printable

_WANTS_JSON = "meshmq.wants_json"


def _remember(context: click.Context, option: click.Parameter, wants_json: bool) -> bool:
    # --json may have been given to the parent command.
    wants_json = wants_json or bool(context.meta.get(_WANTS_JSON))
    context.meta[_WANTS_JSON] = wants_json
    return wants_json


json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    is_eager=True,
    callback=_remember,
    help="Print JSON, one object a line. Errors too.",
)


def wants_json(context: click.Context) -> bool:
    return bool(context.meta.get(_WANTS_JSON))


def examples(*lines: str) -> str:
    """Return a command's epilog. The \\b keeps click from reflowing it."""
    return "\n".join(["\b", "Examples:", *(f"  {line}" for line in lines)])


def say(line: str = "") -> None:
    try:
        print(printable(line), flush=True)
    except OSError as error:
        # Python would try to flush the same output again as it exits, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise unwritable(error.strerror, "What the command did before that stands.") from None


def unwritable(reason: str | None, remedy: str) -> MeshMQError:
    return MeshMQError(Problem("output-failed", f"The output cannot be written: {reason}.", remedy))


def say_json(document: object) -> None:
    say(json.dumps(document))


def say_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def say_section(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table after a blank line, unless it is empty."""
    if rows:
        say()
        say_table([heading, *rows])


def say_change(document: Mapping[str, Any], summary: str, as_json: bool) -> None:
    """Print the API's answer to a change, or a sentence about it."""
    if as_json:
        say_json(document)
    else:
        say(summary)
    if pending := document.get("pending_sites"):
        note(
            f"Warning: not yet in effect at {', '.join(pending)}. Until it is, what is published "
            "there follows the earlier subscriptions. See `meshmq status`."
        )


def note(line: str) -> None:
    """Print a remark that is not part of the result, on standard error."""
    context = click.get_current_context(silent=True)
    _to_stderr(json.dumps({"note": line}) if context and wants_json(context) else line)


def report(problem: Problem, *, as_json: bool) -> None:
    """Print an error. As JSON, it has the same fields as the errors of the HTTP API."""
    fields = {"code": problem.code, "message": problem.message, "remedy": problem.remedy}
    _to_stderr(json.dumps(fields) if as_json else f"meshmq: {problem}")


def _to_stderr(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
