"""Where a command connects, and as whom: from --url or MESHMQ_URL, and MESHMQ_ADMIN_PASSWORD."""

import os
import re
from dataclasses import replace
from urllib.parse import quote

import click
from click.core import ParameterSource

from meshmq import wire
from meshmq.addresses import Address, Url, parse_address, parse_url
from meshmq.errors import InvalidInput, invalid
from node.cli import output

HTTP_PORT = 8080
_PORT_BY_SCHEME = {"": HTTP_PORT, "http": 80, "https": 443}
_SCHEME = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*)://)?(.*)", re.DOTALL)


def _or_that_of_the_group(context: click.Context, option: click.Parameter, url: str) -> str:
    """So that `mesh --url X forget` acts on X, whatever the environment says."""
    group, typed = context.parent, ParameterSource.COMMANDLINE
    if group and group.get_parameter_source("url") is typed:
        return url if context.get_parameter_source("url") is typed else str(group.params["url"])
    return url


client_url_option = click.option(
    "--url",
    envvar="MESHMQ_URL",
    metavar="URL",
    default=f"meshmq://127.0.0.1:{wire.PORT}",
    show_default=True,
    show_envvar=True,
    help="meshmq://[admin:PASSWORD@]HOST[:PORT][,HOST...][/TENANT]. "
    "The password may be in MESHMQ_ADMIN_PASSWORD instead.",
)
http_url_option = click.option(
    "--url",
    envvar="MESHMQ_URL",
    metavar="URL",
    default=f"http://127.0.0.1:{HTTP_PORT}",
    callback=_or_that_of_the_group,
    show_default=True,
    show_envvar=True,
    help="http://[admin:PASSWORD@]HOST:PORT[,HOST:PORT...][/TENANT]. A bare host or a meshmq:// "
    f"URL means HTTP port {HTTP_PORT}. The password may be in MESHMQ_ADMIN_PASSWORD instead.",
)


def client_url(text: str) -> str:
    """Return the URL for `meshmq.connect`, with the login. Raises InvalidInput."""
    scheme, rest = _split(text)
    if scheme in ("http", "https"):
        raise invalid(
            "url",
            "This command speaks the native protocol, and the URL is for HTTP.",
            f"Pass --url meshmq://{Address(_parse(rest).addresses[0].host, wire.PORT)}, "
            "or whatever the node has as its --port.",
        )
    url = _parse(text)
    user, password, tenant = (
        quote(part, safe="", errors="replace") for part in (url.user, url.password, url.tenant)
    )
    return f"meshmq://{user}:{password}@{','.join(map(str, url.addresses))}/{tenant}"


def http_url(text: str) -> tuple[str, Url]:
    """Return "http" or "https", and the nodes' HTTP addresses. Raises InvalidInput."""
    scheme, rest = _split(text)
    if scheme not in ("meshmq", *_PORT_BY_SCHEME):
        raise invalid("url", "The URL does not start with http://.", "Write http://HOST:PORT.")
    try:
        url = _parse(rest)
    except InvalidInput as error:
        remedy = "Write it as http://[admin:password@]host:port[,host:port...][/tenant]."
        raise invalid("url", error.problem.message, remedy) from None
    if scheme == "meshmq":
        addresses = [Address(address.host, HTTP_PORT) for address in url.addresses]
        if all(address.port != wire.PORT for address in url.addresses):
            # With one port changed the other may be too, and another node may have the usual one.
            output.note(f"Using HTTP port {HTTP_PORT}. For another, pass --url http://HOST:PORT.")
    else:
        hosts = re.split("[/?]", rest.rpartition("@")[2])[0].split(",")
        addresses = [parse_address(host, _PORT_BY_SCHEME[scheme]) for host in hosts]
    url = replace(url, addresses=tuple(dict.fromkeys(addresses)))
    return "https" if scheme == "https" else "http", url


def _split(text: str) -> tuple[str, str]:
    ((scheme, rest),) = _SCHEME.findall(text.strip())[:1]
    return scheme.lower(), rest


def _parse(text: str) -> Url:
    url = parse_url(text)
    password = url.password or os.environ.get("MESHMQ_ADMIN_PASSWORD", "").rstrip("\r\n")
    return replace(url, user=url.user or ("admin" if password else ""), password=password)
