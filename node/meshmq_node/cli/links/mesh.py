"""`meshmq mesh`, which shows the other sites and forgets one that is gone."""

import click

from meshmq import topics
from meshmq.errors import MeshMQError, Problem
from meshmq_node.cli.common import prompts
from meshmq_node.cli.links import mesh_tables
from meshmq_node.cli.links.policy import policy
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document, path_of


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
@prompts.yes_option
@target.http_url_option
@output.json_option
def forget(site: str, yes: bool, url: str, as_json: bool) -> None:
    """Drop the subscriptions of a site that is gone, and dead-letter its outbox.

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
    holding = mesh_tables.describe_outbox(known[site])
    if yes:
        output.note(f"{holding}.")
    else:
        prompts.confirm_warnings(f"{holding}. They would become dead letters.")
    document = api.request("DELETE", path_of("mesh/sites", site))
    output.say_change(document, f"Forgot site {site}, and {_outbox_outcome(document)}.", as_json)


def _outbox_outcome(answer: Document) -> str:
    if discarded := answer["discarded_messages"]:  # A node of release 0.1.0 has answered.
        return f"discarded {output.counted(discarded, 'message')}"
    messages = output.counted(answer.get("dead_lettered_messages", 0), "message")
    if left := answer.get("still_moving"):
        return f"is moving {messages} to {topics.DEAD_MESSAGE_QUEUE}, with {left:,} to go"
    return f"moved {messages} to {topics.DEAD_MESSAGE_QUEUE}"
