"""How one node is set up, after flags, variables and the file have been merged and checked."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from meshmq import wire
from meshmq.addresses import Address
from meshmq.envelope import BODY_BYTES_DEFAULT_MAX
from meshmq_mesh import handshake
from meshmq_node.base.address_filter import Network
from meshmq_node.base.listeners import Listeners
from meshmq_node.base.memory import BUDGET_BYTES_DEFAULT


@dataclass(frozen=True, slots=True)
class Settings:
    site: str | None = None  # None: what the data folder says or, for a new one, "default".
    name: str | None = None  # None: what the data folder says or, for a new one, a random name.
    host: str = "127.0.0.1"
    data: Path = Path("meshmq-data")
    peers: tuple[Address, ...] = ()
    standby: bool = False
    links: tuple[Address, ...] = ()
    advertise: Address | None = None
    port: int = wire.PORT
    peer_port: int = handshake.PORT
    http_port: int = 8080
    mqtt_port: int = 1883
    amqp_port: int = 5672
    max_body_bytes: int = BODY_BYTES_DEFAULT_MAX
    memory_budget: int = BUDGET_BYTES_DEFAULT
    heartbeat_timeout: float = 10.0
    secret: str = field(default="", repr=False)
    link_secret: str = field(default="", repr=False)  # Empty: the same as `secret`.
    admin_password: str = field(default="", repr=False)
    # The `old_` values are accepted too, during a rotation.
    old_secret: str = field(default="", repr=False)
    old_link_secret: str = field(default="", repr=False)
    old_admin_password: str = field(default="", repr=False)
    metrics_token: str = field(default="", repr=False)
    secret_files: Mapping[str, Path] = field(default_factory=dict)  # By the field that they fill.
    link_secret_files: tuple[tuple[str, Path], ...] = ()  # For the links to single sites.
    secrets_by_site: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None  # None: in the certificate's file.
    tls_key_password: str = field(default="", repr=False)
    tls_ca: Path | None = None
    tls_client_ca: Path | None = None
    tls_peer_cert: Path | None = None  # None: `tls_cert` and its key.
    tls_peer_key: Path | None = None
    allow_plain_links: bool = False
    allow_plain_clients: bool = False
    receiver_networks: tuple[Network, ...] = ()
    jwks_ca: Path | None = None
    jwks_proxy: str | None = field(default=None, repr=False)  # It may hold a password.
    skip_entries: tuple[int, ...] = ()

    @property
    def listeners(self) -> Listeners:
        has_tls = self.tls_cert is not None
        return Listeners(
            self.allow_plain_clients or not has_tls, has_tls, self.tls_client_ca is not None
        )

    @property
    def address(self) -> Address:
        """Where peers reach this node."""
        if self.advertise is not None:
            return self.advertise
        is_wildcard = self.host in ("0.0.0.0", "::")
        return Address(socket.gethostname() if is_wildcard else self.host, self.peer_port)
