"""Which addresses a receiver may have. It judges those that are dialled, and never a name."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

# Clouds hand out a machine's credentials at a link-local address, or at one of the next two.
_BARRED = tuple(
    (ip_network(network), kind)
    for kind, networks in {
        "link-local": ("169.254.0.0/16", "fe80::/10"),
        "a cloud's metadata service": ("fd00:ec2::254", "100.100.100.200"),
        "no one host": ("0.0.0.0/8", "::", "224.0.0.0/3", "ff00::/8"),
    }.items()
    for network in networks
)
_HOLDERS_OF_IPV4 = IPv6Network("64:ff9b::/96"), IPv6Network("::/96")


class Network(NamedTuple):
    addresses: IPv4Network | IPv6Network
    is_allowed: bool


def read_network(text: str) -> Network:
    """Raises ValueError."""
    try:
        return Network(ip_network(text.removeprefix("!")), not text.startswith("!"))
    except ValueError:
        raise ValueError("Write a network as 10.0.0.0/8, or as !10.0.0.0/8 to bar it.") from None


def refusal(text: str, networks: Sequence[Network] = ()) -> str | None:
    """With no allowed network listed, all that is not barred is allowed."""
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return "it is not an IP address"
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    forms = [address, *_carried_by(address)]
    for network, kind in _BARRED:
        if any(form in network for form in forms):
            return f"it is {kind}"
    found = [each for each in networks if any(form in each.addresses for form in forms)]
    is_listed = any(address in each.addresses for each in found)
    is_open = not any(each.is_allowed for each in networks)
    if (is_listed or is_open) and all(each.is_allowed for each in found):
        return None
    return "the node's --receiver-network does not allow it"


def _carried_by(address: IPv4Address | IPv6Address) -> list[IPv4Address]:
    """A gateway may turn these into the IPv4 address that they hold."""
    if isinstance(address, IPv4Address) or address.is_loopback or address.is_unspecified:
        return []
    if any(address in network for network in _HOLDERS_OF_IPV4):
        return [IPv4Address(int(address) & 0xFFFF_FFFF)]
    return [address.sixtofour] if address.sixtofour else []
