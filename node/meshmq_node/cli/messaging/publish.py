"""`meshmq publish`, which sends messages."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import click

import meshmq
from meshmq import topics, units
from meshmq.envelope import PRIORITY_MAX
from meshmq.errors import MeshMQError, Problem, error_for
from meshmq_node.cli.common import event_loop, message_input, quantities
from meshmq_node.cli.common.shared_options import content_type_option, property_option
from meshmq_node.tools import output, target

_IN_FLIGHT_MAX = 1000
_IN_FLIGHT_BYTES_MAX = 32 * 2**20


@click.command(
    epilog=output.examples(
        "meshmq publish orders/uk/1 '{\"total\": 12}' --property country=uk",
        "meshmq publish --queue orders --file order.json",
        "meshmq publish reminders/42 call --delay 2h --ttl 30m --priority 7",
        "date | meshmq publish clock/tick --direct",
        "meshmq publish orders/uk/1 test --count 1000 --mandatory --url meshmq://eu1,eu2,eu3",
    )
)
@click.argument("words", nargs=-1, metavar="TOPIC [BODY]")
@click.option("--queue", metavar="NAME", help="Send straight to this queue, and give no TOPIC.")
@click.option("--template", metavar="NAME", help="Build the topic with this, and give no TOPIC.")
@click.option("--file", type=click.File("rb"), help="Read the body from this file.")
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
    template: str | None,
    file: BinaryIO | None,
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
    if queue is not None and template is not None:
        raise click.UsageError("Choose one of --queue and --template.")
    words = words if template is None else (template, *words)
    if queue is None and not words:
        raise click.UsageError("Give a TOPIC, or --queue NAME.")
    topic, *texts = words if queue is None else (topics.queue_topic(queue), *words)
    if len(texts) + (file is not None) > 1:
        raise click.UsageError("Give one body: as one argument in quotes, or with --file.")
    if direct and mandatory:
        raise click.UsageError("A --direct message gets no answer, so it cannot be --mandatory.")
    if due_ms is not None and header["delay_ms"] is not None:
        raise click.UsageError("Choose one of --delay and --deliver-at.")
    topics.encode_topic(topic)
    options = {
        "persistent": not direct,
        "mandatory": mandatory,
        "properties": [message_input.property_of(pair) for pair in pairs],
        "deliver_at": None if due_ms is None else units.format_time(due_ms),
        **header,
    }
    client = target.connect(url, timeout=timeout)
    body = os.fsencode(texts[0]) if texts and texts != ["-"] else message_input.read_body(file)
    receipt = event_loop.run(_publish(client, topic, template, body, options, count))
    if as_json:
        output.say_json({"published": count, **receipt._asdict()})
    else:
        output.say(_summary(receipt, count))


async def _publish(
    client: meshmq.Client,
    topic: str,
    template: str | None,
    body: bytes,
    options: dict[str, Any],
    count: int,
) -> meshmq.Receipt:
    async with client:
        where = topic if template is None else await client.topic_template(template)
        send = partial(client.publish_nowait, where, body, **options)
        window = max(1, min(_IN_FLIGHT_MAX, _IN_FLIGHT_BYTES_MAX // (len(body) + 1)))
        receipt = await _send_all(send, count, window)
        await client.flush()  # Direct messages have no receipt, so this proves their arrival.
        return receipt


async def _send_all(
    send: Callable[[], "asyncio.Future[meshmq.Receipt]"], count: int, window: int
) -> meshmq.Receipt:
    """Return the last receipt. After a failure, what is in flight is still counted."""
    in_flight = deque(send() for _ in range(min(count, window)))
    accepted, failure = 0, None
    try:
        while in_flight:
            try:
                receipt = await in_flight.popleft()
                accepted += 1
                if failure is None and accepted + len(in_flight) < count:
                    in_flight.append(send())
            except MeshMQError as error:
                failure = failure or error.problem
    finally:
        for future in in_flight:
            future.cancel()
    if failure is None:
        return receipt
    progress = f"{accepted:,} of {count:,} messages were accepted. " if count > 1 else ""
    raise error_for(Problem(failure.code, progress + failure.message, failure.remedy))


def _summary(receipt: meshmq.Receipt, count: int) -> str:
    if receipt.id is None:
        return f"Sent {output.counted(count, 'direct message')}."
    subject = receipt.id if count == 1 else f"{count:,} messages, the last as {receipt.id}"
    if not receipt.queues and not receipt.sites:
        return f"Accepted {subject}. It matched no queue, so only current subscribers get it."
    sites = f" and {output.counted(receipt.sites, 'other site')}" if receipt.sites else ""
    return f"Accepted {subject}, for {output.counted(receipt.queues, 'queue')}{sites}."
