"""MQTT's codec and filters, and its handler on a node that runs in memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq import envelope, topics
from meshmq.errors import InvalidInput, Problem
from meshmq_node.protocols.mqtt import encoding, fields, message_mapping
from meshmq_node.protocols.mqtt import packets as read
from meshmq_node.protocols.mqtt.decoding import Reader
from meshmq_node.protocols.mqtt.packets import Kind, Property, Reason
from meshmq_node.statemachine.commands import PutTenant
from meshmq_node.statemachine.mqtt import filters
from meshmq_node.statemachine.mqtt.retained import Record, RetainedMessages
from meshmq_node.statemachine.settings import TenantSettings
from meshmq_node.statemachine.sites.forwarding_flags import NO_FLAGS, ForwardingFlags, OutboxFlags
from tests.support import mqtt_packets as packets
from tests.support.memory_node import MemoryNode
from tests.support.mqtt_fuzzing import Peer, check_splitting, read_all

texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
uncontrolled = st.text(st.characters(codec="utf-8", exclude_categories=["C"]), max_size=12)
ids = st.integers(1, 65_535)
message_properties = st.fixed_dictionaries(
    {},
    optional={
        "payload_format": st.just(1),
        "content_type": st.just("text/plain; é"),
        "response_topic": st.sampled_from(["a/b", "$queue/q", "$escaped/%23P2P/INBOX/x"]),
        "correlation_data": st.binary(max_size=8),
        "user": st.lists(st.tuples(uncontrolled, uncontrolled), min_size=1, max_size=3),
    },
)


@st.composite
def sent_and_meant(draw, version):
    """A packet's bytes, and what they stand for. Few topics and sizes, so that runs form."""
    packet_id, kind = draw(ids), draw(st.sampled_from([3, 3, 3, 3, 4, 4, 5, 6, 7, 8, 10, 12, 14]))
    if kind == 3:
        topic, qos, retain = draw(
            st.tuples(st.sampled_from("aé"), st.integers(0, 2), st.booleans())
        )
        size = draw(st.sampled_from([0, 3, 3, 3, 130, 17_000]))
        payload = draw(st.binary(min_size=1, max_size=1)) * size
        extra = draw(st.sampled_from([{}, {"alias": 1}, {"alias": 2}]))
        sent = packets.publish(version, topic, payload, qos, packet_id, retain, **extra)
        head = qos, retain, topic.encode(), packets.properties(version, **extra)[1:]
        return sent, (*head, packet_id * (qos > 0), payload)
    if kind < 8:
        reason = draw(st.sampled_from([0, 0, 0x80])) * (version == 5)
        return packets.ack(kind, packet_id, reason), read.Acks(Kind(kind), [packet_id], reason)
    named = draw(st.lists(texts, min_size=1, max_size=3))
    if kind == 8:
        extras = st.tuples(st.booleans(), st.booleans(), st.integers(0, 2))
        qos, (no_local, kept, handling) = (
            draw(st.integers(0, 2)),
            draw(extras) if version == 5 else (False, False, 0),
        )
        pairs = [(text, qos | no_local << 2 | kept << 3 | handling << 4) for text in named]
        identifier = draw(st.integers(1, 2**28 - 1))
        requests = [read.Request(text, qos, no_local, kept, handling) for text in named]
        meant = read.Subscribe(packet_id, requests, identifier * (version == 5))
        return packets.subscribe(version, packet_id, pairs, subscription_id=identifier), meant
    if kind == 10:
        return packets.unsubscribe(version, packet_id, named), read.Unsubscribe(packet_id, named)
    if kind == 12:
        return packets.PING, read.Ping()
    meant = read.Disconnect(4, packet_id) if version == 5 else read.Disconnect()
    return packets.disconnect(version, 4, session_expiry=packet_id), meant


@pytest.mark.parametrize("version", [4, 5])
@given(st.data())
def test_packets_are_read_as_they_were_meant_wherever_the_input_is_cut(version, data):
    client_id, user, topic, keep_alive = data.draw(st.tuples(texts, texts, texts, ids))
    will = packets.will(version, topic, b"\0gone", 2, True, will_delay=7)
    stream = packets.connect(
        version, client_id, False, keep_alive, will, (user, b"\xff"), receive_maximum=9
    )
    will = read.Will(topic, b"\0gone", 2, True, {Property.WILL_DELAY: 7} if version == 5 else {})
    asked = {Property.RECEIVE_MAXIMUM: 9} if version == 5 else {}
    expected = [read.Connect(client_id, False, keep_alive, asked, will, user, b"\xff")]
    for (sent, meant), times in data.draw(
        st.lists(st.tuples(sent_and_meant(version), st.integers(1, 3)))
    ):
        stream, expected = stream + sent * times, expected + [meant] * times
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read_all(pieces) == read_all([stream]) == expected


@given(st.binary(max_size=40))
def test_any_bytes_are_read_alike_wherever_they_are_cut(data):
    check_splitting(data)
    check_splitting(b"\x32\x06\0\1a\0\1\0\x32\x06\0\1a" + data)


@given(
    texts.filter(lambda text: text and not set(text) & set("+#$\ufeff") and text.isprintable()),
    message_properties,
)
def test_a_message_comes_out_as_it_went_in(topic, extras):
    encoded = packets.properties(5, **extras)[1:] if len(str(extras)) < 100 else b""
    header = message_mapping.read_properties(encoded, 2, True).header
    packed = envelope.pack(message_mapping.read_topic(topic.encode(), True), header, b"body")
    mapped = message_mapping.map_head(packed, True, None)
    counted = fields.varying_number(len(mapped.properties)) + mapped.properties
    rest = fields.binary(mapped.name) + b"\0\7" + counted + packed[mapped.size :]
    sent = b"\x3b" + fields.varying_number(len(rest)) + rest
    (message,) = packets.Parser(5).feed(sent)
    assert (message.topic, message.payload) == (topic, b"body")
    assert message.properties == (extras if encoded else {})
    assert (mapped.header.qos, mapped.header.retain) == (2, True)


@given(ids, st.integers(8, 80))
def test_an_explanation_is_left_out_if_the_client_could_not_take_it(packet_id, size):
    dialect, problem = encoding.Dialect(5, size), Problem("queue-full", "It is full.", "Wait.")
    sent = dialect.failure(Kind.PUBACK, packet_id, Reason.QUOTA_EXCEEDED, problem)
    sent += dialect.suback(packet_id, [1, problem]) + dialect.disconnect(problem)
    puback, suback, farewell = found = packets.Parser(5).feed(sent)
    assert (puback.id, puback.reason, suback.codes, farewell.reason) == (
        packet_id,
        0x97,
        b"\1\x97",
        0x97,
    )
    assert max(each.size for each in found) <= size
    assert puback.properties == (
        {"reason_string": "queue-full: It is full. Wait."} if size >= 38 else {}
    )


@pytest.mark.parametrize(
    ("version", "data", "reason"),
    [
        (5, b"\x00\x00", 0x81),
        (5, b"\x36\x00", 0x81),  # QoS 3
        (5, b"\x38\x00", 0x81),  # DUP at QoS 0
        (5, b"\x60\x02\0\1", 0x81),  # PUBREL without its flag
        (5, b"\x30\xff\xff\xff\xff", 0x81),
        (5, b"\x30\xff\xff\xff\x7f", 0x95),
        (5, b"\x82\x80\x80\x20", 0x95),
        (5, b"\x30\x03\0\5a", 0x81),
        (5, b"\xc0\x01\0", 0x81),
        (4, b"\x40\x03\0\1\0", 0x81),
        (5, b"\x40\x02\0\0", 0x82),
        (5, b"\x20\x02\0\0", 0x82),
        (5, b"\xf0\x00", 0x82),
        (5, packets.connect(5, "again"), 0x82),
        (5, packets.subscribe(5, 1, []), 0x82),
        (5, packets.subscribe(5, 1, [("a", 3)]), 0x81),
        (5, packets.subscribe(5, 1, [("a", 0x30)]), 0x81),
        (4, packets.subscribe(4, 1, [("a", 4)]), 0x81),
        (5, packets.subscribe(5, 1, [("a\0", 0)]), 0x81),
        (5, packets.subscribe(5, 1, [(b"\xed\xa0\x80", 0)]), 0x81),
        (5, packets.subscribe(5, 1, [("a", 0)], subscription_id=0), 0x82),
        (5, packets.subscribe(5, 1, [("a", 0)], subscription_id=[1, 2]), 0x82),
        (5, packets.subscribe(5, 1, [("a", 0)], alias=1), 0x81),
        (5, packets.unsubscribe(5, 1, []), 0x82),
        (0, packets.PING, 0x82),
        (0, packets.connect(2, "a"), 0x84),
        (0, packets.connect(5, "a", will=(0x08, b"")), 0x81),
        (0, packets.connect(5, "a", will=(0x01, b"")), 0x81),
        (0, packets.connect(5, "a", receive_maximum=0), 0x82),
    ],
)
def test_a_bad_packet_is_named_by_its_reason_code(version, data, reason):
    assert read_all([packets.connect(version, "a") * (version > 0) + data])[-1] == reason


@pytest.mark.parametrize("version", [4, 5])
def test_a_forbidden_filter_gets_the_plain_failure_code(version):
    sent = encoding.Dialect(version).suback(1, [Problem("not-authorized", "It may not.")])
    (suback,) = packets.Parser(version).feed(sent)
    assert (suback.codes, suback.properties) == (b"\x80", {})


def test_an_idle_reader_holds_no_input():
    reader = Reader(2**20)
    reader.feed(packets.connect(4, "a") + packets.publish(4, "a", bytes(10_000)))
    assert [type(reader.take()) for _ in range(3)] == [read.Connect, read.Publishes, type(None)]
    assert reader._data == b""


LEVELS = ["a", "ab", "", "*", "a*", ">", "a>", "!a", "$a"]
topic_names = (
    st.lists(st.sampled_from([*LEVELS, "*x", ">x"]), min_size=1, max_size=3)
    .map("/".join)
    .filter(bool)
)
filter_texts = st.builds(
    lambda levels, last: "/".join(levels + last),
    st.lists(st.sampled_from([*LEVELS, "+", "+", "+"]), max_size=3),
    st.sampled_from([[], ["#"]]),
).filter(bool)


def by_the_specification(levels, names):
    if levels == ["#"] or not (levels and names):
        return levels == ["#"] or levels == names
    return levels[0] in ("+", names[0]) and by_the_specification(levels[1:], names[1:])


@given(filter_texts, st.lists(topic_names, min_size=30, max_size=30), st.integers(1, 9))
def test_a_filter_finds_just_what_the_specification_says(text, names, slice_size):
    parsed, names = filters.parse(text), sorted({*names, text.replace("+", "a").replace("#", "b")})
    visible = [name for name in names if not (name[0] == "$" and text[0] in "+#")]
    wanted = [name for name in visible if by_the_specification(text.split("/"), name.split("/"))]
    taken = [name for name in names if any(topics.matches(each, name) for each in parsed.patterns)]
    assert list(filter(parsed.matches, taken) if parsed.is_loose else taken) == wanted
    assert list(filter(parsed.matches, names)) == wanted
    assert not any(pattern.startswith("!") for pattern in parsed.patterns)
    store, found, after = RetainedMessages(), [], ""
    for name in reversed(names):
        store.put(name, Record((0, "", 0, 0), 0, 1, (), 0, False, False, 1))
    while after is not None:
        more, after, _ = store.scan(parsed.patterns, after, slice_size)
        found += more
    assert sorted(found) == taken


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a+",
        "a/#/b",
        "a#",
        "$share/g",
        "$share//a",
        "$share/+/a",
        "$share/g/$queue/q",
        "$queue/+",
        "$queue/#",
        "$queue//#",
        "$queue/a/+",
        "$queue/a/#/#",
        "$queue/",
        "$queue/a;",
        "$escaped/a",
        "é" * 126,
    ],
)
def test_a_bad_filter_is_refused(text):
    with pytest.raises(InvalidInput) as error:
        filters.parse(text)
    assert error.value.code == "invalid-subscription"


@given(
    st.lists(
        st.builds(lambda text, times: text * times, texts.filter(bool), st.sampled_from([1, 20])),
        unique=True,
    )
)
def test_each_client_id_has_a_queue_name_of_its_own(client_ids):
    names = {filters.session_queue(each) for each in client_ids}
    assert len(names) == len(client_ids)
    for name in names:
        topics.check_queue_name(name)


@given(
    st.lists(
        st.sampled_from([NO_FLAGS, ForwardingFlags(("g",)), ForwardingFlags(is_copy=True)]),
        max_size=30,
    ),
    st.integers(0, 30),
)
def test_an_outbox_keeps_each_message_s_forwarding_flags(sent, released):
    notes = OutboxFlags()
    for number, note in enumerate(sent):
        notes.add(number, number + 1, note)
    notes.trim(released)
    notes = OutboxFlags(notes.capture())
    for number in range(released, len(sent)):
        note, end = notes.at(number)
        assert set(sent[number:end]) == {note}


@pytest.mark.parametrize(
    ("count", "is_answering", "is_closed"), [(3, False, True), (3, True, False), (1, False, False)]
)
def test_a_client_that_takes_nothing_from_a_filling_queue_is_closed(count, is_answering, is_closed):
    node = MemoryNode()
    node.core.batcher.submit(PutTenant("default", TenantSettings(mqtt_session_max_bytes=1000)))
    peer = Peer(node, 4)
    peer.send(packets.connect(4, "c") + packets.subscribe(4, 1, [("t", 1)]))
    peer.send(b"".join(packets.publish(4, "t", bytes(300), 1, 1 + at) for at in range(count)))
    node.settle()
    for tick in range(130):
        if is_answering and tick == 60:
            peer.answer(0, 0)
        if not peer.is_closed:
            peer.handler.tick(is_reading=True)
    assert peer.is_closed == is_closed
