"""Network addresses and client URLs."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode

from meshmq import tls, wire
from meshmq.errors import InvalidInput, invalid, quoted

_HOST_AND_PORT = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))"
    r"(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)
_HOST_CHARACTERS_MAX = 254
_URL_EXAMPLE = "Write it as meshmq[s]://[user:password@]host[:port][,host...][/tenant]."


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def why_unusable(error: OSError) -> str:
    """Return the system's reason for a failure to dial or listen, without asyncio's additions."""
    # A failed look-up has a negative code. Several addresses that failed differently have none.
    code = error.errno or 0
    return os.strerror(code) if code > 0 else error.strerror or "no answer"


def parse_address(text: str, default_port: int) -> Address:
    """Read `HOST[:PORT]`. Raises InvalidInput."""
    text = text.strip()
    bare_ipv6 = text.count(":") > 1 and "[" not in text
    found = _HOST_AND_PORT.fullmatch(f"[{text}]" if bare_ipv6 else text)
    port = int(found["port"] or default_port) if found else 0
    if not found or not 0 < port < 65_536 or not _can_be_looked_up(found):
        raise invalid(
            "address",
            f"{quoted(text)} is not an address.",
            "Write it as HOST or HOST:PORT, with a port from 1 to 65535.",
        )
    return Address(found["ipv6"] or found["host"], port)


def _can_be_looked_up(found: re.Match[str]) -> bool:
    """Reject the malformed hosts for which the resolver raises something other than OSError."""
    if found["host"]:
        return len(found["host"]) <= _HOST_CHARACTERS_MAX
    try:
        ipaddress.ip_address(found["ipv6"])
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, slots=True)
class Url:
    addresses: tuple[Address, ...]
    tenant: str = ""
    user: str = ""
    password: str = field(default="", repr=False)
    tls_files: tls.Files | None = None  # None means no TLS.

    def text(self, scheme: str = "meshmq") -> str:
        """Return the URL, including its password. With TLS, the scheme gains an "s"."""
        user, password, tenant = (
            quote(part, safe="", errors="replace")
            for part in (self.user, self.password, self.tenant)
        )
        rest = f"://{user}:{password}@{','.join(map(str, self.addresses))}/{tenant}"
        if self.tls_files is None:
            return scheme + rest
        files = {name: path for name, path in self.tls_files._asdict().items() if path}
        return f"{scheme}s{rest}?{urlencode(files, quote_via=quote, errors='replace')}".rstrip("?")


def parse_url(url: str) -> Url:
    """Read a client's URL. Raises InvalidInput, whose text never includes the password.

    `urllib.parse.urlsplit` cannot do this, because a URL here may list several hosts, and its
    password may hold an unescaped "/" or "?".
    """
    if any("\ud800" <= character <= "\udfff" for character in url):
        raise invalid("url", "The URL is not valid Unicode.", _URL_EXAMPLE)
    scheme, separator, rest = url.strip().partition("://")
    if not separator:
        scheme, rest = "meshmq", scheme
    if scheme.lower() not in ("meshmq", "meshmqs"):
        raise invalid("url", "The URL does not start with meshmq:// or meshmqs://.", _URL_EXAMPLE)
    # Splitting at the last "@" lets a password hold "@", "/" or "?" as it was typed.
    login, _, rest = rest.rpartition("@")
    user, _, password = login.partition(":")
    rest, _, query = rest.partition("?")
    hosts, _, path = rest.partition("/")
    options = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    files = tls.Files(*(options.pop(name, "") for name in tls.Files._fields))
    is_secure = scheme.lower() == "meshmqs"
    if any(files) and not is_secure:
        message = "The URL names a file for TLS, and its scheme is one without TLS."
        raise invalid("url", message, "Start it with meshmqs://, or for HTTP with https://.")
    if files.key and not files.cert:
        raise invalid("url", "The URL names a key and no certificate.", "Add cert=FILE.")
    tenants = {options.pop("tenant", ""), unquote(path.rstrip("/"))} - {""}
    if len(tenants) > 1:
        raise invalid("url", "The URL names two different tenants.", "Use one.")
    if options:
        raise invalid(
            "url", f"The URL has an unknown option, {quoted(min(options))}.", _URL_EXAMPLE
        )
    try:
        addresses = tuple(parse_address(host, wire.PORT) for host in hosts.split(","))
    except InvalidInput:
        # If the "@" was forgotten, what stands in the host's place holds the password.
        message = "The URL has a host that is not HOST or HOST:PORT, with a port from 1 to 65535."
        raise invalid("url", message, _URL_EXAMPLE) from None
    tenant = min(tenants, default="")
    return Url(addresses, tenant, unquote(user), unquote(password), files if is_secure else None)
