"""AMQP 0-9-1's frames, methods and tables, against pika's and pamqp's encodings."""

import random
from decimal import Decimal

import pamqp.decode
import pamqp.encode
import pamqp.frame
import pika.frame
import pika.spec
import pytest
from pamqp import commands

from meshmq.errors import Problem
from meshmq_node.protocols.amqp091 import content, frames, methods, tables
from meshmq_node.protocols.amqp091.errors import Reply, Violation, reply_text
from meshmq_node.protocols.amqp091.field_types import Timestamp
from tests.support.amqp091_codec_fuzzing import CODEC_CHECKS, EVERY_KIND, SEEDS, sized

TABLE = {"a": [1, -(2**40), None, {"é": True}], "b": b"\xff", "c": Decimal("-12.5"), "d": "x"}


def refusal(read, *given) -> tuple[Reply, str]:
    with pytest.raises(Violation) as caught:
        read(*given)
    return caught.value.reply, caught.value.problem.message


def read_by_pika(data: bytes) -> list:
    found = []
    while data:
        size, frame = pika.frame.decode_frame(data)
        found.append(frame)
        data = data[size:]
    return found


def payload_by_pika(method) -> bytes:
    return pika.frame.Method(1, method).marshal()[7:-1]


@pytest.mark.parametrize("kind", commands.INDEX_MAPPING.values(), ids=lambda kind: kind.name)
def test_every_method_is_written_and_read_as_pika_does(kind):
    draw = random.Random(kind.index)
    samples = {
        "bit": lambda: draw.random() < 0.5,
        "octet": lambda: draw.getrandbits(8),
        "short": lambda: draw.getrandbits(16),
        "long": lambda: draw.getrandbits(32),
        "longlong": lambda: draw.getrandbits(64),
        "shortstr": lambda: "é$" * draw.randrange(80),
        "longstr": lambda: b"\xff" + draw.randbytes(300),
        "table": lambda: TABLE,
    }
    for _ in range(8):
        given = {name: samples[kind.amqp_type(name)]() for name in kind.attributes()}
        (frame,) = read_by_pika(methods.encode(513, kind, **given))
        assert (frame.channel_number, kind.name) == (513, frame.method.NAME)
        assert list(vars(frame.method).values()) == list(given.values())
        method = methods.decode(payload_by_pika(frame.method))
        assert type(method) is kind and dict(method) == given


def test_fields_that_are_left_out_are_empty_and_a_long_text_is_cut_between_characters():
    frame = methods.encode(1, commands.Channel.Close, reply_text="é" * 200)
    assert dict(pamqp.frame.unmarshal(frame)[2]) == {
        "reply_code": 0,
        "reply_text": "é" * 127,
        "class_id": 0,
        "method_id": 0,
    }
    assert reply_text(Reply.NOT_FOUND, Problem("", "x" + "é" * 200)) == "NOT_FOUND - x" + "é" * 121
    with pytest.raises(TypeError, match="no field text"):
        methods.encode(1, commands.Channel.Close, text="")


@pytest.mark.parametrize(
    ("payload", "reply", "cause"),
    [
        (b"\0", Reply.FRAME_ERROR, "too short"),
        (b"\0\x3c\0\xff", Reply.COMMAND_INVALID, "no method 255 in class 60"),
        (b"\0\x5a\0\x0a\0", Reply.FRAME_ERROR, "tx.select has 1 bytes after"),
        (b"\0\x32\0\x1e\0\0\x05q\0", Reply.FRAME_ERROR, "queue.purge ends within its field queue"),
        (b"\0\x32\0\x1e\0\0\x01\xff\0", Reply.FRAME_ERROR, "queue is not UTF-8"),
        (b"\0\x32\0\x0a\0\0\0\0" + sized(b"\1aU\0\0"), Reply.FRAME_ERROR, "unknown type 'U'"),
    ],
)
def test_a_bad_method_is_refused_with_its_cause(payload, reply, cause):
    found, message = refusal(methods.decode, payload)
    assert found is reply and cause in message


def test_each_kind_of_field_is_read_as_rabbitmq_reads_it():
    table = tables.decode_fields(EVERY_KIND + b"\x01tV")
    assert table == {
        "t": True,
        "b": -1,
        "B": 255,
        "s": -2,
        "u": 65_534,
        "I": -3,
        "i": 2**32 - 3,
        "l": -1,
        "L": -1,
        "f": 1.5,
        "d": 2.5,
        "D": Decimal("-12.50"),
        "T": 2**64 - 1,
        "S": "é",
        "not UTF-8": b"\xff",
        "x": b"x",
        "V": None,
        "A": [None] * 2,
        "F": {"a": 7},
    }
    assert type(table["T"]) is Timestamp
    assert tables.encode_value(table["T"]) == b"T" + b"\xff" * 8


def test_tables_pass_to_and_from_pamqp():
    given = TABLE | {"b": bytearray(b"\xff"), "e": [2**bits for bits in (6, 14, 15, 30, 31, 62)]}
    table = tables.decode_fields(pamqp.encode.field_table(given)[4:])
    assert table == given == pamqp.decode.field_table(sized(tables.encode_fields(table)))[1]


@pytest.mark.parametrize("start", [b"A", b"F"])
def test_nesting_has_a_limit(start):
    def nested(levels):
        value = b"V"
        for _ in range(levels - 1):
            value = start + sized((b"\0" if start == b"F" else b"") + value)
        return b"\0" + value

    assert tables.decode_fields(nested(tables.LEVELS_MAX))
    for levels in (tables.LEVELS_MAX + 1, 5000):
        reply, message = refusal(tables.decode_fields, nested(levels))
        assert reply is Reply.PRECONDITION_FAILED and "32 levels" in message


def test_a_value_may_not_run_past_the_array_that_holds_it():
    reply, message = refusal(tables.decode_fields, b"\1aA" + sized(b"I\0") + b"\1bV")
    assert reply is Reply.FRAME_ERROR and "type 'I' runs past" in message


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"\3\0\1\0\0\x10\1", "4,097 bytes is over the limit of 4,096"),
        (b"\x09\0\0\0\0\0\0", "type 9"),
        (b"\x08\0\0\0\0\0\1", "type 8 with 1 bytes"),
        (b"\3\0\1\0\0\0\0x", "ends with the byte 120"),
    ],
)
def test_a_bad_frame_is_refused_without_waiting_for_more(start, cause):
    reader = frames.Reader()
    reader.frame_bytes_max = 4096
    reader.feed(frames.encode(frames.BODY, 1, bytes(4096)) + start)
    assert reader.take().payload == bytes(4096)
    reply, message = refusal(reader.take)
    assert reply is Reply.FRAME_ERROR and cause in message


@pytest.mark.parametrize("size", [0, 1, 4088, 4089, 3 * 4088])
def test_content_is_written_as_pika_reads_it_in_frames_of_the_agreed_size(size):
    body, basic = random.Random(size).randbytes(size), pika.spec.Basic
    message = content.Outgoing(b"\1x\1k", b"\x10\0\2", body)
    for data, wanted in [
        (content.deliver(9, b"c", 2**40, True, message, 4096), basic.Deliver("c", 2**40, True)),
        (content.get_ok(9, 3, False, message, 7, 4096), basic.GetOk(3, False, message_count=7)),
        (content.returned(9, Reply.NO_ROUTE, message, 4096), basic.Return(312, "NO_ROUTE")),
    ]:
        wanted.exchange, wanted.routing_key = "x", "k"
        method, header, *pieces = found = read_by_pika(data)
        assert {each.channel_number for each in found} == {9} and method.method == wanted
        assert (header.body_size, header.properties.delivery_mode) == (size, 2)
        assert [each.fragment for each in pieces] == [
            body[at : at + 4088] for at in range(0, size, 4088)
        ]


def test_confirms_and_content_headers_are_pikas():
    assert content.confirm(1, 2**40, True, True)[7:-1] == payload_by_pika(
        pika.spec.Basic.Ack(2**40, True)
    )
    (nack,) = read_by_pika(content.confirm(1, 5, False, False))
    assert nack.method == pika.spec.Basic.Nack(5, False, False)
    header = pika.frame.Header(1, 2**33, pika.BasicProperties(delivery_mode=2)).marshal()[7:-1]
    assert content.read_header(header) == (2**33, b"\x10\0\2")
    assert refusal(content.read_header, b"\0\x32" + header[2:])[0] is Reply.UNEXPECTED_FRAME
    assert refusal(content.read_header, header[:13])[0] is Reply.FRAME_ERROR


@pytest.mark.parametrize(
    ("exchange", "key", "topic", "is_reply"),
    [
        ("", "a.b", b"#P2P/QUE/a.b", False),
        ("amq.topic", "a.b", b"a/b", False),
        ("x", "amq.rabbitmq.reply-to.a", b"#P2P/EXC/x/amq/rabbitmq/reply-to/a", False),
        ("", "amq.rabbitmq.reply-to.#P2P/INBOX/s/n/a.b", b"#P2P/INBOX/s/n/a.b", True),
        ("", "amq.rabbitmq.reply-to.a/b", b"a/b", False),
        ("x", b"\xff", b"", False),
        ("", "k" * 255, b"", False),
    ],
)
def test_a_publish_gives_its_topic_or_else_a_problem(exchange, key, topic, is_reply):
    publish = content.read_publish(payload_by_pika(pika.spec.Basic.Publish(0, exchange, key)))
    assert (publish.topic, publish.is_reply) == (topic, is_reply)
    assert (publish.problem is None) == bool(topic)


def test_no_input_breaks_the_codec():
    draw = random.Random(0)
    for check, seed in SEEDS:
        check(seed)
        for _ in range(400):
            at = draw.randrange(len(seed))
            check(seed[:at] + draw.randbytes(draw.randrange(3)) + seed[at + draw.randrange(3) :])
            check(seed[:at])
    for check in CODEC_CHECKS:
        for _ in range(200):
            check(draw.randbytes(draw.randrange(20)))
