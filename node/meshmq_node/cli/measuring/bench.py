"""`meshmq bench`, which measures a running mesh. The benchmark itself is in tools/bench/."""

import gc
from typing import Any

import click

from meshmq import wire
from meshmq_node.cli.common import event_loop, value_parsers
from meshmq_node.tools import output, target
from meshmq_node.tools.bench import runner, shapes, workload

_PUBLISHERS = 100
_SUBSCRIBERS = 10
_BODY_BYTES = 200, 1200
_CLIENTS_MAX = 500  # Of each kind. A shell often allows only 1,024 open files.
# The default for bytes in flight. A node drops direct messages for a reader that is 16 MiB behind.
_USUAL_BYTES = 8_000_000
_BYTES_MAX = 64 * 2**20
# With Python's own threshold, the collector would go through the messages in flight all the time.
_OBJECTS_PER_COLLECTION = 100_000


def _body_sizes(text: str) -> tuple[int, int]:
    """Return the least and the most bytes, from one size or from a range such as 200-1KB."""
    first, dash, last = text.partition("-")
    ends = (first, last) if first and dash else (text, text)
    least, most = map(value_parsers.body_size, ends)
    if least < shapes.NUMBER_BYTES:
        raise ValueError(
            f"Use at least {shapes.NUMBER_BYTES} bytes, which hold a message's number."
        )
    if least > most:
        raise ValueError("Put the smaller size first, as in 200-1200.")
    return least, most


@click.command(
    epilog=output.examples(
        "meshmq bench",
        "meshmq bench --url meshmq://eu1,eu2,eu3 --size 64KB --publishers 10",
        "meshmq bench --direct --latency",
        "meshmq bench --one-topic",
        "meshmq bench --url meshmq://eu1 --consume-url meshmq://us1 --window 30000",
    )
)
@click.option(
    "--persistent/--direct",
    default=True,
    help="Which kind of message to publish. [default: persistent]",
)
@click.option(
    "--size",
    type=_body_sizes,
    metavar="SIZE",
    help="Of each body, such as 64KB, or a range.  "
    f"[default: {_BODY_BYTES[0]}-{_BODY_BYTES[1]}, or {workload.BODY_BYTES} with --one-topic]",
)
@click.option(
    "--seconds",
    type=event_loop.Seconds(),
    default=10,
    show_default=True,
    help="How long to publish.",
)
@click.option(
    "--publishers",
    type=click.IntRange(1, _CLIENTS_MAX),
    metavar="N",
    help=f"Each has its own connection.  [default: {_PUBLISHERS}, or fewer to fit the window; "
    "1 with --one-topic or --latency]",
)
@click.option(
    "--subscribers",
    type=click.IntRange(1, _CLIENTS_MAX),
    metavar="N",
    help="Each takes a share by a wildcard, through its own queue unless --direct.  "
    f"[default: {_SUBSCRIBERS}]",
)
@click.option(
    "--one-topic",
    is_flag=True,
    help="Measure the best case: each publisher has one topic, and a subscriber of its own.",
)
@click.option(
    "--window",
    type=click.IntRange(1, wire.CREDIT_MAX),
    metavar="N",
    help=f"Messages in flight, in all.  [default: {workload.WINDOW}, or fewer to stay within 8MB]",
)
@click.option("--latency", is_flag=True, help="Send one at a time, and time each to its delivery.")
@click.option(
    "--fill-replay-log", is_flag=True, help="Run even if a replay log would keep the messages."
)
@target.client_url_option
@click.option("--consume-url", metavar="URL", help="Consume at another node, or another site.")
@output.json_option
def bench(
    persistent: bool,
    size: tuple[int, int] | None,
    seconds: float,
    publishers: int | None,
    subscribers: int | None,
    one_topic: bool,
    window: int | None,
    latency: bool,
    fill_replay_log: bool,
    url: str,
    consume_url: str | None,
    as_json: bool,
) -> None:
    """Measure a running mesh, and check every delivery.

    The traffic is shaped like business events: many publishers, a new topic in every message, and
    bodies of many sizes. It uses temporary queues and topics of its own, but it does load the nodes
    fully.
    """
    if latency and window:
        raise click.UsageError("--latency sends one message at a time, so it takes no --window.")
    if one_topic and subscribers:
        raise click.UsageError(
            "--one-topic gives each publisher a subscriber, so it takes no --subscribers."
        )
    least, most = size or ((workload.BODY_BYTES,) * 2 if one_topic else _BODY_BYTES)
    usual = max(1, min(workload.WINDOW, _USUAL_BYTES // most))
    publishers = publishers or (1 if one_topic or latency else min(_PUBLISHERS, window or usual))
    subscribers = publishers if one_topic else subscribers or _SUBSCRIBERS
    window = window or (publishers if latency else max(publishers, usual))
    if window < publishers:
        raise click.UsageError(f"A --window of {window} is too small for {publishers} publishers.")
    if window * (mean := (least + most) // 2) > _BYTES_MAX:
        raise click.UsageError(
            f"{window:,} messages of {mean:,} bytes in flight are over the limit of 64 MiB. "
            "Lower --window, --publishers or --size."
        )
    shape = one_topic, least, most, publishers, subscribers
    plan = runner.Plan(persistent, *shape, window, latency, fill_replay_log)
    urls = target.client_url(url), target.client_url(consume_url or url)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    report = event_loop.run(runner.run(plan, *urls, seconds, output.note))
    if as_json:
        output.say_json(report)
    else:
        _show(plan, report)


def _show(plan: runner.Plan, report: dict[str, Any]) -> None:
    kind = "persistent message" if plan.persistent else "direct message"
    sizes = " to ".join(f"{size:,}" for size in sorted({plan.body_bytes_min, plan.body_bytes_max}))
    topics = "one topic for each publisher" if plan.one_topic else "a new topic in each message"
    output.say(
        f"{output.counted(report['messages'], kind)} of {sizes} bytes in "
        f"{report['seconds']:.1f} s, from {output.counted(plan.publishers, 'publisher')} to "
        f"{output.counted(plan.subscribers, 'subscriber')}, with {topics} and {plan.window:,} in "
        "flight. Each arrived once, whole and in order."
    )
    output.say(
        f"{report['messages_per_second']:,.0f} messages a second, "
        f"{report['megabytes_per_second']:,.2f} MB a second"
    )
    if plan.latency:
        output.say(
            f"From publish to delivery: p50 {report['p50_ms']:g} ms, p99 {report['p99_ms']:g} ms, "
            f"at most {report['max_ms']:g} ms"
        )
