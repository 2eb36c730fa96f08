"""`meshmq mesh`."""

import os

import click

from meshmq import topics
from meshmq.errors import MeshMQError, Problem
from node.cli import asking, mesh_tables, output, target
from node.cli.api import Api, Document, path_of
from node.cli.policy import policy


@click.group(
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    epilog=output.examples(
        "meshmq mesh --url http://eu1:8080",
        "meshmq mesh policy --export '!customers/eu/>'",
        "meshmq mesh forget lab",
    ),
)
@target.http_url_option
@output.json_option
@click.pass_context
def mesh(context: click.Context, url: str, as_json: bool) -> None:
    """Show the other sites, the routes to them, and the links.

    Routes, links and counters are those of the node that answers.
    """
    if context.invoked_subcommand is not None:
        return
    document = Api(url).get("/api/v1/mesh")
    if as_json:
        output.say_json(document)
    else:
        others = output.counted(len(document["sites"]), "other site")
        output.say(f"Site {document['site']} knows of {others}, as seen by {document['node']}.")
        mesh_tables.print_mesh(document)
    if document["stale"]:
        output.note(f"Warning: node {document['node']} has no quorum, so this may be out of date.")


mesh.add_command(policy)


@mesh.command(epilog=output.examples("meshmq mesh forget lab", "meshmq mesh forget lab --yes"))
@click.argument("site")
@asking.yes_option
@target.http_url_option
@output.json_option
def forget(site: str, yes: bool, url: str, as_json: bool) -> None:
    """Discard the outbox and subscriptions of a site that is gone.

    It asks first, and acts on this site only, for all its tenants.
    """
    topics.check_name(site, "site")
    api = Api(url)
    known = {each["name"]: each for each in api.get("/api/v1/mesh")["sites"]}
    if site not in known:
        message = f"This site knows of no other named {site!r}."
        raise MeshMQError(Problem("site-not-found", message, "`meshmq mesh` lists them."))
    if known[site]["reachable"]:
        output.note(
            f"Warning: site {site} is reachable, so it will be learnt again at once. "
            "To part from it, remove the links that lead to it first."
        )
    _confirm(known[site], yes)
    document = api.request("DELETE", path_of("mesh/sites", site))
    messages = output.counted(document["discarded_messages"], "message")
    output.say_change(document, f"Forgot site {site}, and discarded {messages}.", as_json)


def _confirm(site: Document, yes: bool) -> None:
    holding = mesh_tables.describe_outbox(site)
    if yes:
        output.note(f"{holding}.")
    elif not os.isatty(0):
        message = f"{holding}, and there is no terminal to ask on. Nothing was discarded."
        raise MeshMQError(Problem("not-confirmed", message, "Pass --yes to forget the site."))
    elif not click.confirm(f"{holding}. Discard it for good?", err=True):
        raise MeshMQError(Problem("not-confirmed", "Nothing was discarded."))
