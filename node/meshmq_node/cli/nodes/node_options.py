"""Every setting of a node: its key, how its value is read, and its help."""

from collections.abc import Callable
from dataclasses import dataclass

from meshmq_node.base.address_filter import read_network
from meshmq_node.base.proxies import read_proxy
from meshmq_node.cli.common import value_parsers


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
        return self.read is value_parsers.switch

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.key, f"{self.key}s") if self.is_list and not self.fills else (self.key,)


_OPTIONS = (
    Option("site", value_parsers.name, "NAME", "The site. [default: as stored, or 'default']"),
    Option("name", value_parsers.name, "NAME", "This node's name. [default: as stored, or random]"),
    Option("host", value_parsers.host, "HOST", "The address to listen on. [default: 127.0.0.1]"),
    Option("data", value_parsers.folder, "FOLDER", "Where data is kept. [default: ./meshmq-data]"),
    Option(
        "peer",
        value_parsers.address,
        "HOST[:PORT]",
        "A founding node of the site, this one included, or a running node to join. Repeat it. "
        "[default port: 5551]",
        is_list=True,
    ),
    Option(
        "standby",
        value_parsers.switch,
        help="Join the site's standby in another region, which holds its log and never votes.",
    ),
    Option(
        "link",
        value_parsers.address,
        "HOST[:PORT],...",
        "Nodes of one other site. Repeat it for more sites. [default port: 5551]",
        is_list=True,
    ),
    Option(
        "advertise",
        value_parsers.address,
        "HOST[:PORT]",
        "Where peers reach this node. [default: --host and --peer-port]",
    ),
    Option("port", value_parsers.port, "PORT", "For native clients. [default: 5550]"),
    Option("peer-port", value_parsers.port, "PORT", "For peers and links. [default: 5551]"),
    Option("http-port", value_parsers.port, "PORT", "For HTTP. [default: 8080]"),
    Option("mqtt-port", value_parsers.port, "PORT", "For MQTT 3.1, 3.1.1 and 5. [default: 1883]"),
    Option("amqp-port", value_parsers.port, "PORT", "For AMQP 1.0 and 0-9-1. [default: 5672]"),
    Option(
        "max-body-bytes",
        value_parsers.body_size,
        "SIZE",
        "The largest body to accept, at most 30MB. [default: 10MB]",
    ),
    Option(
        "memory-budget",
        value_parsers.memory_budget,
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
        value_parsers.file,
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
        value_parsers.heartbeat_timeout,
        "SECONDS",
        "How long a client may be silent before its consumers are replaced, from 1 to 3600. "
        "[default: 10]",
    ),
    Option(
        "log-level",
        value_parsers.log_level,
        "LEVEL",
        "debug, info, warning or error. [default: info]",
    ),
    Option(
        "skip-entry",
        value_parsers.log_index,
        "INDEX",
        "If this log entry cannot be applied, skip its failing command. Give it to every node.",
        is_list=True,
        fills="skip_entries",
    ),
    Option(
        "tls-cert",
        value_parsers.file,
        "FILE",
        "This node's certificate. Clients must then use TLS.",
    ),
    Option("tls-key", value_parsers.file, "FILE", "Its key. [default: in the certificate's file]"),
    Option(
        "tls-ca", value_parsers.file, "FILE", "Authorities of other nodes. Nodes must then use TLS."
    ),
    Option(
        "tls-client-ca",
        value_parsers.file,
        "FILE",
        "Authorities whose certificates log clients in.",
    ),
    Option(
        "tls-peer-cert", value_parsers.file, "FILE", "What other nodes see. [default: --tls-cert]"
    ),
    Option(
        "tls-peer-key", value_parsers.file, "FILE", "Its key. [default: in the certificate's file]"
    ),
    Option(
        "allow-plain-links",
        value_parsers.switch,
        help="Take peers and links without TLS, anywhere.",
    ),
    Option(
        "allow-plain-clients", value_parsers.switch, help="Take clients without TLS, on a TLS port."
    ),
    Option(
        "link-secret-for",
        value_parsers.site_and_file,
        "SITE=FILE",
        "A secret for the link to one site alone. Repeat it.",
        is_list=True,
        fills="link_secret_files",
    ),
    Option("secret", value_parsers.secret, is_secret=True),
    Option("link-secret", value_parsers.secret, is_secret=True),
    Option("admin-password", value_parsers.secret, is_secret=True),
    Option("old-secret", value_parsers.secret, is_secret=True),
    Option("old-link-secret", value_parsers.secret, is_secret=True),
    Option("old-admin-password", value_parsers.secret, is_secret=True),
    Option("metrics-token", value_parsers.secret, is_secret=True),
    Option("tls-key-password", value_parsers.secret, is_secret=True),
)
FILE_BY_SECRET = {
    each: Option(
        f"{each.key}-file",
        value_parsers.file,
        "FILE",
        f"A file that holds the value of MESHMQ_{each.field.upper()}.",
    )
    for each in _OPTIONS
    if each.is_secret
}
OPTIONS = (*_OPTIONS, *FILE_BY_SECRET.values())
