"""`meshmq client`, which lists and disconnects clients."""

import click

from meshmq.errors import quoted
from meshmq_node.cli.common import quantities
from meshmq_node.cli.common.resources import Resource
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document


def _readable(connection: Document) -> Document:
    text = None
    if held := connection.get("transactions"):  # A node of release 0.1.0 leaves it out.
        text = (
            f"{held['count']:,} open, oldest {quantities.shown_age(held['oldest_age_ms'])}: "
            f"{output.counted(held['operations'], 'operation')}, "
            f"{output.counted(held['bytes'], 'byte')}"
        )
    return connection | {"transactions": text}


_COLUMNS = "id", "client_id", "user", "protocol", "address", "connected_at", "transactions"
_CLIENT = Resource("client", "eu1-1-00000042", _COLUMNS, _readable)


@click.group(commands=_CLIENT.commands(), epilog=output.examples("meshmq client list"))
def client() -> None:
    """List and disconnect a tenant's clients, on any node of the site."""


@client.command(epilog=output.examples(f"meshmq client disconnect {_CLIENT.example}"))
@click.argument("connection", metavar="ID")
@target.http_url_option
@output.json_option
def disconnect(connection: str, url: str, as_json: bool) -> None:
    """End a connection, by the ID in `meshmq client list`.

    What it has not acknowledged is delivered again. To keep it out, disable its user.
    """
    document = Api(url).request("DELETE", _CLIENT.path(connection))
    summary = f"Disconnected {quoted(document['client_id'])} from node {document['node']}."
    output.say_change(document, summary, as_json)
