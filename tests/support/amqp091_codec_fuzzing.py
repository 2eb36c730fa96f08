"""What must hold for any bytes that AMQP 0-9-1's codec and mapping are given.

The property tests and the fuzzer share these checks. Each raises if an invariant is broken.
"""

from meshmq import envelope
from meshmq.wire import DeadLetter
from meshmq_node.protocols.amqp091 import (
    content,
    frames,
    message_mapping,
    methods,
    properties,
    tables,
)
from meshmq_node.protocols.amqp091.errors import Violation
from meshmq_node.statemachine.effects import DeliveryHistory
from tests.support.memory_node import STAMP

FIRST_DELIVERY = DeliveryHistory()
EVENTFUL = DeliveryHistory(True, 2, DeadLetter("rejected", "orders"), 1)


def sized(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def fields_of(*pairs: tuple[bytes, bytes]) -> bytes:
    """Return a table's fields, from each one's name and encoded value."""
    return b"".join(bytes([len(name)]) + name + value for name, value in pairs)


def with_headers(fields: bytes) -> bytes:
    """Return the properties of a message that has only headers."""
    return b"\x20\x00" + sized(fields)


def unless_refused(read, data):
    try:
        return read(data)
    except Violation:
        return None


def check_frames(data):
    """However the input is cut, the same frames come of it, and then the same refusal."""

    def read(step):
        reader, found = frames.Reader(), []
        try:
            for at in range(0, len(data), step):
                reader.feed(data[at : at + step])
                for frame in iter(reader.take, None):
                    found.append(frames.encode(frame.type, frame.channel, frame.payload))
                assert reader.unread <= reader.wanted <= reader.frame_bytes_max + 8
        except Violation as error:
            return found, error.problem
        return found, None

    assert read(3) == read(len(data) + 1)
    assert data.startswith(b"".join(read(3)[0]))


def check_method(data):
    """A method that is read can be written, and the fast readers agree with the general one."""
    method = unless_refused(methods.decode, data)
    if method is not None:
        written = methods.encode(0, type(method), **dict(method))[7:-1]
        assert type(methods.decode(written)) is type(method)
    index = content.index_of(data)
    if index == content.PUBLISH:
        publish = unless_refused(content.read_publish, data)
        if method is not None:
            for name in ("exchange", "routing_key", "mandatory", "immediate"):
                assert getattr(publish, name) == method[name]
        if publish is not None and publish.problem is None:
            assert method is not None
            assert not envelope.faults([envelope.pack(publish.topic, b"", b"")], 0)
    elif index in (content.ACK, content.NACK, content.REJECT):
        settlement = unless_refused(content.read_settlement, data)
        assert (settlement is None) == (method is None)
        if method is not None:
            assert settlement.tag == method.delivery_tag
            assert settlement.multiple == getattr(method, "multiple", False)
            assert settlement.requeue == getattr(method, "requeue", False)
    unless_refused(content.read_header, data)


def check_properties(data):
    """What is accepted passes the node's own check, and comes back exactly."""
    if (incoming := unless_refused(message_mapping.read_properties, data)) is not None:
        packed = envelope.pack(b"t", incoming.header, b"body")
        assert not envelope.faults([packed], 100)
        out = message_mapping.from_envelope(packed, STAMP, FIRST_DELIVERY, 0, False, True)
        # No property has the second lowest flag, so it is dropped, as on RabbitMQ.
        assert out.properties == bytes([data[0], data[1] & ~2]) + data[2:]
        _check_deliverable(packed)


def check_headers(data):
    check_properties(with_headers(data))
    if (table := unless_refused(tables.decode_fields, data)) is not None:
        tables.check_fields(tables.encode_fields(table))


def check_envelope(data):
    """Whatever another protocol has stored, even forged source data, maps to a valid message."""
    values = data, data.decode(errors="ignore"), 300, -1, 2**64 - 1, 0.1, True, None
    pairs = tuple(("a", each) for each in values)
    forged = [
        envelope.Header(pairs, source_protocol="amqp091", source_data=each, ttl_ms=5)
        for each in (data, b"\0\0" + data[:1] * len(pairs))
    ]
    for header in (data, *map(envelope.encode_header, forged)):
        if not envelope.faults([packed := envelope.pack(b"t", header, b"body")], 100):
            _check_deliverable(packed)


def _check_deliverable(packed):
    for history in (FIRST_DELIVERY, EVENTFUL):
        out = message_mapping.from_envelope(packed, STAMP, history, STAMP.time_ms, True)
        found = properties.decode(out.properties)
        tables.check_fields(found[properties.HEADERS] or b"")
        assert found[properties.USER_ID] in (None, STAMP.user.encode())
        assert out.body == b"body"


CODEC_CHECKS = check_frames, check_method, check_properties, check_headers, check_envelope

EVERY_KIND = fields_of(
    (b"t", b"t\x01"),
    (b"b", b"b\xff"),
    (b"B", b"B\xff"),
    (b"s", b"s\xff\xfe"),
    (b"u", b"u\xff\xfe"),
    (b"I", b"I\xff\xff\xff\xfd"),
    (b"i", b"i\xff\xff\xff\xfd"),
    (b"l", b"l" + b"\xff" * 8),
    (b"L", b"L" + b"\xff" * 8),
    (b"f", b"f\x3f\xc0\0\0"),
    (b"d", b"d\x40\x04" + bytes(6)),
    (b"D", b"D\x02\xff\xff\xfb\x1e"),
    (b"T", b"T" + b"\xff" * 8),
    (b"S", b"S" + sized("é".encode())),
    (b"not UTF-8", b"S" + sized(b"\xff")),
    (b"x", b"x" + sized(b"x")),
    (b"V", b"V"),
    (b"A", b"A" + sized(b"VV")),
    (b"F", b"F" + sized(b"\x01ab\x07")),
)
_EVERY_PROPERTY = b"".join(
    [
        b"\xff\xfc\x01a\x01b",
        sized(EVERY_KIND),
        b"\x02\x0a\x01c\x01q\x0260\x01m" + (1_700_000_000).to_bytes(8) + b"\x01t\x01u\x01a\x01c",
    ]
)
_PUBLISH = b"\0\x3c\0\x28\0\0\x01x\x03a.b\x01"
_DEAD = envelope.Header(
    (("a", 1),), reply_to="r", ttl_ms=1, deaths=(envelope.Death("q", "expired", 1, 5, "t", 9),)
)
# Valid input for each check, since random bytes seldom get far.
SEEDS = [
    (check_frames, frames.encode(1, 1, _PUBLISH) + frames.HEARTBEAT_FRAME),
    (check_method, _PUBLISH),
    (check_method, b"\0\x3c\0\x78" + bytes(8) + b"\x03"),
    (check_method, b"\0\x32\0\x0a\0\0\x01q\x02" + sized(EVERY_KIND)),
    (check_properties, _EVERY_PROPERTY),
    (check_headers, EVERY_KIND),
    (check_envelope, _EVERY_PROPERTY),
    (check_envelope, b"F" + sized(EVERY_KIND)),
    (check_envelope, envelope.encode_header(_DEAD)),
]
