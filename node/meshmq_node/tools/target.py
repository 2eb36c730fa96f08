"""Works out a command's URL, login and TLS files, from --url and environment variables."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
from click.core import ParameterSource

import meshmq
from meshmq import tls, wire
from meshmq.addresses import Address, Url, parse_address, parse_url
from meshmq.errors import InvalidInput, invalid
from meshmq_node.base import secret_files
from meshmq_node.tools import output

HTTP_PORT = 8080
DEFAULT_HTTP_URL = f"http://127.0.0.1:{HTTP_PORT}"
_PORT_BY_SCHEME = {"": HTTP_PORT, "http": 80, "https": 443}
_TLS_VARIABLES = "MESHMQ_TLS_CA", "MESHMQ_CLIENT_CERT", "MESHMQ_CLIENT_KEY"
_TLS_HELP = "takes ?ca=FILE&cert=FILE&key=FILE, or " + ", ".join(_TLS_VARIABLES)
_SCHEME = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*)://)?(.*)", re.DOTALL)


class _Target(NamedTuple):
    url: Url  # With the login and the TLS files filled in from the environment.
    password_file: Path | None  # The file that the password was read from, if any.


def _inherit_group_url(context: click.Context, option: click.Parameter, url: str) -> str:
    """Prefer a --url typed before the subcommand, as in `mesh --url X forget`, to MESHMQ_URL."""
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
    default=DEFAULT_HTTP_URL,
    callback=_inherit_group_url,
    show_default=True,
    show_envvar=True,
    help="http://[admin:PASSWORD@]HOST:PORT[,HOST:PORT...][/TENANT]. A bare host or a meshmq:// "
    f"URL means HTTP port {HTTP_PORT}. The password may be in MESHMQ_ADMIN_PASSWORD instead. "
    f"https:// {_TLS_HELP}.",
)


def client_url(text: str) -> str:
    """Return the URL for `meshmq.connect`, with the login. Raises InvalidInput."""
    return _client_target(text).url.text()


def _client_target(text: str) -> _Target:
    scheme, rest = _split(text)
    if scheme in ("http", "https"):
        native = "meshmqs" if scheme == "https" else "meshmq"
        host = _parse(f"{native}://{rest}").url.addresses[0].host
        raise invalid(
            "url",
            "This command speaks the native protocol, and the URL is for HTTP.",
            f"Pass --url {native}://{Address(host, wire.PORT)}, "
            "or whatever the node has as its --port.",
        )
    return _parse(text)


def connect(text: str, timeout: float = 30.0) -> meshmq.Client:
    """Return a client for the URL. Raises InvalidInput.

    A password file is read again for each connection, so that a running command survives a change
    of password.
    """
    url, path = _client_target(text)
    if path is None or not path.is_file():  # A pipe can be read only once.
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
        url = _parse(f"meshmq{'s' if is_secure else ''}://{rest}").url
    except InvalidInput as error:
        if error.code != "invalid-url":
            raise
        remedy = "Write it as http[s]://[admin:password@]host:port[,host:port...][/tenant]."
        raise invalid("url", error.problem.message, remedy) from None
    if scheme.startswith("meshmq"):
        addresses = [Address(address.host, HTTP_PORT) for address in url.addresses]
        if all(address.port != wire.PORT for address in url.addresses):
            # The URL's client port is not the default, so the HTTP port may not be either. The
            # default one could belong to another node.
            output.note(f"Using HTTP port {HTTP_PORT}. For another, pass --url http://HOST:PORT.")
    else:
        hosts = re.split("[/?]", rest.rpartition("@")[2])[0].split(",")
        addresses = [parse_address(host, _PORT_BY_SCHEME[scheme]) for host in hosts]
    url = replace(url, addresses=tuple(dict.fromkeys(addresses)))
    return "https" if is_secure else "http", url


def _split(text: str) -> tuple[str, str]:
    ((scheme, rest),) = _SCHEME.findall(text.strip())[:1]
    return scheme.lower(), rest


def _parse(text: str) -> _Target:
    url = parse_url(text)
    password, password_file = _find_password(url)
    url = replace(url, user=url.user or ("admin" if password else ""), password=password)
    if (files := url.tls_files) is not None:
        defaults = tls.Files(*(os.environ.get(name, "").strip() for name in _TLS_VARIABLES))
        identity = files if files.cert else defaults
        url = replace(url, tls_files=identity._replace(ca=files.ca or defaults.ca))
    return _Target(url, password_file)


def _find_password(url: Url) -> tuple[str, Path | None]:
    """Return the password from the URL, else the variable, else the file, with that file's path."""
    if password := url.password or os.environ.get("MESHMQ_ADMIN_PASSWORD", "").rstrip("\r\n"):
        return password, None
    if path := os.environ.get("MESHMQ_ADMIN_PASSWORD_FILE", "").strip():
        return secret_in(path, "MESHMQ_ADMIN_PASSWORD_FILE"), Path(os.path.expanduser(path))
    return "", None


@functools.cache  # The path may be a pipe, which can be read only once.
def secret_in(path: str, source: str) -> str:
    """Return the secret in a file. Raises InvalidInput, naming `source` as the path's origin."""
    try:
        return secret_files.read(Path(os.path.expanduser(path)))
    except ValueError as error:
        raise invalid("setting", f"{source} cannot be used.", str(error)) from None
