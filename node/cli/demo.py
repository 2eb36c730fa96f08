"""`meshmq demo`."""

import logging
import shutil
import tempfile

import click

from meshmq.addresses import is_loopback
from meshmq.errors import MeshMQError, Problem
from node.cli import output, running


@click.command(epilog=output.examples("meshmq demo", "meshmq demo --exit --json"))
@click.option("--exit", "then_exit", is_flag=True, help="Stop after the measurements.")
@click.option(
    "--host", default="127.0.0.1", metavar="HOST", show_default=True, help="A loopback address."
)
@output.json_option
def demo(then_exit: bool, host: str, as_json: bool) -> None:
    """Run three regions here, and cut a link and kill a node under load.

    It prints the counts, the routes and the pauses, and fails if anything was lost. Then it keeps
    serving, with the console, some traffic and commands to try, until Ctrl-C.
    """
    if not is_loopback(host):
        raise click.UsageError("The demo has no password, so --host must be a loopback address.")

    # `meshmq --help` imports this module, and should not wait for aiohttp.
    from node.demo.tour import Tour
    from node.local import LocalMesh

    logging.getLogger("meshmq").setLevel(logging.ERROR)  # Connections are lost on purpose.
    folder = tempfile.mkdtemp(prefix="meshmq-demo-")
    tour = Tour(LocalMesh(folder, host), keep_serving=not then_exit, as_json=as_json)
    keep_logs = False
    try:
        running.run(tour.run())
    except MeshMQError as error:
        keep_logs = True
        remedy = f"{error.problem.remedy} The nodes' logs are in {folder}.".lstrip()
        raise MeshMQError(Problem(error.code, error.problem.message, remedy)) from None
    finally:
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)
