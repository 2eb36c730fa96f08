"""Keeps web pages from using a browser to reach the node."""

import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from meshmq.errors import Problem, quoted

_SAME = ("same-origin", "none")
# A sender of CloudEvents 1.0.1 names itself so. A browser always writes a scheme, or else "null".
_DNS_NAME = re.compile(r"(?!null$)[\w*.-]+", re.IGNORECASE)


def is_webhook_sender(headers: Mapping[str, str]) -> bool:
    return "WebHook-Request-Origin" in headers or bool(
        _DNS_NAME.fullmatch(headers.get("Origin", ""))
    )


def refusal(
    headers: Mapping[str, str], own_host: str, *, is_open: bool, is_page: bool
) -> Problem | None:
    """`is_page`: the request is for a page, to which another site may link.

    A page can point its own name at 127.0.0.1, so a node that needs no login checks the name too.
    """
    host, origin = headers.get("Host", ""), headers.get("Origin")
    if is_open and host and not is_loopback(name := _name_in(host)) and name != own_host.lower():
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
