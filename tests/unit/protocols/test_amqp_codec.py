"""AMQP's values, frames and messages."""

import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq import envelope, topics
from meshmq.errors import InvalidInput
from meshmq.wire import DeadLetter
from meshmq_node.base.selectors import compile_selector
from meshmq_node.delivery.unsettled import Unsettled
from meshmq_node.protocols.amqp import (
    addresses,
    composites,
    frames,
    message_mapping,
    sections,
    value_types,
    values,
)
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.protocols.amqp.value_types import Array, Described, Map, Opaque, Symbol
from meshmq_node.statemachine.effects import DeliveryHistory
from tests.support.amqp import message
from tests.support.amqp_fuzzing import CODEC_CHECKS, check_message, parts_of
from tests.support.memory_node import STAMP


def whole(kind, bits, signed=False):
    low = -(2 ** (bits - 1)) if signed else 0
    return st.integers(low, low + 2**bits - 1).map(kind)


symbols = st.text(st.characters(codec="ascii")).map(Symbol)
uints = whole(int, 32)
SCALARS = [
    st.booleans(),
    *(
        whole(*each)
        for each in ((value_types.UByte, 8), (value_types.UShort, 16), (value_types.UInt, 32))
    ),
    *(
        whole(*each, True)
        for each in ((value_types.Byte, 8), (value_types.Short, 16), (value_types.Int, 32))
    ),
    whole(value_types.ULong, 64),
    whole(int, 64, True),
    whole(value_types.Timestamp, 64, True),
    st.floats(),
    st.floats(width=32).map(value_types.Float),
    st.binary(max_size=300),
    st.binary(min_size=245, max_size=260),  # Around where one byte no longer holds a size.
    st.text(),
    symbols,
    st.uuids().map(lambda each: Opaque(values.UUID, each.bytes)),
]
anything = st.recursive(
    st.one_of(st.none(), *SCALARS, *(st.lists(each).map(Array) for each in SCALARS)),
    lambda inner: (
        st.lists(inner)
        | st.lists(st.tuples(inner, inner)).map(Map)
        | st.lists(st.lists(inner).map(lambda each: Described(Symbol("d"), each))).map(Array)
        | st.builds(Described, symbols, inner)
    ),
    max_leaves=8,
)
words = st.lists(symbols, max_size=3).map(tuple)
errors = st.none() | st.builds(amqp.Error, symbols, st.text())
performatives = st.one_of(
    st.builds(amqp.Open, st.text(), st.text(), uints, offered_capabilities=words),
    st.builds(
        amqp.Attach,
        st.text(),
        uints,
        st.booleans(),
        source=st.builds(amqp.Source, st.text(), uints, capabilities=words),
        initial_delivery_count=st.none() | uints,
    ),
    st.builds(amqp.Transfer, uints, uints, st.binary(max_size=32), more=st.booleans()),
    st.builds(amqp.Disposition, st.booleans(), uints, state=st.builds(amqp.Rejected, errors)),
    st.builds(amqp.Detach, uints, st.booleans(), errors),
    st.builds(amqp.SaslMechanisms, words.filter(bool)),
)


def typed(value):
    """Return a form of the value that compares equal only if the types are equal too."""
    if isinstance(value, Described):
        return "described", typed(value.descriptor), typed(value.value)
    if isinstance(value, list | tuple):
        return type(value), [typed(each) for each in value]
    return type(value), repr(value)


@given(anything)
def test_a_value_comes_back_with_its_type_and_no_part_of_it_decodes(value):
    encoded = values.encode(value)
    decoded, end = values.decode(encoded + b"\x40")
    assert (typed(decoded), end) == (typed(value), len(encoded))
    assert values.span(encoded, 0)[1] == end
    for cut in (0, end // 2, end - 1):
        with pytest.raises(InvalidInput):
            values.decode(encoded[:cut])


def test_the_book_of_the_specification_is_read():
    title, first, second = b"AMQP for & by Dummies", b"Rob J. Godfrey", b"Rafael H. Schloming"
    authors = b"\xe0\x25\x02\xa1\x0e" + first + b"\x13" + second
    book = b"\x00\xa3\x11example:book:list\xc0\x40\x03\xa1\x15" + title + authors + b"\x40"
    fields = [title.decode(), Array([first.decode(), second.decode()]), None]
    assert typed(values.decode(book)[0]) == typed(Described(Symbol("example:book:list"), fields))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: [inner],
        lambda inner: Map([(None, inner)]),
        lambda inner: Array([inner]),
        lambda inner: Described(inner, None),
    ],
)
def test_nesting_ends_at_32(wrap):
    value = 1
    for _ in range(32):
        value = wrap(value)
    assert values.decode(values.encode(value))[0] == value
    with pytest.raises(InvalidInput, match="nested more than 32"):
        values.decode(values.encode(wrap(value)))


@pytest.mark.parametrize(
    "data",
    [
        "b0ffffffff00",  # A length beyond the input.
        "d000000004ffffffff",  # A count beyond it.
        "f000000005ffffffff40",  # Four billion nulls.
        "c0020040",  # A size that is not its elements'.
        "c1020140",  # A key alone.
        "a101ff",
        "a302c3a9",
        "ff",
        "0040" * 5000,
    ],
    ids=lambda data: data[:20],
)
def test_a_malformed_value_is_refused(data):
    with pytest.raises(InvalidInput) as caught:
        values.decode(bytes.fromhex(data))
    assert caught.value.code == "invalid-encoding"


@given(
    st.lists(st.tuples(performatives, st.integers(0, 65_535), st.binary()), max_size=4),
    st.integers(1, 100),
)
def test_frames_come_back_however_they_are_cut(sent, step):
    stream = b"".join(frames.encode(body, channel, 0, payload) for body, channel, payload in sent)
    stream, reader, found = frames.AMQP_HEADER + stream + frames.HEARTBEAT, frames.Reader(), []
    for at in range(0, len(stream), step):
        reader.feed(stream[at : at + step])
        found = found or list(filter(None, [reader.take_header()]))
        found += map(parts_of, iter(reader.take, None)) if found else []
    expected = [(0, channel, body, payload) for body, channel, payload in sent]
    assert found == [frames.AMQP_HEADER, *expected, (0, 0, None, b"")]


@given(st.integers(0, 65_535), uints, uints, st.booleans(), st.booleans(), st.binary())
def test_the_quick_transfer_says_what_it_is_given(channel, handle, number, settled, more, payload):
    reader = frames.Reader()
    reader.feed(
        frames.transfer_head(channel, handle, number, settled, more, len(payload)) + payload
    )
    transfer = amqp.Transfer(handle, number, number.to_bytes(4), 0, settled, more)
    assert parts_of(reader.take()) == (0, channel, transfer, payload)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 45))), st.randoms())
def test_unsettled_runs_agree_with_a_dictionary(ranges, random):
    runs, model, sequence = Unsettled(), {}, 0
    for delivery in range(40):
        sequence += random.choice([1, 1, 1, 2])
        model[delivery] = random.choice("aaab"), random.choice([1, 1, 1, 2]), sequence
        runs.add(delivery, *model[delivery])
    for start, end in ranges:
        taken = {
            delivery: (run.owner, run.epoch, run.sequence + offset)
            for run in runs.take(start, end)
            for offset, delivery in enumerate(range(run.start, run.end))
        }
        assert taken == {each: model.pop(each) for each in range(start, end) if each in model}


@given(
    st.dictionaries(st.text(), anything, max_size=3),
    st.one_of(
        st.lists(st.binary(), max_size=3).map(lambda all: [(sections.DATA, each) for each in all]),
        st.lists(st.lists(anything, max_size=2).map(lambda each: (sections.SEQUENCE, each))),
        anything.map(lambda each: [(sections.VALUE, each)]),
    ),
    st.booleans(),
)
def test_a_bare_message_comes_back_unchanged(properties, body, has_footer):
    parts = [(sections.APPLICATION_PROPERTIES, Map(properties.items())), *body]
    parts += [(sections.FOOTER, Map([(Symbol("x-sum"), 1)]))] * has_footer
    bare = composites.encode(sections.Properties(subject="s"))
    bare += b"".join(sections.encode(*each) for each in parts)
    sent = composites.encode(sections.Header(True, 200)) + bare
    packed, is_durable = message_mapping.to_envelope(sent, "t", 10**6)
    assert is_durable and not envelope.faults([packed], 10**6)
    out = message_mapping.from_envelope(packed, STAMP, DeliveryHistory(), 0)
    assert out[sections.split(out).bare_start :] == bare
    assert sections.split(out).header == sections.Header(True, 200, first_acquirer=True)


def test_the_body_is_stored_once():
    packed, _ = message_mapping.to_envelope(message(bytes(50_000)), "t", 10**6)
    assert packed.endswith(bytes(50_000)) and len(packed) < 50_100


def test_fields_are_mapped_in_both_directions():
    identity = uuid.UUID(int=5)
    fields = sections.Properties(
        message_id=Opaque(values.UUID, identity.bytes),
        to="a/b",
        reply_to="q",
        correlation_id=value_types.ULong(7),
        content_type="text/plain",
        creation_time=12,
        group_id="key",
    )
    notes = Map(
        [(Symbol("x-opt-jms-dest"), value_types.Byte(1)), (Symbol("x-opt-delivery-delay"), 9)]
    )
    properties = Map(
        [("cloudEvents_time", value_types.Timestamp(1000)), ("n", value_types.UByte(1))]
    )
    packed, _ = message_mapping.to_envelope(
        composites.encode(sections.Header(priority=200, ttl=5000))
        + sections.encode(sections.ANNOTATIONS, notes)
        + composites.encode(fields)
        + sections.encode(sections.APPLICATION_PROPERTIES, properties)
        + sections.encode(sections.VALUE, "é"),
        None,
        100,
    )
    mapped = {
        "properties": (("ce_time", "1970-01-01T00:00:01.000Z"), ("n", 1)),
        "key": "key",
        "reply_to": topics.queue_topic("q"),
        "correlation_id": "ID:AMQP_ULONG:7",
        "application_id": f"ID:AMQP_UUID:{identity}",
        "content_type": "text/plain",
        "created_at_ms": 12,
        "priority": 9,
        "ttl_ms": 5000,
        "delay_ms": 9,
        "is_text": True,
    }
    assert {name: getattr(envelope.header_of(packed), name) for name in mapped} == mapped
    assert (envelope.topic_of(packed), packed[envelope.body_start(packed) :]) == (
        b"a/b",
        b"\xc3\xa9",
    )

    native = envelope.pack(b"a/b", envelope.encode_header(envelope.Header(**mapped)), b"x")
    history = DeliveryHistory(True, 2, DeadLetter("rejected", "origin"))
    out = sections.split(
        message_mapping.from_envelope(native, STAMP, history, STAMP.time_ms + 1009)
    )
    fields.to, fields.reply_to = "topic://a/b", "queue://q"
    assert (out.header, out.properties) == (sections.Header(True, 9, 4000, False, 2), fields)
    assert [name for name, _ in out.application_properties] == ["cloudEvents_time", "n"]
    assert dict(out.annotations) == {
        "x-opt-jms-dest": 1,
        "x-opt-jms-reply-to": 0,
        "x-opt-meshmq-topic": "a/b",
        "x-opt-meshmq-id": "site-1-0",
        "x-opt-meshmq-dead-reason": "rejected",
        "x-opt-meshmq-dead-queue": "origin",
    }


@pytest.mark.parametrize("is_jms", [True, False])
def test_a_selector_finds_the_type_and_the_id_that_a_jms_client_gave(is_jms):
    notes = Map([(Symbol("x-opt-jms-msg-type"), value_types.Byte(5))] * is_jms)
    fields = composites.encode(sections.Properties("ID:mine", subject="order"))
    packed, _ = message_mapping.to_envelope(
        sections.encode(sections.ANNOTATIONS, notes) + fields, "t", 9
    )
    assert compile_selector("JMSType = 'order'").matches(STAMP, 0, packed) == is_jms
    assert compile_selector("JMSMessageID = 'ID:mine' AND @id = 'site-1-0'").matches(
        STAMP, 0, packed
    )


def test_a_publisher_cannot_forge_the_annotations_of_the_broker():
    forged = sections.encode(sections.ANNOTATIONS, Map([(Symbol("x-opt-meshmq-id"), "forged")]))
    packed, _ = message_mapping.to_envelope(forged, "t", 100)
    notes = sections.split(
        message_mapping.from_envelope(packed, STAMP, DeliveryHistory(), 0)
    ).annotations
    assert [value for name, value in notes if name == "x-opt-meshmq-id"] == ["site-1-0"]


@given(st.text(max_size=300), st.text(max_size=300))
def test_any_container_and_link_name_an_endpoint_of_their_own(container, link):
    name = addresses.endpoint_name(container, link)
    topics.check_queue_name(name)
    others = (container + "/", link), (container, "/" + link), (container, link + "x")
    assert name not in [addresses.endpoint_name(*each) for each in others]


@given(st.binary(max_size=60), st.integers(0, 60), st.binary(max_size=2))
def test_no_input_breaks_a_codec(noise, at, damage):
    for check in CODEC_CHECKS:
        check(noise)
    sound = message(b"body", properties={"a": 1.5}, to="a", message_id=1)
    check_message(sound[:at] + damage + sound[at + len(damage) :])


def test_a_number_too_large_for_a_machine_word_is_stored_as_a_plain_one():
    sent = message(properties={"n": value_types.ULong(2**64 - 1), "s": Symbol("x")})
    packed, _ = message_mapping.to_envelope(sent, "t", 100)
    assert envelope.header_of(packed).properties == (("n", 2**64 - 1), ("s", "x"))
