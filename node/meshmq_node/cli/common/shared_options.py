"""Options that several commands take."""

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def stacked(*options: Decorator) -> Decorator:
    """Return one decorator that acts as if these were written above a command, in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


local_option = click.option(
    "--local/--no-local", default=None, help="Keep it out of exports and pruning."
)
property_option = click.option(
    "--property",
    "pairs",
    metavar="NAME=VALUE",
    multiple=True,
    help="A property of the message. May be repeated.",
)
content_type_option = click.option(
    "--content-type", metavar="TYPE", help="Such as application/json."
)


def subscribe_option(text: str) -> Decorator:
    flags = "--subscribe", "--subscription"
    return click.option(
        *flags, "subscriptions", metavar="SUBSCRIPTION", type=str.strip, multiple=True, help=text
    )
