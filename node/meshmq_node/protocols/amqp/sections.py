"""The sections of a message (section 3.2 of the specification)."""

from typing import Any, Final

from meshmq.envelope import HEADER_BYTES_MAX
from meshmq.errors import invalid
from meshmq_node.protocols.amqp import composites, values
from meshmq_node.protocols.amqp.performatives import Header as Header
from meshmq_node.protocols.amqp.performatives import Properties as Properties
from meshmq_node.protocols.amqp.value_types import Described, Map
from meshmq_node.protocols.amqp.values import malformed

HEADER: Final = 0x70
DELIVERY_ANNOTATIONS: Final = 0x71
ANNOTATIONS: Final = 0x72
PROPERTIES: Final = 0x73
APPLICATION_PROPERTIES: Final = 0x74
DATA: Final = 0x75
SEQUENCE: Final = 0x76
VALUE: Final = 0x77
FOOTER: Final = 0x78

SECTIONS_MAX: Final = 1000
# Only messages up to this size have their body's encoding checked. The broker has no use for a
# body's values, and decoding a large one would stall the node.
_CHECKED_BYTES_MAX: Final = 65_536
_NULL: Final = 0x40
_NAMES = (
    *("header:list", "delivery-annotations:map", "message-annotations:map", "properties:list"),
    *("application-properties:map", "data:binary", "amqp-sequence:list", "amqp-value:*"),
    "footer:map",
)
_CODES: Final[dict[object, int]] = {
    key: code for code, name in enumerate(_NAMES, HEADER) for key in (code, f"amqp:{name}")
}
_NO_HEADER: Final = Header()
_NO_PROPERTIES: Final = Properties()
_NO_PAIRS: Final = Map()


class Sections:
    def __init__(self, header: Header = _NO_HEADER) -> None:
        self.header = header
        self.annotations = _NO_PAIRS
        self.properties = _NO_PROPERTIES
        self.application_properties = _NO_PAIRS
        self.bare_start = 0  # The bare message and the footer run from here to the end.
        self.body: list[tuple[int, int]] = []  # Its spans in the message.
        self.is_text = False
        self.is_encoded = False  # The body is not bytes or text, so its spans are whole sections.


def encode(code: int, value: Any) -> bytes:
    return values.encode_descriptor(code) + values.encode(value)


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
            _add_body(found, message, code, at, value_at, start, end)
        elif (header_bytes := header_bytes + end - at) > HEADER_BYTES_MAX:
            text = f"The sections around the body take over {HEADER_BYTES_MAX:,} bytes."
            raise invalid("header", text, "Move large values into the body.")
        else:
            _add_head(found, code, values.decode(message[at:end])[0])
        if code < PROPERTIES:
            found.bare_start = end
        at, last = end, code
    raise invalid("body", f"The message has over {SECTIONS_MAX:,} sections.", "Join some.")


def with_application_properties(bare: bytes, pairs: Map) -> bytes:
    """Put this section in place of any that a bare message has, which `split` has checked."""
    start = end = 0
    while end < len(bare):
        code, value_at = _descriptor(bare, end)
        if code > APPLICATION_PROPERTIES:
            break
        end = values.span(bare, value_at)[1]
        if code < APPLICATION_PROPERTIES:
            start = end
    return bare[:start] + encode(APPLICATION_PROPERTIES, pairs) + bare[end:]


def _descriptor(message: bytes, at: int) -> tuple[int, int]:
    """Return a section's code, and where its value starts."""
    if not message[at] and at + 1 < len(message) and message[at + 1] in (0x53, 0x80, 0xA3, 0xB3):
        descriptor, value_at = values.decode(message, at + 1)
        if (code := _CODES.get(descriptor)) is not None:
            return code, value_at
    raise malformed("a message holds something that is not a section")


def _add_head(found: Sections, code: int, section: Described) -> None:
    if code == HEADER:
        found.header = composites.build(section)
    elif code == PROPERTIES:
        found.properties = composites.build(section)
    elif (value := section.value) is None:
        pass
    elif type(value) is not Map:
        raise malformed(f"{_NAMES[code - HEADER].partition(':')[0]} is not a map")
    elif code == ANNOTATIONS:
        found.annotations = value
    elif code == APPLICATION_PROPERTIES:
        if not all(isinstance(name, str) for name, _ in value):
            raise malformed("the name of an application property is not a string")
        found.application_properties = value


def _add_body(
    found: Sections, message: bytes, code: int, section_at: int, value_at: int, start: int, end: int
) -> None:
    kind = message[value_at]
    is_binary = kind in (0xA0, 0xB0)
    if (code == DATA and not is_binary) or (code == SEQUENCE and kind not in (0x45, 0xC0, 0xD0)):
        raise malformed("a data section is not binary, or an amqp-sequence is not a list")
    found.is_text = kind in (0xA1, 0xB1)
    found.is_encoded = not (is_binary or found.is_text or kind == _NULL)
    if not is_binary and len(message) <= _CHECKED_BYTES_MAX:
        values.decode(message, value_at)
    found.body.append((section_at if found.is_encoded else start, end))
