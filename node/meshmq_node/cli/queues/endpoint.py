"""`meshmq endpoint`, which manages topic endpoints."""

from typing import Any

import click

from meshmq_node.cli.common import prompts
from meshmq_node.cli.queues import queue_settings, shared_commands
from meshmq_node.cli.queues.shared_commands import ENDPOINT
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api


@click.group(
    commands=shared_commands.COMMANDS,
    context_settings={"obj": ENDPOINT},
    epilog=output.examples(
        "meshmq endpoint create audit --subscribe 'orders/>'",
        "meshmq consume --endpoint audit",
    ),
)
def endpoint() -> None:
    """Manage topic endpoints: durable queues with one subscription."""


def _only_one(context: click.Context, option: click.Parameter, given: tuple[str]) -> str | None:
    if len(given) > 1:
        raise click.UsageError("A topic endpoint has one subscription. For more, use a queue.")
    return given[0] if given else None


_subscription_option = click.option(
    "--subscribe",
    "--subscription",
    "subscription",
    metavar="SUBSCRIPTION",
    type=str.strip,
    multiple=True,
    callback=_only_one,
    help="The topics that fill it.",
)


@endpoint.command(
    epilog=output.examples("meshmq endpoint create audit --subscribe 'orders/>' --ttl 7d")
)
@click.argument("name")
@_subscription_option
@queue_settings.endpoint_options
@target.http_url_option
@output.json_option
def create(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Create a topic endpoint.

    One that exists is never changed. That is an error only if it differs from what is asked for.
    """
    if flags["subscription"] is None:
        raise click.UsageError("Give its subscription, with --subscribe.")
    shared_commands.create(ENDPOINT, name, queue_settings.given(flags), Api(url), as_json)


@endpoint.command(epilog=output.examples("meshmq endpoint update audit --subscribe 'orders/uk/>'"))
@click.argument("name")
@_subscription_option
@queue_settings.endpoint_options
@prompts.yes_option
@target.http_url_option
@output.json_option
def update(name: str, yes: bool, url: str, as_json: bool, **flags: Any) -> None:
    """Change the settings that are given, and keep the others and the messages."""
    shared_commands.update(ENDPOINT, name, queue_settings.given(flags), Api(url), yes, as_json)
