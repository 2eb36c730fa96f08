"""`meshmq status`, which shows the site's nodes and its links."""

import click

from meshmq.errors import MeshMQError, Problem
from meshmq_node.cli.links import mesh_tables
from meshmq_node.cli.nodes import standby_summary
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document


@click.command(
    epilog=output.examples("meshmq status", "meshmq status --url http://eu1:8080,eu2:8080 --json")
)
@target.http_url_option
@output.json_option
def status(url: str, as_json: bool) -> None:
    """Show the site's nodes, the other sites, and the links to them.

    It fails, after showing what it knows, if the node that answers has no quorum.
    """
    api = Api(url)
    site, mesh = api.get("/api/v1/site"), api.get("/api/v1/mesh")
    if as_json:
        output.say_json({"site": site, "mesh": mesh})
    else:
        _print_site(site)
        mesh_tables.print_mesh(mesh)
    if site["stale"]:
        condition = site.get("standby", {}).get("state")
        lack = "waits for its standby" if condition == "out-of-reach" else "has no quorum"
        message = f"Node {site['node']} {lack}, so this is only what it last knew."
        remedy = site["waiting_for"] or "Start the site's missing nodes, or ask another node."
        if condition in ("out-of-reach", "no-leader"):
            remedy = "Start the site's missing nodes, or see what is said of the standby above."
        raise MeshMQError(Problem("no-quorum", message, remedy))


def _print_site(site: Document) -> None:
    leader = f"led by {site['leader']}" if site["leader"] else "without a leader"
    output.say(f"Site {site['name']}, {leader}, as seen by {site['node']} ({site['version']}).")
    rows = [
        (node["name"], node["address"], _role(node), _state(node), node.get("release") or "-")
        for node in site["nodes"]
    ]
    output.say_section(("NODE", "ADDRESS", "ROLE", "STATE", "RELEASE"), rows)
    for problem in filter(None, (node.get("problem") for node in site["nodes"])):
        output.say(problem)
    if site.get("standby", {}).get("nodes"):
        output.say(standby_summary.summary(site["standby"]))
    if site.get("isolated"):
        output.say(
            "The site was restored from a backup, and is isolated: it links to no site and posts "
            "to no receiver until `meshmq site resume`."
        )
    if (stage := site.get("stage", "active")) != "active":
        output.say(
            f"The site is {stage}, and refuses publishers. `meshmq site retire` shows what is "
            "left to do, and its --cancel calls it off."
        )
    # During an upgrade, a node of release 0.1.0 may be the one to answer.
    if "site_version" in site:
        _print_version(site)
        held, budget = site["buffer_bytes"] / 1e6, site["memory_budget_bytes"] / 1e6
        output.say(f"Buffers on {site['node']} hold {held:,.0f} MB of its {budget:,.0f} MB budget.")


def _print_version(site: Document) -> None:
    waiting = ", ".join(site["upgrade_waits_for"])
    unfinished = f" Its upgrade waits for {waiting}." if waiting else ""
    output.say(f"The site is at version {site['site_version']}.{unfinished}")
    if skipped := ", ".join(map(str, site["skipped_entries"])):
        output.say(f"Skipped log entries: {skipped}. `meshmq audit` says what they held.")


def _state(node: Document) -> str:
    if node.get("problem"):
        return "refused"
    return "disk full" if node["disk_full"] else "up" if node["reachable"] else "unreachable"


def _role(node: Document) -> str:
    if node.get("standby"):
        return "standby"
    return "leader" if node["leader"] else "follower" if node["voter"] else "learner"
