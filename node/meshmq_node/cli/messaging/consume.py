"""`meshmq consume`, which prints and acknowledges a queue's messages."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import click

import meshmq
from meshmq import topics, wire
from meshmq.errors import quoted
from meshmq_node.cli.common import event_loop, message_formats, prompts, quantities
from meshmq_node.cli.common.shared_options import subscribe_option
from meshmq_node.cli.common.stdout_writer import open_printer
from meshmq_node.cli.messaging import subscribe
from meshmq_node.cli.queues import replay
from meshmq_node.cli.queues.shared_commands import ENDPOINT, QUEUE
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.tools import output, target

_CREDIT = 256
_PEEK_COUNT = 1000
_PAUSE_S = 0.25


@click.command(
    epilog=output.examples(
        "meshmq consume orders",
        "meshmq consume orders --timeout 2 --json > orders.jsonl",
        "meshmq consume orders --selector \"country = 'uk'\" --count 1",
        "meshmq consume images --count 1 --raw > image.png",
        "meshmq consume orders --replay-from '2026-03-01 14:30'",
        "meshmq consume --temporary --subscribe 'orders/>'",
        "meshmq consume --endpoint audit --subscribe 'orders/>'",
    )
)
@click.argument("name", metavar="QUEUE", required=False)
@click.option("--endpoint", is_flag=True, help="QUEUE is a topic endpoint.")
@click.option("--temporary", is_flag=True, help="Make a queue that ends with this command.")
@subscribe_option("Fills a --temporary queue, or makes or changes an --endpoint.")
@click.option("--selector", metavar="SELECTOR", help="Take only the messages that match.")
@click.option("--replay", "replays", is_flag=True, help="First refill it from the replay log.")
@click.option("--replay-from", "from_ms", type=quantities.TIME, help="Replay from this time.")
@click.option("--replay-after", "after_id", metavar="ID", help="Replay after this message.")
@click.option("--replay-until", "until_ms", type=quantities.TIME, help="Replay up to this time.")
@click.option("--keep-existing", is_flag=True, help="Replay without emptying the queue.")
@prompts.yes_option
@subscribe.count_option
@subscribe.timeout_option
@click.option(
    "--no-ack",
    is_flag=True,
    help="Leave the messages in the queue, marked as redelivered. "
    f"Without --count, stop after {_PEEK_COUNT:,}.",
)
@subscribe.raw_option
@target.client_url_option
@output.json_option
def consume(
    name: str | None,
    endpoint: bool,
    temporary: bool,
    subscriptions: tuple[str, ...],
    selector: str | None,
    yes: bool,
    count: int | None,
    timeout: float | None,
    no_ack: bool,
    raw: bool,
    url: str,
    as_json: bool,
    **replay_flags: Any,
) -> None:
    """Print and acknowledge a queue's messages.

    Each is acknowledged only once it is printed. On an exclusive queue that has an active consumer,
    this one stands by, and takes over when that goes.
    """
    wanted = _replay_of(**replay_flags)
    if temporary and (name is not None or endpoint or wanted):
        raise click.UsageError("A --temporary queue takes no name, --endpoint or replay.")
    if not temporary and name is None:
        raise click.UsageError("Give a QUEUE, or --temporary.")
    if not temporary and len(subscriptions) > endpoint:
        raise click.UsageError("--subscribe goes with --temporary, or once with --endpoint.")
    if no_ack and (count or 0) > wire.CREDIT_MAX:
        raise click.UsageError(f"With --no-ack, --count can be at most {wire.CREDIT_MAX:,}.")
    request = subscribe.ReceiveOptions(count, timeout, message_formats.renderer(raw, as_json))
    client = target.connect(url)
    if name is not None:
        topics.check_queue_name(name)
        if wanted and not (yes or wanted.keep_existing):
            _confirm_replay(target.connect(url), name, endpoint)

    def bind(**options: Any) -> meshmq.Consumer:
        if name is None:
            return client.consume_temporary(*subscriptions, selector=selector, **options)
        options |= {"selector": selector, "replay": wanted or False}
        if endpoint:
            return client.consume_endpoint(name, *subscriptions, **options)
        return client.consume(name, **options)

    request.check_reached(event_loop.run(_consume(client, bind, request, acknowledge=not no_ack)))


def _replay_of(replays: bool, keep_existing: bool, **bounds: Any) -> meshmq.Replay | None:
    if not replays and all(bound is None for bound in bounds.values()):
        if keep_existing:
            raise click.UsageError("--keep-existing goes with --replay.")
        return None
    if bounds["from_ms"] is not None and bounds["after_id"] is not None:
        raise click.UsageError("Choose one of --replay-from and --replay-after.")
    return meshmq.Replay(**replay.request_of(keep_existing=keep_existing, **bounds))


def _confirm_replay(client: meshmq.Client, name: str, endpoint: bool) -> None:
    async def read_depth() -> int:
        async with client:
            handle = client.topic_endpoint(name) if endpoint else client.queue(name)
            return int((await handle.describe())["depth"])

    try:
        messages = output.counted(event_loop.run(read_depth()), "message")
    except meshmq.NotFound:
        return  # There is nothing to lose. Binding makes it, or says what is missing.
    consequence = f"{(ENDPOINT if endpoint else QUEUE).title(name)} holds {messages}"
    prompts.confirm(consequence, "Empty it and replay, dead-lettering what does not come back?")


class _ActivityReporter:
    """Says when the consumer stands by or takes over, but not when it starts active or closes."""

    def __init__(self) -> None:
        self.consumer: meshmq.Consumer | None = None
        self._was_active = True

    def __call__(self, *_: object) -> None:
        if self.consumer is not None and self.consumer.active != self._was_active:
            self._was_active = self.consumer.active
            active = f"Now active, in epoch {self.consumer.epoch}."
            output.note(active if self._was_active else "Standing by: not active for now.")


async def _consume(
    client: meshmq.Client,
    bind: Callable[..., meshmq.Consumer],
    request: subscribe.ReceiveOptions,
    *,
    acknowledge: bool,
) -> int:
    count = request.count if acknowledge else request.count or _PEEK_COUNT
    credit = min(count or _CREDIT, _CREDIT if acknowledge else wire.CREDIT_MAX)
    printer, notices, received = open_printer(), _ActivityReporter(), 0
    printed: deque[meshmq.Message] = deque()
    unacknowledged: list[meshmq.Message] = []
    # How much longer acknowledgements may be held back. It is a total over all waits, because a
    # slow trickle of messages could otherwise hold one past its acknowledgement time-out.
    ack_delay_left_s = _PAUSE_S

    async def acknowledge_printed() -> None:
        nonlocal ack_delay_left_s
        ack_delay_left_s = _PAUSE_S
        while printed:
            await printed.popleft().ack()

    async def next_message() -> meshmq.Message | None:
        nonlocal ack_delay_left_s
        timeout, started = request.timeout, time.monotonic()
        if printed and (timeout is None or timeout > ack_delay_left_s):
            message = await subscribe.next_within(consumer, max(ack_delay_left_s, 0))
            waited_s = time.monotonic() - started
            ack_delay_left_s -= waited_s
            if message:
                return message
            await acknowledge_printed()
            timeout = timeout and max(timeout - waited_s, 0)
        return await subscribe.next_within(consumer, timeout)

    async with client, bind(credit=credit, on_activity=notices) as consumer:
        output.note(f"Bound to {_label(consumer.queue)}.")
        await client.flush()  # The notice that it is active follows the reply to the bind.
        notices.consumer = consumer
        notices()
        try:
            while received != count and (message := await next_message()):
                unacknowledged.append(message)
                await printer.write(request.render(message))
                received += 1
                if acknowledge:
                    await printer.wait_until_read(is_counted=count is not None)
                    printed.append(unacknowledged.pop())
                # Each acknowledgement fetches one more message, and one beyond --count would go
                # back marked as redelivered. So the last ones wait for the end, or for a pause.
                if count is None or received + credit <= count:
                    await acknowledge_printed()
        finally:
            notices.consumer = None
            await acknowledge_printed()
            # Leaving with them would count towards max_redeliveries.
            for message in unacknowledged:
                await message.release()
    return received


def _label(queue: str) -> str:
    if (kind := kind_of(queue)) is QueueKind.TOPIC_ENDPOINT:
        return ENDPOINT.label(kind.short_name(queue))
    is_temporary = kind is QueueKind.TEMPORARY
    return f"temporary queue {quoted(queue)}" if is_temporary else QUEUE.label(queue)
