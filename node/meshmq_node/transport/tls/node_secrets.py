"""A running node's certificates and secrets, which are reloaded when their files change."""

import asyncio
import contextlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import structlog

from meshmq import wire
from meshmq.addresses import Address
from meshmq.errors import Problem
from meshmq.framing import frame
from meshmq_mesh import handshake
from meshmq_mesh.connection_manager import ConnectionManager
from meshmq_mesh.keyring import KEYS_MAX, Keyring, Keys, keys_of
from meshmq_mesh.tls_acceptor import Accept, TlsAcceptor
from meshmq_node.base import secret_files
from meshmq_node.base.settings import Settings
from meshmq_node.transport.tls import contexts

log = structlog.get_logger()

_POLL_S = 0.5
_CLIENT_NEEDS_TLS = Problem(
    "tls-required",
    "This port takes only TLS.",
    "Use meshmqs://, https://, wss://, mqtts:// or amqps://.",
)
_NODE_NEEDS_TLS = Problem(
    "tls-required",
    "One of the two nodes takes only TLS, and the other dialled without it.",
    "Give both --tls-cert and --tls-ca, or the first --allow-plain-links.",
)


class NodeSecrets:
    def __init__(self, settings: Settings) -> None:
        secrets = *settings.secret_files.values(), *(path for _, path in settings.link_secret_files)
        self._paths = [*contexts.files_of(settings), *secrets]
        # Note the files' versions before reading them, so that no change is missed.
        self._loaded = _file_versions(self._paths)
        with contextlib.suppress(ValueError, OSError):
            settings = _with_present_secrets(settings)
        self.settings = settings  # These always hold the current secrets.
        self.outbound = TlsAcceptor("node")
        self._clients, self._nodes = TlsAcceptor("client"), TlsAcceptor("node")
        self._watcher: asyncio.Task[None] | None = None
        self.keyring = keyring_of(settings)
        self._fault: str | None = None
        self._install(contexts.load(settings))

    @property
    def admin_passwords(self) -> tuple[str, str]:
        return self.settings.admin_password, self.settings.old_admin_password

    def start(self) -> None:
        if self._paths:
            self._watcher = asyncio.create_task(self._watch())

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
        for acceptor in (self._clients, self._nodes, self.outbound):
            acceptor.close()

    def with_tls(self, flag: str, accept: Accept) -> Accept:
        """Put TLS before the protocol of the port that this flag sets."""
        if flag == "--peer-port":
            answer = handshake.new_reader().preamble + frame(
                handshake.refusal_frame(_NODE_NEEDS_TLS)
            )
            problem = None if self.settings.allow_plain_links else _NODE_NEEDS_TLS
            return self._nodes.guard(accept, problem, answer)
        problem = None if self.settings.allow_plain_clients else _CLIENT_NEEDS_TLS
        return self._clients.guard(accept, problem, _answer_without_tls(flag))

    def install_keys(
        self,
        connection_manager: ConnectionManager,
        stored: Mapping[str, Keys],
        site_at: Mapping[Address, str],
    ) -> None:
        """Give the manager the keys from the settings, and the link keys from the site's log."""
        by_site = dict(self.keyring.by_site)
        for site, keys in stored.items():
            by_site[site] = (*keys, *by_site.get(site, ()))[:KEYS_MAX]
        connection_manager.rekey(replace(self.keyring, by_site=by_site, site_at=site_at))

    def _install(self, loaded: contexts.Contexts) -> None:
        self._clients.context = loaded.clients
        self._nodes.context, self.outbound.context = loaded.listening, loaded.dialling
        before, self._fault = self._fault, contexts.self_check(loaded, self.settings.address.host)
        if self._fault not in (None, before):
            log.warning("other nodes may refuse this node", reason=self._fault)

    async def _watch(self) -> None:
        seen = self._loaded
        while True:
            await asyncio.sleep(_POLL_S)
            before, seen = seen, await asyncio.to_thread(_file_versions, self._paths)
            # Files that are still changing may be half written, or a key without its certificate.
            if seen == before and seen != self._loaded:
                await self._reload()
                self._loaded = seen

    async def _reload(self) -> None:
        """Reload secrets and certificates separately, so a fault in one cannot block the other."""
        faults = []
        try:
            self.settings = await asyncio.to_thread(_with_present_secrets, self.settings)
            self.keyring = keyring_of(self.settings)
        except (ValueError, OSError) as error:
            faults.append(str(error))
        try:
            self._install(await asyncio.to_thread(contexts.load, self.settings))
        except ValueError as error:
            faults.append(str(error))
        for fault in faults:
            log.error("a file cannot be reloaded; keeping what it held before", reason=fault)
        if not faults:
            log.info("reloaded the certificates and secrets")


def keyring_of(settings: Settings) -> Keyring:
    peers = keys_of(settings.secret, *filter(None, [settings.old_secret]))
    links = keys_of(settings.link_secret) if settings.link_secret else peers
    links += keys_of(*filter(None, [settings.old_link_secret]))
    by_site = {site: keys_of(*secrets) for site, secrets in settings.secrets_by_site.items()}
    return Keyring(peers, links, by_site)


def _with_present_secrets(settings: Settings) -> Settings:
    """Read the secrets again, except from pipes, which would block for ever. Raises ValueError."""
    changes: dict[str, Any] = {
        name: secret_files.read(path, is_optional=name.startswith("old_"))
        for name, path in settings.secret_files.items()
        if not path.is_fifo() and not path.is_char_device()
    }
    changes["secrets_by_site"] = secret_files.read_by_site(settings.link_secret_files)
    return replace(settings, **changes)


def _file_versions(paths: list[Path]) -> list[tuple[int, int, int] | None]:
    versions: list[tuple[int, int, int] | None] = []
    for path in paths:
        try:
            status = path.stat()
            versions.append((status.st_ctime_ns, status.st_ino, status.st_size))
        except OSError:
            versions.append(None)
    return versions


def _answer_without_tls(flag: str) -> bytes:
    """Return the refusal for a client that omits TLS. MQTT and AMQP have no way to give one."""
    problem = _CLIENT_NEEDS_TLS
    if flag == "--port":
        return wire.reader(0).preamble + wire.encode(wire.Goodbye(problem, retry=False))
    if flag == "--http-port":
        body = json.dumps({name: getattr(problem, name) for name in problem.__struct_fields__})
        return (
            "HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}"
        ).encode()
    return b""
