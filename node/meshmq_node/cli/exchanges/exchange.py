"""`meshmq exchange`, which manages exchanges and their bindings."""

import json
import os
from typing import Any

import click

from meshmq.errors import MeshMQError, Problem, quoted
from meshmq_node.cli.common import prompts
from meshmq_node.cli.common.resources import Resource
from meshmq_node.cli.common.shared_options import local_option, stacked
from meshmq_node.cli.exchanges import binding_text
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document

_COLUMNS = "name", "type", "bindings", "mesh", "internal", "auto_delete", "alternate"
_EXCHANGE = Resource(
    "exchange", "orders", _COLUMNS, lambda each: each | {"bindings": each["binding_count"]}
)

_common_options = stacked(target.http_url_option, output.json_option)
_setting_options = stacked(
    click.argument("name"),
    click.option(
        "--type",
        type=click.Choice(["direct", "fanout", "topic", "headers"]),
        help="How its bindings match. A new one is direct.",
    ),
    click.option(
        "--alternate",
        metavar="NAME",
        help="The exchange for what no binding takes, or '' for none.",
    ),
    click.option(
        "--mesh/--no-mesh",
        default=None,
        help="Share messages with the exchanges of this name at other sites.",
    ),
    click.option("--internal/--no-internal", default=None, help="Let no client publish to it."),
    click.option(
        "--auto-delete/--no-auto-delete", default=None, help="Delete it with its last binding."
    ),
    click.option(
        "--durable/--no-durable",
        default=None,
        help="What a client's declaration must say. Either way, it outlives restarts.",
    ),
    local_option,
    _common_options,
)
_binding_options = stacked(
    click.argument("name"),
    click.argument("destination"),
    click.option("--to-exchange", is_flag=True, help="DESTINATION is an exchange, not a queue."),
    click.option("--key", metavar="KEY", default="", help="The binding key, such as 'order.*'."),
    click.option(
        "--argument",
        "pairs",
        metavar="NAME=TEXT",
        multiple=True,
        help="A header to match, or x-match. NAME:=JSON gives a number, a boolean or null. "
        "May be repeated.",
    ),
    _common_options,
)


@click.group(
    commands=[each for each in _EXCHANGE.commands() if each.name == "list"],
    epilog=output.examples(
        "meshmq exchange create orders --type topic",
        "meshmq exchange bind orders billing --key 'order.*'",
        "meshmq publish --exchange orders order.created hello",
    ),
)
def exchange() -> None:
    """Manage AMQP 0-9-1's exchanges, and their bindings."""


@exchange.command(
    epilog=output.examples("meshmq exchange create orders --type topic --alternate unrouted --mesh")
)
@_setting_options
def create(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Create an exchange."""
    _EXCHANGE.create(name, _settings(flags), Api(url), as_json)


@exchange.command(epilog=output.examples("meshmq exchange update orders --mesh"))
@_setting_options
def update(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Change the settings that are given, and keep the others."""
    _EXCHANGE.update(name, _settings(flags), Api(url), as_json)


def _settings(flags: dict[str, Any]) -> Document:
    given = {key: value for key, value in flags.items() if value is not None}
    return given | ({"alternate": None} if given.get("alternate") == "" else {})


@exchange.command(epilog=output.examples("meshmq exchange show orders"))
@click.argument("name")
@_common_options
def show(name: str, url: str, as_json: bool) -> None:
    """Show an exchange's settings, and the bindings from it and to it."""
    api = Api(url)
    document = api.get(_EXCHANGE.path(name))
    if as_json:
        output.say_json(document)
        return
    leaving, entering = binding_text.fetch(api, source=name), binding_text.fetch(api, exchange=name)
    words = {True: "yes", False: "no", None: "-"}
    del document["binding_count"]
    output.say_table(
        [
            *((key.replace("_", " "), words.get(each, each)) for key, each in document.items()),
            *(("binding", binding_text.incoming(each)) for each in entering),
            *(("binding", binding_text.outgoing(each)) for each in leaving),
        ]
    )


@exchange.command(epilog=output.examples("meshmq exchange delete orders --if-unused"))
@click.argument("name")
@click.option("--if-unused", is_flag=True, help="Fail if a binding leads from it.")
@prompts.yes_option
@_common_options
def delete(name: str, if_unused: bool, yes: bool, url: str, as_json: bool) -> None:
    """Delete an exchange, and the bindings from it and to it. Queues keep their messages."""
    api, path = Api(url), _EXCHANGE.path(name)
    others = prompts.dependents_of(api, path).rstrip()
    is_asked = not (yes or if_unused) and os.isatty(0)  # No message is lost, so a script may go on.
    if others and is_asked:
        prompts.confirm(others.removesuffix("."), f"Delete {_EXCHANGE.label(name)}?")
    document = api.request("DELETE", path + "?if_unused=true" * if_unused)
    if others and not is_asked:
        output.note(others)
    output.say_change(document, f"Deleted {_EXCHANGE.label(name)}.", as_json)


@exchange.command(
    epilog=output.examples(
        "meshmq exchange bind orders billing --key 'order.*'",
        "meshmq exchange bind orders audit --to-exchange --key '#'",
        "meshmq exchange bind amq.headers big --argument region=eu --argument size:=3",
    )
)
@_binding_options
def bind(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Add a binding from the exchange NAME to the queue DESTINATION."""
    document = Api(url).request("POST", f"{_EXCHANGE.path(name)}/bind", _binding(**flags))
    verb = "Added a" if document["changed"] else "There is already a"
    output.say_change(document, f"{verb} {_words(document)}.", as_json)


@exchange.command(epilog=output.examples("meshmq exchange unbind orders billing --key 'order.*'"))
@_binding_options
def unbind(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Remove the binding that has just this key and these arguments. Its queue's messages stay."""
    document = Api(url).request("POST", f"{_EXCHANGE.path(name)}/unbind", _binding(**flags))
    if not document["changed"]:
        message = f"There is no {_words(document)}. Nothing was changed."
        remedy = "`meshmq exchange bindings` lists them, with their keys and arguments."
        raise MeshMQError(Problem("binding-not-found", message, remedy))
    output.say_change(document, f"Removed the {_words(document)}.", as_json)


def _binding(destination: str, to_exchange: bool, key: str, pairs: tuple[str, ...]) -> Document:
    arguments = dict(map(_argument, pairs))
    return {"exchange" if to_exchange else "queue": destination, "key": key, "arguments": arguments}


def _argument(pair: str) -> tuple[str, object]:
    name, equals, value = pair.partition("=")
    if not (name.removesuffix(":") and equals):
        raise click.UsageError(f"Write --argument as NAME=TEXT or NAME:=JSON, not {quoted(pair)}.")
    try:
        return name.removesuffix(":"), json.loads(value) if name.endswith(":") else value
    except (ValueError, RecursionError):
        raise click.UsageError(f"{quoted(value)} is not JSON. For text, write NAME=TEXT.") from None


def _words(binding: Document) -> str:
    return f"binding from exchange {quoted(binding['source'])} {binding_text.outgoing(binding)}"


@exchange.command(
    epilog=output.examples("meshmq exchange bindings", "meshmq exchange bindings --queue billing")
)
@click.argument("name", required=False)
@click.option("--queue", metavar="NAME", help="Only those that lead to this queue.")
@_common_options
def bindings(name: str | None, queue: str | None, url: str, as_json: bool) -> None:
    """List all the bindings, or those from the exchange NAME."""
    api = Api(url)
    if name is not None:
        api.get(_EXCHANGE.path(name))  # A mistyped name must not look like one with no bindings.
    found = binding_text.fetch(api, source=name, queue=queue)
    if as_json:
        output.say_json({"bindings": found})
    else:
        binding_text.print_list(found)
