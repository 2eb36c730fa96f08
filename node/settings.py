"""How one node is set up, after flags, variables and the file have been merged and checked."""

import socket
from dataclasses import dataclass, field
from pathlib import Path

from mesh import handshake
from meshmq import wire
from meshmq.addresses import Address
from meshmq.envelope import BODY_BYTES_DEFAULT_MAX


@dataclass(frozen=True, slots=True)
class Settings:
    site: str | None = None  # None: what the data folder says or, for a new one, "default".
    name: str | None = None  # None: what the data folder says or, for a new one, a random name.
    host: str = "127.0.0.1"
    data: Path = Path("meshmq-data")
    peers: tuple[Address, ...] = ()
    links: tuple[Address, ...] = ()
    advertise: Address | None = None
    port: int = wire.PORT
    peer_port: int = handshake.PORT
    http_port: int = 8080
    mqtt_port: int = 1883
    amqp_port: int = 5672
    max_body_bytes: int = BODY_BYTES_DEFAULT_MAX
    heartbeat_timeout: float = 10.0
    secret: str = field(default="", repr=False)
    link_secret: str = field(default="", repr=False)  # Empty: the same as `secret`.
    admin_password: str = field(default="", repr=False)

    @property
    def address(self) -> Address:
        """Where peers reach this node."""
        if self.advertise is not None:
            return self.advertise
        is_wildcard = self.host in ("0.0.0.0", "::")
        return Address(socket.gethostname() if is_wildcard else self.host, self.peer_port)
