"""`meshmq publish`, which sends messages."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import click

import meshmq
from meshmq import topics, transaction_limits, units
from meshmq.envelope import PRIORITY_MAX
from meshmq.errors import MeshMQError, Problem, error_for, invalid
from meshmq_node.base.exchange_topics import topic_for
from meshmq_node.cli.common import event_loop, message_input, quantities
from meshmq_node.cli.common.shared_options import content_type_option, property_option
from meshmq_node.tools import output, target

_IN_FLIGHT_MAX = 1000
_IN_FLIGHT_BYTES_MAX = 32 * 2**20


@click.command(
    epilog=output.examples(
        "meshmq publish orders/uk/1 '{\"total\": 12}' --property country=uk",
        "meshmq publish --queue orders --file order.json",
        "meshmq publish --exchange orders order.created hello",
        "meshmq publish reminders/42 call --delay 2h --ttl 30m --priority 7",
        "meshmq publish orders/import --file orders.jsonl --lines --transaction",
        "date | meshmq publish clock/tick --direct",
        "meshmq publish orders/uk/1 test --count 1000 --mandatory --url meshmq://eu1,eu2,eu3",
    )
)
@click.argument("words", nargs=-1, metavar="TOPIC [BODY]")
@click.option("--queue", metavar="NAME", help="Send straight to this queue, and give no TOPIC.")
@click.option(
    "--exchange", metavar="NAME", help="Send to this exchange, with a routing key as TOPIC."
)
@click.option("--template", metavar="NAME", help="Build the topic with this, and give no TOPIC.")
@click.option("--file", type=click.File("rb"), help="Read the body from this file.")
@click.option("--lines", is_flag=True, help="Send each line that is not empty as a message.")
@click.option("--transaction", is_flag=True, help="Have all the messages accepted, or none.")
@click.option("--direct", is_flag=True, help="Deliver at most once, and wait for no receipt.")
@click.option("--mandatory", is_flag=True, help="Fail if the message matches no queue.")
@property_option
@content_type_option
@click.option("--key", metavar="KEY", help="For queues that order by key, or keep each key's last.")
@click.option(
    "--priority",
    type=click.IntRange(0, PRIORITY_MAX),
    metavar="N",
    help="Queues hand out the highest first. [default: 4]",
)
@click.option(
    "--ttl",
    "ttl_ms",
    type=quantities.FINITE_DURATION,
    help="How long it may wait in a queue, such as 30s.",
)
@click.option(
    "--delay", "delay_ms", type=quantities.FINITE_DURATION, help="Queues hold it back this long."
)
@click.option(
    "--deliver-at",
    "due_ms",
    type=quantities.TIME,
    help="Queues hold it back until this time. With no zone, it is local.",
)
@click.option("--count", type=click.IntRange(1), default=1, metavar="N", help="Send it N times.")
@click.option(
    "--timeout",
    type=event_loop.Seconds(),
    default=30.0,
    help="How long to wait for a receipt. [default: 30]",
)
@target.client_url_option
@output.json_option
def publish(
    words: tuple[str, ...],
    queue: str | None,
    exchange: str | None,
    template: str | None,
    file: BinaryIO | None,
    lines: bool,
    transaction: bool,
    direct: bool,
    mandatory: bool,
    pairs: tuple[str, ...],
    due_ms: int | None,
    count: int,
    timeout: float,
    url: str,
    as_json: bool,
    **header: Any,
) -> None:
    """Publish a message, and wait until the site has it on disk.

    The body is BODY, or --file, or else standard input.
    """
    if [queue, exchange, template].count(None) < 2:
        raise click.UsageError("Choose one of --queue, --exchange and --template.")
    if exchange is not None:
        if not words:
            raise click.UsageError("Give a routing key after --exchange NAME, or '' for none.")
        words = topic_for(exchange, words[0]), *words[1:]
    words = words if template is None else (template, *words)
    if queue is None and not words:
        raise click.UsageError("Give a TOPIC, or --queue NAME.")
    topic, *texts = words if queue is None else (topics.queue_topic(queue), *words)
    if len(texts) + (file is not None) > 1:
        raise click.UsageError("Give one body: as one argument in quotes, or with --file.")
    if direct and mandatory:
        raise click.UsageError("A --direct message gets no answer, so it cannot be --mandatory.")
    if direct and transaction:
        raise click.UsageError("A --transaction holds only persistent messages, not --direct ones.")
    if due_ms is not None and header["delay_ms"] is not None:
        raise click.UsageError("Choose one of --delay and --deliver-at.")
    topics.encode_topic(topic)
    options = {
        **({"persistent": False} if direct else {}),
        "mandatory": mandatory,
        "properties": [message_input.property_of(pair) for pair in pairs],
        "deliver_at": None if due_ms is None else units.format_time(due_ms),
        **header,
    }
    client = target.connect(url, timeout=timeout)
    body = os.fsencode(texts[0]) if texts and texts != ["-"] else message_input.read_body(file)
    bodies = [line for line in body.splitlines() if line] if lines else [body]
    if not bodies:
        raise invalid("body", "The input has no line to publish, so nothing was sent.")
    total = len(bodies) * count
    receipt = event_loop.run(
        _publish(client, topic, template, bodies, options, total, as_one=transaction)
    )
    if as_json:
        output.say_json({"published": total, **receipt._asdict()})
    else:
        output.say(_summary(receipt, total, topic))


async def _publish(
    client: meshmq.Client,
    topic: str,
    template: str | None,
    bodies: list[bytes],
    options: dict[str, Any],
    count: int,
    *,
    as_one: bool,
) -> meshmq.Receipt:
    """Send `count` messages, going round the bodies, and return the last receipt."""
    to_send = (bodies[number % len(bodies)] for number in range(count))
    async with client:
        where = topic if template is None else await client.topic_template(template)
        if as_one:
            async with client.transaction() as transaction:
                _add_all(partial(transaction.publish, where, **options), to_send)
            return transaction.receipts[-1]
        window = max(1, min(_IN_FLIGHT_MAX, _IN_FLIGHT_BYTES_MAX // (max(map(len, bodies)) + 1)))
        receipt = await _send_all(
            lambda: client.publish_nowait(where, next(to_send), **options), count, window
        )
        await client.flush()  # Direct messages have no receipt, so this proves their arrival.
        return receipt


def _add_all(add: Callable[[bytes], None], bodies: Iterator[bytes]) -> None:
    try:
        for body in bodies:
            add(body)
    except MeshMQError as error:
        problem = transaction_limits.refused(error.problem)
        if problem.code == "transaction-too-large":
            remedy = "Send fewer messages at a time, or leave out --transaction."
            problem = Problem(problem.code, problem.message, remedy)
        raise error_for(problem) from None


async def _send_all(
    send: Callable[[], "asyncio.Future[meshmq.Receipt]"], count: int, window: int
) -> meshmq.Receipt:
    """Return the last receipt. After a failure, what is in flight is still counted."""
    in_flight: deque[asyncio.Future[meshmq.Receipt]] = deque()
    accepted, failure = 0, None
    try:
        while in_flight or (failure is None and accepted < count):
            try:
                if failure is None and len(in_flight) < min(window, count - accepted):
                    in_flight.append(send())
                else:
                    receipt = await in_flight.popleft()
                    accepted += 1
            except MeshMQError as error:
                failure = failure or error.problem
    finally:
        for future in in_flight:
            future.cancel()
    if failure is None:
        return receipt
    progress = f"{accepted:,} of {count:,} messages were accepted. " if count > 1 else ""
    raise error_for(Problem(failure.code, progress + failure.message, failure.remedy))


def _summary(receipt: meshmq.Receipt, count: int, topic: str) -> str:
    if receipt.id is None:
        return f"Sent {output.counted(count, 'direct message')}."
    subject = receipt.id if count == 1 else f"{count:,} messages, the last as {receipt.id}"
    if not receipt.queues and not receipt.sites:
        if topic.startswith(topics.EXCHANGE_PREFIX):
            return f"Accepted {subject}. No queue got it: no binding matched, or no such exchange."
        return f"Accepted {subject}. It matched no queue, so only current subscribers get it."
    sites = f" and {output.counted(receipt.sites, 'other site')}" if receipt.sites else ""
    return f"Accepted {subject}, for {output.counted(receipt.queues, 'queue')}{sites}."
