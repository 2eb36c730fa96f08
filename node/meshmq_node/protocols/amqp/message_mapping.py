"""Maps AMQP messages to envelopes and back, by the table in docs/mapping.md.

The envelope keeps what the publisher sent as a layout: its bytes, with a length in place of each
piece of the body. So the bare message can be rebuilt exactly, and the body is stored only once.
"""

import contextlib
import uuid
from datetime import UTC, datetime, timedelta
from typing import Any, Final

import msgspec

from meshmq import envelope, topics
from meshmq.envelope import PRIORITY_MAX, TIME_MS_MAX, PropertyValue, Stamp
from meshmq.envelope_bytes import body_start, topic_of
from meshmq.errors import InvalidInput, body_too_large, invalid
from meshmq_node.base import mapping
from meshmq_node.protocols.amqp import composites, sections, values
from meshmq_node.protocols.amqp.sections import Sections
from meshmq_node.protocols.amqp.value_types import Byte, Map, Opaque, Symbol, Timestamp, ULong
from meshmq_node.statemachine.effects import DeliveryHistory

_OWN_PREFIX: Final = "x-opt-meshmq-"
# These annotations of a JMS client mark an address as a queue (0, or 2 if temporary) or a topic.
_TO_KIND: Final = "x-opt-jms-dest"
_REPLY_KIND: Final = "x-opt-jms-reply-to"
_QUEUE_KIND: Final = values.encode(Byte(0))
_TOPIC_KIND: Final = values.encode(Byte(1))
# The encoded name of each annotation that the node adds.
_KEYS: Final = {
    **{name: values.encode(Symbol(name)) for name in (_TO_KIND, _REPLY_KIND)},
    **{
        name: values.encode(Symbol(_OWN_PREFIX + name))
        for name in ("id", "topic", "dead-reason", "dead-queue")
    },
}
_PLAIN_KINDS: Final[list[type]] = [str, int, float]
_SALVAGED: Final = envelope.SALVAGED_PROPERTY, True
_CHAR: Final = 0x73
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_decode_layout: Final = msgspec.msgpack.Decoder(list[bytes | int]).decode
_encode_layout: Final = msgspec.msgpack.Encoder().encode


def to_envelope(message: bytes, topic: str | None, body_bytes_max: int) -> tuple[bytes, bool]:
    """Return a message's envelope, and whether the message is durable. Raises InvalidInput.

    If `topic` is None, the message's `to` property gives the topic.
    """
    found = sections.split(message)
    layout: list[bytes | int] = []
    pieces, at = [], 0
    for start, end in found.body:
        layout.append(message[at:start])
        layout.append(end - start)
        pieces.append(message[start:end])
        at = end
    layout.append(message[at:])
    if len(body := b"".join(pieces)) > body_bytes_max:
        raise InvalidInput(body_too_large(len(body), body_bytes_max))
    annotations = _by_name(found.annotations)
    if topic is None:
        if not (address := found.properties.to):
            text = "Neither the link nor the message has an address. It was stored nowhere."
            raise invalid("address", text, "Give the link a target, or the message a `to`.")
        topic = _topic_of(address, annotations.get(_TO_KIND))
    header = envelope.encode_header(_header_of(found, annotations, _encode_layout(layout)))
    return envelope.pack(topic.encode(), header, body), found.header.durable


def _by_name(annotations: Map) -> dict[str, Any]:
    """Return the annotations whose keys are text. Of two with one name, the first counts."""
    named: dict[str, Any] = {}
    for name, value in annotations:
        if isinstance(name, str):
            named.setdefault(name, value)
    return named


def _topic_of(address: str, jms_kind: object) -> str:
    return mapping.from_amqp_address(address, jms_kind in (1, 3))


def _header_of(found: Sections, annotations: dict[str, Any], layout: bytes) -> envelope.Header:
    header, fields = found.header, found.properties
    reply_to = None
    if fields.reply_to:
        # An AMQP consumer still gets an invalid reply address, and may understand it.
        with contextlib.suppress(InvalidInput):
            reply_to = _topic_of(fields.reply_to, annotations.get(_REPLY_KIND))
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
    return mapping.identifier_text(plain if isinstance(plain, (str, bytes, int)) else str(plain))


def _property(name: str, value: Any) -> tuple[str, PropertyValue]:
    if (attribute := mapping.attribute_of(name)) is None:
        return name, _plain(value)
    if type(value) is Timestamp:
        with contextlib.suppress(OverflowError):
            time = _EPOCH + timedelta(milliseconds=value)
            value = time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return mapping.ATTRIBUTE_PREFIX + attribute, _plain(value)


def _plain(value: Any) -> PropertyValue:
    if value is None or isinstance(value, (bool, bytes)):
        return value
    for kind in _PLAIN_KINDS:
        if isinstance(value, kind):
            plain: PropertyValue = kind(value)
            return plain
    if type(value) is Opaque and value.code == values.UUID:
        return str(uuid.UUID(bytes=value.data))
    if type(value) is Opaque and value.code == _CHAR:
        return value.data.decode("utf-32-be", "replace")
    return values.encode(value)


def from_envelope(packed: bytes, stamp: Stamp, history: DeliveryHistory, now_ms: int) -> bytes:
    """Encode a message for a consumer. This never raises: what was accepted must be delivered."""
    header, body = envelope.header_of(packed), packed[body_start(packed) :]
    topic = topic_of(packed).decode()
    message_id = envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal)
    if (original := _original(header, body)) is not None:
        found, bare = original
        if header.properties and header.properties[-1] == _SALVAGED:
            bare = _with_mark(found, bare)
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
    annotations = _annotations(found.annotations, topic, header.reply_to, message_id, history)
    return b"".join([composites.encode(first), annotations, bare])


def _annotations(
    given: Map, topic: str, reply_to: str | None, message_id: str | None, history: DeliveryHistory
) -> bytes:
    """Encode the section that has the publisher's annotations, and then the node's."""
    items: list[bytes] = []
    for key, value in given:
        if not (isinstance(key, str) and key.startswith(_OWN_PREFIX)):
            items += [values.encode(key), values.encode(value)]
    named = _by_name(given)
    for name, address in [(_TO_KIND, topic), (_REPLY_KIND, reply_to)]:
        if address and name not in named:
            is_queue = address.startswith(topics.QUEUE_PREFIX)
            items += [_KEYS[name], _QUEUE_KIND if is_queue else _TOPIC_KIND]
    _annotate(items, "topic", topic)
    if message_id:
        _annotate(items, "id", message_id)
    if (dead_letter := history.dead_letter) is not None:
        _annotate(items, "dead-reason", dead_letter.reason)
        _annotate(items, "dead-queue", dead_letter.queue)
    return values.encode_descriptor(sections.ANNOTATIONS) + values.join_map(items)


def _annotate(items: list[bytes], name: str, text: str) -> None:
    items.append(_KEYS[name])
    items.append(values.encode_text(text))


def _original(header: envelope.Header, body: bytes) -> tuple[Sections, bytes] | None:
    """Rebuild what an AMQP client published, or return None if the envelope has no valid layout.

    A native client can write any layout, so the result is checked like any inbound message.
    """
    if header.source_protocol != "amqp":
        return None
    try:
        pieces, at = [], 0
        for piece in _decode_layout(header.source_data):
            if isinstance(piece, int):
                start, at = at, at + max(piece, 0)
                pieces.append(body[start:at])
            else:
                pieces.append(piece)
        found = sections.split(message := b"".join(pieces))
    except (msgspec.DecodeError, InvalidInput):
        return None
    return (found, message[found.bare_start :]) if at == len(body) else None


def _with_mark(found: Sections, bare: bytes) -> bytes:
    """Salvage adds a property to the envelope, which the publisher's own bytes lack."""
    others = [pair for pair in found.application_properties if pair[0] != _SALVAGED[0]]
    return sections.with_application_properties(bare, Map([*others, _SALVAGED]))


def _bare_message(
    header: envelope.Header, topic: str, message_id: str | None, body: bytes
) -> bytes:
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
    return b"".join([*pieces, sections.encode(*section)])


def _identifier(text: str) -> Any:
    typed = mapping.typed_identifier(text)
    if isinstance(typed, uuid.UUID):
        return Opaque(values.UUID, typed.bytes)
    return ULong(typed) if isinstance(typed, int) else typed
