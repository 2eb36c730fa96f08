"""The message mapping of docs/mapping.md, with no node."""

from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from meshmq.envelope import Header
from meshmq.errors import InvalidInput
from meshmq_node.base import mapping
from meshmq_node.transport.http import message_headers
from tests.support.header_fuzzing import NAMES, STAMP, WORDS, check_lines, through_http

tricky = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=4).map("".join)
values = (
    tricky
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.booleans()
    | st.binary(max_size=8)
    | st.none()
)


@given(st.lists(st.tuples(tricky, values), max_size=5), tricky)
def test_any_properties_and_ids_come_back_from_http_with_their_types(properties, text):
    header = Header(tuple(properties), text, None, text, application_id=text)
    assert repr(through_http(header)) == repr(replace(header, source_protocol="rest"))


@given(st.lists(st.tuples(st.sampled_from(NAMES), tricky), max_size=2))
def test_any_headers_are_refused_or_make_a_valid_message(lines):
    check_lines(lines)


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("a b", "a b"),
        (" a\r\nb ", "%20a%0D%0Ab%20"),
        ("100% é", "100%25 %C3%A9"),
        ("a;b; type=int32", "a;b%3B type=int32"),
        (-1, "-1; type=int64"),
        (2**63, "9223372036854775808; type=uint64"),
        (1.5, "1.5; type=double"),
        (True, "true; type=bool"),
        (b"\0\1", "AAE=; type=bytes"),
        (None, "; type=null"),
    ],
)
def test_how_http_encodes_a_value(value, written):
    lines = message_headers.write("a", Header((("Größe 1", value),)), STAMP, 0)
    assert lines[-1] == ("Solace-User-Property-Gr%C3%B6%C3%9Fe%201", written)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("100%", "100%"),
        ("é%c3%a9", "éé"),
        ("a; b=c", "a; b=c"),
        ("12; type=string", "12"),
        ("-128 ;TYPE = Int8", -128),
        ("255; type=uint8", 255),
        ("1e3; type=float", 1000.0),
        ("0; type=bool", False),
        ("é; type=wchar", "é"),
    ],
)
def test_how_http_reads_a_value(written, value):
    (found,) = message_headers.read([("SOLACE-user-property-Name", written)]).header.properties
    assert repr(found) == repr(("Name", value))


def test_a_cloudevents_header_may_be_quoted_and_is_never_validated():
    lines = [("CE-Subject", r'"a \"b\" %25"'), ("ce-time", "soon"), ("ce-my-own", "1; type=x")]
    header = message_headers.read(lines).header
    assert header.properties == (
        ("ce_subject", 'a "b" %'),
        ("ce_time", "soon"),
        ("ce_my-own", "1; type=x"),
    )
    assert message_headers.write("a", header, STAMP, 0)[-3:] == [
        ("ce-subject", "a %22b%22 %25"),
        *lines[1:],
    ]


@pytest.mark.parametrize(
    ("topic", "path"),
    [
        ("a b/é?", "/TOPIC/a%20b/%C3%A9%3F"),
        ("#P2P/QUE/q", "/QUEUE/q"),
        ("a/../b", "/TOPIC/a%2F..%2Fb"),
    ],
)
def test_a_reply_address_is_a_path_that_needs_no_more_escaping(topic, path):
    assert message_headers.path_of(topic) == path


@given(tricky | st.binary() | st.uuids() | st.integers(0, 2**64 - 1))
def test_an_id_of_any_type_comes_back_from_its_text(identifier):
    assert repr(mapping.typed_identifier(mapping.identifier_text(identifier))) == repr(identifier)


@given(st.binary() | tricky.map(str.encode))
def test_any_correlation_data_comes_back_from_its_text(data):
    assert mapping.to_correlation_data(mapping.from_correlation_data(data)) == data


def test_ids_are_plain_where_they_can_be_and_keep_their_type_through_mqtt():
    assert mapping.from_correlation_data("é-1".encode()) == "é-1"
    assert mapping.from_correlation_data(b"\0\xff") == "ID:AMQP_BINARY:00FF"
    for identifier in (UUID(int=7), 7, "ID:AMQP_ULONG:7"):
        data = mapping.to_correlation_data(mapping.identifier_text(identifier))
        assert mapping.typed_identifier(mapping.from_correlation_data(data)) == identifier


@pytest.mark.parametrize(
    ("address", "in_mqtt", "in_amqp"),
    [
        ("a/100%", "a/100%", "topic://a/100%"),
        ("#P2P/QUE/q", "$queue/q", "queue://q"),
        ("#P2P/INBOX/eu/1", "$escaped/%23P2P/INBOX/eu/1", "topic://#P2P/INBOX/eu/1"),
        ("#P2P/QUE/#P2P/QTMP/x", "$escaped/%23P2P/QUE/%23P2P/QTMP/x", "queue://#P2P/QTMP/x"),
        ("a+b%", "$escaped/a%2Bb%25", "topic://a+b%"),
        ("$queue/q", "$escaped/$queue/q", "topic://$queue/q"),
    ],
)
def test_reply_addresses(address, in_mqtt, in_amqp):
    assert (mapping.to_response_topic(address), mapping.to_amqp_address(address)) == (
        in_mqtt,
        in_amqp,
    )
    assert mapping.from_mqtt_topic(in_mqtt) == mapping.from_amqp_address(in_amqp) == address


mqtt_names = st.sampled_from(["specversion", "id", "ce_id", "ce_specversion", "ce-id", "Other", ""])


@given(st.lists(st.tuples(mqtt_names, st.text().filter(str.isprintable)), max_size=5))
def test_mqtt_gets_its_own_user_properties_back_unchanged(pairs):
    assert mapping.to_user_properties(mapping.from_user_properties(pairs)) == pairs


def test_an_mqtt_publisher_cannot_jam_a_consumer_with_a_character_that_clients_hang_up_over():
    header = mapping.from_user_properties([("a\tb", "c\nd\ufeff")])
    assert mapping.to_user_properties(header) == [("a%09b", "c%0Ad%EF%BB%BF")]


def test_mqtt_names_are_attributes_only_beside_specversion():
    event = mapping.from_user_properties([("specversion", "9"), ("id", "1"), ("Id", "2")])
    assert event.properties == (("ce_specversion", "9"), ("ce_id", "1"), ("Id", "2"))
    assert mapping.from_user_properties([("id", "1")]).properties == (("id", "1"),)
    assert mapping.to_user_properties(Header((("ce_id", 1),))) == [("ce_id", "1")]
    from_amqp = Header((("cloudEvents:specversion", "1.0"), ("cloudEvents_big", True)))
    assert mapping.to_user_properties(from_amqp) == [("specversion", "1.0"), ("big", "true")]


def test_mqtt_user_properties_give_key_priority_and_delay():
    pairs = [("meshmq-key", "k"), ("meshmq-priority", "9"), ("meshmq-delay-ms", "50")]
    header = mapping.from_user_properties(pairs)
    assert (header.key, header.priority, header.delay_ms) == ("k", 9, 50)
    with pytest.raises(InvalidInput, match="meshmq-priority must be a whole number from 0 to 9"):
        mapping.from_user_properties([("meshmq-priority", "10")])


def test_an_escaped_mqtt_string_still_fits_its_length_field():
    assert mapping.mqtt_string("\0" * 21_844 + "éé") == "%00" * 21_844 + "é"
    assert mapping.to_mqtt_topic("a/b+c/#\n") == "a/b%2Bc/%23%0A"
