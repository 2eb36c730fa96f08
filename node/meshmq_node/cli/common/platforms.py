"""Clients run wherever Python does. A node needs the file locks and the signals of POSIX."""

import signal

from meshmq.errors import MeshMQError, Problem


def require_posix(what: str) -> None:
    """Raises MeshMQError."""
    if not hasattr(signal, "SIGHUP"):
        remedy = "Run it under WSL or in a container. The client commands work here."
        raise MeshMQError(Problem("unsupported-platform", f"{what} needs Linux or macOS.", remedy))
