"""Checks the arguments of the client's calls, and encodes them as headers, bodies and times."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict

import msgspec

from meshmq import envelope, units, wire
from meshmq.envelope import Header, Properties
from meshmq.errors import invalid, quoted

Body = bytes | bytearray | memoryview | str | Mapping[str, Any] | Sequence[Any] | float
Time = datetime | str

_KEY_CHARACTERS_FITTING = envelope.HEADER_BYTES_MAX // 5
_encode_header = msgspec.msgpack.Encoder().encode


class RequestOptions(TypedDict, total=False):
    """What a message may carry beside its topic and its body."""

    properties: Properties | None
    key: str | None
    correlation_id: str | None
    content_type: str | None
    priority: int | None  # 0 to 9, and 4 if not given. Queues deliver the highest first.
    ttl_ms: int | None  # How long the message may wait in a queue once due. 0 is for ever.
    delay_ms: int | None  # Queues hold the message back for this long.
    deliver_at: Time | None  # Queues hold it back until this time, which needs a zone.


class PublishOptions(RequestOptions, total=False):
    reply_to: str | None


def compose(body: Body, options: PublishOptions) -> tuple[bytes, bytes]:
    """Return the header and the body. Raises InvalidInput."""
    if len(options) == 1 and type(body) is bytes:
        # A fast path for a lone key, which a queue that orders by key needs on every message.
        key = options.get("key")
        if type(key) is str and len(key) < _KEY_CHARACTERS_FITTING and key.isprintable():
            return _encode_header(Header((), key)), body
    return _compose(body, **options)


def _compose(
    body: Body,
    *,
    properties: Properties | None = None,
    key: str | None = None,
    reply_to: str | None = None,
    correlation_id: str | None = None,
    content_type: str | None = None,
    priority: int | None = None,
    ttl_ms: int | None = None,
    delay_ms: int | None = None,
    deliver_at: Time | None = None,
) -> tuple[bytes, bytes]:
    for text in (key, reply_to, correlation_id, content_type):
        if text is not None and not isinstance(text, str):
            message = "The key, reply_to, correlation_id and content_type must be text."
            raise invalid("header", message)
    if delay_ms is not None and deliver_at is not None:
        raise invalid("header", "A message takes delay_ms or deliver_at, and not both.")
    if isinstance(body, bytes | bytearray | memoryview):
        encoded, is_text = bytes(body), False
    elif isinstance(body, str):
        encoded, is_text = utf8(body, "body"), True
    elif body is None:  # More often a mistake than a wish to send JSON's null.
        raise invalid("body", "The body is None.", "Leave it out to send an empty one.")
    else:
        encoded, is_text = as_json(body, "body"), True
        content_type = "application/json" if content_type is None else content_type
    header = Header(
        () if properties is None else envelope.property_pairs(properties),
        key,
        reply_to,
        correlation_id,
        content_type,
        priority=priority,
        due_at_ms=time_ms(deliver_at, "deliver_at"),
        delay_ms=delay_ms,
        ttl_ms=ttl_ms,
        is_text=is_text,
    )
    return envelope.encode_header(header), encoded


def _as_plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"JSON has no {type(value).__name__}")


# msgspec's encoder would silently turn NaN into null, and bytes into text.
_encode_json = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_plain
).encode


def as_json(value: object, subject: str) -> bytes:
    try:
        text = _encode_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        message = f"The {subject} cannot be sent as JSON: {error}. Nothing was sent."
        remedy = "Use only dicts, lists, text, finite numbers, booleans and None."
        raise invalid(subject, message, remedy) from None
    return utf8(text, subject)


def utf8(text: str, subject: str) -> bytes:
    if not isinstance(text, str):
        raise invalid(subject, f"The {subject} must be text, not {type(text).__name__}.")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        message = f"The {subject} is not valid Unicode at position {error.start + 1}."
        raise invalid(subject, message) from None


def check_id(message_id: str) -> None:
    if not utf8(message_id, "id").strip(b".") or len(message_id) > wire.NAME_CHARACTERS_MAX:
        raise invalid("id", "That is not a message's id.", "Take one from a receipt or a message.")


def check_selector(selector: str) -> None:
    """Check only that the selector can be sent. The node checks its syntax."""
    if (size := len(utf8(selector, "selector"))) > wire.SELECTOR_BYTES_MAX:
        limit = f"{wire.SELECTOR_BYTES_MAX:,} bytes"
        message = f"The selector has {size:,} bytes, and the limit is {limit}."
        raise invalid("selector", message, "Shorten it.")


def time_ms(time: Time | None, name: str) -> int | None:
    """Convert a time to milliseconds since 1970. `name` is for errors. Raises InvalidInput."""
    if time is None:
        return None
    if not isinstance(time, datetime | str):
        message = f"{name} must be a datetime or RFC 3339 text, not {type(time).__name__}."
        raise invalid("time", message)
    if isinstance(time, datetime):
        if time.utcoffset() is None:
            remedy = "Use datetime.now(UTC), or .astimezone() if the time is local."
            raise invalid("time", f"{name} has no time zone.", remedy)
        time = units.format_time(units.to_time_ms(time))
    try:
        return units.parse_time_ms(time, local=False)
    except ValueError as error:
        raise invalid("time", f"{name} cannot be {quoted(time)}.", str(error)) from None
