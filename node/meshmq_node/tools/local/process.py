"""Starts, stops and queries one node that runs as a child process."""

import contextlib
import ctypes
import json as json_module
import os
import shutil
import signal
import subprocess
import sys
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from meshmq import tls
from meshmq.addresses import Address, Url
from meshmq_node.tools.local.polling import WAIT_S_MAX, LaunchError, wait_for

_PR_SET_PDEATHSIG = 1
_LOG_TAIL_BYTES = 4096
_PROBE_S_MAX = 3.0


@dataclass(eq=False)
class LocalNode:
    """One node as a child process. Changes to its fields take effect at the next `start`."""

    site: str
    name: str
    host: str
    port: int
    peer_port: int
    http_port: int
    mqtt_port: int
    amqp_port: int
    data: Path
    log_path: Path
    peers: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    command: list[str] = field(
        default_factory=lambda: [sys.executable, "-P", "-m", "meshmq_node.cli"]
    )
    # For TLS: a folder made by `meshmq certs`, which holds this node's certificate.
    certificates: Path | None = None
    is_frozen: bool = field(default=False, init=False)
    _process: subprocess.Popen[bytes] | None = field(default=None, init=False, repr=False)

    @property
    def url(self) -> str:
        """The URL for `meshmq.connect`, with the admin's password if `environment` has one."""
        return url_of([self])

    @property
    def http_url(self) -> str:
        return f"http{'s' if self.certificates else ''}://{Address(self.host, self.http_port)}"

    @property
    def tls_files(self) -> tls.Files | None:
        """The files that a client needs in order to trust this node."""
        return tls.Files(str(self.certificates / "ca.crt")) if self.certificates else None

    @property
    def peer_address(self) -> Address:
        return Address(self.host, self.peer_port)

    @property
    def password(self) -> str:
        return self.environment.get("MESHMQ_ADMIN_PASSWORD", "")

    @property
    def pid(self) -> int:
        return self._started().pid

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stand_by_for(self, primary: Sequence["LocalNode"]) -> None:
        """Make this node join as these nodes' standby, if its folder is empty or salvaged."""
        self.peers = [str(node.peer_address) for node in primary]
        if "--standby" not in self.flags:
            self.flags.append("--standby")

    async def start(self, wait: bool = True) -> None:
        if self.is_running:
            raise LaunchError(f"Node {self.name} is running already.")
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        self._process = spawn(
            self._arguments(), own_environment() | self.environment, self.log_path
        )
        self.is_frozen = False
        if wait:
            await self.ready()

    async def ready(self, timeout: float = WAIT_S_MAX) -> None:
        """Wait for /readyz. Raises LaunchError, at once if the process ends."""

        async def is_ready() -> bool:
            if (code := self._started().poll()) is not None:
                raise LaunchError(f"Node {self.name} ended with status {code}: {self._last_line()}")
            return await self.probe("/readyz") is not None

        await wait_for(is_ready, f"node {self.name} to be ready (see {self.log_path})", timeout)

    async def kill(self) -> None:
        if self._process is not None:
            self.send_signal(signal.SIGKILL)
            await self.exited()

    async def stop(self) -> int:
        """Ask the node to stop, and return its exit code."""
        self.send_signal(signal.SIGTERM)
        self.thaw()
        return await self.exited()

    async def exited(self, timeout: float = WAIT_S_MAX) -> int:
        """Wait for the process to end, and return its exit code."""
        process = self._started()

        async def has_ended() -> bool:
            return process.poll() is not None

        await wait_for(has_ended, f"node {self.name} to end", timeout)
        return process.returncode

    def freeze(self) -> None:
        self.send_signal(signal.SIGSTOP)
        self.is_frozen = True

    def thaw(self) -> None:
        self.send_signal(signal.SIGCONT)
        self.is_frozen = False

    def send_signal(self, number: int) -> None:
        # The child leads its own process group, so the signal also reaches a node that `command`
        # runs under a wrapper. The process id cannot have been reused, because only `poll` reaps
        # the child.
        if self.is_running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def wipe(self) -> None:
        """Delete the data folder, as if the disk had been replaced."""
        if self.is_running:
            raise LaunchError(f"Node {self.name} is running.", "Stop it before wiping it.")
        if self.data.exists():
            shutil.rmtree(self.data)

    async def request(
        self,
        method: str,
        path: str,
        *,
        json: object = None,
        data: bytes | str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = WAIT_S_MAX,
    ) -> tuple[int, Any]:
        """Return the status, and the answer: parsed if it is JSON, else as text.

        The login is that of `url`, unless `headers` has an Authorization. Raises aiohttp's errors.
        """
        login = b64encode(f"admin:{self.password}".encode()).decode()
        sent = {"Authorization": f"Basic {login}"} if self.password else {}
        url = URL(self.http_url + quote(path, safe="%/?&=:@+,;*!$"), encoded=True)
        context = tls.client_context(self.tls_files) if self.tls_files else True
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=timeout)) as session,
            session.request(
                method, url, json=json, data=data, headers=sent | dict(headers or {}), ssl=context
            ) as response,
        ):
            text = (await response.read()).decode(errors="replace")
            is_json = response.content_type == "application/json" and text
            return response.status, json_module.loads(text) if is_json else text

    async def probe(self, path: str) -> Any:
        """Return the document at a path, or None unless the node promptly answers 200."""
        try:
            status, document = await self.request("GET", path, timeout=_PROBE_S_MAX)
        except (aiohttp.ClientError, OSError):
            return None
        return document if status == 200 else None

    def _arguments(self) -> list[str]:
        return [
            *self.command,
            "serve",
            *("--site", self.site, "--name", self.name),
            *("--host", self.host, "--data", str(self.data)),
            *("--port", str(self.port), "--peer-port", str(self.peer_port)),
            *("--http-port", str(self.http_port)),
            *("--mqtt-port", str(self.mqtt_port), "--amqp-port", str(self.amqp_port)),
            *(f"--peer={peer}" for peer in self.peers),
            *(f"--link={link}" for link in self.links),
            *self._tls_flags(),
            *self.flags,
        ]

    def _tls_flags(self) -> list[str]:
        files = {"cert": f"{self.name}.crt", "key": f"{self.name}.key"}
        files |= {"ca": "ca.crt", "client-ca": "ca.crt"}
        folder = self.certificates
        return [f"--tls-{flag}={folder / name}" for flag, name in files.items()] if folder else []

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            raise LaunchError(f"Node {self.name} was never started.")
        return self._process

    def _last_line(self) -> str:
        with self.log_path.open("rb") as log:
            log.seek(max(0, self.log_path.stat().st_size - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace").strip().rpartition("\n")[2]


def url_of(nodes: Sequence[LocalNode]) -> str:
    if files := nodes[0].tls_files:
        addresses, password = (
            tuple(Address(each.host, each.port) for each in nodes),
            nodes[0].password,
        )
        return Url(addresses, "", "admin" if password else "", password, files).text()
    login = f"admin:{quote(nodes[0].password, safe='')}@" if nodes[0].password else ""
    return f"meshmq://{login}{','.join(str(Address(node.host, node.port)) for node in nodes)}"


def own_environment() -> dict[str, str]:
    """Return this process's environment, without the settings that are meant for another mesh."""
    return {key: text for key, text in os.environ.items() if not key.startswith("MESHMQ_")}


def spawn(
    arguments: list[str], environment: dict[str, str], log_path: Path
) -> subprocess.Popen[bytes]:
    with log_path.open("ab") as log:
        return subprocess.Popen(
            arguments,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Only the launcher gets Ctrl-C, and it then ends its nodes.
            preexec_fn=_dying_with_parent(),
        )


def _dying_with_parent() -> Callable[[], None] | None:
    """Return a `preexec_fn` that makes the kernel kill the child when the starting thread ends."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:  # The parent died before `prctl` was called.
            os._exit(1)

    return arrange
