"""`meshmq audit`, which prints the audit log."""

from itertools import islice

import click

from meshmq_node.cli.common import resources
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api

_COLUMNS = "time", "kind", "tenant", "user", "source", "action", "outcome"


@click.command(epilog=output.examples("meshmq audit", "meshmq audit --kind login --limit 10"))
@click.option(
    "--limit", type=click.IntRange(1, 10**6), default=100, help="The most to show. [default: 100]"
)
@click.option("--kind", type=click.Choice(["change", "login", "denial"]), help="Only these.")
@click.option("--user", metavar="NAME", help="Only what this user did.")
@target.http_url_option
@output.json_option
def audit(limit: int, kind: str | None, user: str | None, url: str, as_json: bool) -> None:
    """Show management changes, failed logins and denials, newest first."""
    entries = resources.paged(Api(url), "audit")
    wanted = (one for one in entries if kind in (None, one["kind"]) and user in (None, one["user"]))
    resources.print_list({"audit": list(islice(wanted, limit))}, "audit", _COLUMNS, as_json)
