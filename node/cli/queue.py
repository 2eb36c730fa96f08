"""`meshmq queue`."""

import os
from typing import Any

import click

from meshmq import topics
from meshmq.errors import MeshMQError, Problem, quoted
from node.cli import limits, output, target
from node.cli.api import Api, Document, path_of

_access_option = click.option(
    "--access",
    type=click.Choice(["exclusive", "non-exclusive"]),
    help="One active consumer, as a new queue has, or consumers that take turns.",
)
_max_bytes_option = click.option(
    "--max-bytes",
    type=limits.SIZE,
    help="Refuse publishers beyond this size, or 'none'. A new queue has 5GB.",
)
_max_messages_option = click.option(
    "--max-messages",
    type=limits.COUNT,
    help="Refuse publishers beyond this depth, or 'none', as a new queue has.",
)
_subscriptions_argument = click.argument(
    "subscriptions", nargs=-1, required=True, metavar="SUBSCRIPTION..."
)


@click.group(
    epilog=output.examples(
        "meshmq queue create orders --subscribe 'orders/>'",
        "meshmq queue list --url http://eu1:8080",
    )
)
def queue() -> None:
    """Create, inspect, change and delete queues."""


@queue.command(
    epilog=output.examples(
        "meshmq queue create orders --subscribe 'orders/>' --subscribe '!orders/test/>'",
        "meshmq queue create jobs --access non-exclusive --max-bytes 500MB",
    )
)
@click.argument("name")
@click.option(
    "--subscribe",
    "--subscription",
    "subscriptions",
    metavar="SUBSCRIPTION",
    multiple=True,
    help="Topics that fill the queue. May be repeated.",
)
@_access_option
@_max_bytes_option
@_max_messages_option
@target.http_url_option
@output.json_option
def create(
    name: str, subscriptions: tuple[str, ...], url: str, as_json: bool, **flags: Any
) -> None:
    """Create a queue.

    One that exists is never changed. That is an error only if it lacks something that is asked for.
    """
    api, path, settings = Api(url), _path(name), limits.settings(flags)
    try:
        existing = api.get(path)
    except MeshMQError as error:
        if error.code != "queue-not-found":
            raise
        created = api.request("PUT", path, settings | {"subscriptions": subscriptions})
        _print_change(created, f"Created queue {quoted(name)}.", as_json)
        return
    different = [key for key, value in settings.items() if existing[key] != value]
    if not set(subscriptions) <= set(existing["subscriptions"]):
        different.append("subscriptions")
    if different:
        message = f"Queue {quoted(name)} exists with other {' and '.join(different)}."
        remedy = "Change it with `meshmq queue update` or `meshmq queue subscribe`."
        raise MeshMQError(Problem("queue-exists", f"{message} Nothing was changed.", remedy))
    _print_change(existing, f"Queue {quoted(name)} exists already, and is unchanged.", as_json)


@queue.command("list", epilog=output.examples("meshmq queue list", "meshmq queue list --json"))
@target.http_url_option
@output.json_option
def list_queues(url: str, as_json: bool) -> None:
    """List the queues, with their depths."""
    document = Api(url).get("/api/v1/queues")
    if as_json:
        output.say_json(document)
        return
    rows: list[list[object]] = [["NAME", "ACCESS", "DEPTH", "BYTES", "CONSUMERS", "SUBSCRIPTIONS"]]
    for each in document["queues"]:
        counts = each["depth"], each["bytes"], len(each["consumers"]), len(each["subscriptions"])
        rows.append([each["name"], each["access"], *(f"{count:,}" for count in counts)])
    output.say_table(rows)


@queue.command(epilog=output.examples("meshmq queue show orders"))
@click.argument("name")
@target.http_url_option
@output.json_option
def show(name: str, url: str, as_json: bool) -> None:
    """Show a queue's settings, depth and consumers."""
    document = Api(url).get(_path(name))
    if as_json:
        output.say_json(document)
        return
    rows = [(key, document[key]) for key in ("name", "tenant", "access")]
    for key in ("depth", "in_flight", "bytes", "max_messages", "max_bytes", "epoch"):
        rows.append((key.replace("_", " "), limits.shown(document[key])))
    rows += [("subscription", each) for each in document["subscriptions"]]
    for consumer in document["consumers"]:
        state = f"{consumer['in_flight']:,} in flight" if consumer["active"] else "standing by"
        rows.append(("consumer", f"{consumer['client_id']} on {consumer['node']}, {state}"))
    output.say_table(rows)


@queue.command(
    epilog=output.examples("meshmq queue update orders --max-messages 100000 --max-bytes none")
)
@click.argument("name")
@_access_option
@_max_bytes_option
@_max_messages_option
@target.http_url_option
@output.json_option
def update(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Change the settings that are given, and keep the others."""
    if not (settings := limits.settings(flags)):
        raise click.UsageError("Give --access, --max-bytes or --max-messages.")
    document = Api(url).request("PATCH", _path(name), settings)
    _print_change(document, f"Updated queue {quoted(name)}.", as_json)


@queue.command(epilog=output.examples("meshmq queue subscribe orders 'returns/>' '!returns/test'"))
@click.argument("name")
@_subscriptions_argument
@target.http_url_option
@output.json_option
def subscribe(name: str, subscriptions: tuple[str, ...], url: str, as_json: bool) -> None:
    """Add subscriptions to a queue. One that starts with ! is an exception."""
    document = Api(url).request("PATCH", _path(name), {"add_subscriptions": subscriptions})
    _print_change(document, _count_subscriptions(document), as_json)


@queue.command(epilog=output.examples("meshmq queue unsubscribe orders 'returns/>'"))
@click.argument("name")
@_subscriptions_argument
@target.http_url_option
@output.json_option
def unsubscribe(name: str, subscriptions: tuple[str, ...], url: str, as_json: bool) -> None:
    """Remove subscriptions from a queue. Its messages stay."""
    api, path = Api(url), _path(name)
    present = api.get(path)["subscriptions"]
    for subscription in subscriptions:
        if subscription not in present:
            output.note(f"Queue {quoted(name)} had no subscription {quoted(subscription)}.")
    document = api.request("PATCH", path, {"remove_subscriptions": subscriptions})
    _print_change(document, _count_subscriptions(document), as_json)


@queue.command(
    epilog=output.examples("meshmq queue delete orders", "meshmq queue delete orders --yes")
)
@click.argument("name")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@target.http_url_option
@output.json_option
def delete(name: str, yes: bool, url: str, as_json: bool) -> None:
    """Delete a queue and its messages, after asking."""
    api, path = Api(url), _path(name)
    if not yes:
        _confirm_deletion(name, api.get(path)["depth"])
    document = api.request("DELETE", path)
    messages = output.counted(document["deleted_messages"], "message")
    _print_change(document, f"Deleted queue {quoted(name)} and {messages}.", as_json)


def _confirm_deletion(name: str, depth: int) -> None:
    holding = f"Queue {quoted(name)} holds {output.counted(depth, 'message')}"
    if not os.isatty(0):
        message = f"{holding}, and there is no terminal to ask on. Nothing was deleted."
        raise MeshMQError(Problem("not-confirmed", message, "Pass --yes to delete it."))
    if not click.confirm(f"{holding}. Delete it for good?", err=True):
        raise MeshMQError(Problem("not-confirmed", "Nothing was deleted."))


def _path(name: str) -> str:
    topics.check_queue_name(name)
    return path_of("queues", name)


def _count_subscriptions(document: Document) -> str:
    count = output.counted(len(document["subscriptions"]), "subscription")
    return f"Queue {quoted(document['name'])} has {count}."


def _print_change(document: Document, summary: str, as_json: bool) -> None:
    if as_json:
        output.say_json(document)
    else:
        output.say(summary)
    if pending := document.get("pending_sites"):
        output.note(
            f"Warning: not yet in effect at {', '.join(pending)}. Until it is, what is published "
            "there follows the earlier subscriptions. See `meshmq status`."
        )
