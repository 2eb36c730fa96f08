"""How names, addresses and values are written in each protocol, by docs/mapping.md. No I/O.

No function that turns a stored header into a protocol's form raises, because a message that was
accepted must reach its consumer.
"""

import base64
import contextlib
import re
from collections.abc import Iterable
from urllib.parse import unquote
from uuid import UUID

from meshmq import envelope, topics
from meshmq.envelope import Header, PropertyValue
from meshmq.errors import invalid, quoted

Pairs = tuple[tuple[str, PropertyValue], ...]
Identifier = str | bytes | int | UUID

ATTRIBUTE_PREFIX = "ce_"  # Unlike HTTP's "ce-", this prefix can be written in a selector.
AMQP_ATTRIBUTE_PREFIX = "cloudEvents_"
AMQP_SECTIONS_TYPE = "application/x-amqp-sections"
MQTT_QUEUE_PREFIX = "$queue/"
MQTT_ESCAPED_PREFIX = "$escaped/"
MQTT_STRING_BYTES_MAX = 65_535

_ATTRIBUTE = re.compile(r"(?:ce[_-]|cloudEvents[_:])([A-Za-z0-9_.-]+)")
_BARE_ATTRIBUTE = re.compile(r"[a-z0-9]+")
_TYPED_IDENTIFIER = re.compile(r"ID:AMQP_(BINARY|UUID|ULONG|STRING):(.*)", re.DOTALL)
_NOT_ASCII = re.compile(r"[^ -~]+")

# MQTT lets a receiver disconnect if a string holds any of these characters, other than the
# byte-order mark, and Mosquitto's clients do. Paho's Python client disconnects on the mark. The
# message would then be redelivered for ever.
_PLANE_ENDS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_MQTT_UNSAFE = rf"\x00-\x1f\x7f-\x9f\ufdd0-\ufdef\ufeff{_PLANE_ENDS}"
_UNSAFE_IN_MQTT_STRING = re.compile(f"[{_MQTT_UNSAFE}]+")
_UNSAFE_IN_MQTT_TOPIC = re.compile(f"[{_MQTT_UNSAFE}+#]+")
_UNSAFE_IN_MQTT_ADDRESS = re.compile(f"[{_MQTT_UNSAFE}+#%]+")


def escape(text: str, unsafe: re.Pattern[str]) -> str:
    """Write each UTF-8 byte of whatever `unsafe` matches as %XX."""
    return unsafe.sub(_escaped, text)


def _escaped(found: re.Match[str]) -> str:
    return "%" + found.group().encode().hex("%").upper()


def ascii_text(text: str) -> str:
    """Escape a content type or encoding, since HTTP headers and AMQP symbols are ASCII."""
    return escape(text, _NOT_ASCII)


def value_text(value: PropertyValue) -> str:
    """A property's value where only text can go. These are CloudEvents' canonical forms too."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None else str(value)


def remaining_ms(header: Header, stamp_ms: int, now_ms: int) -> int | None:
    """Return the time to live for a consumer: at least 1, since 0 means "never expires" to some."""
    if not (header.ttl_ms or header.expires_at_ms):
        return None
    return max(envelope.expiry_ms(header, stamp_ms) - now_ms, 1)


def attribute_of(name: str) -> str | None:
    """Return the CloudEvents attribute that a property stands for, under any known prefix."""
    found = _ATTRIBUTE.fullmatch(name)
    return found[1] if found else None


def prefix_attributes(properties: Iterable[tuple[str, PropertyValue]], prefix: str) -> Pairs:
    """Give every CloudEvents attribute this prefix, and leave other properties alone."""
    return tuple(
        (prefix + attribute if (attribute := attribute_of(name)) else name, value)
        for name, value in properties
    )


def identifier_text(identifier: Identifier) -> str:
    """An AMQP message id or correlation id as text, from which its type can be recovered."""
    if isinstance(identifier, str):
        return f"ID:AMQP_STRING:{identifier}" if _TYPED_IDENTIFIER.match(identifier) else identifier
    if isinstance(identifier, bytes):
        return f"ID:AMQP_BINARY:{identifier.hex().upper()}"
    return f"ID:AMQP_{'UUID' if isinstance(identifier, UUID) else 'ULONG'}:{identifier}"


def typed_identifier(text: str) -> Identifier:
    """Undo `identifier_text`. Text that it could not have made stays text."""
    if not (found := _TYPED_IDENTIFIER.match(text)):
        return text
    kind, rest = found.groups()
    typed: Identifier = rest
    with contextlib.suppress(ValueError):
        if kind == "BINARY":
            typed = bytes.fromhex(rest)
        elif kind == "UUID":
            typed = UUID(rest)
        elif kind == "ULONG" and len(rest) <= 20 and 0 <= int(rest) < 2**64:
            typed = int(rest)
    return typed if identifier_text(typed) == text else text


def from_amqp_address(address: str, is_topic: bool = False) -> str:
    """The topic that an address stands for. Raises InvalidInput.

    `is_topic` is the client's hint, used if the address has no prefix.
    """
    name, prefix = address, address[:6].lower()
    if prefix in ("topic:", "queue:"):
        name, is_topic = address[6:].removeprefix("//"), prefix == "topic:"
    topic = name if is_topic else topics.queue_topic(name)
    topics.encode_topic(topic)
    return topic


def to_amqp_address(topic: str) -> str:
    queue = topic.removeprefix(topics.QUEUE_PREFIX)
    return f"topic://{topic}" if queue == topic else f"queue://{queue}"


def from_correlation_data(data: bytes) -> str:
    """MQTT's correlation data as a correlation id."""
    with contextlib.suppress(UnicodeError):
        text = data.decode()
        if not _UNSAFE_IN_MQTT_STRING.search(text) and to_correlation_data(text) == data:
            return text
    return identifier_text(data)


def to_correlation_data(correlation_id: str) -> bytes:
    typed = typed_identifier(correlation_id)
    return typed if isinstance(typed, bytes) else correlation_id.encode()


def mqtt_string(text: str) -> str:
    """Text, in a form that every MQTT client takes."""
    return _fit_mqtt(escape(text, _UNSAFE_IN_MQTT_STRING))


def _fit_mqtt(text: str) -> str:
    if len(text) * 4 <= MQTT_STRING_BYTES_MAX:
        return text
    return text.encode()[:MQTT_STRING_BYTES_MAX].decode(errors="ignore")


def from_mqtt_topic(name: str) -> str:
    """The topic that a topic name or a response topic stands for. Raises InvalidInput."""
    if name.startswith(MQTT_QUEUE_PREFIX):
        return topics.queue_topic(name.removeprefix(MQTT_QUEUE_PREFIX))
    if name.startswith(MQTT_ESCAPED_PREFIX):
        name = unquote(name.removeprefix(MQTT_ESCAPED_PREFIX), errors="surrogateescape")
    topics.encode_topic(name)
    return name


def to_mqtt_topic(topic: str) -> str:
    """The topic name of a delivery. It is escaped in place, so that it still fits the filter."""
    if topic.startswith(topics.QUEUE_PREFIX):
        topic = MQTT_QUEUE_PREFIX + topic.removeprefix(topics.QUEUE_PREFIX)
    return escape(topic, _UNSAFE_IN_MQTT_TOPIC)


def to_response_topic(reply_to: str) -> str:
    """A topic name that `from_mqtt_topic` turns back into exactly this reply address."""
    plain = reply_to.removeprefix(topics.QUEUE_PREFIX)
    is_taken = reply_to.startswith((MQTT_QUEUE_PREFIX, MQTT_ESCAPED_PREFIX))
    if is_taken or not plain or _UNSAFE_IN_MQTT_TOPIC.search(plain):
        return _fit_mqtt(MQTT_ESCAPED_PREFIX + escape(reply_to, _UNSAFE_IN_MQTT_ADDRESS))
    return to_mqtt_topic(reply_to)


def from_user_properties(pairs: Iterable[tuple[str, str]]) -> Header:
    """The part of a header that MQTT's user properties give. Raises InvalidInput."""
    properties = tuple(pairs)
    last = dict(properties)
    is_event = "specversion" in last and not any(map(attribute_of, last))
    if is_event:
        properties = tuple(
            (ATTRIBUTE_PREFIX + name if _BARE_ATTRIBUTE.fullmatch(name) else name, value)
            for name, value in properties
        )
    priority, delay = last.get("meshmq-priority"), last.get("meshmq-delay-ms")
    return Header(
        properties,
        key=last.get("meshmq-key"),
        priority=whole_number("meshmq-priority", priority, envelope.PRIORITY_MAX),
        delay_ms=whole_number("meshmq-delay-ms", delay, envelope.TIME_MS_MAX),
        source_protocol="mqtt",
        had_bare_attributes=is_event,
    )


def to_user_properties(header: Header) -> list[tuple[str, str]]:
    """Return a header's user properties: as published, but with unsafe characters escaped."""
    properties = header.properties
    if header.source_protocol == "mqtt":
        is_event = header.had_bare_attributes
    else:
        is_event = any(attribute_of(name) == "specversion" for name, _ in properties)
    if is_event:
        properties = prefix_attributes(properties, "")
    return [(mqtt_string(name), mqtt_string(value_text(value))) for name, value in properties]


def whole_number(name: str, text: str | None, most: int) -> int | None:
    """Read a number that a protocol carries as text. Raises InvalidInput."""
    if text is None:
        return None
    if text.isascii() and text.isdigit() and len(text) <= 20 and int(text) <= most:
        return int(text)
    message = f"{name} must be a whole number from 0 to {most:,}, not {quoted(text)}."
    raise invalid("header", message + " The message was stored nowhere.", "Correct it.")
