"""`meshmq link`, which manages links to other sites."""

import re
import time

import click

from meshmq import topics
from meshmq.addresses import Address
from meshmq.errors import quoted
from meshmq_mesh import handshake
from meshmq_node.cli.common import event_loop, value_parsers
from meshmq_node.cli.links import mesh_tables
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document, path_of

_POLL_S = 0.1
_NAME_CHARACTERS_MAX = 63


@click.group(epilog=output.examples("meshmq link add us us1 us2 us3", "meshmq link list"))
def link() -> None:
    """Add, list and remove links to other sites."""


@link.command(
    epilog=output.examples(
        "meshmq link add us us1 us2 us3 --url http://eu1:8080",
        "meshmq link add 10.0.2.11:5551,10.0.2.12:5551",
    )
)
@click.argument("words", nargs=-1, required=True, metavar="[NAME] ADDRESS...")
@click.option(
    "--secret-file",
    metavar="FILE",
    help="A file with a secret for this link alone. NAME must then be that of the other site.",
)
@click.option(
    "--timeout",
    type=event_loop.Seconds(),
    default=5.0,
    help="How long to wait for the link to come up. [default: 5]",
)
@target.http_url_option
@output.json_option
def add(
    words: tuple[str, ...], secret_file: str | None, timeout: float, url: str, as_json: bool
) -> None:
    """Link this site to another, or give a link new addresses.

    Each ADDRESS is HOST[:PORT] of a node of that site, at its peer port: 5551 unless given. List
    several, so that the link survives losing one. Without a NAME, join them with commas.

    A link that does not come up in time is kept, and dialled until it does.
    """
    name, addresses = _name_and_addresses(words)
    api, path = Api(url), _path(name)
    secrets = {"secret": target.secret_in(secret_file, "--secret-file")} if secret_file else {}
    _change(api, path, {"addresses": list(map(str, addresses))} | secrets)
    document = _wait_until_up_or_refused(api, path, timeout)
    connections = document["connections"]
    sites = sorted({each["site"] for each in connections if each["up"]})
    if as_json:
        output.say_json(document | {"up": bool(sites)})
    elif sites:
        output.say(f"Link {quoted(name)} is up, to site {' and '.join(sites)}.")
    else:
        output.say(f"Added link {quoted(name)}. It is not up yet, and will be dialled until it is.")
    for each in connections:
        if not each["up"]:
            output.note(f"Warning: {each['address']}: {each['problem'] or 'No answer yet.'}")


@link.command(
    epilog=output.examples(
        "meshmq link secret us us.secret",
        "meshmq link secret us new.secret --old us.secret",
    )
)
@click.argument("site")
@click.argument("file")
@click.option(
    "--old", metavar="FILE", help="A file with a secret that is accepted too, during a rotation."
)
@target.http_url_option
@output.json_option
def secret(site: str, file: str, old: str | None, url: str, as_json: bool) -> None:
    """Give the link to SITE a secret of its own, from FILE. Do so at both ends.

    The shared link secret then no longer admits that site. The site that does not dial needs no
    `link add` first.
    """
    api, path = Api(url), _path(site)
    secrets = {"secret": target.secret_in(file, "The secret's file")}
    secrets |= {"old_secret": target.secret_in(old, "--old")} if old else {}
    document = _change(api, path, secrets)
    also = " The old one holds too, until you set it without --old." if old else ""
    summary = f"The link to site {quoted(site)} has its own secret.{also}"
    output.say_change(document, summary, as_json)


@link.command("list", epilog=output.examples("meshmq link list", "meshmq link list --json"))
@target.http_url_option
@output.json_option
def list_links(url: str, as_json: bool) -> None:
    """List the answering node's links: added ones, those from --link, and incoming ones."""
    api = Api(url)
    added = api.get("/api/v1/links")["links"]
    links = [{"name": one["name"], **each} for one in added for each in one["connections"]]
    named = {address for each in added for address in each["addresses"]}
    every = api.get("/api/v1/mesh")["links"]
    links += [{"name": None, **each} for each in every if each["address"] not in named]
    with_secrets = [each["name"] for each in added if each["has_secret"]]
    if as_json:
        output.say_json({"links": links} | ({"secrets": with_secrets} if with_secrets else {}))
        return
    if links:
        mesh_tables.print_named_links(links)
    else:
        output.say("This node has no links. Add one with `meshmq link add`.")
    if with_secrets:
        output.say(f"Sites with a secret of their own: {', '.join(with_secrets)}.")


@link.command(epilog=output.examples("meshmq link remove us"))
@click.argument("name")
@target.http_url_option
@output.json_option
def remove(name: str, url: str, as_json: bool) -> None:
    """Remove a link that `link add` made.

    Messages for the other site then take another path, or wait. To discard them, use
    `meshmq mesh forget`.
    """
    document = Api(url).request("DELETE", _path(name))
    summary = f"Removed link {quoted(name)}. Outboxes are kept: see `meshmq mesh`."
    output.say_change(document, summary, as_json)


def _change(api: Api, path: str, settings: Document) -> Document:
    """Send the present settings along with the new, because a PUT resets whatever it leaves out."""
    return api.request("PUT", path, (api.find(path, "link-not-found") or {}) | settings)


def _name_and_addresses(words: tuple[str, ...]) -> tuple[str, list[Address]]:
    is_named = len(words) > 1 and not re.search("[:,]", words[0])
    if is_named and re.fullmatch(r"\d+(\.\d+){3}", words[0]):
        is_named = False  # An IP address is a valid name, but as a name it would not be dialled.
    addresses = []
    for text in ",".join(words[1:] if is_named else words).split(","):
        try:
            addresses.append(value_parsers.address(text))
        except ValueError as error:
            raise click.UsageError(f"{quoted(text)} is not an address. {error}") from None
    return words[0] if is_named else _name_after(addresses[0]), addresses


def _name_after(address: Address) -> str:
    port = "" if address.port == handshake.PORT else f"-{address.port}"
    host = re.sub(r"[^A-Za-z0-9_.-]", "_", address.host).lstrip(".-") or "link"
    return host[: _NAME_CHARACTERS_MAX - len(port)] + port


def _wait_until_up_or_refused(api: Api, path: str, timeout: float) -> Document:
    """Return the link once it carries traffic or has been refused, or else at the time-out."""
    deadline = time.monotonic() + timeout
    while True:
        document = api.get(path)
        connections = document["connections"]
        states = {each["state"] for each in connections}
        # A connection shows as up before the other end accepts its handshake. A measured round
        # trip proves that the handshake was accepted.
        is_proven = any(each["round_trip_ms"] is not None for each in connections)
        is_settled = all(each["up"] or each["problem"] for each in connections)
        if states == {"refused"} or (is_proven and is_settled) or time.monotonic() >= deadline:
            return document
        time.sleep(_POLL_S)


def _path(name: str) -> str:
    topics.check_name(name, "link")
    return path_of("links", name)
