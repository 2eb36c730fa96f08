"""What must hold for any HTTP headers at all. The fuzzer and a property test both check it."""

import re

from meshmq import envelope
from meshmq.envelope import Header, Stamp
from meshmq.errors import InvalidInput
from meshmq_node.base import mapping
from meshmq_node.transport.http import message_headers

NAMES = (
    *("", "ce-", "Content-Type", "Content-Encoding", "Idempotency-Key", "Solace-User-Property-"),
    *("MeshMQ-Key", "MeshMQ-Delay-In-ms", "MeshMQ-Deliver-At", "Solace-Client-Name"),
    *("Solace-Correlation-ID", "Solace-Delivery-Mode", "Solace-DMQ-Eligible", "Solace-Message-ID"),
    *("Solace-Priority", "Solace-Reply-To-Destination", "Solace-Reply-Wait-Time-In-ms"),
    *("Solace-Time-To-Live-In-ms", "Solace-Timestamp", "Solace-User-Property-JMSXGroupID"),
)
WORDS = (
    *(f"; type={kind}" for kind in ("string", "wchar", "bool", "int8", "uint64", "double")),
    *("; type=bytes", "; type=null", "/TOPIC/", "/QUEUE/", "direct", "FOREVER", "true", "nan"),
    *("2026-03-01T14:30:00Z", "+01:00", "%C3%A9", "%00", "%", '"', " ", "é", "²", "1", "9" * 19),
    *("ID:AMQP_BINARY:", "ID:AMQP_ULONG:", "ID:AMQP_UUID:", "#P2P/QUE/", "$queue/", "..", "AA=="),
)
STAMP = Stamp("0123456789abcdef", 7, 0, 1000, "", "")

_LINE = re.compile(r"[0-9A-Za-z!#$%&'*+.^_`|~-]+:([!-~]([ -~]*[!-~])?)?")
_FOR_CONSUMERS = "MeshMQ-Destination", "MeshMQ-ID", "MeshMQ-Time"


def through_http(header: Header) -> Header:
    """What a client publishes if it sends back the headers that it was given."""
    lines = message_headers.write("a/b", header, STAMP, STAMP.time_ms)
    for name, value in lines:
        assert _LINE.fullmatch(f"{name}:{value}"), (name, value)
    return message_headers.read(line for line in lines if line[0] not in _FOR_CONSUMERS).header


def check_lines(lines: list[tuple[str, str]]) -> None:
    """The headers are refused with a reason, or make a valid message that survives a round trip."""
    try:
        header = message_headers.read(lines).header
        packed = envelope.pack(b"a/b", envelope.encode_header(header), b"")
    except InvalidInput as error:
        assert str(error).encode()
        return
    assert not envelope.faults([packed], 1)
    again = through_http(envelope.header_of(packed))
    for field in ("key", "reply_to", "correlation_id", "application_id", "created_at_ms"):
        assert getattr(again, field) == getattr(header, field), field
    for (name, value), returned in zip(header.properties, again.properties, strict=True):
        if attribute := mapping.attribute_of(name):
            name, value = f"ce_{attribute.lower()}", mapping.value_text(value)
        assert repr(returned) == repr((name, value))  # Unlike ==, it tells 1 from True.
    assert not any("\0" in name + value for name, value in mapping.to_user_properties(header))
    if (text := header.correlation_id) is not None:
        assert mapping.identifier_text(mapping.typed_identifier(text)).endswith(text)
    if header.reply_to is not None:
        response_topic = mapping.to_response_topic(header.reply_to)
        assert mapping.from_mqtt_topic(response_topic) == header.reply_to
        assert (
            mapping.from_amqp_address(mapping.to_amqp_address(header.reply_to)) == header.reply_to
        )
