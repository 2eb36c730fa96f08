"""AMQP 0-9-1's column in docs/mapping.md. pika writes and reads the properties."""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pika import BasicProperties

from meshmq import envelope
from meshmq.envelope import Death, Header
from meshmq.wire import DeadLetter
from meshmq_node.delivery.dead_letters import readdressed
from meshmq_node.protocols.amqp091 import frames, reply_addresses
from meshmq_node.protocols.amqp091.errors import Reply, Violation
from meshmq_node.protocols.amqp091.message_mapping import from_envelope, read_properties
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.exchanges.dead_letters import DeadLetterAddress
from tests.support.amqp091_codec_fuzzing import (
    EVENTFUL,
    EVERY_KIND,
    FIRST_DELIVERY,
    check_properties,
    fields_of,
    sized,
    with_headers,
)
from tests.support.memory_node import STAMP

INBOX = "#P2P/INBOX/site/node/user/a.b"


def encoded(**properties) -> bytes:
    return b"".join(BasicProperties(**properties).encode())


def published(properties: bytes, inbox=None) -> bytes:
    return envelope.pack(b"#P2P/EXC/shop/a/b", read_properties(properties, inbox).header, b"")


def stored(**properties) -> Header:
    return envelope.header_of(published(encoded(**properties)))


def delivered(message: bytes | Header, stamp=STAMP, history=FIRST_DELIVERY, **options) -> dict:
    if isinstance(message, Header):
        message = envelope.pack(b"t", envelope.encode_header(message), b"")
    out = from_envelope(message, stamp, history, stamp.time_ms + 1000, **options)
    assert len(out.properties) + 20 <= frames.FRAME_BYTES_MAX
    found = vars(BasicProperties().decode(out.properties))
    return {name: value for name, value in found.items() if value is not None}


def dead_lettered(packed: bytes, queue: str, reason: str, time_s: int) -> bytes:
    address = DeadLetterAddress("", "retry", None)
    return readdressed(packed, DeadLetter(reason, queue), address, time_s * 1000)


short = st.binary(max_size=4) | st.text(max_size=4).map(str.encode)
WIDTHS = dict(zip("tbBsuIilLfdDTV", [1, 1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 5, 8, 0], strict=True))
values = st.recursive(
    st.one_of(
        *(st.binary(min_size=n, max_size=n).map(k.encode().__add__) for k, n in WIDTHS.items()),
        *(short.map(sized).map(kind.__add__) for kind in (b"S", b"x")),
    ),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: b"A" + sized(b"".join(items)))
        | st.tuples(short, inner).map(lambda pair: b"F" + sized(fields_of(pair)))
    ),
    max_leaves=4,
)
names = short.filter(lambda name: name not in (b"CC", b"BCC"))
TEXTS = "content_type content_encoding correlation_id reply_to message_id type user_id app_id"
other_properties = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys([*TEXTS.split(), "cluster_id"], short)
    | dict.fromkeys(["delivery_mode", "priority"], st.integers(0, 255))
    | {"timestamp": st.integers(0, 2**64 - 1), "expiration": st.sampled_from(["0", "+07", "60"])},
)


@given(st.lists(st.tuples(names, values), max_size=5), other_properties)
def test_every_property_and_kind_of_header_comes_back_exactly(pairs, others):
    for properties in (with_headers(fields_of(*pairs)), encoded(**others)):
        read_properties(properties)  # The check lets a refusal pass.
        check_properties(properties)


@pytest.mark.parametrize(
    "value", [b"t\2", b"f\x7f\x80\0\1", b"d\xff\xf0\0\0\0\0\0\1", b"D\xff\0\0\0\0"]
)
def test_so_do_values_that_python_would_change(value):
    properties = with_headers(fields_of((b"a", value), (b"a", b"V")))
    assert from_envelope(published(properties), STAMP, FIRST_DELIVERY, 0).properties == properties


def test_properties_become_native_fields_and_are_stored_once():
    header = stored(
        content_type="a/b",
        content_encoding="gzip",
        headers={"n": 1, "s": "é"},
        delivery_mode=2,
        priority=200,
        correlation_id="c",
        reply_to="q",
        expiration="60000",
        message_id="m",
        timestamp=1_700_000_000,
    )
    assert header == Header(
        (("n", 1), ("s", "é")),
        reply_to="#P2P/QUE/q",
        correlation_id="c",
        content_type="a/b",
        priority=9,
        source_protocol="amqp091",
        ttl_ms=60_000,
        application_id="m",
        created_at_ms=1_700_000_000_000,
        content_encoding="gzip",
        source_data=b"\x10\0\2IS",
        high_priority=200,
    )
    assert (stored().priority, stored(priority=9).high_priority) == (None, None)
    assert stored(expiration="0").ttl_ms == 1
    assert stored(correlation_id=b"\0\xff").correlation_id == "ID:AMQP_BINARY:00FF"


def test_headers_become_native_properties():
    assert dict(envelope.header_of(published(with_headers(EVERY_KIND))).properties) == {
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
        "D": "-12.50",
        "T": 2**64 - 1,
        "S": "é",
        "not UTF-8": b"\xff",
        "x": b"x",
        "V": None,
        "A": b"A\0\0\0\2VV",
        "F": b"F\0\0\0\4\1ab\7",
    }


@pytest.mark.parametrize(
    ("properties", "reply", "cause"),
    [
        (encoded(headers={"CC": ["a"]}), Reply.PRECONDITION_FAILED, "header CC"),
        (encoded(headers={"BCC": ["a"]}), Reply.PRECONDITION_FAILED, "header BCC"),
        *(
            (encoded(expiration=each), Reply.PRECONDITION_FAILED, f"expiration {each!r}")
            for each in ("", "soon", "-1", "1.5", " 5", "1_0", "315360000001")
        ),
        (encoded(headers={"a": "x" * 66_000}), Reply.PRECONDITION_FAILED, "limit is 65,535"),
        (b"\0\0x", Reply.FRAME_ERROR, "1 bytes after"),
        (b"\x80\0\5a", Reply.FRAME_ERROR, "ends within"),
        (b"\0\1\0\0", Reply.FRAME_ERROR, "one word of flags"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_properties_are_refused_with_their_cause(properties, reply, cause):
    with pytest.raises(Violation, match=cause) as caught:
        read_properties(properties)
    assert caught.value.reply is reply


def test_another_protocols_message_has_properties_too():
    typed = ("n", -5), ("huge", 2**63), ("bytes", b"\0"), ("none", None), ("yes", True)
    header = Header(
        (("n", "first"), *typed, ("ce_type", "t")),
        reply_to="a/b",
        correlation_id="ID:AMQP_BINARY:FF",
        priority=7,
        ttl_ms=60_000,
        created_at_ms=1_700_000_000_999,
        is_text=True,
    )
    assert delivered(header) == {
        "content_type": "text/plain",
        "headers": dict(typed) | {"huge": str(2**63), "ce-type": "t"},
        "delivery_mode": 2,
        "priority": 7,
        "correlation_id": "ID:AMQP_BINARY:FF",
        "reply_to": "amq.rabbitmq.reply-to.a/b",
        "expiration": "59000",
        "message_id": "site-1-0",
        "timestamp": 1_700_000_000,
    }
    assert delivered(Header(), replace(STAMP, index=0)) == {"delivery_mode": 1}
    assert delivered(Header(application_id="mine"))["message_id"] == "mine"


def test_what_is_too_long_for_its_place_is_still_delivered():
    long = "é" * 150
    header = Header(
        ((long, 1),),
        reply_to="r" * 250,
        correlation_id=long,
        content_type=long,
        application_id=long,
    )
    assert delivered(header) == {
        "content_type": long[:127],
        "delivery_mode": 2,
        "headers": {
            long[:127]: 1,
            "x-correlation-id": long,
            "x-message-id": long,
            "x-reply-to": "amq.rabbitmq.reply-to." + "r" * 250,
        },
    }
    many = tuple((chr(0x80 + n % 1900) + chr(n // 1900), 1) for n in range(10_500))
    assert 9000 < len(delivered(Header(many))["headers"]) < len(many)
    deaths = (Death("", "", 0, 0, ""),) * 8000
    assert len(delivered(Header(deaths=deaths))["headers"]["x-death"]) == 64


@pytest.mark.parametrize(
    ("topic", "exchange", "key"),
    [
        ("a/b.c", b"amq.topic", b"a.b/c"),
        ("#P2P/QUE/a.b", b"", b"a.b"),
        ("#P2P/EXC/x%2Fy/a/b", b"x/y", b"a.b"),
        (INBOX, b"", b"amq.rabbitmq.reply-to." + INBOX.encode()),
    ],
)
def test_a_delivery_names_the_exchange_and_key_of_its_topic(topic, exchange, key):
    out = from_envelope(envelope.pack(topic.encode(), b"", b"body"), STAMP, FIRST_DELIVERY, 0)
    assert out.address == bytes([len(exchange)]) + exchange + bytes([len(key)]) + key


@pytest.mark.parametrize(
    "topic", ["a/b", INBOX, "#P2P/QUE/q", "#P2P/QUE/", "#P2P/QUE/amq.rabbitmq.reply-to.a"]
)
def test_a_reply_reaches_the_topic_that_was_asked_for(topic):
    address = delivered(Header(reply_to=topic))["reply_to"]
    assert reply_addresses.topic_of_key(address) == stored(reply_to=address).reply_to == topic


def test_direct_reply_to_becomes_each_channels_own_inbox():
    properties = encoded(reply_to="amq.rabbitmq.reply-to")
    assert read_properties(properties).wants_direct_reply
    for inbox in (INBOX, INBOX + "2"):
        assert (
            reply_addresses.inbox_of(delivered(published(properties, inbox))["reply_to"]) == inbox
        )


def test_a_user_id_is_shown_only_if_the_stamp_proves_it_or_the_node_is_open():
    assert read_properties(encoded(user_id="ann")).user_id == "ann"
    header = stored(user_id="ann")
    for user, is_open, is_shown in [
        ("ann", False, True),
        ("", True, True),
        ("", False, False),
        ("bob", False, False),
        ("bob", True, False),
    ]:
        found = delivered(header, replace(STAMP, user=user), is_open=is_open)
        assert found == ({"user_id": "ann"} if is_shown else {})


def test_deaths_are_told_as_rabbitmq_tells_them_and_the_expiration_goes():
    packed = published(encoded(expiration="0", headers={"a": 1}))
    for time_s, queue, reason in [(1, "q", "expired"), (2, "r", "rejected"), (3, "q", "expired")]:
        packed = dead_lettered(packed, queue, reason, time_s)
    packed = dead_lettered(packed, "s", "max-redeliveries", 4)

    def death(queue, reason, count, time_s, exchange="", key="retry"):
        where = {"queue": queue, "exchange": exchange, "routing-keys": [key]}
        return where | {
            "reason": reason,
            "count": count,
            "time": datetime.fromtimestamp(time_s, UTC),
        }

    assert delivered(packed) == {
        "headers": {
            "a": 1,
            "x-death": [
                death("s", "delivery_limit", 1, 4),
                death("q", "expired", 2, 1, "shop", "a.b") | {"original-expiration": "0"},
                death("r", "rejected", 1, 2),
            ],
            "x-first-death-exchange": "shop",
            "x-first-death-queue": "q",
            "x-first-death-reason": "expired",
            "x-last-death-exchange": "",
            "x-last-death-queue": "s",
            "x-last-death-reason": "delivery_limit",
        }
    }


def test_a_republished_x_death_is_an_ordinary_header_until_the_next_death_replaces_it():
    dead = dead_lettered(published(encoded(expiration="5")), "q", "expired", 1)
    assert delivered(dead)["headers"]["x-death"][0]["original-expiration"] == "5"
    again = published(from_envelope(dead, STAMP, FIRST_DELIVERY, 0).properties)
    assert delivered(again) == delivered(dead) and not envelope.header_of(again).deaths
    dead = dead_lettered(again, "r", "rejected", 2)
    assert delivered(dead) == delivered(dead_lettered(published(encoded()), "r", "rejected", 2))
    assert from_envelope(dead, STAMP, FIRST_DELIVERY, 0).properties.count(b"\7x-death") == 1


def test_a_delivery_tells_what_happened_to_the_message_before():
    header, returned = stored(), DeliveryHistory(True, 1)
    assert delivered(header, counts_deliveries=True) == delivered(header, history=returned) == {}
    assert delivered(header, history=EVENTFUL, counts_deliveries=True)["headers"] == {
        "x-delivery-count": 3,
        "x-meshmq-dead-reason": "rejected",
        "x-meshmq-dead-queue": "orders",
    }


@pytest.mark.parametrize("headers", [None, {}, {"a": [1]}, {b"\xff": 1}])
def test_a_salvaged_message_shows_its_mark(headers):
    header = stored(headers=headers)
    marked = replace(header, properties=(*header.properties, (envelope.SALVAGED_PROPERTY, True)))
    *others, mark = delivered(marked)["headers"].items()
    assert mark == ("meshmq_salvaged", True)
    assert [value for _, value in others] == list((headers or {}).values())
