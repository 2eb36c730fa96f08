"""`meshmq subscribe` and `meshmq consume`."""

import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import click

import meshmq
from meshmq import topics, wire
from meshmq.errors import MeshMQError, Problem, quoted
from node.cli import output, printing, running, target

_CREDIT = 256
_PEEK_COUNT = 1000
_PAUSE_S = 0.25

_count_option = click.option(
    "--count", type=click.IntRange(1), metavar="N", help="Stop after N messages."
)
_timeout_option = click.option(
    "--timeout",
    type=running.Seconds(),
    help="Stop after this long without a message. If --count was not reached, fail.",
)
_raw_option = click.option(
    "--raw", is_flag=True, help="Write the bodies alone, byte for byte, to a file or a pipe."
)


@dataclass(frozen=True, slots=True)
class _Request:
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
@click.argument("subscriptions", nargs=-1, required=True, metavar="SUBSCRIPTION...")
@click.option("--reply", metavar="TEXT", help="Answer each request with this body.")
@_count_option
@_timeout_option
@_raw_option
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
    request = _Request(count, timeout, printing.renderer(raw, as_json))
    client = meshmq.connect(target.client_url(url))
    request.check_reached(running.run(_subscribe(client, subscriptions, request, reply)))


async def _subscribe(
    client: meshmq.Client, subscriptions: tuple[str, ...], request: _Request, reply: str | None
) -> int:
    printer, received = printing.Printer(), 0
    async with client, client.subscribe(*subscriptions) as stream:
        output.note(f"Subscribed to {', '.join(map(quoted, subscriptions))}.")
        try:
            while received != request.count and (message := await _next(stream, request.timeout)):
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


@click.command(
    epilog=output.examples(
        "meshmq consume orders",
        "meshmq consume orders --timeout 2 --json > orders.jsonl",
        "meshmq consume orders --count 1 --no-ack",
        "meshmq consume images --count 1 --raw > image.png",
    )
)
@click.argument("queue")
@_count_option
@_timeout_option
@click.option(
    "--no-ack",
    is_flag=True,
    help="Leave the messages in the queue, marked as redelivered. "
    f"Without --count, stop after {_PEEK_COUNT:,}.",
)
@_raw_option
@target.client_url_option
@output.json_option
def consume(
    queue: str,
    count: int | None,
    timeout: float | None,
    no_ack: bool,
    raw: bool,
    url: str,
    as_json: bool,
) -> None:
    """Print and acknowledge a queue's messages.

    Each is acknowledged only once it is printed. On an exclusive queue that has an active consumer,
    this one stands by, and takes over when that goes.
    """
    topics.check_queue_name(queue)
    if no_ack and (count or 0) > wire.CREDIT_MAX:
        raise click.UsageError(f"With --no-ack, --count can be at most {wire.CREDIT_MAX:,}.")
    request = _Request(count, timeout, printing.renderer(raw, as_json))
    client = meshmq.connect(target.client_url(url))
    request.check_reached(running.run(_consume(client, queue, request, acknowledge=not no_ack)))


async def _consume(
    client: meshmq.Client, queue: str, request: _Request, *, acknowledge: bool
) -> int:
    count = request.count if acknowledge else request.count or _PEEK_COUNT
    credit = min(count or _CREDIT, _CREDIT if acknowledge else wire.CREDIT_MAX)
    printer, received = printing.Printer(), 0
    held: deque[meshmq.Message] = deque()

    async def release() -> None:
        while held:
            await held.popleft().ack()

    async def next_message() -> meshmq.Message | None:
        timeout = request.timeout
        if held and (timeout is None or timeout > _PAUSE_S):
            if message := await _next(consumer, _PAUSE_S):
                return message
            await release()
            timeout = timeout and timeout - _PAUSE_S
        return await _next(consumer, timeout)

    async with client, client.consume(queue, credit=credit) as consumer:
        output.note(f"Bound to queue {quoted(queue)}.")
        try:
            while received != count and (message := await next_message()):
                await printer.write(request.render(message))
                received += 1
                if acknowledge:
                    await printer.taken()
                    held.append(message)
                # Each acknowledgement fetches one more message, and one beyond --count would go
                # back marked as redelivered. So the last ones wait for the end, or for a pause.
                if count is None or received + credit <= count:
                    await release()
        finally:
            await release()
    return received


async def _next(
    stream: meshmq.Consumer | meshmq.Subscription, timeout: float | None
) -> meshmq.Message | None:
    try:
        return await stream.receive(timeout)
    except TimeoutError:
        return None
