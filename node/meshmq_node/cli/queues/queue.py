"""`meshmq queue`, which manages queues and their subscriptions."""

from typing import Any

import click

from meshmq.errors import quoted
from meshmq_node.cli.common import prompts
from meshmq_node.cli.common.shared_options import subscribe_option
from meshmq_node.cli.queues import message_commands, queue_settings, shared_commands
from meshmq_node.cli.queues.shared_commands import QUEUE
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document

_subscriptions_argument = click.argument(
    "subscriptions", nargs=-1, required=True, metavar="SUBSCRIPTION..."
)


@click.group(
    commands=[*shared_commands.COMMANDS, *message_commands.COMMANDS],
    context_settings={"obj": QUEUE},
    epilog=output.examples(
        "meshmq queue create orders --subscribe 'orders/>'",
        "meshmq queue list --url http://eu1:8080",
        "meshmq queue browse orders",
    ),
)
def queue() -> None:
    """Manage queues, and the messages in them."""


@queue.command(
    epilog=output.examples(
        "meshmq queue create orders --subscribe 'orders/>' --subscribe '!orders/test/>'",
        "meshmq queue create jobs --access non-exclusive --order-by-key --max-bytes 500MB",
        "meshmq queue create mail --max-redeliveries 5 --redelivery-delay 1s --ttl 2d",
    )
)
@click.argument("name")
@subscribe_option("Topics that fill the queue. May be repeated.")
@queue_settings.options
@target.http_url_option
@output.json_option
def create(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Create a queue.

    One that exists is never changed. That is an error only if it lacks something that is asked for.
    """
    shared_commands.create(QUEUE, name, queue_settings.given(flags), Api(url), as_json)


@queue.command(
    epilog=output.examples("meshmq queue update orders --max-messages 100000 --max-bytes none")
)
@click.argument("name")
@queue_settings.options
@prompts.yes_option
@target.http_url_option
@output.json_option
def update(name: str, yes: bool, url: str, as_json: bool, **flags: Any) -> None:
    """Change the settings that are given, and keep the others."""
    shared_commands.update(QUEUE, name, queue_settings.given(flags), Api(url), yes, as_json)


@queue.command(epilog=output.examples("meshmq queue subscribe orders 'returns/>' '!returns/test'"))
@click.argument("name")
@_subscriptions_argument
@target.http_url_option
@output.json_option
def subscribe(name: str, subscriptions: tuple[str, ...], url: str, as_json: bool) -> None:
    """Add subscriptions to a queue. One that starts with ! is an exception."""
    added = [each.strip() for each in subscriptions]
    document = Api(url).request("PATCH", QUEUE.path(name), {"add_subscriptions": added})
    output.say_change(document, _count_subscriptions(document), as_json)


@queue.command(epilog=output.examples("meshmq queue unsubscribe orders 'returns/>'"))
@click.argument("name")
@_subscriptions_argument
@target.http_url_option
@output.json_option
def unsubscribe(name: str, subscriptions: tuple[str, ...], url: str, as_json: bool) -> None:
    """Remove subscriptions from a queue. Its messages stay."""
    api, path = Api(url), QUEUE.path(name)
    present = api.get(path)["subscriptions"]
    # An exact match is not trimmed, so that a subscription stored with a space can be removed.
    removed = [each if each in present else each.strip() for each in subscriptions]
    for subscription in removed:
        if subscription not in present:
            output.note(f"Queue {quoted(name)} had no subscription {quoted(subscription)}.")
    document = api.request("PATCH", path, {"remove_subscriptions": removed})
    output.say_change(document, _count_subscriptions(document), as_json)


def _count_subscriptions(document: Document) -> str:
    count = output.counted(len(document["subscriptions"]), "subscription")
    return f"Queue {quoted(document['name'])} has {count}."
