"""Decides which IP addresses a webhook receiver may have, to prevent request forgery (SSRF).

Only the address that is dialled is checked, and never a host name, which could resolve to anything.
"""

import re
from collections.abc import Sequence
from ipaddress import (
    IPv4Address,
    IPv4Network,
    IPv6Address,
    IPv6Network,
    ip_address,
    ip_interface,
    ip_network,
)
from typing import NamedTuple

# Clouds hand out a machine's credentials at a link-local address, or at one of the next two.
_FORBIDDEN = tuple(
    (ip_network(network), kind)
    for kind, networks in {
        "link-local": ("169.254.0.0/16", "fe80::/10"),
        "a cloud's metadata service": ("fd00:ec2::254", "100.100.100.200"),
        "no one host": ("0.0.0.0/8", "::", "224.0.0.0/3", "ff00::/8"),
    }.items()
    for network in networks
)
_EMBEDDING_IPV4 = IPv6Network("64:ff9b::/96"), IPv6Network("::/96")
# Not every release of Python counts these as private.
_ALSO_PRIVATE = tuple(map(ip_network, ("192.0.0.0/24", "64:ff9b:1::/48", "fec0::/10")))


class Network(NamedTuple):
    addresses: IPv4Network | IPv6Network
    is_allowed: bool


def read_network(text: str) -> Network:
    """Raises ValueError."""
    plain = text.removeprefix("!").strip()
    try:
        network = ip_network(plain, strict=False)
    except ValueError:
        remedy = "Write a network as 10.0.0.0/8, or as !10.0.0.0/8 to bar it, with commas between."
        raise ValueError(remedy) from None
    if (host := ip_interface(plain).ip) != network.network_address:
        raise ValueError(f"Write {network} for the whole network, or {host} for that one host.")
    return Network(network, not text.startswith("!"))


def is_address(host: str) -> bool:
    """Whether a URL's host is written as an address, and not as a name."""
    return bool(re.fullmatch(r"[0-9.]+|.*:.*", host))


def refusal(text: str, networks: Sequence[Network] = (), *, allow_private: bool) -> str | None:
    """Return why an address is refused, if it is. Listing any allowed network excludes the rest."""
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return "it is not an IP address"
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    forms = [address, *_embedded_ipv4(address)]
    for network, kind in _FORBIDDEN:
        if any(form in network for form in forms):
            return f"it is {kind}"
    found = [each for each in networks if any(form in each.addresses for form in forms)]
    is_listed = any(address in each.addresses for each in found)
    is_open = not any(each.is_allowed for each in networks)
    if not ((is_listed or is_open) and all(each.is_allowed for each in found)):
        return "the node's --receiver-network does not allow it"
    # 0.0.0.0/0 is how an operator allows the internet, so it must not allow private networks too.
    is_named = any(each.addresses.prefixlen and address in each.addresses for each in found)
    if allow_private or is_named or not any(map(_is_private, forms)):
        return None
    return "it is private, and neither the operator's choice nor in a --receiver-network"


def _is_private(address: IPv4Address | IPv6Address) -> bool:
    return not address.is_global or any(address in network for network in _ALSO_PRIVATE)


def _embedded_ipv4(address: IPv4Address | IPv6Address) -> list[IPv4Address]:
    """Return the IPv4 address in an IPv6 one, which a NAT64 or 6to4 gateway may forward to."""
    if isinstance(address, IPv4Address) or address.is_loopback or address.is_unspecified:
        return []
    if any(address in network for network in _EMBEDDING_IPV4):
        return [IPv4Address(int(address) & 0xFFFF_FFFF)]
    return [address.sixtofour] if address.sixtofour else []
