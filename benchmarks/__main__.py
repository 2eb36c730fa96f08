"""`python -m benchmarks`."""

import asyncio
import logging
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

import click

from benchmarks import (
    disk,
    distance,
    failover,
    features,
    memory,
    mqtt,
    rabbitmq,
    replay,
    rules,
    scale,
    security,
    soak,
    stretched,
    subscriptions,
    throughput,
)
from benchmarks.results import BenchmarkFailed, Figure, Options, progress
from meshmq.errors import MeshMQError
from node.cli import output

BENCHMARKS: dict[str, Callable[[Options], Awaitable[list[Figure]]]] = {
    "throughput": throughput.run,
    "memory": memory.run,
    "failover": failover.run,
    "scale": scale.run,
    "disk": disk.run,
    "soak": soak.run,
    "distance": distance.run,
    "subscriptions": subscriptions.run,
    "stretched": stretched.run,
    "mqtt": mqtt.run,
    "replay": replay.run,
    "features": features.run,
    "rules": rules.run,
    "security": security.run,
}
_BY_DEFAULT = "throughput", "memory"
_WITH_PEER = "throughput", "failover", "mqtt"
_SIZES = {
    "rounds": "throughput, mqtt: rounds for each broker. Others: rounds or restarts, at most 3.",
    "round_seconds": "The length of a round. subscriptions: of ten rounds.",
    "failovers": "failover: kills, and as many freezes. distance, stretched: at most three.",
    "backlog": "memory, scale, replay: messages. scale goes on to ten times as many. "
    "features: scheduled ones, with a tenth as many keys and a hundredth as many queues.",
    "passing": "disk: messages that pass the old one.",
    "soak_seconds": "soak: its length.",
    "site_nodes": "distance, subscriptions: the nodes of each site.",
    "subscriptions": "subscriptions: how many are compared with ten.",
    "connections": "mqtt: how many are idle.",
    "load_seconds": "stretched: for how long the leader must hold under full load. "
    "security: the flood of bad logins, at most 20.",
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
    epilog=output.examples(
        "RABBITMQ_PREFIX=~/rabbitmq python -m benchmarks",
        "python -m benchmarks failover --failovers 3 --no-peer",
        "python -m benchmarks scale disk soak --json",
        "python -m benchmarks distance subscriptions stretched",
    ),
)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--no-peer", is_flag=True, help="Leave out other brokers, and their targets.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every sample.")
def main(names: tuple[str, ...], no_peer: bool, as_json: bool, **sizes: int) -> None:
    """Measure local nodes. With no names, run throughput and memory.

    Exits with status 1 if a target is missed or a benchmark fails.
    """
    names, options = names or _BY_DEFAULT, Options(with_peer=not no_peer, **sizes)
    if options.with_peer and set(names) & set(_WITH_PEER):
        try:
            rabbitmq.find_installation()
        except BenchmarkFailed as error:
            raise click.ClickException(str(error)) from None
    logging.getLogger("meshmq").setLevel(logging.ERROR)  # Lost connections are intended here.
    try:
        figures, errors = asyncio.run(_run_all(names, options))
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
    passed = not errors and not any(figure.is_missed for _, figure in figures)
    if as_json:
        documents = [_document(*each) for each in figures]
        output.say_json(
            {"passed": passed, "options": asdict(options), "figures": documents, "errors": errors}
        )
    else:
        output.say_table([("BENCHMARK", "FIGURE", "VALUE", "TARGET", ""), *map(_row, figures)])
        for name, reason in errors.items():
            output.say(f"{name} FAILED: {reason}")
    sys.exit(0 if passed else 1)


async def _run_all(
    names: tuple[str, ...], options: Options
) -> tuple[list[tuple[str, Figure]], dict[str, str]]:
    if task := asyncio.current_task():  # RabbitMQ would outlive an end that skipped the cleaning.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    figures: list[tuple[str, Figure]] = []
    errors = {}
    for name in names:
        progress(f"== {name}")
        try:
            figures += [(name, figure) for figure in await BENCHMARKS[name](options)]
        except (BenchmarkFailed, MeshMQError, OSError) as error:
            errors[name] = str(error) or type(error).__name__
            progress(f"{name} failed: {errors[name]}")
    return figures, errors


def _document(benchmark: str, figure: Figure) -> dict[str, Any]:
    met = not figure.is_missed if figure.target else None
    return {"benchmark": benchmark, **asdict(figure), "met": met}


def _row(entry: tuple[str, Figure]) -> tuple[str, ...]:
    benchmark, figure = entry
    is_whole = figure.value >= 100 or figure.value == int(figure.value)
    value = f"{figure.value:,.{0 if is_whole else 2}f} {figure.unit}"
    if figure.target is None:
        return benchmark, figure.name, value, "", ""
    relation, bound = figure.target
    verdict = "MISSED" if figure.is_missed else "met"
    return benchmark, figure.name, value, f"{relation} {bound:,g}", verdict


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
