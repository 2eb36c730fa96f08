"""Reads an HTTP proxy's URL, and decides which hosts bypass the proxy by `NO_PROXY`.

urllib's own check of `NO_PROXY` is not used because it does not understand networks.
"""

from base64 import b64encode
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

from meshmq.addresses import Address, is_loopback


def read_proxy(text: str) -> str:
    """As for curl, the scheme may be left out. Raises ValueError, which never quotes the URL."""
    url = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(split_login(url)[0])
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or parts.path.strip("/") or parts.query or parts.fragment:
        raise ValueError("Write it as http://[USER:PASSWORD@]HOST:PORT.")
    return url


def split_login(url: str) -> tuple[str, dict[str, str]]:
    """Return a proxy's URL without its login, and the header that carries the login.

    The HTTP library refuses some ordinary logins in a URL, and its errors then quote them.
    """
    scheme, _, rest = url.partition("://")
    login, _, address = rest.rpartition("@")
    user, _, password = login.partition(":")
    encoded = b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
    return f"{scheme}://{address}", {"Proxy-Authorization": f"Basic {encoded}"} if login else {}


def is_direct(address: Address, no_proxy: str) -> bool:
    """Whether to bypass the proxy. Loopback always does, as a proxy would reach its own machine."""
    host = address.host.lower().rstrip(".")
    entries = no_proxy.lower().replace(",", " ").split()
    return is_loopback(host) or any(_names(each, Address(host, address.port)) for each in entries)


def _names(entry: str, address: Address) -> bool:
    """An entry is `*`, a network, or a domain with its subdomains. The last may have a port."""
    try:
        return ip_address(address.host) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.lstrip("*.").rstrip(".")
    names = address.host, str(address)
    return entry == "*" or any(f".{name}".endswith(f".{domain}") for name in names)
