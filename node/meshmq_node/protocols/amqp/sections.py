"""The sections of a message (section 3.2 of the specification)."""

from dataclasses import dataclass, field
from typing import Any

from meshmq.envelope import HEADER_BYTES_MAX
from meshmq.errors import invalid
from meshmq_node.protocols.amqp import composites, values
from meshmq_node.protocols.amqp.composites import (
    Anything,
    Binary,
    Boolean,
    Composite,
    Text,
    Time,
    UByte,
    UInt,
    composite,
)
from meshmq_node.protocols.amqp.values import Map, Symbol, ULong, malformed

HEADER, DELIVERY_ANNOTATIONS, ANNOTATIONS, PROPERTIES, APPLICATION_PROPERTIES = range(0x70, 0x75)
DATA, SEQUENCE, VALUE, FOOTER = range(0x75, 0x79)

SECTIONS_MAX = 1000
# Only messages up to this size have their body's encoding checked. The broker has no use for a
# body's values, and decoding a large one would stall the node.
_CHECKED_BYTES_MAX = 65_536
_BINARY, _STRING, _LIST, _NULL = (0xA0, 0xB0), (0xA1, 0xB1), (0x45, 0xC0, 0xD0), 0x40
_NAMES = (
    *("header:list", "delivery-annotations:map", "message-annotations:map", "properties:list"),
    *("application-properties:map", "data:binary", "amqp-sequence:list", "amqp-value:*"),
    "footer:map",
)
_CODES: dict[int | str, int] = {code: code for code in range(HEADER, FOOTER + 1)}
_CODES |= {f"amqp:{name}": code for code, name in enumerate(_NAMES, HEADER)}


@composite(HEADER, "header")
class Header(Composite):
    durable: Boolean = False
    priority: UByte | None = None
    ttl: UInt | None = None
    first_acquirer: Boolean = False
    delivery_count: UInt = 0


@composite(PROPERTIES, "properties")
class Properties(Composite):
    message_id: Anything = None
    user_id: Binary | None = None
    to: Text | None = None
    subject: Anything = None
    reply_to: Text | None = None
    correlation_id: Anything = None
    content_type: composites.SymbolText | None = None
    content_encoding: composites.SymbolText | None = None
    absolute_expiry_time: Time | None = None
    creation_time: Time | None = None
    group_id: Text | None = None


@dataclass(slots=True)
class Sections:
    header: Header = field(default_factory=Header)
    annotations: Map = field(default_factory=Map)
    properties: Properties = field(default_factory=Properties)
    application_properties: Map = field(default_factory=Map)
    bare_start: int = 0  # The bare message and the footer run from here to the end.
    body: list[tuple[int, int]] = field(default_factory=list)  # Its spans in the message.
    is_text: bool = False
    is_encoded: bool = False  # The body is not bytes or text, so its spans are whole sections.


def encode(code: int, value: Any) -> bytes:
    return bytes((0, 0x53, code)) + values.encode(value)


def split(message: bytes) -> Sections:
    """Raises InvalidInput."""
    found, at, last, header_bytes = Sections(), 0, 0, 0
    for _ in range(SECTIONS_MAX + 1):
        if at == len(message):
            return found
        code, value_at = _descriptor(message, at)
        is_body = DATA <= code <= VALUE
        if code < last or (code == last and code not in (DATA, SEQUENCE)):
            raise malformed("a message's sections are repeated or out of order")
        if is_body and DATA <= last < code:
            raise malformed("a message has two kinds of body")
        start, end = values.span(message, value_at)
        if is_body:
            _add_body(found, message, code, (at, value_at, start, end))
        elif (header_bytes := header_bytes + end - at) > HEADER_BYTES_MAX:
            text = f"The sections around the body take over {HEADER_BYTES_MAX:,} bytes."
            raise invalid("header", text, "Move large values into the body.")
        else:
            _add_head(found, code, values.decode(message[at:end])[0])
        if code < PROPERTIES:
            found.bare_start = end
        at, last = end, code
    raise invalid("body", f"The message has over {SECTIONS_MAX:,} sections.", "Join some.")


def _descriptor(message: bytes, at: int) -> tuple[int, int]:
    """Return a section's code, and where its value starts."""
    if not message[at] and message[at + 1 : at + 2] in (b"\x53", b"\x80", b"\xa3", b"\xb3"):
        descriptor: ULong | Symbol
        descriptor, value_at = values.decode(message, at + 1)
        if descriptor in _CODES:
            return _CODES[descriptor], value_at
    raise malformed("a message holds something that is not a section")


def _add_head(found: Sections, code: int, section: values.Described) -> None:
    if code == HEADER:
        found.header = composites.build(section)
    elif code == PROPERTIES:
        found.properties = composites.build(section)
    elif section.value is None:
        pass
    elif type(section.value) is not Map:
        raise malformed(f"{_NAMES[code - HEADER].partition(':')[0]} is not a map")
    elif code == ANNOTATIONS:
        found.annotations = section.value
    elif code == APPLICATION_PROPERTIES:
        if not all(isinstance(name, str) for name, _ in section.value):
            raise malformed("the name of an application property is not a string")
        found.application_properties = section.value


def _add_body(found: Sections, message: bytes, code: int, places: tuple[int, ...]) -> None:
    section_at, value_at, start, end = places
    kind = message[value_at]
    if (code == DATA and kind not in _BINARY) or (code == SEQUENCE and kind not in _LIST):
        raise malformed("a data section is not binary, or an amqp-sequence is not a list")
    found.is_text = kind in _STRING
    found.is_encoded = kind not in (*_BINARY, *_STRING, _NULL)
    if kind not in _BINARY and len(message) <= _CHECKED_BYTES_MAX:
        values.decode(message, value_at)
    found.body.append((section_at if found.is_encoded else start, end))
