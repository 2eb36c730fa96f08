"""`meshmq certs`, which makes a private authority and TLS certificates.

The cryptography library is slow to load, so each command imports it only when it runs.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meshmq.errors import quoted
from meshmq_node.cli.common import value_parsers
from meshmq_node.tools import output

if TYPE_CHECKING:
    from meshmq_node.transport.tls.authority import Issued

_LOOPBACK = "localhost", "127.0.0.1", "::1"
_DAYS = click.IntRange(1, 36_500)

_folder_option = click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="certs",
    show_default=True,
    help="Where the authority is, and where the files go.",
)
_days_option = click.option(
    "--days", type=_DAYS, default=365, show_default=True, help="For how long it is valid."
)
_replace_option = click.option("--replace", is_flag=True, help="Renew files that are there.")


@click.group(
    epilog=output.examples(
        "meshmq certs node eu1 eu1.example.com 10.0.1.11",
        "meshmq serve --tls-cert certs/eu1.crt --tls-key certs/eu1.key --tls-ca certs/ca.crt",
        "meshmq certs client alice",
    )
)
def certs() -> None:
    """Make a private authority, and certificates for nodes and clients."""


@certs.command(epilog=output.examples("meshmq certs authority --folder certs"))
@_folder_option
@click.option(
    "--days", type=_DAYS, default=3650, show_default=True, help="For how long it is valid."
)
@output.json_option
def authority(folder: Path, days: int, as_json: bool) -> None:
    """Make an authority: ca.crt for everyone, and ca.key, which no node needs.

    The other commands make one too, if the folder has none.
    """
    from meshmq_node.transport.tls.authority import Authority

    made = Authority.create(folder, days)
    _show("an authority", made.files, made.path, as_json)


@certs.command(epilog=output.examples("meshmq certs node eu1 eu1.example.com 10.0.1.11"))
@click.argument("name")
@click.argument("hosts", nargs=-1, metavar="[HOST]...")
@_folder_option
@_days_option
@_replace_option
@output.json_option
def node(
    name: str, hosts: tuple[str, ...], folder: Path, days: int, replace: bool, as_json: bool
) -> None:
    """Make NAME.crt and NAME.key for a node.

    List every name and address by which nodes or clients dial it. NAME itself, localhost,
    127.0.0.1 and ::1 are always included. With no HOST, a renewal keeps those that it had.
    """
    from meshmq_node.transport.tls.authority import Authority

    names = [_host(each.strip()) for text in hosts for each in text.split(",")]
    if replace and not names and Authority.is_in(folder):
        names = Authority(folder).hosts_of(name)
    with contextlib.suppress(ValueError):
        names.insert(0, value_parsers.host(name))
    _issue(name, list(dict.fromkeys([*names, *_LOOPBACK])), folder, days, replace, as_json)


@certs.command(epilog=output.examples("meshmq certs client alice", "meshmq certs client bob@acme"))
@click.argument("user")
@_folder_option
@_days_option
@_replace_option
@output.json_option
def client(user: str, folder: Path, days: int, replace: bool, as_json: bool) -> None:
    """Make USER.crt and USER.key, which log in as that user.

    Nodes need the authority as their --tls-client-ca. For a tenant, write USER@TENANT.
    """
    _issue(user, (), folder, days, replace, as_json)


def _host(text: str) -> str:
    wildcard = "*." if text.startswith("*.") else ""
    try:
        return wildcard + value_parsers.host(text.removeprefix("*."))
    except ValueError:
        message = f"{quoted(text)} is not a host name or an IP address. Leave out any port."
        raise click.UsageError(message) from None


def _issue(
    name: str, hosts: Sequence[str], folder: Path, days: int, replace: bool, as_json: bool
) -> None:
    from meshmq_node.transport.tls.authority import Authority, file_stem

    file_stem(name)  # Refuse a bad name before any file is made.
    if not Authority.is_in(folder):
        output.note(f"Made a new authority, {Authority.create(folder).path}. Keep its key safe.")
    issuer = Authority(folder)
    what = f"a certificate for {', '.join(hosts) or f'user {quoted(name)}'}"
    _show(what, issuer.issue(name, hosts, days=days, replace=replace), issuer.path, as_json)


def _show(what: str, issued: "Issued", trusted: Path, as_json: bool) -> None:
    certificate, key, expires = issued
    if as_json:
        paths = {"cert": str(certificate), "key": str(key), "ca": str(trusted)}
        output.say_json(paths | {"expires": f"{expires:%Y-%m-%dT%H:%M:%SZ}"})
    else:
        output.say(f"Made {what}, valid until {expires:%Y-%m-%d}: {certificate} and {key}.")
