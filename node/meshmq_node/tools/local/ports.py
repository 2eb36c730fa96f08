"""Finds TCP ports that stay free while their node is down."""

import contextlib
import random
import socket
from pathlib import Path

from meshmq_node.tools.local.polling import LaunchError

_LOWEST = 10_000
_ATTEMPTS_MAX = 1000


class Ports:
    """Claims a TCP port by binding the UDP port of the same number, which carries no traffic.

    Every launcher on the machine sees the claim, and the kernel releases it when the process ends.
    """

    def __init__(self) -> None:
        self._claims: list[socket.socket] = []
        self._candidates = _outside_ephemeral_range()
        # Parallel tests may all give the global generator the same seed.
        self._random = random.SystemRandom()

    def claim(self, host: str = "127.0.0.1", preferred: int | None = None) -> int:
        if preferred is not None and self._try(host, preferred):
            return preferred
        for _ in range(_ATTEMPTS_MAX):
            if self._try(host, port := self._random.choice(self._candidates)):
                return port
        raise LaunchError(f"No port on {host} is free.", "Check that this machine has the address.")

    def close(self) -> None:
        while self._claims:
            self._claims.pop().close()

    def _try(self, host: str, port: int) -> bool:
        family = family_of(host)
        claim = socket.socket(family, socket.SOCK_DGRAM)
        try:
            claim.bind((host, port))
            socket.create_server((host, port), family=family).close()
        except OSError:
            claim.close()
            return False
        self._claims.append(claim)
        return True


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _outside_ephemeral_range() -> range:
    """Return ports outside the ephemeral range.

    Within that range, the kernel may give a stopped node's port to any outgoing connection.
    """
    low, high = 32_768, 65_535
    with contextlib.suppress(OSError, ValueError):
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    widest = max(range(_LOWEST, low), range(high + 1, 65_536), key=len)
    return widest if len(widest) >= 100 else range(_LOWEST, 32_768)
