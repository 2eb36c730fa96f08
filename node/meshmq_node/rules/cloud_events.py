"""Recognises CloudEvents, and writes them as the members of a JSON batch."""

import base64
import contextlib
import re

import msgspec

from meshmq.envelope import Header, PropertyValue
from meshmq.errors import InvalidInput
from meshmq.templates.events import Event
from meshmq_node.base import mapping

BATCH_TYPE = "application/cloudevents-batch+json"

_REQUIRED = "specversion", "id", "source", "type"
_ALWAYS_TEXT = *_REQUIRED, "subject", "time", "dataschema"
_INTEGERS = range(-(2**31), 2**31)
_JSON_TYPE = re.compile(r".*[/+]json")
_TEXT_TYPE = re.compile(r'(text/[^;]*|[^;]*[/+]xml) *(; *charset="?utf-8"?)?', re.IGNORECASE)


class _Structured(msgspec.Struct):
    specversion: str
    id: str
    source: str
    type: str


_decode_structured = msgspec.json.Decoder(_Structured).decode


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def version_of(body: bytes) -> str:
    """Return the specversion if this JSON is a CloudEvent, and otherwise an empty string.

    The content type is ignored, because MQTT 3.1.1 has none and many senders label a CloudEvent as
    plain JSON.
    """
    if b'"specversion"' in body:
        with contextlib.suppress(msgspec.DecodeError):
            return _decode_structured(body).specversion
    return ""


def from_binary_mode(event: Event) -> dict[str, object] | None:
    """Return the JSON form of a CloudEvent whose attributes are in the message's properties.

    Returns None for any other message. Raises InvalidInput.
    """
    header = event.header()
    if len(header.properties) < len(_REQUIRED) or header.content_encoding:
        return None
    members = _attributes(header)
    if not all(map(members.get, _REQUIRED)):
        return None
    if media_type(header.content_type).startswith("application/cloudevents"):
        return None  # The event is in structured mode, and the properties are only copies.
    if header.content_type:
        members["datacontenttype"] = header.content_type
    return members | _data(event, header) if event.body() else members


def _attributes(header: Header) -> dict[str, object]:
    attributes: dict[str, object] = {}
    for name, value in header.properties:
        attribute = (mapping.attribute_of(name) or "").lower()
        if attribute not in ("", "data", "data_base64") and value is not None:
            attributes[attribute] = _in_json(attribute, value)
    return attributes


def _in_json(attribute: str, value: PropertyValue) -> object:
    if isinstance(value, int) and value in _INTEGERS and attribute not in _ALWAYS_TEXT:
        return value
    return mapping.value_text(value)


def _data(event: Event, header: Header) -> dict[str, object]:
    content_type = header.content_type
    if not content_type or _JSON_TYPE.fullmatch(media_type(content_type)):
        try:
            event.document()
            # The original text is used, so that numbers keep every digit.
            return {"data": msgspec.Raw(event.text())}
        except InvalidInput:
            if content_type:
                raise
    elif _TEXT_TYPE.fullmatch(content_type):
        with contextlib.suppress(UnicodeError):
            return {"data": event.body().decode()}
    return {"data_base64": base64.b64encode(event.body()).decode()}
