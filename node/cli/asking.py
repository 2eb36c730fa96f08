"""Asks before messages are destroyed."""

import os

import click

from meshmq.errors import MeshMQError, Problem
from node.terminal import printable

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def confirm(stake: str, question: str) -> None:
    """Raise MeshMQError unless the person agrees. `stake` gives the count, with no full stop."""
    if not os.isatty(0):
        message = f"{stake}, and there is no terminal to ask on. Nothing was deleted."
        raise MeshMQError(Problem("not-confirmed", message, "Pass --yes to go ahead."))
    if not click.confirm(printable(f"{stake}. {question}"), err=True):
        raise MeshMQError(Problem("not-confirmed", "Nothing was deleted."))


def without_discard(error: MeshMQError) -> MeshMQError:
    """The API's remedy for a loss beyond what was agreed names a parameter, and not a flag."""
    if error.code != "messages-would-be-lost":
        return error
    remedy = "More have arrived. Try again, or pass --yes."
    return MeshMQError(Problem(error.code, error.problem.message, remedy))
