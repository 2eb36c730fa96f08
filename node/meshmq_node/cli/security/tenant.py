"""`meshmq tenant`, which manages tenants and their limits."""

from typing import Any

import click

from meshmq_node.cli.common import prompts, quantities
from meshmq_node.cli.common.resources import Resource
from meshmq_node.cli.common.shared_options import local_option, stacked
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api

_TENANT = Resource("tenant", "acme", ("name", "queues", "bytes", "max_bytes"))
_options = stacked(
    click.argument("name"),
    click.option(
        "--max-bytes", type=quantities.SIZE, help="Its storage, or 'none'. At first, 20GB."
    ),
    click.option("--max-connections", type=quantities.COUNT, help="On each node, or 'none'."),
    click.option(
        "--max-subscriptions",
        type=quantities.COUNT,
        help="The most subscriptions that it may have, or 'none'.",
    ),
    click.option(
        "--max-publish-rate",
        type=quantities.COUNT,
        help="Messages a second on each node, or 'none'.",
    ),
    local_option,
    target.http_url_option,
    output.json_option,
)


@click.group(
    commands=_TENANT.commands(),
    epilog=output.examples("meshmq tenant create acme", "meshmq queue list --url localhost/acme"),
)
def tenant() -> None:
    """Manage this site's tenants, and their limits."""


@tenant.command(epilog=output.examples("meshmq tenant create acme --max-bytes 1GB"))
@_options
def create(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Create a tenant, at this site only."""
    _TENANT.create(name, quantities.settings(flags), Api(url), as_json)


@tenant.command(epilog=output.examples("meshmq tenant update acme --max-connections 500"))
@_options
def update(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Change the settings that are given, and keep the others."""
    _TENANT.update(name, quantities.settings(flags), Api(url), as_json)


@tenant.command(epilog=output.examples("meshmq tenant delete acme"))
@click.argument("name")
@prompts.yes_option
@target.http_url_option
@output.json_option
def delete(name: str, yes: bool, url: str, as_json: bool) -> None:
    """Delete a tenant with its queues, users and messages, after asking."""
    api, path, discard = Api(url), _TENANT.path(name), 2**62
    if not yes:
        held = api.request("DELETE", f"{path}?dry_run=true")
        discard = held["deleted_messages"]
        queues, users = (output.counted(held[f"{each}s"], each) for each in ("queue", "user"))
        consequence = f"has {queues}, {users} and {output.counted(discard, 'message')}"
        others = prompts.dependents_of(api, path)
        prompts.confirm(f"{others}The {_TENANT.label(name)} {consequence}", "Delete it for good?")
    document = prompts.send_destructive(api, "DELETE", path, discard)
    messages = output.counted(document["deleted_messages"], "message")
    output.say_change(document, f"Deleted {_TENANT.label(name)} and {messages}.", as_json)
