"""Asks for confirmation before a change destroys messages or lets them reach more sites."""

import os

import click

from meshmq.errors import MeshMQError, Problem
from meshmq_node.base.terminal import printable
from meshmq_node.tools import output
from meshmq_node.tools.api_client import Api, Document, WouldLose

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def confirm(consequence: str, question: str) -> None:
    """Raise MeshMQError unless the user agrees. `consequence` is a sentence with no full stop."""
    if not os.isatty(0):
        message = f"{consequence}, and there is no terminal to ask on. Nothing was deleted."
        raise MeshMQError(Problem("not-confirmed", message, "Pass --yes to go ahead."))
    if not click.confirm(printable(f"{consequence}. {question}"), err=True):
        raise MeshMQError(Problem("not-confirmed", "Nothing was deleted."))


def send_destructive(
    api: Api, method: str, path: str, agreed: int | None, document: Document | None = None
) -> Document:
    """Send a change that may destroy up to `agreed` messages, or any number if that is None.

    If the node finds that more would be lost, ask the user about the new count and send it again.
    """
    while True:
        query = "" if agreed is None else f"?discard={agreed}"
        try:
            return api.request(method, path + query, document)
        except WouldLose as refusal:
            consequence = f"This would now destroy {output.counted(refusal.count, 'message')}"
            confirm(consequence, "To allow for all that arrive, pass --yes. Go ahead with these?")
            agreed = refusal.count


def dependents_of(api: Api, path: str) -> str:
    """Return sentences on what deleting an object would affect, each followed by a space."""
    found = api.find(f"{path}/dependents", "not-found")  # Release 0.1.0 has no such route.
    return "".join(f"{each['message']} " for each in (found["dependents"] if found else ()))


def confirm_warnings(concerns: str) -> None:
    """Raise MeshMQError unless the person agrees to what these sentences say."""
    if not os.isatty(0):
        message = f"{concerns} There is no terminal to ask on, so nothing was changed."
        raise MeshMQError(Problem("not-confirmed", message, "Pass --yes to go ahead."))
    if not click.confirm(printable(f"{concerns} Go ahead?"), err=True):
        raise MeshMQError(Problem("not-confirmed", "Nothing was changed."))
