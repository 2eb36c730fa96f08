"""`meshmq mesh policy`, which shows and changes what this site exports, imports and relays."""

import shlex
from collections.abc import Sequence
from typing import Any

import click

from meshmq.errors import MeshMQError, quoted
from meshmq_node.cli.common import prompts, quantities
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document

_PATH = "/api/v1/mesh/policy"
_EVERYTHING = "everything"
_NOTHING = "nothing"
_DEFAULT = "default"


@click.command(
    epilog=output.examples(
        "meshmq mesh policy",
        "meshmq mesh policy --export '!customers/eu/>' --export-to paris=everything",
        "meshmq mesh policy --import 'orders/>' --import 'prices/>' --relays paris,dublin",
        "meshmq mesh policy --export-to paris=default --compress --outbox-max-bytes 20GB",
    )
)
@click.option(
    "--export", metavar="PATTERN", multiple=True, help="What may leave. With !, what may not."
)
@click.option(
    "--export-to",
    metavar="SITE=PATTERN",
    multiple=True,
    help=f"One site's list, in place of --export. SITE={_DEFAULT} removes it.",
)
@click.option("--import", "imports", metavar="PATTERN", multiple=True, help="What may enter.")
@click.option(
    "--relays",
    "--relay",
    metavar="SITE,...",
    multiple=True,
    help="The only sites that may carry traffic between this one and others.",
)
@click.option("--compress/--no-compress", default=None, help="Compress what is sent on links.")
@click.option(
    "--outbox-max-bytes",
    type=quantities.SIZE,
    help="Refuse publishers beyond this size, or 'none'.",
)
@click.option(
    "--outbox-max-messages",
    type=quantities.COUNT,
    help="Refuse publishers beyond this depth, or 'none'.",
)
@prompts.yes_option
@target.http_url_option
@output.json_option
def policy(
    export: tuple[str, ...],
    export_to: tuple[str, ...],
    imports: tuple[str, ...],
    relays: tuple[str, ...],
    yes: bool,
    url: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Show or change this site's rules for traffic with others.

    Only what is named changes. Repeat an option to give a list, which replaces the old one.
    Exceptions that are given alone add to it. In place of a list, write 'everything' or 'nothing'.
    It asks before it widens an export list, or names a site that it does not know.
    """
    sites = [site.strip() for each in relays for site in each.split(",")]
    lists = {"export": export, "import": imports, "relays": sites}
    by_site, api = _group_by_site(export_to), Api(url)
    document = api.get(_PATH)
    changes = quantities.settings(flags) | {
        key: _list_of(words, document[key], f"--{key}") for key, words in lists.items() if words
    }
    if by_site:
        changes["export_to"] = _merged(document | changes, by_site)
    if changes:
        document = _put(api, document | changes, yes)
    if as_json:
        output.say_json(document)
    else:
        _print_policy(document)
    if pending := document.get("pending_sites"):
        output.note(
            f"Warning: the import list has not reached {', '.join(pending)}. Persistent messages "
            "that come from there against it are dead-lettered."
        )


def _put(api: Api, document: Document, yes: bool) -> Document:
    try:
        return api.request("PUT", _PATH, document)
    except MeshMQError as error:
        if error.code != "consent-needed":
            raise
        concerns = error.problem.message.removesuffix(" Nothing was changed.")
    if yes:
        output.note(f"Warning: {concerns}")
    else:
        prompts.confirm_warnings(concerns)
    return api.request("PUT", f"{_PATH}?confirm=true", document)


def _list_of(typed: Sequence[str], old: list[str] | None, option: str) -> list[str] | None:
    words = [word.strip() for word in typed]
    exceptions = [word for word in words if word.startswith("!")]
    if _NOTHING in words and len(words) > 1:
        raise click.UsageError(f"In {option}, '{_NOTHING}' must stand alone.")
    if _EVERYTHING in words and len(words) > len(exceptions) + 1:
        raise click.UsageError(
            f"In {option}, '{_EVERYTHING}' must stand alone, or with exceptions."
        )
    if words == exceptions:
        # A list of only exceptions would allow everything else, so an empty one stays empty.
        return [] if old == [] else list(dict.fromkeys([*(old or ()), *words]))
    return (exceptions or None) if _EVERYTHING in words else [] if _NOTHING in words else words


def _group_by_site(pairs: Sequence[str]) -> dict[str, list[str]]:
    by_site: dict[str, list[str]] = {}
    for pair in pairs:
        site, _, pattern = pair.partition("=")
        if not (site and pattern):
            raise click.UsageError(f"Write --export-to as SITE=PATTERN, not {quoted(pair)}.")
        by_site.setdefault(site.strip(), []).append(pattern.strip())
    return by_site


def _merged(policy: Document, by_site: dict[str, list[str]]) -> Document:
    merged = dict(policy["export_to"])
    for site, words in by_site.items():
        if words == [_DEFAULT]:
            merged.pop(site, None)
        elif _DEFAULT in words:
            raise click.UsageError(f"In --export-to, '{_DEFAULT}' must stand alone.")
        else:
            merged[site] = _list_of(words, merged.get(site, policy["export"]), "--export-to")
    return merged


def _print_policy(document: Document) -> None:
    overrides = sorted(document["export_to"].items())
    output.say_table(
        [
            ("export", _shown(document["export"])),
            *((f"export to {site}", _shown(patterns)) for site, patterns in overrides),
            ("import", _shown(document["import"])),
            ("relays", _shown(document["relays"])),
            ("compress", "yes" if document["compress"] else "no"),
            ("outbox max bytes", quantities.shown(document["outbox_max_bytes"])),
            ("outbox max messages", quantities.shown(document["outbox_max_messages"])),
        ]
    )


def _shown(words: list[str] | None) -> str:
    if not words:
        return _EVERYTHING if words is None else _NOTHING
    if all(word.startswith("!") for word in words):
        return f"{_EVERYTHING} but {shlex.join(word[1:] for word in words)}"
    return f"only {shlex.join(words)}"
