"""Stops other sites' web pages from using a visitor's browser to reach the node."""

import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from meshmq.errors import Problem, quoted

_SAME = ("same-origin", "none")
# A CloudEvents 1.0.1 sender gives a bare DNS name as its Origin. A browser never does: it always
# writes a scheme, or else "null".
_DNS_NAME = re.compile(r"(?!null$)[\w*.-]+", re.IGNORECASE)


def is_webhook_sender(headers: Mapping[str, str]) -> bool:
    return "WebHook-Request-Origin" in headers or bool(
        _DNS_NAME.fullmatch(headers.get("Origin", ""))
    )


def refusal(
    headers: Mapping[str, str], own_host: str, *, is_open: bool, is_page: bool
) -> Problem | None:
    """Return why a request is refused, if it is. `is_page` allows a link from another site.

    A page can point its own DNS name at 127.0.0.1, so a node that needs no login (`is_open`) also
    checks the Host header.
    """
    host, origin = headers.get("Host", ""), headers.get("Origin")
    if is_open and host and not _is_own(host, own_host):
        message = f"This node needs no login, so it does not answer to the name {quoted(host)}."
        return Problem("foreign-origin", message, "Use localhost, or set MESHMQ_ADMIN_PASSWORD.")
    is_foreign = (
        origin is not None
        and not _DNS_NAME.fullmatch(origin)
        and origin.partition("://")[2].lower() != host.lower()
    )
    if is_foreign or (headers.get("Sec-Fetch-Site", "none") not in _SAME and not is_page):
        message = "The request comes from another site's web page. Nothing was stored or changed."
        return Problem(
            "foreign-origin", message, "Call from a server, or over WebSocket with a login."
        )
    return None


@lru_cache(maxsize=8)  # Parsing is slow, and clients know a node by very few names.
def _is_own(host: str, own_host: str) -> bool:
    name = _name_in(host)
    return is_loopback(name) or name == own_host.lower()


def _name_in(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
