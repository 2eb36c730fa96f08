"""The headers that tell a consumer where a message was dead-lettered, as RabbitMQ 4 gives them."""

from meshmq.envelope import Death
from meshmq_node.base.exchange_topics import address_of
from meshmq_node.protocols.amqp091 import tables
from meshmq_node.protocols.amqp091.field_types import Table, Timestamp

# These bound what a native publisher's own `deaths` can add to a delivery.
_DEATHS_MAX = 64
_TEXT_BYTES_MAX = 255


def death_headers(deaths: tuple[Death, ...], expiration: str | None) -> dict[str, bytes]:
    """Return encoded values by name. `expiration` is the publisher's, if its TTL is not exact."""
    entries = [_entry(each, expiration) for each in deaths[:_DEATHS_MAX]]
    # A repeated death moves to the front, so the first need not be at the back.
    first = _entry(min(deaths, key=lambda each: each.time_ms), None)
    headers: Table = {"x-death": [*entries]}
    last = entries[0]
    if (topic := deaths[0].last_topic) is not None:
        last = last | {"exchange": address_of(_cut(topic))[0]}
    for which, entry in [("first", first), ("last", last)]:
        for name in ("exchange", "queue", "reason"):
            headers[f"x-{which}-death-{name}"] = entry[name]
    return {name: tables.encode_value(value) for name, value in headers.items()}


def _entry(death: Death, expiration: str | None) -> Table:
    exchange, key = address_of(_cut(death.topic))
    entry: Table = {}
    if death.ttl_ms is not None:
        entry["original-expiration"] = expiration or str(death.ttl_ms)
    return entry | {
        "count": death.count,
        "reason": _cut(death.reason),
        "queue": _cut(death.queue),
        "time": Timestamp(death.time_ms // 1000),
        "exchange": exchange,
        "routing-keys": [key],
    }


def _cut(text: str) -> str:
    return text.encode()[:_TEXT_BYTES_MAX].decode(errors="ignore")
