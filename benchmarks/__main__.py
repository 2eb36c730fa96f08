"""The command `python -m benchmarks`, which runs benchmarks by name and prints their figures."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict

import click

from benchmarks import (
    cases,
    conditions,
    costs,
    disk,
    distance,
    eventload,
    failover,
    features,
    memory,
    mqtt,
    overload,
    remote_queue,
    replay,
    report,
    rules,
    scale,
    security,
    site,
    soak,
    standby,
    stretched,
    subscriptions,
    table,
    transactions,
)
from benchmarks.other_brokers import PeerPool
from benchmarks.results import BenchmarkFailed, Figure, Options, progress
from meshmq.errors import MeshMQError
from meshmq_node.tools import output

# The rows of the table are benchmarks too, which differ by sharing the other brokers.
BENCHMARKS: dict[str, Callable[[Options], Awaitable[list[Figure]]]] = {
    **conditions.PARTS,
    "sizes": cases.sizes,
    "queues": cases.queues,
    "costs": costs.run,
    "memory": memory.run,
    "failover": failover.run,
    "scale": scale.run,
    "disk": disk.run,
    "soak": soak.run,
    "distance": distance.run,
    "remote-queue": remote_queue.run,
    "subscriptions": subscriptions.run,
    "stretched": stretched.run,
    "standby": standby.run,
    "mqtt": mqtt.run,
    "replay": replay.run,
    "features": features.run,
    "rules": rules.run,
    "transactions": transactions.run,
    "security": security.run,
    **{name: load.run for name, load in overload.LOADS.items()},
}
_NAMES = [*table.ROWS, *BENCHMARKS]
_GROUPS = {
    "table": [*table.EVENTS, *table.BEST_CASE],
    "events": list(table.EVENTS),
    "best-case": list(table.BEST_CASE),
    "amqp091": list(table.AMQP_091),
    "conditions": list(conditions.PARTS),
    "cases": ["sizes", "queues", "costs"],
    "overload": list(overload.LOADS),
    "overload-amqp091": list(overload.AMQP_091_LOADS),
}
_SIZES = {
    "rounds": "table, amqp091, transactions: rounds for each case. "
    "Others: rounds or restarts, at most 3.",
    "round_seconds": "The length of a round. best-case, conditions: a third less. "
    "subscriptions: of ten rounds. transactions: 20,000 messages for each second.",
    "failovers": "failover: kills, and as many freezes. distance, standby, stretched: at most "
    "three.",
    "backlog": "memory, scale, replay, standby: messages. scale goes on to ten times as many. "
    "features: scheduled ones, with a tenth as many keys and a hundredth as many queues.",
    "passing": "disk: messages that pass the old one.",
    "soak_seconds": "soak: its length.",
    "site_nodes": "distance, remote-queue, standby, subscriptions: the nodes of each site.",
    "standby_nodes": "standby: its nodes, at most 3.",
    "subscriptions": "subscriptions: how many are compared with ten. "
    "many-subscriptions: with none.",
    "connections": "mqtt: how many are idle.",
    "load_seconds": "stretched: for how long the leader must hold under full load. "
    "security: the flood of bad logins, at most 20. overload: each flood, at most 10.",
    "load_percent": "overload: the size of each load.",
}


@click.command(
    params=[
        click.Option(
            [f"--{name.replace('_', '-')}"],
            type=click.IntRange(min=1),
            default=getattr(Options(), name),
            show_default=True,
            metavar="N",
            help=text,
        )
        for name, text in _SIZES.items()
    ],
    context_settings={"max_content_width": 100},
    epilog=f"Names: {', '.join(_NAMES)}.\n\n"
    + "".join(f"`{group}` is {', '.join(names)}.\n\n" for group, names in _GROUPS.items())
    + output.examples(
        "RABBITMQ_PREFIX=~/rabbitmq python -m benchmarks",
        "python -m benchmarks direct latency --meshmq build/compiled/bin/meshmq --no-peer",
        "python -m benchmarks conditions cases soak --json",
        "python -m benchmarks distance subscriptions stretched",
    ),
)
@click.argument("names", nargs=-1, type=click.Choice([*_GROUPS, *_NAMES]), metavar="[NAME]...")
@click.option(
    "--meshmq",
    "program",
    type=click.Path(exists=True, dir_okay=False, executable=True),
    help="The `meshmq` program to measure.  [default: that of this environment]",
)
@click.option("--no-peer", is_flag=True, help="Leave out other brokers, and their targets.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every sample.")
def main(
    names: tuple[str, ...], program: str | None, no_peer: bool, as_json: bool, **sizes: int
) -> None:
    """Measure local nodes. With no names, run `table`, which compares them with other brokers.

    Exits with status 1 if a target is missed or a benchmark fails.
    """
    chosen = [each for name in names or ["table"] for each in _GROUPS.get(name, [name])]
    options = Options(with_peer=not no_peer, **sizes)
    if program:
        site.PROGRAM.set([os.path.abspath(program)])
    eventload.allow_many_connections()
    logging.getLogger("meshmq").setLevel(logging.ERROR)  # Lost connections are intended here.
    try:
        missing = table.missing_peers(chosen) if options.with_peer else []
        missing += conditions.missing_libraries(chosen)
        for line in missing:
            progress(line)
        version = asyncio.run(site.version())
        figures, errors = asyncio.run(_run_all(chosen, options))
    except (BenchmarkFailed, OSError) as error:
        raise click.ClickException(str(error)) from None
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
    passed = not errors and not any(figure.is_missed for _, figure in figures)
    if as_json:
        documents = [report.document(*each) for each in figures]
        outcome = {"passed": passed, "version": version, "options": asdict(options)}
        output.say_json(outcome | {"figures": documents, "errors": errors, "missing": missing})
    else:
        output.say(version)
        report.show(figures)
        for name, reason in errors.items():
            output.say(f"{name} FAILED: {reason}")
        for line in missing:
            output.say(line)
    sys.exit(0 if passed else 1)


async def _run_all(
    names: list[str], options: Options
) -> tuple[list[tuple[str, Figure]], dict[str, str]]:
    # Turn SIGTERM into a cancellation, since RabbitMQ would keep running if the clean-up were
    # skipped.
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    figures: list[tuple[str, Figure]] = []
    errors = {}
    async with contextlib.aclosing(PeerPool()) as pool:
        for number, name in enumerate(names, 1):
            progress(f"== {name}, {number} of {len(names)}")
            try:
                figures += [(name, figure) for figure in await run_one(name, options, pool)]
            except (BenchmarkFailed, MeshMQError, OSError, EOFError) as error:
                errors[name] = str(error) or type(error).__name__
                progress(f"{name} failed: {errors[name]}")
                await pool.aclose()  # What a failed round left behind would spoil the next row.
    return figures, errors


async def run_one(name: str, options: Options, pool: PeerPool) -> list[Figure]:
    if name in table.ROWS:
        return await table.ROWS[name].run(options, pool)
    await pool.aclose()
    return await BENCHMARKS[name](options)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
