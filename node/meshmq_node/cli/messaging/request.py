"""`meshmq request`, which sends a request and prints the reply."""

import os
from collections.abc import Callable
from typing import Any, BinaryIO

import click

import meshmq
from meshmq import topics
from meshmq_node.cli.common import event_loop, message_formats, message_input
from meshmq_node.cli.common.shared_options import content_type_option, property_option
from meshmq_node.cli.common.stdout_writer import open_printer
from meshmq_node.tools import output, target


@click.command(
    epilog=output.examples(
        "meshmq subscribe 'ping/>' --reply pong &",
        "meshmq request ping/us hello --timeout 2",
        "meshmq request quotes/eur --file question.json --raw > answer.json",
    )
)
@click.argument("topic")
@click.argument("body", required=False)
@click.option("--file", type=click.File("rb"), help="Read the body from this file, or - for input.")
@click.option("--persistent", is_flag=True, help="Store the request. The reply is still direct.")
@property_option
@content_type_option
@click.option(
    "--timeout",
    type=event_loop.Seconds(),
    default=10.0,
    help="How long to wait for a reply. [default: 10]",
)
@click.option("--raw", is_flag=True, help="Write the reply byte for byte, to a file or a pipe.")
@target.client_url_option
@output.json_option
def request(
    topic: str,
    body: str | None,
    file: BinaryIO | None,
    persistent: bool,
    pairs: tuple[str, ...],
    content_type: str | None,
    timeout: float,
    raw: bool,
    url: str,
    as_json: bool,
) -> None:
    """Send a request, and print the first reply from any site.

    The body is BODY, or --file, or else empty.
    """
    if body is not None and file is not None:
        raise click.UsageError("Give one body: as one argument in quotes, or with --file.")
    topics.encode_topic(topic)
    render = message_formats.renderer(raw, as_json, message_formats.as_body)
    options = {
        "timeout": timeout,
        "persistent": persistent,
        "properties": [message_input.property_of(pair) for pair in pairs],
        "content_type": content_type,
    }
    client = target.connect(url)
    content = message_input.read_body(file) if file or body == "-" else os.fsencode(body or "")
    event_loop.run(_ask(client, topic, content, options, render))


async def _ask(
    client: meshmq.Client,
    topic: str,
    body: bytes,
    options: dict[str, Any],
    render: Callable[[meshmq.Message], bytes],
) -> None:
    printer = open_printer()
    async with client:
        await printer.write(render(await client.request(topic, body, **options)))
