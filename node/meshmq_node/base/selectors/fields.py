"""What the names in a selector stand for."""

import re
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from meshmq import envelope
from meshmq.envelope import Header, Stamp
from meshmq.properties import PropertyIndex

_LITERAL_CHARACTERS_MAX = 100
_INTEGER = re.compile(r"[+-]?[0-9]+")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_BOOLEANS = {b"true": True, b"false": False}


class Candidate:
    """The message under test. Its header is decoded at most once, and only if it is needed."""

    __slots__ = ("_coerced", "_header", "_index", "_is_strict", "offset", "packed", "stamp")

    def __init__(self, stamp: Stamp, offset: int, packed: bytes, is_strict: bool = False) -> None:
        """If `is_strict`, as at site version 1, text is only text, and names match exactly."""
        self.stamp = stamp
        self.offset = offset
        self.packed = packed
        self._is_strict = is_strict
        self._header: Header | None = None
        self._index: PropertyIndex | None = None
        self._coerced: dict[str, Any] = {}

    def header(self) -> Header:
        if self._header is None:
            self._header = envelope.header_of(self.packed)
        return self._header

    def property(self, name: str) -> Any:
        return self._properties().get(name)

    def coerced(self, name: str) -> Any:
        """Like `property`, but untyped text gives the number or the boolean that it spells."""
        if name not in self._coerced:
            value = self.property(name)
            is_untyped = type(value) is str and self._properties().is_untyped(name)
            self._coerced[name] = _literal(value) if is_untyped else value
        return self._coerced[name]

    def _properties(self) -> PropertyIndex:
        if self._index is None:
            header = self.header()
            self._index = PropertyIndex(Header(header.properties) if self._is_strict else header)
        return self._index


def _literal(text: str) -> str | int | float | bool:
    """Convert text to the number or boolean that it spells. "008" is decimal, and never octal."""
    if len(text) > _LITERAL_CHARACTERS_MAX:
        return text
    if _INTEGER.fullmatch(text) and -(2**63) <= (whole := int(text)) < 2**64:
        return whole
    if _DECIMAL.fullmatch(text):
        return float(text)
    return _BOOLEANS.get(text.encode().lower(), text)


Evaluate = Callable[[Candidate], Any]  # None is SQL's NULL, and also its "unknown".


class Kind(Enum):
    TEXT = "text"
    NUMBER = "a number"
    TRUTH = "a condition"
    ANY = "a property"


class Term(NamedTuple):
    """A part of a selector, with what is known of its type before there is a message."""

    kind: Kind
    evaluate: Evaluate
    coerce: Evaluate | None = None  # Only a property can be coerced.

    @property
    def coerced(self) -> Evaluate:
        """The evaluator to use where a number or a condition is needed."""
        return self.coerce or self.evaluate


def _id(message: Candidate) -> str | None:
    stamp = message.stamp
    return envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal + message.offset)


def _priority(message: Candidate) -> int:
    priority = message.header().priority
    return envelope.PRIORITY_DEFAULT if priority is None else priority


def _group(message: Candidate) -> Any:
    key = message.header().key
    return message.property("JMSXGroupID") if key is None else key


# A property's unquoted name cannot start with "@", so these names hide no property.
OWN_HEADERS = {
    "@id": Term(Kind.TEXT, _id),
    "@topic": Term(Kind.TEXT, lambda message: envelope.topic_of(message.packed).decode()),
    "@key": Term(Kind.TEXT, lambda message: message.header().key),
    "@priority": Term(Kind.NUMBER, _priority),
    "@time": Term(Kind.NUMBER, lambda message: message.stamp.time_ms),
    "@user": Term(Kind.TEXT, lambda message: message.stamp.user or None),
    "@client_id": Term(Kind.TEXT, lambda message: message.stamp.client_id or None),
    "@content_type": Term(Kind.TEXT, lambda message: message.header().content_type),
    "@correlation_id": Term(Kind.TEXT, lambda message: message.header().correlation_id),
    "@reply_to": Term(Kind.TEXT, lambda message: message.header().reply_to),
}
# An envelope has no field for JMSType, so that name is the property, like any other.
HEADERS = OWN_HEADERS | {
    "JMSMessageID": Term(Kind.TEXT, lambda each: each.header().application_id or _id(each)),
    "JMSCorrelationID": OWN_HEADERS["@correlation_id"],
    "JMSPriority": OWN_HEADERS["@priority"],
    "JMSTimestamp": OWN_HEADERS["@time"],
    "JMSExpiration": Term(
        Kind.NUMBER, lambda message: envelope.expiry_ms(message.header(), message.stamp.time_ms)
    ),
    "JMSDeliveryMode": Term(
        Kind.TEXT, lambda message: "PERSISTENT" if message.stamp.index else "NON_PERSISTENT"
    ),
    "JMSXGroupID": Term(Kind.ANY, _group),
    "JMSXUserID": OWN_HEADERS["@user"],
}


def property_named(name: str) -> Term:
    return Term(Kind.ANY, lambda each: each.property(name), lambda each: each.coerced(name))
