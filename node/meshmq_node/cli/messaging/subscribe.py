"""`meshmq subscribe`, and what `meshmq consume` shares with it."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import click

import meshmq
from meshmq import topics
from meshmq.errors import MeshMQError, Problem, quoted
from meshmq_node.cli.common import event_loop, message_formats
from meshmq_node.cli.common.stdout_writer import open_printer
from meshmq_node.tools import output, target

count_option = click.option(
    "--count", type=click.IntRange(1), metavar="N", help="Stop after N messages."
)
timeout_option = click.option(
    "--timeout",
    type=event_loop.Seconds(),
    help="Stop after this long without a message. If --count was not reached, fail.",
)
raw_option = click.option(
    "--raw", is_flag=True, help="Write the bodies alone, byte for byte, to a file or a pipe."
)


@dataclass(frozen=True, slots=True)
class ReceiveOptions:
    count: int | None
    timeout: float | None
    render: Callable[[meshmq.Message], bytes]

    def check_reached(self, received: int) -> None:
        if self.count is not None and received < self.count:
            message = f"{received:,} of {self.count:,} messages came, then none for "
            remedy = "Allow a longer --timeout, or ask for a smaller --count."
            raise MeshMQError(Problem("timed-out", f"{message}{self.timeout:g} s.", remedy))


@click.command(
    epilog=output.examples(
        "meshmq subscribe 'orders/>'",
        "meshmq subscribe 'orders/*/1' 'prices/eu*' --count 10 --timeout 60 --json",
        "meshmq subscribe '#share/workers/ping/>' --reply pong",
    )
)
@click.argument("subscriptions", nargs=-1, required=True, type=str.strip, metavar="SUBSCRIPTION...")
@click.option("--reply", metavar="TEXT", help="Answer each request with this body.")
@count_option
@timeout_option
@raw_option
@target.client_url_option
@output.json_option
def subscribe(
    subscriptions: tuple[str, ...],
    reply: str | None,
    count: int | None,
    timeout: float | None,
    raw: bool,
    url: str,
    as_json: bool,
) -> None:
    """Print matching messages as they are published.

    Each comes at most once, and only while this command is connected. Quote a subscription, since
    * and > mean something to the shell.
    """
    for subscription in subscriptions:
        topics.check_subscription(subscription)
    request = ReceiveOptions(count, timeout, message_formats.renderer(raw, as_json))
    client = target.connect(url)
    request.check_reached(event_loop.run(_subscribe(client, subscriptions, request, reply)))


async def _subscribe(
    client: meshmq.Client,
    subscriptions: tuple[str, ...],
    request: ReceiveOptions,
    reply: str | None,
) -> int:
    printer, received = open_printer(), 0
    async with client, client.subscribe(*subscriptions) as stream:
        output.note(f"Subscribed to {', '.join(map(quoted, subscriptions))}.")
        try:
            while received != request.count and (
                message := await next_within(stream, request.timeout)
            ):
                if reply is not None and message.reply_to is not None:
                    await _answer(message, reply)
                await printer.write(request.render(message))
                received += 1
        finally:
            if stream.dropped:
                dropped = output.counted(stream.dropped, "message")
                output.note(f"Dropped {dropped} that came faster than the output took them.")
    return received


async def _answer(message: meshmq.Message, reply: str) -> None:
    try:
        await message.reply(os.fsencode(reply))
    except meshmq.InvalidInput as error:  # One sender's bad reply address must not end the service.
        output.note(f"Could not answer a request on {quoted(message.topic)}. {error}")


async def next_within(
    stream: meshmq.Consumer | meshmq.Subscription, timeout: float | None
) -> meshmq.Message | None:
    try:
        return await stream.receive(timeout)
    except TimeoutError:
        return None
