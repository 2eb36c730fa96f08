"""Every setting of a node: its key, how its value is read, and its help."""

from collections.abc import Callable
from dataclasses import dataclass

from meshmq_node.base.address_filter import read_network
from meshmq_node.base.proxies import read_proxy
from meshmq_node.cli import values


@dataclass(frozen=True, slots=True)
class Option:
    key: str
    read: Callable[[str], object]
    metavar: str = ""
    help: str = ""
    is_list: bool = False
    is_secret: bool = False  # A secret has no flag, since any user can read a command line.
    fills: str = ""  # The field of `Settings` that it sets, if that is not named after the key.

    @property
    def field(self) -> str:
        return self.fills or self.key.replace("-", "_") + ("s" if self.is_list else "")

    @property
    def is_switch(self) -> bool:
        return self.read is values.switch

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.key, f"{self.key}s") if self.is_list and not self.fills else (self.key,)


_OPTIONS = (
    Option("site", values.name, "NAME", "The site. [default: as stored, or 'default']"),
    Option("name", values.name, "NAME", "This node's name. [default: as stored, or random]"),
    Option("host", values.host, "HOST", "The address to listen on. [default: 127.0.0.1]"),
    Option("data", values.folder, "FOLDER", "Where data is kept. [default: ./meshmq-data]"),
    Option(
        "peer",
        values.address,
        "HOST[:PORT]",
        "A founding node of the site, this one included, or a running node to join. Repeat it. "
        "[default port: 5551]",
        is_list=True,
    ),
    Option(
        "link",
        values.address,
        "HOST[:PORT],...",
        "Nodes of one other site. Repeat it for more sites. [default port: 5551]",
        is_list=True,
    ),
    Option(
        "advertise",
        values.address,
        "HOST[:PORT]",
        "Where peers reach this node. [default: --host and --peer-port]",
    ),
    Option("port", values.port, "PORT", "For native clients. [default: 5550]"),
    Option("peer-port", values.port, "PORT", "For peers and links. [default: 5551]"),
    Option("http-port", values.port, "PORT", "For HTTP. [default: 8080]"),
    Option("mqtt-port", values.port, "PORT", "For MQTT 3.1, 3.1.1 and 5. [default: 1883]"),
    Option("amqp-port", values.port, "PORT", "For AMQP 1.0. [default: 5672]"),
    Option(
        "max-body-bytes",
        values.body_size,
        "SIZE",
        "The largest body to accept, at most 30MB. [default: 10MB]",
    ),
    Option(
        "memory-budget",
        values.memory_budget,
        "SIZE",
        "The memory that the node keeps to, apart from its queues' index and its clients' "
        "sessions. At least 128MB. [default: 512MB]",
    ),
    Option(
        "receiver-network",
        read_network,
        "[!]CIDR",
        "Let rules reach only these addresses or, with '!', never these. Repeat it. "
        "[default: public ones, and for the operator's receivers private ones too]",
        is_list=True,
    ),
    Option(
        "jwks-ca",
        values.file,
        "FILE",
        "Authorities of tokens' issuers, for tenants that name no ca. [default: the system's]",
    ),
    Option(
        "jwks-proxy",
        read_proxy,
        "URL",
        "A proxy through which to fetch issuers' keys. [default: HTTPS_PROXY, with NO_PROXY]",
    ),
    Option(
        "heartbeat-timeout",
        values.heartbeat_timeout,
        "SECONDS",
        "How long a client may be silent before its consumers are replaced, from 1 to 3600. "
        "[default: 10]",
    ),
    Option(
        "log-level", values.log_level, "LEVEL", "debug, info, warning or error. [default: info]"
    ),
    Option(
        "skip-entry",
        values.log_index,
        "INDEX",
        "If this log entry cannot be applied, skip its failing command. Give it to every node.",
        is_list=True,
        fills="skip_entries",
    ),
    Option("tls-cert", values.file, "FILE", "This node's certificate. Clients must then use TLS."),
    Option("tls-key", values.file, "FILE", "Its key. [default: in the certificate's file]"),
    Option("tls-ca", values.file, "FILE", "Authorities of other nodes. Nodes must then use TLS."),
    Option("tls-client-ca", values.file, "FILE", "Authorities whose certificates log clients in."),
    Option("tls-peer-cert", values.file, "FILE", "What other nodes see. [default: --tls-cert]"),
    Option("tls-peer-key", values.file, "FILE", "Its key. [default: in the certificate's file]"),
    Option("allow-plain-links", values.switch, help="Take peers and links without TLS, anywhere."),
    Option("allow-plain-clients", values.switch, help="Take clients without TLS, on a TLS port."),
    Option(
        "link-secret-for",
        values.site_and_file,
        "SITE=FILE",
        "A secret for the link to one site alone. Repeat it.",
        is_list=True,
        fills="link_secret_files",
    ),
    Option("secret", values.secret, is_secret=True),
    Option("link-secret", values.secret, is_secret=True),
    Option("admin-password", values.secret, is_secret=True),
    Option("old-secret", values.secret, is_secret=True),
    Option("old-link-secret", values.secret, is_secret=True),
    Option("old-admin-password", values.secret, is_secret=True),
    Option("metrics-token", values.secret, is_secret=True),
    Option("tls-key-password", values.secret, is_secret=True),
)
FILE_BY_SECRET = {
    each: Option(f"{each.key}-file", values.file, "FILE", f"Has MESHMQ_{each.field.upper()}.")
    for each in _OPTIONS
    if each.is_secret
}
OPTIONS = (*_OPTIONS, *FILE_BY_SECRET.values())
