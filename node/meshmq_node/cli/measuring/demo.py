"""`meshmq demo`, which runs three sites on this machine. The demo itself is in tools/demo/."""

import logging

import click

from meshmq.addresses import is_loopback
from meshmq_node.cli.common import event_loop
from meshmq_node.cli.common.platforms import require_posix
from meshmq_node.cli.measuring.temporary_folder import TemporaryFolder
from meshmq_node.tools import output


@click.command(epilog=output.examples("meshmq demo", "meshmq demo --exit --json"))
@click.option("--exit", "then_exit", is_flag=True, help="Stop after the measurements.")
@click.option(
    "--host", default="127.0.0.1", metavar="HOST", show_default=True, help="A loopback address."
)
@output.json_option
def demo(then_exit: bool, host: str, as_json: bool) -> None:
    """Run three regions here, and cut a link, kill a node and destroy a region under load.

    It prints the counts, the routes and the pauses, and fails if anything was lost. Then it keeps
    serving, with the console, some traffic and commands to try, until Ctrl-C.
    """
    require_posix("The demo runs nodes, so it")
    if not is_loopback(host):
        raise click.UsageError("The demo has no password, so --host must be a loopback address.")

    # `meshmq --help` imports this module, and should not wait for aiohttp.
    from meshmq_node.tools.demo.runner import DemoRunner
    from meshmq_node.tools.local import LocalMesh

    logging.getLogger("meshmq").setLevel(logging.ERROR)  # Connections are lost on purpose.
    with TemporaryFolder("demo") as temporary:
        runner = DemoRunner(
            LocalMesh(temporary.folder, host), keep_serving=not then_exit, as_json=as_json
        )
        event_loop.run(runner.run())
