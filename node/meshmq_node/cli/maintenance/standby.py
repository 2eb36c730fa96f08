"""`meshmq standby`, which shows and promotes the site's standby, and salvages an old node."""

from pathlib import Path

import click

from meshmq_node.cli.common import prompts
from meshmq_node.cli.maintenance import offline
from meshmq_node.cli.nodes.standby_summary import summary
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document

_PATH = "/api/v1/standby"


@click.group(epilog=output.examples("meshmq standby status", "meshmq standby promote --force"))
def standby() -> None:
    """Watch and promote the site's standby. To make one, run `meshmq serve --standby`."""


@standby.command(epilog=output.examples("meshmq standby status --url http://eu1:8080"))
@target.http_url_option
@output.json_option
def status(url: str, as_json: bool) -> None:
    """Show the standby's mode, its nodes, and how far behind it is."""
    view = Api(url).get(_PATH)
    if as_json:
        output.say_json(view)
        return
    output.say(
        f"Site {view['site']} is in generation {view['generation']}, as seen by {view['node']}. "
        f"Its primary nodes are {', '.join(view['primary'])}."
    )
    output.say(summary(view))
    rows = [
        (node["name"], node["address"], _state(node), _shown(node["lag_entries"]))
        for node in view["nodes"]
    ]
    output.say_section(("NODE", "ADDRESS", "STATE", "ENTRIES BEHIND"), rows)


@standby.command(epilog=output.examples("meshmq standby mode async --url http://eu1:8080"))
@click.argument("mode", type=click.Choice(["sync", "async"]))
@target.http_url_option
@output.json_option
def mode(mode: str, url: str, as_json: bool) -> None:
    """Choose whether a message is accepted only once the standby has it.

    In sync, nothing accepted can be lost, and the site stops when the standby is out of reach. In
    async, the standby follows as it can.
    """
    view = Api(url).request("POST", f"{_PATH}/mode", {"mode": mode})
    output.say_change(view, f"The mode of site {view['site']} is now {mode}.", as_json)


@standby.command(
    epilog=output.examples(
        "meshmq standby promote", "meshmq standby promote --force --url http://eu-s1:8080"
    )
)
@click.option("--force", is_flag=True, help="Go on without the primary region, which is lost.")
@prompts.yes_option
@target.http_url_option
@output.json_option
def promote(force: bool, yes: bool, url: str, as_json: bool) -> None:
    """Make the standby the site's primary region.

    The two regions swap roles, and nothing is lost. With --force, sent to a standby node, only most
    of the standby's nodes are needed. It says what may be lost, and asks.
    """
    api, path = Api(url), f"{_PATH}/promote"
    if force:
        warnings = api.request("POST", f"{path}?dry_run=true", {"force": True})["warnings"]
        if yes:
            for each in warnings:
                output.note(each)
        else:
            prompts.confirm_warnings(" ".join(warnings))
    view = api.request("POST", path, {"force": force})
    news = f"Site {view['site']} now runs on {', '.join(view['primary'])}"
    if force:
        news += f", in generation {view['generation']}. It has no standby until one joins."
        news += f" The mode is still {view['mode']}."
    else:
        news += f". Its standby is {', '.join(node['name'] for node in view['nodes'])}."
    output.say_change(view, news, as_json)


@standby.command(
    epilog=output.examples(
        "meshmq standby salvage --data /var/lib/meshmq --url http://eu-s1:8080 --dry-run",
        "meshmq standby salvage --data /var/lib/meshmq --url http://eu-s1:8080",
    )
)
@offline.data_option
@target.http_url_option
@click.option("--dry-run", is_flag=True, help="Only say what would be published.")
@click.option(
    "--wait",
    "wait_s",
    type=click.IntRange(min=0),
    metavar="SECONDS",
    default=30,
    show_default=True,
    help="How long to wait for room in a full queue, outbox or tenant.",
)
@click.option(
    "--new-tenant",
    "new_tenants",
    metavar="NAME",
    multiple=True,
    help="Give this tenant's messages to a tenant of the same name that was made separately.",
)
@offline.skip_entry_option
@output.json_option
def salvage(
    data: Path,
    url: str,
    dry_run: bool,
    wait_s: int,
    new_tenants: tuple[str, ...],
    skip_entries: tuple[int, ...],
    as_json: bool,
) -> None:
    """Publish to the live site what only a stopped node of an earlier generation has.

    Each message goes to the queues and sites that it was still owed to, with the property
    meshmq_salvaged. None is salvaged twice, so it is safe to run this again, and on the folder of
    each old node. The node can then join the live site.
    """
    # This loads the whole state machine, which a promotion should not wait for.
    from meshmq_node.cli.maintenance.salvage import run

    run(data, url, new_tenants, skip_entries, wait_s=wait_s, dry_run=dry_run, as_json=as_json)


def _state(node: Document) -> str:
    return "unreachable" if not node["reachable"] else "up" if node["caught_up"] else "joining"


def _shown(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"
