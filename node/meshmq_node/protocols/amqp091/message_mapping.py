"""Maps AMQP 0-9-1 messages to envelopes and back, by the table in docs/mapping.md.

Whatever a native field can say exactly is stored only there. The header's `source_data` has the
other properties, encoded as in a content header, and then the kind of each of the headers.
"""

import re
from typing import Final

from meshmq import envelope, topics
from meshmq.envelope import PRIORITY_MAX, TIME_MS_MAX, Header, Stamp
from meshmq.envelope_bytes import BYTES, body_start, header_bytes_of, topic_of
from meshmq.errors import InvalidInput, quoted
from meshmq_node.base import mapping
from meshmq_node.base.exchange_topics import address_of
from meshmq_node.protocols.amqp091 import headers, properties, tables
from meshmq_node.protocols.amqp091.content import Outgoing
from meshmq_node.protocols.amqp091.deaths import death_headers
from meshmq_node.protocols.amqp091.errors import Reply, Violation, violation
from meshmq_node.protocols.amqp091.octets import (
    SHORT_STRING_BYTES_MAX,
    fit,
    short_string,
    text_or_none,
    unsigned,
)
from meshmq_node.protocols.amqp091.properties import (
    CONTENT_ENCODING,
    CONTENT_TYPE,
    CORRELATION_ID,
    DELIVERY_MODE,
    EXPIRATION,
    HEADERS,
    MESSAGE_ID,
    PRIORITY,
    REPLY_TO,
    TIMESTAMP,
    USER_ID,
    Properties,
)
from meshmq_node.protocols.amqp091.reply_addresses import (
    DIRECT_REPLY_QUEUE,
    reply_address,
    topic_of_key,
)
from meshmq_node.statemachine.effects import DeliveryHistory

SOURCE_PROTOCOL: Final = "amqp091"
EXPIRATION_MS_MAX: Final = 315_360_000_000  # Ten years, which is RabbitMQ's limit.

_ATTRIBUTE_PREFIX: Final = "ce-"  # As in the RabbitMQ binding of CloudEvents' SDK.
_WHOLE_NUMBER: Final = re.compile(rb"\+?[0-9]+|-0+")
_CACHED_BYTES_MAX: Final = 256
_CACHED_MAX: Final = 1024


class Incoming:
    """What a publisher's properties stand for. It may be shared, so it must not be changed."""

    def __init__(self, header: bytes, user_id: str | None, wants_direct_reply: bool) -> None:
        self.header = header
        self.user_id = user_id
        self.wants_direct_reply = wants_direct_reply


_INCOMING: Final[dict[bytes, Incoming]] = {}


def read_properties(encoded: bytes, inbox: str | None = None) -> Incoming:
    """`inbox` is the topic at which the channel takes direct replies. Raises Violation."""
    is_small = len(encoded) <= _CACHED_BYTES_MAX
    if is_small and (known := _INCOMING.get(encoded)) is not None:
        return known
    given = properties.decode(encoded)
    user_id = given[USER_ID]
    wants_direct_reply = given[REPLY_TO] == DIRECT_REPLY_QUEUE.encode()
    try:
        header = envelope.encode_header(_header_of(given, inbox if wants_direct_reply else None))
    except InvalidInput as error:
        raise Violation(Reply.PRECONDITION_FAILED, error.problem) from None
    user = None if user_id is None else user_id.decode(errors="replace")
    incoming = Incoming(header, user, wants_direct_reply)
    if is_small and not wants_direct_reply:
        if len(_INCOMING) >= _CACHED_MAX:
            _INCOMING.clear()
        _INCOMING[encoded] = incoming
    return incoming


def _header_of(rest: Properties, inbox: str | None) -> Header:
    """This and each function named `_take_` remove from `rest` what a native field says exactly."""
    read = headers.read(rest[HEADERS] or b"")
    if read.pairs and read.is_exact:
        rest[HEADERS] = None
    encoded_priority, rest[PRIORITY] = rest[PRIORITY], None
    priority = 0 if encoded_priority is None else encoded_priority[0]
    content_type = _take_text(rest, CONTENT_TYPE)
    content_encoding = _take_text(rest, CONTENT_ENCODING)
    correlation_id = _take_identifier(rest, CORRELATION_ID)
    application_id = _take_identifier(rest, MESSAGE_ID)
    reply_to = _take_reply_to(rest, inbox)
    ttl_ms = _take_expiration(rest)
    created_at_ms = _take_timestamp(rest)
    return Header(
        read.pairs,
        reply_to=reply_to,
        correlation_id=correlation_id,
        content_type=content_type,
        priority=None if encoded_priority is None else min(priority, PRIORITY_MAX),
        source_protocol=SOURCE_PROTOCOL,
        ttl_ms=ttl_ms,
        application_id=application_id,
        created_at_ms=created_at_ms,
        content_encoding=content_encoding,
        source_data=properties.encode(rest) + read.kinds,
        high_priority=priority if priority > PRIORITY_MAX else None,
    )


def _take_text(rest: Properties, place: int) -> str | None:
    if (data := rest[place]) is None or (text := text_or_none(data)) is None:
        return None
    rest[place] = None
    return text


def _take_identifier(rest: Properties, place: int) -> str | None:
    text, binary = _take_text(rest, place), rest[place]
    return text if binary is None else mapping.identifier_text(binary)


def _take_reply_to(rest: Properties, inbox: str | None) -> str | None:
    """An address that makes no topic is still given to consumers of this protocol."""
    if inbox is not None:
        rest[REPLY_TO] = None
        return inbox
    if not (data := rest[REPLY_TO]) or (key := text_or_none(data)) is None:
        return None
    topic = topic_of_key(key)
    try:
        topics.encode_topic(topic)
    except InvalidInput:
        return None
    if reply_address(topic) == key:
        rest[REPLY_TO] = None
    return topic


def _ttl_ms(expiration: bytes) -> int | None:
    """An expiration of 0 gives 1 ms, because a TTL of 0 never ends. None means it is invalid."""
    if not _WHOLE_NUMBER.fullmatch(expiration) or int(expiration) > EXPIRATION_MS_MAX:
        return None
    return max(int(expiration), 1)


def _take_expiration(rest: Properties) -> int | None:
    if (expiration := rest[EXPIRATION]) is None:
        return None
    if (ttl_ms := _ttl_ms(expiration)) is None:
        given = quoted(expiration.decode(errors="replace"))
        message = f"The expiration {given} is invalid. The message was stored nowhere."
        remedy = f"Give milliseconds, as a whole number from 0 to {EXPIRATION_MS_MAX:,}."
        raise violation(Reply.PRECONDITION_FAILED, message, remedy, "invalid-header")
    if str(ttl_ms).encode() == expiration:
        rest[EXPIRATION] = None
    return ttl_ms


def _take_timestamp(rest: Properties) -> int | None:
    if (data := rest[TIMESTAMP]) is None or (time_ms := unsigned(data, 0, 8) * 1000) > TIME_MS_MAX:
        return None
    rest[TIMESTAMP] = None
    return time_ms


class _Mapped:
    """A stored header's properties, before those that differ from one delivery to the next."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.given = properties.empty()
        self.is_foreign = True  # Whether another protocol published it.
        self.pairs: mapping.Pairs = header.properties
        self.kinds = b""
        self.exact_fields: bytes | None = None  # The publisher's headers, if they were kept whole.
        self.added: dict[str, bytes] = {}
        if header.source_protocol == SOURCE_PROTOCOL:
            self._restore()
        if self.is_foreign:
            self.pairs = _foreign_pairs(header)
        self._add_native_fields()
        self.given[HEADERS] = self.fields(self.added)
        self.encoded = properties.encode(self.given)

    def _restore(self) -> None:
        """A native client can write any `source_data`. If it is malformed, it is ignored."""
        try:
            given, end = properties.decode_start(self.header.source_data)
            if (fields := given[HEADERS]) is not None:
                tables.check_fields(fields)
        except Violation:
            return
        self.given, self.exact_fields, self.is_foreign = given, fields, False
        self.kinds = self.header.source_data[end:]

    def _add_native_fields(self) -> None:
        header, given = self.header, self.given
        if header.content_type is not None:
            given[CONTENT_TYPE] = fit(header.content_type)
        elif header.is_text:
            given[CONTENT_TYPE] = b"text/plain"
        if header.content_encoding is not None:
            given[CONTENT_ENCODING] = fit(header.content_encoding)
        if (priority := header.high_priority or header.priority) is not None:
            given[PRIORITY] = BYTES[priority]
        if header.created_at_ms is not None:
            given[TIMESTAMP] = (header.created_at_ms // 1000).to_bytes(8, "big")
        self._add_whole(CORRELATION_ID, "x-correlation-id", header.correlation_id)
        self._add_whole(MESSAGE_ID, "x-message-id", header.application_id)
        if header.reply_to:
            self._add_whole(REPLY_TO, "x-reply-to", reply_address(header.reply_to))
        kept = given[EXPIRATION]
        if kept is not None and _ttl_ms(kept) is None:
            kept = None
        # Dead-lettering removes the TTL, and the expiration goes with it.
        ttl_ms = header.ttl_ms
        given[EXPIRATION] = (kept or _expiration(ttl_ms)) if ttl_ms else None
        if header.deaths:
            self.added.update(death_headers(header.deaths, kept.decode() if kept else None))

    def _add_whole(self, place: int, name: str, text: str | None) -> None:
        """An id or an address is of no use once cut, so a long one becomes a header instead."""
        if text is None or self.given[place] is not None:
            return
        if len(data := text.encode()) <= SHORT_STRING_BYTES_MAX:
            self.given[place] = data
        else:
            self.added[name] = tables.encode_value(text)

    def fields(self, added: dict[str, bytes]) -> bytes | None:
        """Return the headers with those that the node adds, or None if there are none at all."""
        # Salvage adds a property, which has no kind and which the publisher's own bytes lack.
        is_as_published = not added and len(self.pairs) == len(self.kinds)
        if is_as_published and (self.exact_fields is not None or not self.pairs):
            return self.exact_fields
        return headers.write(self.pairs, self.kinds, added)


def _foreign_pairs(header: Header) -> mapping.Pairs:
    """A table is read as a map, so of a name that repeats only the last value is given."""
    return tuple(dict(mapping.prefix_attributes(header.properties, _ATTRIBUTE_PREFIX)).items())


def _expiration(ttl_ms: int) -> bytes:
    return str(min(ttl_ms, EXPIRATION_MS_MAX)).encode()


# These are by encoded header and by topic.
_MAPPED: Final[dict[bytes, _Mapped]] = {}
_ADDRESSES: Final[dict[bytes, bytes]] = {}


def from_envelope(
    packed: bytes,
    stamp: Stamp,
    history: DeliveryHistory,
    now_ms: int,
    counts_deliveries: bool = False,
    is_open: bool = False,
) -> Outgoing:
    """Map a message for a consumer. This never raises: what was accepted must be delivered.

    `counts_deliveries` is for a quorum queue. `is_open` says that the node checks no user's name.
    """
    encoded_header = header_bytes_of(packed)
    is_small = len(encoded_header) <= _CACHED_BYTES_MAX
    mapped = _MAPPED.get(encoded_header) if is_small else None
    if mapped is None:
        mapped = _Mapped(envelope.header_of(packed))
        if is_small:
            if len(_MAPPED) >= _CACHED_MAX:
                _MAPPED.clear()
            _MAPPED[encoded_header] = mapped
    encoded, user_id = mapped.encoded, mapped.given[USER_ID]
    added = _history_headers(history, counts_deliveries)
    # Consumers trust `user_id`, and only the stamp shows that it was not forged.
    is_unproven = user_id is not None and user_id != stamp.user.encode()
    hides_user = is_unproven and not (is_open and not stamp.user)
    if mapped.is_foreign or added is not None or hides_user:
        given = mapped.given.copy()
        if mapped.is_foreign:
            _add_from_stamp(given, mapped.header, stamp, now_ms)
        if added is not None:
            given[HEADERS] = mapped.fields({**mapped.added, **added})
        if hides_user:
            given[USER_ID] = None
        encoded = properties.encode(given)
    return Outgoing(_address(topic_of(packed)), encoded, packed[body_start(packed) :])


def _history_headers(history: DeliveryHistory, counts_deliveries: bool) -> dict[str, bytes] | None:
    is_counted, dead_letter = counts_deliveries and history.redelivered, history.dead_letter
    if not is_counted and dead_letter is None:
        return None
    added: dict[str, bytes] = {}
    if is_counted:
        count = max(history.failures + history.interruptions, 1)
        added["x-delivery-count"] = tables.encode_value(count)
    if dead_letter is not None:
        added["x-meshmq-dead-reason"] = tables.encode_value(dead_letter.reason)
        added["x-meshmq-dead-queue"] = tables.encode_value(dead_letter.queue)
    return added


def _add_from_stamp(given: Properties, header: Header, stamp: Stamp, now_ms: int) -> None:
    message_id = envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal)
    given[DELIVERY_MODE] = b"\x01" if message_id is None else b"\x02"
    if message_id is not None and header.application_id is None:
        given[MESSAGE_ID] = fit(message_id)
    if remaining_ms := mapping.remaining_ms(header, stamp.time_ms, max(now_ms, stamp.time_ms)):
        given[EXPIRATION] = _expiration(remaining_ms)


def _address(topic: bytes) -> bytes:
    if (address := _ADDRESSES.get(topic)) is None:
        text = topic.decode()
        is_inbox = text.startswith(topics.INBOX_PREFIX)
        exchange, key = ("", reply_address(text)) if is_inbox else address_of(text)
        address = short_string(fit(exchange)) + short_string(fit(key))
        if len(_ADDRESSES) >= _CACHED_MAX:
            _ADDRESSES.clear()
        _ADDRESSES[topic] = address
    return address
