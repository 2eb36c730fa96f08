"""`meshmq drill`, which checks deliveries while nodes fail. The drill is in tools/drill/."""

import logging
import secrets
from itertools import zip_longest

import click
from click.core import ParameterSource

from meshmq_node.cli.common import event_loop
from meshmq_node.cli.common.platforms import require_posix
from meshmq_node.cli.measuring.temporary_folder import TemporaryFolder
from meshmq_node.tools import output, target
from meshmq_node.tools.drill.report import Report, TransactionReport
from meshmq_node.tools.drill.schedule import STRETCH

_MESSAGES_MAX = 10_000_000  # They fit a queue of the default size.


@click.command(
    epilog=output.examples(
        "meshmq drill",
        "meshmq drill --seconds 600 --seed 7 --json",
        "meshmq drill --transactions",
        "meshmq drill --url meshmq://eu1,eu2,eu3 --seconds 300",
        "meshmq drill --url http://eu1:8080 --url http://us1:8080",
    )
)
@click.option(
    "--seconds",
    type=event_loop.Seconds(),
    default=60,
    show_default=True,
    help="How long to run. In its own mesh, the first four faults always finish, and the "
    "loss of a region follows.",
)
@click.option("--seed", type=int, metavar="S", help="Chooses the faults. By default, a random one.")
@click.option(
    "--transactions",
    is_flag=True,
    help="Instead, check that a worker which uses transactions moves each message exactly once, "
    "while it and the nodes are killed.",
)
@click.option(
    "--messages",
    type=click.IntRange(1, _MESSAGES_MAX),
    default=100_000,
    show_default=True,
    metavar="N",
    help=f"With --transactions: how many to move. There is a kill for every {STRETCH:,}.",
)
@click.option(
    "--url",
    "urls",
    metavar="URL",
    multiple=True,
    help="Test a running site, and cause no faults: meshmq://[admin:PASSWORD@]HOST,HOST,... or "
    "http://HOST:PORT. Repeat it for each site. The password may be in MESHMQ_ADMIN_PASSWORD.",
)
@click.option(
    "--http-port",
    type=click.IntRange(1, 65_535),
    metavar="PORT",
    help=f"The HTTP port of the hosts in a meshmq:// URL.  [default: {target.HTTP_PORT}]",
)
@click.option(
    "--http-url",
    "http_urls",
    metavar="URL",
    multiple=True,
    help="Where a site's HTTP API is, if not at those hosts. One for each --url.",
)
@output.json_option
def drill(
    seconds: float,
    seed: int | None,
    transactions: bool,
    messages: int,
    urls: tuple[str, ...],
    http_port: int | None,
    http_urls: tuple[str, ...],
    as_json: bool,
) -> None:
    """Check that no accepted message is lost, repeated or reordered while nodes fail.

    It starts two linked sites on this machine, and runs numbered messages through kills, freezes,
    cut links and wiped disks. Then it destroys a region and promotes its standby, in sync and in
    async. With --url it runs only the load and the checks, in queues of its own, while you cause
    the faults. It exits with status 1 on any violation.
    """
    if transactions and urls:
        raise click.UsageError("--transactions kills nodes of its own, so it takes no --url.")
    if transactions and _is_given("seconds"):
        raise click.UsageError("With --transactions, --messages sets the length, not --seconds.")
    if not transactions and _is_given("messages"):
        raise click.UsageError("--messages goes with --transactions.")
    if urls and seed is not None:
        raise click.UsageError("With --url the drill causes no faults, so it takes no --seed.")
    if not urls and (http_port or http_urls):
        raise click.UsageError("--http-port and --http-url go with --url.")
    if http_urls and len(http_urls) != len(urls):
        raise click.UsageError("Give one --http-url for each --url, in the same order.")
    logging.getLogger("meshmq").setLevel(logging.ERROR)  # Connections are lost on purpose.
    report: Report | TransactionReport
    if urls:
        pairs = list(zip_longest(urls, http_urls))
        report = _on_existing_mesh(pairs, http_port or target.HTTP_PORT, seconds, as_json)
    else:
        seed = secrets.randbelow(10**6) if seed is None else seed
        report = _on_local_mesh(seed, seconds, messages if transactions else None)
        _show(report, as_json)
    if not report.passed:
        raise click.exceptions.Exit(1)


def _is_given(option: str) -> bool:
    return click.get_current_context().get_parameter_source(option) is not ParameterSource.DEFAULT


def _on_local_mesh(seed: int, seconds: float, to_move: int | None) -> Report | TransactionReport:
    require_posix("Without --url the drill runs nodes, so it")
    # `meshmq --help` should not wait for aiohttp.
    from meshmq_node.tools.drill import local_mesh, transactions

    with TemporaryFolder("drill") as temporary:
        report: Report | TransactionReport
        if to_move is None:
            report = event_loop.run(local_mesh.run(temporary.folder, seconds, seed, output.note))
        else:
            report = event_loop.run(transactions.run(temporary.folder, to_move, seed, output.note))
        temporary.is_kept = not report.passed
        report.logs = str(temporary.folder) if temporary.is_kept else None
        return report


def _on_existing_mesh(
    urls: list[tuple[str, str | None]], http_port: int, seconds: float, as_json: bool
) -> Report:
    from meshmq_node.tools.drill import existing_mesh
    from meshmq_node.tools.drill.sites import find_site

    async def run() -> Report:
        sites = [await find_site(url, http_url, http_port) for url, http_url in urls]
        return await existing_mesh.run(
            sites, seconds, output.note, lambda each: _show(each, as_json)
        )

    return event_loop.run(run())


def _show(report: Report | TransactionReport, as_json: bool) -> None:
    if as_json:
        output.say_json(report.document())
        return
    output.say()
    for table in report.tables():
        output.say_table(table)
        output.say()
    for problem in report.problems:
        output.say(problem)
    if report.logs:
        output.say(f"The nodes' logs and data are in {report.logs}.")
    seed = "" if report.seed is None else f", with seed {report.seed}"
    output.say(f"{'PASSED' if report.passed else 'FAILED'} after {report.seconds:.0f} s{seed}.")
