"""Where a command connects, as whom, and whom it trusts: from --url, or from variables."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path

import click
from click.core import ParameterSource

import meshmq
from meshmq import tls, wire
from meshmq.addresses import Address, Url, parse_address, parse_url
from meshmq.errors import InvalidInput, invalid
from meshmq_node.base import secret_files
from meshmq_node.tools import output

HTTP_PORT = 8080
_PORT_BY_SCHEME = {"": HTTP_PORT, "http": 80, "https": 443}
_TLS_VARIABLES = "MESHMQ_TLS_CA", "MESHMQ_CLIENT_CERT", "MESHMQ_CLIENT_KEY"
_TLS_HELP = "takes ?ca=FILE&cert=FILE&key=FILE, or " + ", ".join(_TLS_VARIABLES)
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
    f"The password may be in MESHMQ_ADMIN_PASSWORD instead. meshmqs:// {_TLS_HELP}.",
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
    f"URL means HTTP port {HTTP_PORT}. The password may be in MESHMQ_ADMIN_PASSWORD instead. "
    f"https:// {_TLS_HELP}.",
)


def client_url(text: str) -> str:
    """Return the URL for `meshmq.connect`, with the login. Raises InvalidInput."""
    scheme, rest = _split(text)
    if scheme in ("http", "https"):
        native = "meshmqs" if scheme == "https" else "meshmq"
        host = _parse(f"{native}://{rest}").addresses[0].host
        raise invalid(
            "url",
            "This command speaks the native protocol, and the URL is for HTTP.",
            f"Pass --url {native}://{Address(host, wire.PORT)}, "
            "or whatever the node has as its --port.",
        )
    return _parse(text).text()


def connect(text: str, timeout: float = 30.0) -> meshmq.Client:
    """A password's file is read for each connection, so a command outlives a change of password."""
    url = parse_url(client_url(text))
    is_typed = parse_url(text).password or os.environ.get("MESHMQ_ADMIN_PASSWORD", "").rstrip(
        "\r\n"
    )
    path = Path(os.path.expanduser(os.environ.get("MESHMQ_ADMIN_PASSWORD_FILE", "").strip()))
    if is_typed or not path.is_file():  # A pipe gives its secret only once.
        return meshmq.connect(url.text(), timeout=timeout)
    read = functools.partial(secret_files.read, path)
    return meshmq.connect(replace(url, password="").text(), timeout=timeout, password=read)


def http_url(text: str) -> tuple[str, Url]:
    """Return "http" or "https", and the nodes' HTTP addresses. Raises InvalidInput."""
    scheme, rest = _split(text)
    if scheme not in ("meshmq", "meshmqs", *_PORT_BY_SCHEME):
        raise invalid("url", "The URL does not start with http://.", "Write http://HOST:PORT.")
    is_secure = scheme in ("https", "meshmqs")
    try:
        url = _parse(f"meshmq{'s' if is_secure else ''}://{rest}")
    except InvalidInput as error:
        if error.code != "invalid-url":
            raise
        remedy = "Write it as http[s]://[admin:password@]host:port[,host:port...][/tenant]."
        raise invalid("url", error.problem.message, remedy) from None
    if scheme.startswith("meshmq"):
        addresses = [Address(address.host, HTTP_PORT) for address in url.addresses]
        if all(address.port != wire.PORT for address in url.addresses):
            # With one port changed the other may be too, and another node may have the usual one.
            output.note(f"Using HTTP port {HTTP_PORT}. For another, pass --url http://HOST:PORT.")
    else:
        hosts = re.split("[/?]", rest.rpartition("@")[2])[0].split(",")
        addresses = [parse_address(host, _PORT_BY_SCHEME[scheme]) for host in hosts]
    url = replace(url, addresses=tuple(dict.fromkeys(addresses)))
    return "https" if is_secure else "http", url


def _split(text: str) -> tuple[str, str]:
    ((scheme, rest),) = _SCHEME.findall(text.strip())[:1]
    return scheme.lower(), rest


def _parse(text: str) -> Url:
    url = parse_url(text)
    password = url.password or _admin_password()
    url = replace(url, user=url.user or ("admin" if password else ""), password=password)
    if (files := url.tls_files) is None:
        return url
    usual = tls.Files(*(os.environ.get(name, "").strip() for name in _TLS_VARIABLES))
    identity = files if files.cert else usual
    return replace(url, tls_files=identity._replace(ca=files.ca or usual.ca))


def _admin_password() -> str:
    password = os.environ.get("MESHMQ_ADMIN_PASSWORD", "").rstrip("\r\n")
    path = os.environ.get("MESHMQ_ADMIN_PASSWORD_FILE", "").strip()
    return password or (secret_in(path, "MESHMQ_ADMIN_PASSWORD_FILE") if path else "")


@functools.cache  # It may be a pipe, which gives its secret only once.
def secret_in(path: str, source: str) -> str:
    """Raises InvalidInput."""
    try:
        return secret_files.read(Path(os.path.expanduser(path)))
    except ValueError as error:
        raise invalid("setting", f"{source} cannot be used.", str(error)) from None
