"""Converts between MQTT messages and envelopes, as docs/mapping.md describes.

The topic and the header together are called the head. Traffic has few distinct heads, so their
conversions are cached.
"""

from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from meshmq import envelope, topics
from meshmq.cache import TOPICS_MAX
from meshmq.envelope import Header
from meshmq.errors import InvalidInput, Problem, invalid, quoted
from meshmq_node.base import mapping
from meshmq_node.protocols.mqtt import fields
from meshmq_node.protocols.mqtt.decoding import PUBLISH_PROPERTIES
from meshmq_node.protocols.mqtt.packets import Properties, Property, Reason, Violation, forbidden
from meshmq_node.statemachine.mqtt.filters import Filter

# MQTT counts expiry in whole seconds, so a message has this long to reach a connected subscriber,
# even if its interval is 0.
LIFETIME_MS_MIN = 1000

_CACHED_BYTES_MAX = 512
_QOS_FLAGS, _RETAIN_FLAG, _IMMEDIATE_FLAG = 0x03, 0x04, 0x08
_TOPIC_PROPERTY = "meshmq-topic"


def _topic(name: str) -> str:
    """Raises Violation or InvalidInput."""
    if "+" in name or "#" in name:
        message = f"The topic {quoted(name)} holds a wildcard. The message was stored nowhere."
        raise Violation(Reason.TOPIC_INVALID, message, "Only filters may hold + and #.")
    return mapping.from_mqtt_topic(name)


@lru_cache(8)
def _bare_header(qos: int, retain: bool) -> bytes:
    return _header({}, qos, retain)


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


def head_for(name: str, properties: Properties, qos: int, retain: bool) -> bytes:
    """Raises Violation, or InvalidInput for what MQTT allows and a node cannot take."""
    topic = _topic(name)
    if retain and topic.startswith(topics.QUEUE_PREFIX):
        message = f"A message for {quoted(name)} cannot be retained. It was stored nowhere."
        raise invalid("topic", message, "Publish it without the retain flag.")
    header = _header(properties, qos, retain) if properties else _bare_header(qos, retain)
    return envelope.pack(topic.encode(), header, b"")


class Head(NamedTuple):
    packed: bytes
    alias: int | None
    problem: Problem | None = None


def read_head(topic: bytes, properties: bytes, qos: int, retain: bool) -> Head:
    """Convert a PUBLISH's head. With no topic, only the alias is returned. Raises Violation."""
    is_small = len(topic) + len(properties) <= _CACHED_BYTES_MAX
    return (_read_cached if is_small else _read)(topic, properties, qos, retain)


def _read(topic: bytes, encoded: bytes, qos: int, retain: bool) -> Head:
    properties = fields.decode_properties(encoded, PUBLISH_PROPERTIES) if encoded else {}
    alias = properties.get(Property.ALIAS)
    if not topic:
        if alias is None:
            raise forbidden("a PUBLISH with neither a topic nor an alias")
        return Head(b"", alias)
    try:
        return Head(head_for(fields.text_of(topic), properties, qos, retain), alias)
    except InvalidInput as error:
        return Head(b"", alias, error.problem)


_read_cached = lru_cache(TOPICS_MAX)(_read)


class MappedHead(NamedTuple):
    topic: str
    name: bytes  # The topic name, encoded for a PUBLISH.
    properties: bytes  # The properties that are the same for every delivery.
    is_mqtt: bool
    qos: int  # The highest QoS that the message may be delivered with.
    retain: bool
    timing: Header | None  # Set only if the message expires.
    is_immediate: bool  # The expiry interval is 0, so only clients connected now get it.


def map_head(head: bytes, with_properties: bool, queue_filter: Filter | None = None) -> MappedHead:
    is_small = len(head) <= _CACHED_BYTES_MAX
    return (_map_head_cached if is_small else _map_head)(head, with_properties, queue_filter)


def _map_head(head: bytes, with_properties: bool, queue_filter: Filter | None) -> MappedHead:
    topic, header = envelope.topic_of(head).decode(), envelope.header_of(head)
    is_mqtt = header.source_protocol == "mqtt"
    name, properties = mapping.to_mqtt_topic(topic), _properties(header) if with_properties else {}
    if queue_filter is not None:
        # Remove a publisher's property of this name, which could be mistaken for the broker's.
        pairs = [each for each in properties.get(Property.USER, ()) if each[0] != _TOPIC_PROPERTY]
        properties[Property.USER] = [*pairs, (_TOPIC_PROPERTY, name)]
        name = _name_under(queue_filter, topic)
    return MappedHead(
        topic,
        fields.text(name),
        fields.encode_properties(properties) if with_properties else b"",
        is_mqtt,
        header.source_flags & _QOS_FLAGS if is_mqtt else 2,
        is_mqtt and bool(header.source_flags & _RETAIN_FLAG),
        header if header.ttl_ms or header.expires_at_ms else None,
        is_mqtt and bool(header.source_flags & _IMMEDIATE_FLAG),
    )


_map_head_cached = lru_cache(TOPICS_MAX)(_map_head)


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
