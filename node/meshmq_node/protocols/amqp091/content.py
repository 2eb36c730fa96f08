"""The frames that every message needs: publish, content, deliver and the acknowledgements.

These are written by hand because pamqp is too slow for them. To read a publish with its content and
an ack, and to write a confirm and a delivery, it takes 30 µs, or 99 µs with Celery's headers. At
three times the 12,100 messages a second of RabbitMQ's quorum queues, a node has 28 µs for all its
work on one. Compiled, this module and the mapping take 1.3 µs, or 16 µs with those headers.
"""

import struct
from typing import Final

from meshmq import topics
from meshmq.errors import InvalidInput, Problem
from meshmq_node.base.exchange_topics import topic_for
from meshmq_node.protocols.amqp091.errors import Reply, malformed, violation
from meshmq_node.protocols.amqp091.frames import BODY, HEADER, METHOD, OVERHEAD_BYTES
from meshmq_node.protocols.amqp091.octets import short_string, text_or_none, unsigned
from meshmq_node.protocols.amqp091.reply_addresses import inbox_of, topic_of_key

# A method's index is its class id and its method id, as one number.
PUBLISH: Final = 0x3C_0028
ACK: Final = 0x3C_0050
REJECT: Final = 0x3C_005A
NACK: Final = 0x3C_0078

_RETURN: Final = 0x3C_0032
_DELIVER: Final = 0x3C_003C
_GET_OK: Final = 0x3C_0047
_BASIC_CLASS: Final = 60
_CACHED_PUBLISHES_MAX: Final = 1024

_pack_method_head: Final = struct.Struct("!BHII").pack
_pack_confirm: Final = struct.Struct("!BHIIQBB").pack
_pack_tag: Final = struct.Struct("!Q?").pack
# These two start with the end of the frame before.
_pack_header_head: Final = struct.Struct("!BBHIHHQ").pack
_pack_body_head: Final = struct.Struct("!BBHI").pack


def index_of(payload: bytes) -> int:
    """Return a method's index, or 0 if it is too short to have one."""
    return unsigned(payload, 0, 4) if len(payload) >= 4 else 0


class Publish:
    """A basic.publish. One object serves all that are alike, so it must not be changed."""

    def __init__(self, address: bytes, exchange: bytes, key: bytes, flags: int) -> None:
        self.address = address  # The exchange and the key, as they were encoded.
        self.exchange = exchange.decode(errors="replace")
        self.routing_key = key.decode(errors="replace")
        self.mandatory = bool(flags & 1)
        self.immediate = bool(flags & 2)
        self.is_reply = not exchange and inbox_of(self.routing_key) is not None
        self.topic = b""  # This stays empty if there is a problem.
        self.problem: Problem | None = None
        if text_or_none(exchange) is None or text_or_none(key) is None:
            message = "An exchange's name or a routing key is not UTF-8."
            self.problem = Problem("invalid-topic", message, "Use text.")
            return
        try:
            if exchange:
                self.topic = topic_for(self.exchange, self.routing_key).encode()
            else:
                self.topic = topics.encode_topic(topic_of_key(self.routing_key))
        except InvalidInput as error:
            self.problem = error.problem


_PUBLISHES: Final[dict[bytes, Publish]] = {}


def read_publish(payload: bytes) -> Publish:
    """Raises Violation."""
    if (publish := _PUBLISHES.get(payload)) is not None:
        return publish
    size = len(payload)
    key_at = 7 + payload[6] if size > 6 else size
    if key_at >= size or key_at + payload[key_at] + 2 != size:
        raise malformed("the fields of basic.publish do not add up to its size")
    publish = Publish(payload[6:-1], payload[7:key_at], payload[key_at + 1 : -1], payload[size - 1])
    if len(_PUBLISHES) >= _CACHED_PUBLISHES_MAX:
        _PUBLISHES.clear()
    _PUBLISHES[payload] = publish
    return publish


class Settlement:
    def __init__(self, tag: int, multiple: bool, requeue: bool, is_ack: bool) -> None:
        self.tag = tag
        self.multiple = multiple
        self.requeue = requeue
        self.is_ack = is_ack


def read_settlement(payload: bytes) -> Settlement:
    """Read a basic.ack, basic.nack or basic.reject. Raises Violation."""
    if len(payload) != 13:
        raise malformed(f"an ack, a nack or a reject has {len(payload):,} bytes, and not 13")
    index, tag, flags = index_of(payload), unsigned(payload, 4, 12), payload[12]
    if index == REJECT:
        return Settlement(tag, False, bool(flags & 1), False)
    return Settlement(tag, bool(flags & 1), index == NACK and bool(flags & 2), index == ACK)


def read_header(payload: bytes) -> tuple[int, bytes]:
    """Return a content header's body size and encoded properties. Raises Violation."""
    if len(payload) < 14:
        raise malformed(f"a content header has {len(payload)} bytes, and needs at least 14")
    if unsigned(payload, 0, 4) != _BASIC_CLASS << 16:
        message = f"A content header must have the class {_BASIC_CLASS} and the weight 0."
        raise violation(Reply.UNEXPECTED_FRAME, message)
    return unsigned(payload, 4, 12), payload[12:]


class Outgoing:
    def __init__(self, address: bytes, properties: bytes, body: bytes) -> None:
        self.address = address  # The exchange and the key, as two short strings.
        self.properties = properties
        self.body = body


def confirm(channel: int, tag: int, multiple: bool, is_ack: bool) -> bytes:
    return _pack_confirm(METHOD, channel, 13, ACK if is_ack else NACK, tag, multiple, 0xCE)


def deliver(
    channel: int,
    consumer_tag: bytes,
    delivery_tag: int,
    redelivered: bool,
    message: Outgoing,
    frame_bytes_max: int,
) -> bytes:
    fields = short_string(consumer_tag) + _pack_tag(delivery_tag, redelivered) + message.address
    return _with_content(channel, _DELIVER, fields, message, frame_bytes_max)


def get_ok(
    channel: int,
    delivery_tag: int,
    redelivered: bool,
    message: Outgoing,
    message_count: int,
    frame_bytes_max: int,
) -> bytes:
    count = min(message_count, 0xFFFF_FFFF).to_bytes(4, "big")
    fields = _pack_tag(delivery_tag, redelivered) + message.address + count
    return _with_content(channel, _GET_OK, fields, message, frame_bytes_max)


def returned(channel: int, reply: Reply, message: Outgoing, frame_bytes_max: int) -> bytes:
    fields = int(reply).to_bytes(2, "big") + short_string(reply.name.encode()) + message.address
    return _with_content(channel, _RETURN, fields, message, frame_bytes_max)


def _with_content(
    channel: int, index: int, fields: bytes, message: Outgoing, frame_bytes_max: int
) -> bytes:
    """A content header cannot be split, so it is sent whole even if it is over the frame size."""
    properties, body = message.properties, message.body
    pieces = [
        _pack_method_head(METHOD, channel, 4 + len(fields), index),
        fields,
        _pack_header_head(0xCE, HEADER, channel, 12 + len(properties), _BASIC_CLASS, 0, len(body)),
        properties,
    ]
    at, step = 0, frame_bytes_max - OVERHEAD_BYTES
    while at < len(body):
        piece = body if len(body) <= step else body[at : at + step]
        pieces.append(_pack_body_head(0xCE, BODY, channel, len(piece)))
        pieces.append(piece)
        at += step
    pieces.append(b"\xce")
    return b"".join(pieces)
