"""The `$SYS/broker/` topics that health checks and dashboards written for Mosquitto read.

The values go straight to the connection that subscribed. They are never routed or stored.
"""

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq.version import __version__
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.delivery_options import FilterTable, Retain, options_of
from meshmq_node.protocols.mqtt.writer import Writer

PREFIX = "$SYS/"
INTERVAL_S = 10.0

_UNWRITTEN_BYTES_MAX = 2**20


def send(client: Client, writer: Writer, table: FilterTable, new_filter: str = "") -> None:
    """Send the values that any filter matches or, as retained messages, those of `new_filter`."""
    if writer.unwritten_bytes > _UNWRITTEN_BYTES_MAX or client.gateway.access.pause(client.login):
        return
    rights = client.gateway.access.rights(client.login)
    stamp = Stamp("", 0, 0, client.gateway.wall_ms, "", "")
    for name, value in _values(client).items():
        topic = f"{PREFIX}broker/{name}"
        matched = [each for each in table.matching(topic) if new_filter in ("", each.filter)]
        if matched and rights.may_read(topic):
            options = options_of(*matched)._replace(
                retain=Retain.ALWAYS if new_filter else Retain.NEVER
            )
            packed = envelope.pack(topic.encode(), b"", value.encode())
            writer.add(stamp, writer.map_head(packed), options, packed)
    writer.send(writer.take())


def _values(client: Client) -> dict[str, str]:
    """The counts are of the client's tenant, in the whole site."""
    if (counts := client.gateway.queries.mqtt_counts(client.login.tenant)) is None:
        return {}
    return {
        "version": f"meshmq version {__version__}",
        "uptime": f"{client.gateway.uptime_s} seconds",
        "clients/total": str(counts.sessions),
        "clients/connected": str(counts.connected),
        "subscriptions/count": str(counts.filters),
        "retained messages/count": str(counts.retained),
    }
