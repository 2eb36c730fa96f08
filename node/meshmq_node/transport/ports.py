"""The sockets that a node listens on."""

import contextlib
import errno
import socket
from typing import Any

from meshmq.addresses import Address, why_unusable
from meshmq_node.base.context import Halt

BACKLOG = 1024
SPARES_MAX = 24  # Connections allowed past the limit, for health checks and to explain a refusal.

_OPEN_FILES_WANTED = 65_536
_KEPT_FOR_FILES = 64
_KEPT_FOR_PEERS = 192
_KEPT_FOR_SPARES = 2 * SPARES_MAX  # Doubled, since some are being opened or closed.
_OWN_DESCRIPTORS = 32


class _ClientListener(socket.socket):
    """Refuses connections before they use up the file descriptors that the log and peers need."""

    kept = _KEPT_FOR_FILES + _KEPT_FOR_PEERS
    _has_taken_spare = False

    def accept(self) -> tuple[socket.socket, Any]:
        # Accept only one spare for each iteration of the loop, so that older ones can close first.
        if self._has_taken_spare:
            self._has_taken_spare = False
            raise BlockingIOError
        connection, address = super().accept()
        # The system gives out the lowest free descriptor, so a high one means that few are left.
        if connection.fileno() >= _open_files_max() - self.kept:
            connection.close()
            raise ConnectionAbortedError
        self._has_taken_spare = connection.fileno() >= first_spare_descriptor()
        return connection, address


class _PeerListener(_ClientListener):
    kept = _KEPT_FOR_FILES


def _open_files_max() -> int:
    # Imported late, since Windows lacks it and `meshmq apply` loads this module there.
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2**31 if limit == resource.RLIM_INFINITY else limit


def first_spare_descriptor() -> int:
    return _open_files_max() - _ClientListener.kept - _KEPT_FOR_SPARES


def clients_allowed() -> int:
    """Estimate how many clients fit. The log's files and the peers use the same descriptors."""
    return max(first_spare_descriptor() - _OWN_DESCRIPTORS, 0)


def allow_many_connections() -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES_WANTED if hard == resource.RLIM_INFINITY else min(_OPEN_FILES_WANTED, hard)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def listen(host: str, flag: str, port: int) -> socket.socket:
    """Raises Halt."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found)  # IPv4 first, as most clients try it first.
        plain = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Halt(
                f"Port {port} on {host} is in use. Stop what uses it, or change {flag}."
            ) from None
        failure = f"Cannot listen on {Address(host, port)}: {why_unusable(error)}."
        raise Halt(f"{failure} Check --host and {flag}.") from None
    return (_PeerListener if flag == "--peer-port" else _ClientListener)(fileno=plain.detach())
