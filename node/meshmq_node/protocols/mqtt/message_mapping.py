"""Converts between MQTT messages and envelopes, as docs/mapping.md describes.

The topic and the header together are called the head. Topics seldom repeat, but most need no
conversion. Headers do repeat, so their conversions are cached.
"""

from functools import lru_cache
from typing import Final

from msgspec.structs import replace

from meshmq import envelope, topics
from meshmq.envelope import Header
from meshmq.envelope_bytes import body_start, header_bytes_of, is_within_limits, topic_of
from meshmq.errors import InvalidInput, Problem, invalid, quoted
from meshmq_node.base import mapping
from meshmq_node.protocols.mqtt import fields
from meshmq_node.protocols.mqtt.decoding import PUBLISH_PROPERTIES
from meshmq_node.protocols.mqtt.packets import Properties, Property, Reason, Violation
from meshmq_node.statemachine.mqtt.filters import Filter

# MQTT counts expiry in whole seconds, so a message has this long to reach a connected subscriber,
# even if its interval is 0.
LIFETIME_MS_MIN = 1000

_CACHED_BYTES_MAX: Final = 512
_CACHED_HEADERS_MAX = 4096
# This changes each byte that could need a check or an escape, and no other.
_CHANGE_UNUSUAL: Final = bytes(
    each if 0x20 <= each < 0x7F and each not in b"+#$" else ord("_") for each in range(256)
)
_QOS_FLAGS, _RETAIN_FLAG, _IMMEDIATE_FLAG = 0x03, 0x04, 0x08
_TOPIC_PROPERTY = "meshmq-topic"


def _topic(name: str) -> str:
    """Raises Violation or InvalidInput."""
    if "+" in name or "#" in name:
        message = f"The topic {quoted(name)} holds a wildcard. The message was stored nowhere."
        raise Violation(Reason.TOPIC_INVALID, message, "Only filters may hold + and #.")
    return mapping.from_mqtt_topic(name)


def _is_plain(name: bytes) -> bool:
    """Whether a name is plainly valid, and the same as a topic and as MQTT's topic name."""
    return is_within_limits(name) and name.translate(_CHANGE_UNUSUAL) == name


def _header(properties: Properties, qos: int, retain: bool) -> bytes:
    """Raises Violation or InvalidInput."""
    reply_to = properties.get(Property.RESPONSE_TOPIC)
    correlation = properties.get(Property.CORRELATION_DATA)
    expiry_s = properties.get(Property.MESSAGE_EXPIRY)
    header = replace(
        mapping.from_user_properties(properties.get(Property.USER, ())),
        reply_to=_topic(reply_to) if reply_to else None,
        correlation_id=None if correlation is None else mapping.from_correlation_data(correlation),
        content_type=properties.get(Property.CONTENT_TYPE),
        is_text=bool(properties.get(Property.PAYLOAD_FORMAT)),
        ttl_ms=None if expiry_s is None else max(expiry_s * 1000, LIFETIME_MS_MIN),
        source_flags=qos
        | (_RETAIN_FLAG if retain else 0)
        | (_IMMEDIATE_FLAG if expiry_s == 0 else 0),
    )
    return envelope.encode_header(header)


def read_topic(name: bytes, retain: bool) -> bytes:
    """Raises Violation, or InvalidInput for what MQTT allows and a node cannot take."""
    if _is_plain(name):
        return name
    topic = _topic(text := fields.text_of(name))
    if retain and topic.startswith(topics.QUEUE_PREFIX):
        message = f"A message for {quoted(text)} cannot be retained. It was stored nowhere."
        raise invalid("topic", message, "Publish it without the retain flag.")
    return topic.encode()


def head_for(name: str, properties: Properties, qos: int, retain: bool) -> bytes:
    """Raises Violation or InvalidInput."""
    return envelope.pack(read_topic(name.encode(), retain), _header(properties, qos, retain), b"")


class ReadProperties:
    """What a PUBLISH's properties and flags stand for."""

    def __init__(self, header: bytes, alias: int | None, problem: Problem | None) -> None:
        self.header = header
        self.alias = alias
        self.problem = problem


def read_properties(encoded: bytes, qos: int, retain: bool) -> ReadProperties:
    """Raises Violation."""
    if len(encoded) <= _CACHED_BYTES_MAX:
        return _read_cached(encoded, qos, retain)
    return _read(encoded, qos, retain)


def _read(encoded: bytes, qos: int, retain: bool) -> ReadProperties:
    properties = fields.decode_properties(encoded, PUBLISH_PROPERTIES)
    alias = properties.get(Property.ALIAS)
    try:
        return ReadProperties(_header(properties, qos, retain), alias, None)
    except InvalidInput as error:
        return ReadProperties(b"", alias, error.problem)


_read_cached: Final = lru_cache(_CACHED_HEADERS_MAX)(_read)


class MappedHeader:
    def __init__(self, header: Header, properties: bytes) -> None:
        self.properties = properties  # The properties that are the same for every delivery.
        self.is_mqtt = header.source_protocol == "mqtt"
        flags = header.source_flags if self.is_mqtt else 2
        self.qos = flags & _QOS_FLAGS  # The highest QoS that the message may be delivered with.
        self.retain = bool(flags & _RETAIN_FLAG)
        # This is set only if the message expires.
        self.timing = header if header.ttl_ms or header.expires_at_ms else None
        # The expiry interval is 0, so only clients that are connected now get the message.
        self.is_immediate = bool(flags & _IMMEDIATE_FLAG)


class MappedHead:
    def __init__(self, topic: bytes, name: bytes, header: MappedHeader, size: int) -> None:
        self._topic = topic
        self.name = name  # The topic name of a PUBLISH.
        self.header = header
        self.properties = header.properties
        self.size = size  # The size of the head in the envelope.

    @property
    def topic(self) -> str:
        return self._topic.decode()


# These are by encoded header. Compiled code reads a dictionary much faster than it calls a cache.
_MAPPED_BARE: Final[dict[bytes, MappedHeader]] = {}
_MAPPED_WITH_PROPERTIES: Final[dict[bytes, MappedHeader]] = {}


def map_head(packed: bytes, with_properties: bool, queue_filter: Filter | None) -> MappedHead:
    topic, encoded = topic_of(packed), header_bytes_of(packed)
    name = topic if _is_plain(topic) else mapping.to_mqtt_topic(topic.decode()).encode()
    cache = _MAPPED_WITH_PROPERTIES if with_properties else _MAPPED_BARE
    if (header := cache.get(encoded)) is None:
        header = _map_header(encoded, with_properties)
        if len(cache) >= _CACHED_HEADERS_MAX:
            cache.clear()
        if len(encoded) <= _CACHED_BYTES_MAX:
            cache[encoded] = header
    mapped = MappedHead(topic, name, header, body_start(packed))
    if queue_filter is not None:
        mapped.name = _name_under(queue_filter, mapped.topic).encode()
        if with_properties:
            mapped.properties = _properties_with_topic(envelope.header_of(packed), name.decode())
    return mapped


def _map_header(encoded: bytes, with_properties: bool) -> MappedHeader:
    header = envelope.header_of(envelope.pack(b"", encoded, b""))
    properties = fields.encode_properties(_properties(header)) if with_properties else b""
    return MappedHeader(header, properties)


def _properties_with_topic(header: Header, name: str) -> bytes:
    properties = _properties(header)
    # Remove a publisher's property of this name, which could be mistaken for the broker's.
    pairs = [each for each in properties.get(Property.USER, ()) if each[0] != _TOPIC_PROPERTY]
    properties[Property.USER] = [*pairs, (_TOPIC_PROPERTY, name)]
    return fields.encode_properties(properties)


def _name_under(queue_filter: Filter, topic: str) -> str:
    """Return a topic name that matches the `$queue/` filter.

    Clients that dispatch by filter would acknowledge and drop a message with any other name.
    """
    name = mapping.MQTT_QUEUE_PREFIX + queue_filter.queue
    if queue_filter.appends_topic and topic != topics.QUEUE_PREFIX + queue_filter.queue:
        return f"{name}/{mapping.to_mqtt_topic(topic)}"
    return name


def _properties(header: Header) -> Properties:
    properties: Properties = {}
    if header.is_text:
        properties[Property.PAYLOAD_FORMAT] = 1
    if header.content_type is not None:
        properties[Property.CONTENT_TYPE] = mapping.mqtt_string(header.content_type)
    if header.reply_to:
        properties[Property.RESPONSE_TOPIC] = mapping.to_response_topic(header.reply_to)
    if header.correlation_id is not None:
        properties[Property.CORRELATION_DATA] = mapping.to_correlation_data(header.correlation_id)
    if header.properties:
        properties[Property.USER] = mapping.to_user_properties(header)
    return properties


def expiry_property(timing: Header, stamp_ms: int, now_ms: int) -> bytes:
    # A direct message may come from a node whose clock is ahead, but never gains time by that.
    remaining_ms = mapping.remaining_ms(timing, stamp_ms, max(now_ms, stamp_ms)) or 1
    seconds = min(-(-remaining_ms // 1000), 2**32 - 1)
    return fields.encode_properties({Property.MESSAGE_EXPIRY: seconds})
