"""The envelope: one message as bytes, the same on disk, on links and in the native protocol.

    topic length (1 byte) | header length (2 bytes) | topic | header | body

What the broker adds (id, time, user and client id) is shared by messages that were published
together, so it travels once beside them, as a Stamp. A publisher therefore cannot forge it.
"""

import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Protocol

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from meshmq import msgpack_depth
from meshmq.envelope_bytes import body_start as body_start
from meshmq.envelope_bytes import first_doubtful, header_bytes_of, pack_head
from meshmq.envelope_bytes import split_by_size as split_by_size
from meshmq.envelope_bytes import topic_of as topic_of
from meshmq.errors import InvalidInput, Problem, body_too_large, invalid, quoted
from meshmq.topics import encode_topic

PropertyValue = str | int | float | bool | bytes | None
Properties = Mapping[str, PropertyValue] | Iterable[tuple[str, PropertyValue]]

BODY_BYTES_DEFAULT_MAX = 10_000_000
BODY_BYTES_CEILING = 30_000_000
HEADER_BYTES_MAX = 65_535
HEADER_LEVELS_MAX = 64
PRIORITY_DEFAULT = 4
PRIORITY_MAX = 9
HIGH_PRIORITY_MAX = 255
TIME_MS_MAX = 2**45  # About 1,100 years. A sum of three such values is still a valid date.
# The last property of a message that was salvaged from an earlier generation of its site.
SALVAGED_PROPERTY = "meshmq_salvaged"

_LENGTHS = struct.Struct("!BH")
_PROPERTY_TYPES = (str, int, float, bytes, type(None))
_CACHED_HEADER_BYTES_MAX = 256
_CACHED_HEADERS_MAX = 4096


class Death(Struct, frozen=True, array_like=True):
    """A queue sent the message to its dead-letter exchange, `count` times for one reason."""

    queue: str
    reason: str  # As AMQP 0-9-1 names it: rejected, expired, maxlen or delivery_limit.
    count: int
    time_ms: int  # This and the next two describe the first of those times.
    topic: str
    ttl_ms: int | None = None
    last_topic: str | None = None  # Its topic the last time, if that was another.


class Header(Struct, frozen=True, omit_defaults=True):
    """The optional fields, as a map. Nodes pass on keys that they do not know, untouched."""

    properties: tuple[tuple[str, Any], ...] = field(default=(), name="p")
    key: str | None = field(default=None, name="k")
    reply_to: str | None = field(default=None, name="r")
    correlation_id: str | None = field(default=None, name="c")
    content_type: str | None = field(default=None, name="t")
    priority: int | None = field(default=None, name="y")
    expires_at_ms: int | None = field(default=None, name="x")
    due_at_ms: int | None = field(default=None, name="d")
    source_protocol: str = field(default="native", name="s")
    source_flags: int = field(default=0, name="f")
    # These two count from the broker's stamp, so they hold even if the publisher's clock is wrong.
    delay_ms: int | None = field(default=None, name="w")
    ttl_ms: int | None = field(default=None, name="l")  # Counted from when the message is due.
    # What the publisher said of its message. The broker only passes these on: see docs/mapping.md.
    application_id: str | None = field(default=None, name="i")
    created_at_ms: int | None = field(default=None, name="m")
    content_encoding: str | None = field(default=None, name="e")
    is_text: bool = field(default=False, name="u")  # The publisher's claim, which is not checked.
    # A CloudEvent whose attributes came with no prefix, as they do over MQTT.
    had_bare_attributes: bool = field(default=False, name="b")
    # Data that only consumers of the source protocol need. Any publisher can set it, so readers
    # must check it.
    source_data: bytes = field(default=b"", name="o")
    hops: int = field(default=0, name="h")  # How many times rules have republished the message.
    # AMQP 0-9-1's priority, where that is over PRIORITY_MAX. See the queue setting `max_priority`.
    high_priority: int | None = field(default=None, name="g")
    deaths: tuple[Death, ...] = field(default=(), name="z")  # The latest comes first.


class _Version1Header(Header, frozen=True):
    """Release 0.1.0 did not know these keys, so what it stored may have anything there."""

    high_priority: Any = field(default=None, name="g")
    deaths: Any = field(default=(), name="z")


class Stamp(Struct, frozen=True, array_like=True):
    """What the first site added to a run of messages. Their ordinals count up from `ordinal`."""

    incarnation: str
    index: int  # 0 for direct messages, which are in no log and so have no id.
    ordinal: int
    time_ms: int
    user: str
    client_id: str

    def skip(self, count: int) -> "Stamp":
        """Return the stamp of the message `count` places further on."""
        return replace(self, ordinal=self.ordinal + count) if count else self


# Consecutive messages of one publisher, with the stamp of the first.
StampedRun = tuple[Stamp, list[bytes]]

NO_HEADER = Header()
_header_decoder = msgspec.msgpack.Decoder(Header)


def message_id(incarnation: str, index: int, ordinal: int) -> str | None:
    return f"{incarnation}-{index}-{ordinal}" if index else None


def property_pairs(properties: Properties | None) -> tuple[tuple[str, PropertyValue], ...]:
    """Raises InvalidInput."""
    if isinstance(properties, Mapping):
        return tuple(properties.items())
    pairs = () if properties is None else properties
    if isinstance(pairs, Iterable):
        pairs = tuple(pairs)
        if all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            return pairs
    raise invalid("property", "Properties must be a mapping, or pairs of a name and a value.")


def encode_header(header: Header) -> bytes:
    """Raises InvalidInput for anything that a node would refuse."""
    if header == NO_HEADER:
        return b""
    _check_header(header)
    try:
        encoded = msgspec.msgpack.encode(header)
    except (TypeError, OverflowError, UnicodeError) as error:
        raise invalid("header", f"The message's header cannot be encoded: {error}.") from None
    if len(encoded) > HEADER_BYTES_MAX:
        raise invalid(
            "header",
            f"The properties take {len(encoded):,} bytes, and the limit is {HEADER_BYTES_MAX:,}.",
            "Move large values into the body.",
        )
    return encoded


def pack(topic: bytes, header: bytes, body: bytes) -> bytes:
    return pack_head(topic, header) + body


def header_of(envelope: bytes) -> Header:
    topic_bytes, header_bytes = _LENGTHS.unpack_from(envelope)
    if not header_bytes:
        return NO_HEADER
    start = 3 + topic_bytes
    encoded = envelope[start : start + header_bytes]
    try:
        return _header_decoder.decode(encoded)
    except (msgspec.ValidationError, UnicodeError):
        known = asdict(msgspec.msgpack.decode(encoded, type=_Version1Header))
        del known["high_priority"], known["deaths"]
        return Header(**known)


class Timing(Protocol):
    """The fields of a header that say when a message is due and when it expires."""

    @property
    def expires_at_ms(self) -> int | None: ...
    @property
    def due_at_ms(self) -> int | None: ...
    @property
    def delay_ms(self) -> int | None: ...
    @property
    def ttl_ms(self) -> int | None: ...


def due_ms(header: Timing, stamp_ms: int) -> int:
    """When a queue may first hand the message out, or 0 if at once."""
    return max(header.due_at_ms or 0, stamp_ms + header.delay_ms if header.delay_ms else 0)


def expiry_ms(header: Timing, stamp_ms: int) -> int:
    """When the message expires, or 0 if never."""
    lived = header.ttl_ms and max(stamp_ms, due_ms(header, stamp_ms)) + header.ttl_ms
    return min(filter(None, (header.expires_at_ms, lived)), default=0)


def faults(envelopes: list[bytes], body_bytes_max: int) -> dict[int, Problem]:
    """Return what is wrong with each invalid envelope, by its index in the list."""
    found, place = {}, 0
    while (place := first_doubtful(envelopes, place, body_bytes_max, _is_valid)) < len(envelopes):
        try:
            _check(envelopes[place], body_bytes_max)
        except InvalidInput as error:
            found[place] = error.problem
        place += 1
    return found


def _check(envelope: bytes, body_bytes_max: int) -> None:
    size = len(envelope)
    if size < _LENGTHS.size or size < (end := body_start(envelope)):
        raise invalid("envelope", "The envelope is shorter than the lengths in it say.")
    if size - end > body_bytes_max:
        raise InvalidInput(body_too_large(size - end, body_bytes_max))
    encode_topic(topic_of(envelope).decode(errors="surrogateescape"))
    _check_encoded_header(header_bytes_of(envelope))


def _is_valid(header: bytes) -> bool:
    is_small = len(header) <= _CACHED_HEADER_BYTES_MAX
    try:
        (_check_header_once if is_small else _check_encoded_header)(header)
    except InvalidInput:
        return False
    return True


def _check_encoded_header(header: bytes) -> None:
    if len(header) > HEADER_LEVELS_MAX and msgpack_depth.exceeds(header, HEADER_LEVELS_MAX):
        raise invalid("header", f"The message's header nests over {HEADER_LEVELS_MAX} levels deep.")
    try:
        if header:
            _check_header(_header_decoder.decode(header))
    except (msgspec.DecodeError, RecursionError, UnicodeError, TypeError) as error:
        raise invalid("header", f"The message's header is malformed: {error}.") from None


_check_header_once = lru_cache(_CACHED_HEADERS_MAX)(_check_encoded_header)


def _check_number(name: str, value: object, most: int) -> None:
    if type(value) is not int or not 0 <= value <= most:
        message = f"A message's {name} must be a whole number from 0 to {most:,}, not {value!r}."
        raise invalid("header", message)


def _check_header(header: Header) -> None:
    if header.priority is not None:
        _check_number("priority", header.priority, PRIORITY_MAX)
    if header.high_priority is not None:
        _check_number("high_priority", header.high_priority, HIGH_PRIORITY_MAX)
    for death in header.deaths:
        for number in (death.count, death.time_ms, death.ttl_ms or 0):
            _check_number("deaths' count or time", number, TIME_MS_MAX)
    if header.expires_at_ms is not None:
        _check_number("expires_at_ms", header.expires_at_ms, TIME_MS_MAX)
    if header.due_at_ms is not None:
        _check_number("due_at_ms", header.due_at_ms, TIME_MS_MAX)
    if header.delay_ms is not None:
        _check_number("delay_ms", header.delay_ms, TIME_MS_MAX)
    if header.ttl_ms is not None:
        _check_number("ttl_ms", header.ttl_ms, TIME_MS_MAX)
    if header.created_at_ms is not None:
        _check_number("created_at_ms", header.created_at_ms, TIME_MS_MAX)
    for name, value in header.properties:
        if not isinstance(name, str):
            raise invalid("property", f"A property's name must be text, not {name!r}.")
        if not isinstance(value, _PROPERTY_TYPES):
            raise invalid(
                "property",
                f"The property {quoted(name)} is a {type(value).__name__}.",
                "Use text, a number, a boolean, bytes or None.",
            )
