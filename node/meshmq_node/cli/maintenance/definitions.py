"""`meshmq export` and `meshmq apply`, which move sites' definitions to and from files."""

import os
import sys
from pathlib import Path

import click

from meshmq_node.admin.definitions import file_formats
from meshmq_node.cli.common import prompts
from meshmq_node.cli.maintenance import definition_files, rollout
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api

_DIFFERS_STATUS = 3

_format_option = click.option(
    "--format",
    "form",
    type=click.Choice(file_formats.FORMATS),
    help="The syntax, if the file's name does not say.",
)


@click.command(
    epilog=output.examples(
        "meshmq export site.yaml",
        "meshmq export --url http://eu1:8080/acme --format toml",
    )
)
@click.argument("file", default="-")
@_format_option
@target.http_url_option
@output.json_option
def export(file: str, form: str | None, url: str, as_json: bool) -> None:
    """Write the site's definitions, or those of the URL's tenant, to FILE or standard output.

    Secrets, messages and whatever is marked local are left out. The default syntax is YAML.
    """
    form = form or definition_files.form_of(file) or ("json" if as_json else "yaml")
    document = Api(url).get(rollout.PATH)
    if file == "-" and as_json and form == "json":
        output.say_json(document)
    elif file == "-" and sys.stdout.isatty():
        for line in file_formats.write(document, form).rstrip("\n").split("\n"):
            output.say(line)
    else:
        _write(file, file_formats.write(document, form).encode())
    if file != "-":
        output.say_change({"file": file}, f"Wrote the definitions to {file}.", as_json)


def _write(file: str, content: bytes) -> None:
    """Replace a file atomically, since `apply --prune` would delete what a partial file lacks."""
    path = Path(os.path.realpath(file))
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if file == "-":
            with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
                stream.write(content)
        elif os.path.exists(file) and not os.path.isfile(file):
            Path(file).write_bytes(content)
        else:
            try:
                draft.write_bytes(content)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise output.unwritable(error.strerror, "Check the path, and its disk's room.") from None


@click.command(
    epilog=output.examples(
        "meshmq apply site.yaml --dry-run",
        "meshmq apply site.yaml --prune",
        "meshmq apply queues.yaml users.yaml --url eu1,eu2 --url us1",
        "meshmq apply queues.yaml users.yaml --url eu1,eu2 --url us1 --check",
        "meshmq export --url eu1 | meshmq apply - --url us1",
    )
)
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@click.option(
    "--check",
    is_flag=True,
    help=f"Like --dry-run, and exit with status {_DIFFERS_STATUS} if a site differs.",
)
@click.option("--prune", is_flag=True, help="Also delete what no FILE has, unless it is local.")
@_format_option
@prompts.yes_option
# MESHMQ_URL is not its `envvar`, since click would split that at a space in the password.
@click.option(
    "--url",
    "urls",
    metavar="URL",
    multiple=True,
    help="A site, as http://[admin:PASSWORD@]HOST:PORT[,HOST:PORT...][/TENANT]. Repeat it for "
    "each site. By default, MESHMQ_URL or this machine. The password may be in "
    "MESHMQ_ADMIN_PASSWORD instead.",
)
@output.json_option
def apply(
    paths: tuple[str, ...],
    dry_run: bool,
    check: bool,
    prune: bool,
    form: str | None,
    yes: bool,
    urls: tuple[str, ...],
    as_json: bool,
) -> None:
    """Make each site match the files, which are YAML, JSON or TOML.

    The files count as one, and a site makes all of its changes or none. With several sites, all are
    checked before any is changed. A secret may be {file: PATH} or {env: NAME}. A FILE may be - for
    standard input.
    """
    urls = urls or (os.environ.get("MESHMQ_URL") or target.DEFAULT_HTTP_URL,)
    files = [definition_files.read(path, form) for path in dict.fromkeys(paths)]
    sites = [
        rollout.Site(api, files, prune=prune, yes=yes, is_alone=len(urls) == 1)
        for api in rollout.clients_of(urls)
    ]
    if not (dry_run or check):
        rollout.apply(sites, as_json)
    elif rollout.compare(sites, as_json) and check:
        click.get_current_context().exit(_DIFFERS_STATUS)
