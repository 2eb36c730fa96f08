"""Maps a message's header to HTTP headers, and back. No I/O."""

import re
from collections.abc import Iterable
from typing import Final

from meshmq import envelope, topics, units, wire
from meshmq.envelope import Header, PropertyValue, Stamp
from meshmq.errors import InvalidInput, Problem, nearest, quoted
from meshmq.properties import typed_text_marks
from meshmq_node.base import mapping
from meshmq_node.transport.http import header_values
from meshmq_node.transport.http.header_values import refusal

REPLY_WAIT_MS_MAX = 86_400_000
IDEMPOTENCY_KEY_CHARACTERS_MAX = 255

_PROPERTY_PREFIX: Final = "Solace-User-Property-"
_LOWER_PROPERTY_PREFIX: Final = _PROPERTY_PREFIX.lower()
_ATTRIBUTE_PREFIX: Final = "ce-"
_KEY_PROPERTY = "JMSXGroupID"
_TRACE_CONTEXT: Final = "traceparent", "tracestate"  # The W3C's headers, kept as properties.
_PLAIN = re.compile(r"[!-~]([ -~]*[!-~])?")
_DESTINATION = re.compile(r"/(topic|queue)/(.*)", re.IGNORECASE | re.ASCII | re.DOTALL)
_UNSAFE_IN_PATH = re.compile(r"[^0-9A-Za-z/._~!$&'()*+,=:@-]+")
_PERSISTENT_BY_MODE: Final = {"persistent": True, "non-persistent": True, "direct": False}
_KNOWN: Final = {
    name.lower(): name
    for name in (
        "Content-Encoding",
        "Content-Type",
        "Idempotency-Key",
        "MeshMQ-Delay-In-ms",
        "MeshMQ-Deliver-At",
        "MeshMQ-Key",
        "Solace-Client-Description",
        "Solace-Client-Name",
        "Solace-Correlation-ID",
        "Solace-Delivery-Mode",
        "Solace-DMQ-Eligible",
        "Solace-Message-ID",
        "Solace-Priority",
        "Solace-Reply-To-Destination",
        "Solace-Reply-Wait-Time-In-ms",
        "Solace-Time-To-Live-In-ms",
        "Solace-Timestamp",
    )
}
_EXCLUSIVE: Final = (
    ("Solace-Reply-Wait-Time-In-ms", "Solace-Reply-To-Destination"),
    ("Solace-Reply-Wait-Time-In-ms", "Idempotency-Key"),  # A repeat could not get the reply.
    ("MeshMQ-Delay-In-ms", "MeshMQ-Deliver-At"),
)


class PublishOptions:
    """What the headers of a POST ask for."""

    def __init__(self, header: Header, fields: "_Fields") -> None:
        self.header = header
        self.is_persistent = _is_persistent(fields)
        self.idempotency_key = _idempotency_key(fields, self.is_persistent)
        self.reply_wait_ms = _reply_wait_ms(fields)
        self.client_id = _client_id(fields)


class _Fields:
    """The known headers of a request, by their usual spelling."""

    def __init__(self, written: dict[str, str]) -> None:
        self.written = written

    def text(self, name: str) -> str | None:
        text = self.written.get(name)
        return None if text is None else header_values.read_text(name, text)

    def verbatim(self, name: str) -> str | None:
        """Read a header whose syntax is HTTP's own, and which therefore has no %XX escapes."""
        text = self.written.get(name)
        return None if text is None else header_values.read_text(name, text.replace("%", "%25"))

    def number(self, name: str, most: int = envelope.TIME_MS_MAX) -> int | None:
        text = self.written.get(name)
        return None if text is None else mapping.whole_number(name, text, most)


def read(lines: Iterable[tuple[str, str]]) -> PublishOptions:
    """Raises InvalidInput."""
    fields, properties, marks = _classify(lines)
    for one, other in _EXCLUSIVE:
        if one in fields.written and other in fields.written:
            raise refusal(one, f"cannot go with {other}", "Leave one out.")
    if (is_eligible := fields.written.get("Solace-DMQ-Eligible")) is not None:
        header_values.read_boolean("Solace-DMQ-Eligible", is_eligible)
    header = Header(
        tuple(properties),
        key=_key(fields, properties),
        reply_to=_reply_to(fields),
        correlation_id=fields.text("Solace-Correlation-ID"),
        content_type=fields.verbatim("Content-Type"),
        priority=fields.number("Solace-Priority", envelope.PRIORITY_MAX),
        due_at_ms=_due_at_ms(fields),
        source_protocol="rest",
        delay_ms=fields.number("MeshMQ-Delay-In-ms") or None,
        ttl_ms=fields.number("Solace-Time-To-Live-In-ms") or None,
        application_id=fields.text("Solace-Message-ID"),
        created_at_ms=fields.number("Solace-Timestamp"),
        content_encoding=fields.verbatim("Content-Encoding"),
        source_data=marks,
    )
    return PublishOptions(header, fields)


def _classify(
    lines: Iterable[tuple[str, str]],
) -> tuple[_Fields, list[tuple[str, PropertyValue]], bytes]:
    """Split headers into known fields, properties, and marks for those explicitly typed as text."""
    fields: dict[str, str] = {}
    properties: list[tuple[str, PropertyValue]] = []
    is_typed_text: list[bool] = []
    context: dict[str, list[str]] = {}
    for name, written in lines:
        lower, written = name.lower(), written.strip(" \t")
        if known := _KNOWN.get(lower):
            if known == "Content-Encoding" and known in fields:
                # HTTP lets a sender split a list over several lines.
                fields[known] += f", {written}"
            elif fields.setdefault(known, written) != written:
                raise refusal(known, "is given twice, with different values", "Leave one out.")
        elif lower.startswith(_LOWER_PROPERTY_PREFIX):
            own_name = header_values.read_text(name, name[len(_PROPERTY_PREFIX) :])
            value = header_values.read_property(name, written)
            properties.append((own_name, value))
            is_typed_text.append(isinstance(value, str) and header_values.is_typed(written))
        elif lower.startswith(_ATTRIBUTE_PREFIX):
            attribute = header_values.read_text(name, lower.removeprefix(_ATTRIBUTE_PREFIX))
            value = header_values.read_attribute(name, written)
            properties.append((mapping.ATTRIBUTE_PREFIX + attribute, value))
            is_typed_text.append(False)
        elif lower in _TRACE_CONTEXT and written:
            context.setdefault(lower, []).append(written)
        elif lower.startswith(("solace-", "meshmq-")):
            # Ignoring it would let a publisher rely on something that does not happen.
            message = f"The header {quoted(name)} is not supported. The message was stored nowhere."
            remedy = f"Did you mean {_KNOWN[nearest(name, _KNOWN)]}?"
            raise InvalidInput(Problem("unsupported-header", message, remedy))
    properties += _trace_context(context, properties)
    return _Fields(fields), properties, typed_text_marks(is_typed_text)


def _trace_context(
    context: dict[str, list[str]], properties: list[tuple[str, PropertyValue]]
) -> list[tuple[str, PropertyValue]]:
    """Return the W3C trace headers as properties.

    A proxy may have added them. So the publisher's own properties take precedence, and a malformed
    value is dropped instead of causing the message to be refused.
    """
    if len(context.get("traceparent", ())) != 1 or any(
        name in _TRACE_CONTEXT for name, _ in properties
    ):
        return []
    joined = {name: ",".join(lines) for name, lines in context.items()}
    kept = {name: text for name, text in joined.items() if _PLAIN.fullmatch(text)}
    return list(kept.items()) if "traceparent" in kept else []


def _key(fields: _Fields, properties: list[tuple[str, PropertyValue]]) -> str | None:
    key = fields.text("MeshMQ-Key")
    for name, value in reversed(properties):
        if key is None and name.lower() == _KEY_PROPERTY.lower():  # Proxies change a name's case.
            key = mapping.value_text(value)
    return key


def _reply_to(fields: _Fields) -> str | None:
    name = "Solace-Reply-To-Destination"
    if (path := fields.text(name)) is None:
        return None
    if not (found := _DESTINATION.fullmatch(path)):
        raise refusal(name, f"is {quoted(path)}", "Write /TOPIC/<topic> or /QUEUE/<name>.")
    try:
        return topic_at(*found.groups())
    except InvalidInput as error:
        raise refusal(name, "names no destination", error.problem.message) from None


def topic_at(kind: str, name: str) -> str:
    """The topic for /TOPIC/<name> or /QUEUE/<name>. Raises InvalidInput."""
    topic = topics.queue_topic(name) if kind.lower() == "queue" else name
    topics.encode_topic(topic)
    if topic.startswith(topics.QUEUE_PREFIX):
        topics.check_queue_name(topic.removeprefix(topics.QUEUE_PREFIX))
    return topic


def path_of(topic: str) -> str:
    """Return the path to which a client would POST to publish on a topic."""
    name = topic.removeprefix(topics.QUEUE_PREFIX)
    path = mapping.escape(name, _UNSAFE_IN_PATH)
    if {".", ".."} & set(name.split("/")):
        path = path.replace("/", "%2F")  # Otherwise HTTP clients would normalize those levels away.
    return f"/TOPIC/{path}" if name == topic else f"/QUEUE/{path}"


def _due_at_ms(fields: _Fields) -> int | None:
    name = "MeshMQ-Deliver-At"
    if (text := fields.written.get(name)) is None or text.isdigit():
        return fields.number(name)
    try:
        time_ms = units.parse_time_ms(text, local=False)
    except ValueError as error:
        raise refusal(name, f"is {quoted(text)}", str(error)) from None
    if time_ms > envelope.TIME_MS_MAX:
        raise refusal(name, "is too far ahead")
    return max(time_ms, 0)


def _is_persistent(fields: _Fields) -> bool:
    mode = fields.written.get("Solace-Delivery-Mode", "persistent")
    if mode.lower() not in _PERSISTENT_BY_MODE:
        raise refusal("Solace-Delivery-Mode", f"is {quoted(mode)}", "Use persistent or direct.")
    return _PERSISTENT_BY_MODE[mode.lower()]


def _reply_wait_ms(fields: _Fields) -> int | None:
    name = "Solace-Reply-Wait-Time-In-ms"
    if fields.written.get(name, "").lower() == "forever":
        return REPLY_WAIT_MS_MAX
    if (wait_ms := fields.number(name, REPLY_WAIT_MS_MAX)) == 0:
        raise refusal(name, "is 0", "Leave it out, or give the reply time to come.")
    return wait_ms


def _idempotency_key(fields: _Fields, is_persistent: bool) -> str | None:
    name, most = "Idempotency-Key", IDEMPOTENCY_KEY_CHARACTERS_MAX
    if (key := fields.verbatim(name)) is None:
        return None
    if len(key) > 1 and key[0] == key[-1] == '"':
        key = key[1:-1]
    if not 0 < len(key) <= most:
        raise refusal(name, f"has {len(key)} characters", f"Use 1 to {most}, such as a UUID.")
    if not is_persistent:
        raise refusal(name, "cannot go with a direct message", "Make it persistent.")
    return key


def _client_id(fields: _Fields) -> str | None:
    name, most = "Solace-Client-Name", wire.NAME_CHARACTERS_MAX
    client_id = fields.text(name)
    if client_id and (len(client_id) > most or not client_id.isprintable()):
        raise refusal(name, f"must be at most {most} printable characters")
    return client_id or None


def write(topic: str, header: Header, stamp: Stamp, now_ms: int) -> list[tuple[str, str]]:
    """The headers for a consumer. Whatever the message holds, each is printable ASCII."""
    content_type = header.content_type or ("text/plain; charset=utf-8" if header.is_text else None)
    verbatim = {"Content-Type": content_type, "Content-Encoding": header.content_encoding}
    plain = {
        "MeshMQ-ID": envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal),
        "MeshMQ-Time": units.format_time(stamp.time_ms),
        "MeshMQ-Key": header.key,
        "Solace-Delivery-Mode": "Persistent" if stamp.index else "Direct",
        "Solace-Message-ID": header.application_id,
        "Solace-Correlation-ID": header.correlation_id,
        "Solace-Timestamp": header.created_at_ms,
        "Solace-Priority": header.priority,
        "Solace-Time-To-Live-In-ms": mapping.remaining_ms(header, stamp.time_ms, now_ms),
    }
    lines = [("MeshMQ-Destination", path_of(topic))]
    lines += [(name, mapping.ascii_text(text).strip()) for name, text in verbatim.items() if text]
    lines += [
        (name, header_values.write_text(str(value)))
        for name, value in plain.items()
        if value is not None
    ]
    if header.reply_to is not None:
        lines.append(("Solace-Reply-To-Destination", path_of(header.reply_to)))
    for name, value in header.properties:
        if attribute := mapping.attribute_of(name):
            lines.append((_ATTRIBUTE_PREFIX + attribute, header_values.write_attribute(value)))
        else:
            lines.append(
                (
                    _PROPERTY_PREFIX + header_values.write_name(name),
                    header_values.write_property(value),
                )
            )
    context = {name: value for name, value in header.properties if name in _TRACE_CONTEXT}
    return lines + [
        (name, value)
        for name, value in context.items()
        if isinstance(value, str) and _PLAIN.fullmatch(value)
    ]
