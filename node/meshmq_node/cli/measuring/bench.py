"""`meshmq bench`, which measures a running mesh. The benchmark itself is in tools/bench/."""

from typing import Any

import click

from meshmq import wire
from meshmq_node.cli.common import event_loop, value_parsers
from meshmq_node.tools import output, target
from meshmq_node.tools.bench import runner, workload

_PUBLISHERS_MAX = 250  # Each takes two connections, and a shell often allows only 1,024 files.
# The default for bytes in flight. A node drops direct messages for a reader that is 16 MiB behind.
_USUAL_BYTES = 8_000_000
_BYTES_MAX = 64 * 2**20


def _body_bytes(text: str) -> int:
    if (count := value_parsers.body_size(text)) < workload.NUMBER_BYTES:
        raise ValueError(
            f"Use at least {workload.NUMBER_BYTES} bytes, which hold a message's number."
        )
    return count


@click.command(
    epilog=output.examples(
        "meshmq bench",
        "meshmq bench --url meshmq://eu1,eu2,eu3 --size 64KB --publishers 10",
        "meshmq bench --direct --latency",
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
    type=_body_bytes,
    default=str(workload.BODY_BYTES),
    show_default=True,
    metavar="SIZE",
    help="Of each body, such as 64KB.",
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
    type=click.IntRange(1, _PUBLISHERS_MAX),
    default=1,
    show_default=True,
    metavar="N",
    help="Each has its own topic, queue and consumer.",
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
    size: int,
    seconds: float,
    publishers: int,
    window: int | None,
    latency: bool,
    fill_replay_log: bool,
    url: str,
    consume_url: str | None,
    as_json: bool,
) -> None:
    """Measure a running mesh, and check every delivery.

    It uses temporary queues and topics of its own, but it does load the nodes fully.
    """
    if latency and window:
        raise click.UsageError("--latency sends one message at a time, so it takes no --window.")
    usual = publishers if latency else max(publishers, min(workload.WINDOW, _USUAL_BYTES // size))
    window = window or usual
    if window < publishers:
        raise click.UsageError(f"A --window of {window} is too small for {publishers} publishers.")
    if window * size > _BYTES_MAX:
        raise click.UsageError(
            f"{window:,} messages of {size:,} bytes in flight are over the limit of 64 MiB. "
            "Lower --window, --publishers or --size."
        )
    plan = runner.Plan(persistent, size, publishers, window, latency, fill_replay_log)
    urls = target.client_url(url), target.client_url(consume_url or url)
    report = event_loop.run(runner.run(plan, *urls, seconds, output.note))
    if as_json:
        output.say_json(report)
    else:
        _show(plan, report)


def _show(plan: runner.Plan, report: dict[str, Any]) -> None:
    kind = "persistent message" if plan.persistent else "direct message"
    output.say(
        f"{output.counted(report['messages'], kind)} of {plan.body_bytes:,} bytes in "
        f"{report['seconds']:.1f} s, from {output.counted(plan.publishers, 'publisher')} with "
        f"{plan.window:,} in flight. Each arrived once, whole and in order."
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
