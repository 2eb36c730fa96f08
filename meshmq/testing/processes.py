"""Runs a site as child processes, through the command line, so as to import no server code."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshmq.addresses import Address
from meshmq.errors import MeshMQError, Problem, invalid
from meshmq.testing.broker import Broker, wait_until_ready

_HOST = "127.0.0.1"
_PORTS = "port", "peer-port", "http-port", "mqtt-port", "amqp-port"


@contextlib.contextmanager
def running_site(nodes: int = 1, flags: Sequence[str] = ()) -> Iterator[Broker]:
    """Start a site on free ports, and remove it and its data afterwards.

    `nodes` is 1, 3 or 5. `flags` are added to each node's `meshmq serve` command. Raises
    MeshMQError if a node does not start.
    """
    if nodes not in (1, 3, 5):
        raise invalid("setting", f"A site cannot have {nodes!r} nodes.", "Ask for 1, 3 or 5.")
    if sys.platform == "win32":
        remedy = "Use meshmq.testing.containers, or run the tests under WSL."
        raise MeshMQError(Problem("unsupported-platform", "A node needs Linux or macOS.", remedy))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="meshmq-")))
        places = [{flag: _reserve(stack) for flag in _PORTS} for _ in range(nodes)]
        peers = ",".join(str(place["peer-port"]) for place in places)
        logs = {}
        for number, place in enumerate(places, 1):
            name = f"node{number}"
            words = [f"--name={name}", f"--data={folder / name}", f"--peer={peers}"]
            words += [f"--{flag}={address.port}" for flag, address in place.items()]
            log = folder / f"{name}.log"
            logs[_start(stack, [*words, *flags], log)] = log

        def failure() -> str | None:
            ended = (log for process, log in logs.items() if process.poll() is not None)
            return next((log.read_text(errors="replace")[-1000:].strip() for log in ended), None)

        for place in places:
            wait_until_ready(place["http-port"], failure)
        first, natives = places[0], tuple(place["port"] for place in places)
        yield Broker(natives, first["http-port"], first["mqtt-port"], first["amqp-port"])


def _reserve(stack: contextlib.ExitStack) -> Address:
    """Bind a free port without listening. On Linux the node can still listen on it.

    Meanwhile the system hands the port to nobody else.
    """
    claim = stack.enter_context(socket.socket())
    claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    claim.bind((_HOST, 0))
    address = Address(_HOST, claim.getsockname()[1])
    if sys.platform != "linux":
        claim.close()
    return address


def _start(stack: contextlib.ExitStack, words: list[str], log: Path) -> subprocess.Popen[bytes]:
    # The developer's own settings could point the node at a real site.
    environment = {key: text for key, text in os.environ.items() if not key.startswith("MESHMQ_")}
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "meshmq", "serve", *words],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process
