"""Maps AMQP messages to envelopes and back, by the table in docs/mapping.md.

The envelope keeps what the publisher sent as a layout: its bytes, with a length in place of each
piece of the body. So the bare message can be rebuilt exactly, and the body is stored only once.
"""

import contextlib
import uuid
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from meshmq import envelope, topics
from meshmq.envelope import PRIORITY_MAX, TIME_MS_MAX, PropertyValue, Stamp
from meshmq.errors import InvalidInput, body_too_large, invalid
from meshmq_node.base import mapping
from meshmq_node.protocols.amqp import composites, sections, values
from meshmq_node.protocols.amqp.addresses import topic_of
from meshmq_node.protocols.amqp.sections import Sections
from meshmq_node.protocols.amqp.values import Byte, Map, Opaque, Symbol, Timestamp, ULong
from meshmq_node.statemachine.effects import DeliveryHistory

_OWN_PREFIX = "x-opt-meshmq-"
_ID, _TOPIC, _DEAD_REASON, _DEAD_QUEUE = (
    Symbol(_OWN_PREFIX + each) for each in ("id", "topic", "dead-reason", "dead-queue")
)
# These annotations of a JMS client mark an address as a queue (0, or 2 if temporary) or a topic.
_TO_KIND, _REPLY_KIND = Symbol("x-opt-jms-dest"), Symbol("x-opt-jms-reply-to")
_TOPIC_KINDS = 1, 3
_CHAR = 0x73
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_layouts = msgspec.msgpack.Decoder(list[bytes | int])


def to_envelope(message: bytes, topic: str | None, body_bytes_max: int) -> tuple[bytes, bool]:
    """Return a message's envelope, and whether the message is durable. Raises InvalidInput.

    If `topic` is None, the message's `to` property gives the topic.
    """
    found = sections.split(message)
    if (body_bytes := sum(end - start for start, end in found.body)) > body_bytes_max:
        raise InvalidInput(body_too_large(body_bytes, body_bytes_max))
    if topic is None:
        if not found.properties.to:
            text = "Neither the link nor the message has an address. It was stored nowhere."
            raise invalid("address", text, "Give the link a target, or the message a `to`.")
        topic = topic_of(found.properties.to, found.annotations.get(_TO_KIND) in _TOPIC_KINDS)
    layout: list[bytes | int] = []
    at = 0
    for start, end in found.body:
        layout += message[at:start], end - start
        at = end
    header = _header_of(found, msgspec.msgpack.encode([*layout, message[at:]]))
    body = b"".join([message[start:end] for start, end in found.body])
    return envelope.pack(topic.encode(), envelope.encode_header(header), body), found.header.durable


def _header_of(found: Sections, layout: bytes) -> envelope.Header:
    header, fields, annotations = found.header, found.properties, found.annotations
    reply_to = None
    if fields.reply_to:
        # An AMQP consumer still gets an invalid reply address, and may understand it.
        with contextlib.suppress(InvalidInput):
            reply_to = topic_of(fields.reply_to, annotations.get(_REPLY_KIND) in _TOPIC_KINDS)
    expiry = None if header.ttl else fields.absolute_expiry_time
    properties = [_property(str(name), value) for name, value in found.application_properties]
    if isinstance(fields.subject, str) and annotations.get("x-opt-jms-msg-type") is not None:
        # Selectors look for it under this name.
        properties.append(("JMSType", str(fields.subject)))
    return envelope.Header(
        tuple(properties),
        key=fields.group_id or None,
        reply_to=reply_to,
        correlation_id=_identifier_text(fields.correlation_id),
        content_type=(
            mapping.AMQP_SECTIONS_TYPE if found.is_encoded else _text(fields.content_type)
        ),
        priority=None if header.priority is None else min(int(header.priority), PRIORITY_MAX),
        expires_at_ms=max(_time(expiry) or 0, 1) if expiry else None,
        due_at_ms=_time(annotations.get("x-opt-delivery-time")),
        source_protocol="amqp",
        delay_ms=_time(annotations.get("x-opt-delivery-delay")),
        ttl_ms=_time(header.ttl),
        application_id=_identifier_text(fields.message_id),
        created_at_ms=_time(fields.creation_time),
        content_encoding=_text(fields.content_encoding),
        is_text=found.is_text,
        source_data=layout,
    )


def _text(symbol: str | None) -> str | None:
    return str(symbol) if symbol else None


def _time(value: Any) -> int | None:
    if value is None:
        return None
    if not isinstance(value, int):
        text = "A delivery time or delay is not a whole number of milliseconds."
        raise invalid("header", f"{text} The message was stored nowhere.")
    return min(int(value), TIME_MS_MAX) if value > 0 else None


def _identifier_text(value: Any) -> str | None:
    if value is None:
        return None
    if type(value) is Opaque and value.code == values.UUID:
        return mapping.identifier_text(uuid.UUID(bytes=value.data))
    plain = _plain(value)
    return mapping.identifier_text(plain if isinstance(plain, str | bytes | int) else str(plain))


def _property(name: str, value: Any) -> tuple[str, PropertyValue]:
    if (attribute := mapping.attribute_of(name)) is None:
        return name, _plain(value)
    if type(value) is Timestamp:
        with contextlib.suppress(OverflowError):
            time = _EPOCH + timedelta(milliseconds=value)
            value = time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return mapping.ATTRIBUTE_PREFIX + attribute, _plain(value)


def _plain(value: Any) -> PropertyValue:
    if value is None or isinstance(value, bool | bytes):
        return value
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    if type(value) is Opaque and value.code == values.UUID:
        return str(uuid.UUID(bytes=value.data))
    if type(value) is Opaque and value.code == _CHAR:
        return value.data.decode("utf-32-be", "replace")
    return values.encode(value)


def from_envelope(packed: bytes, stamp: Stamp, history: DeliveryHistory, now_ms: int) -> bytes:
    """Encode a message for a consumer. This never raises: what was accepted must be delivered."""
    header, body = envelope.header_of(packed), packed[envelope.body_start(packed) :]
    topic = envelope.topic_of(packed).decode()
    message_id = envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal)
    if (original := _original(header, body)) is not None:
        found, bare = original
    else:
        found = Sections(sections.Header(message_id is not None, header.priority))
        bare = _bare_message(header, topic, message_id, body)
    remaining_ms = mapping.remaining_ms(header, stamp.time_ms, now_ms)
    ttl = remaining_ms and min(remaining_ms, 2**32 - 1)
    # JMS marks a message as redelivered by this count alone. Releasing one must not raise it.
    count = history.failures + history.interruptions
    first = sections.Header(
        found.header.durable, found.header.priority, ttl, not history.redelivered, count
    )
    annotations = [
        (name, value)
        for name, value in found.annotations
        if not (isinstance(name, str) and name.startswith(_OWN_PREFIX))
    ]
    for name, address in ((_TO_KIND, topic), (_REPLY_KIND, header.reply_to)):
        if address and all(name != each for each, _ in annotations):
            annotations.append((name, Byte(not address.startswith(topics.QUEUE_PREFIX))))
    annotations += [(_TOPIC, topic), (_ID, message_id)] if message_id else [(_TOPIC, topic)]
    if dead_letter := history.dead_letter:
        annotations += (_DEAD_REASON, dead_letter.reason), (_DEAD_QUEUE, dead_letter.queue)
    section = sections.encode(sections.ANNOTATIONS, Map(annotations))
    return b"".join((composites.encode(first), section, bare))


def _original(header: envelope.Header, body: bytes) -> tuple[Sections, memoryview] | None:
    """Rebuild what an AMQP client published, or return None if the envelope has no valid layout.

    A native client can write any layout, so the result is checked like any inbound message.
    """
    if header.source_protocol != "amqp":
        return None
    try:
        pieces, at = [], 0
        for piece in _layouts.decode(header.source_data):
            if isinstance(piece, int):
                length = max(piece, 0)
                piece, at = body[at : at + length], at + length
            pieces.append(piece)
        found = sections.split(message := b"".join(pieces))
    except (msgspec.DecodeError, InvalidInput):
        return None
    return (found, memoryview(message)[found.bare_start :]) if at == len(body) else None


def _bare_message(
    header: envelope.Header, topic: str, message_id: str | None, body: bytes
) -> memoryview:
    own_id = header.application_id
    fields = sections.Properties(
        message_id=message_id if own_id is None else _identifier(own_id),
        to=mapping.to_amqp_address(topic),
        reply_to=header.reply_to and mapping.to_amqp_address(header.reply_to),
        correlation_id=header.correlation_id and _identifier(header.correlation_id),
        content_type=header.content_type and mapping.ascii_text(header.content_type),
        content_encoding=header.content_encoding and mapping.ascii_text(header.content_encoding),
        absolute_expiry_time=None if header.ttl_ms else header.expires_at_ms,
        creation_time=header.created_at_ms,
        group_id=header.key,
    )
    pieces = [composites.encode(fields)]
    if header.properties:
        last = dict(mapping.prefix_attributes(header.properties, mapping.AMQP_ATTRIBUTE_PREFIX))
        pairs = Map(
            (name, ULong(value) if type(value) is int and value >= 2**63 else value)
            for name, value in last.items()
        )
        pieces.append(sections.encode(sections.APPLICATION_PROPERTIES, pairs))
    section: tuple[int, str | bytes] = sections.DATA, body
    if header.is_text and not header.content_type:
        with contextlib.suppress(UnicodeError):
            section = sections.VALUE, body.decode()
    return memoryview(b"".join((*pieces, sections.encode(*section))))


def _identifier(text: str) -> Any:
    typed = mapping.typed_identifier(text)
    if isinstance(typed, uuid.UUID):
        return Opaque(values.UUID, typed.bytes)
    return ULong(typed) if isinstance(typed, int) else typed
