"""What the names in a selector stand for."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from meshmq import envelope
from meshmq.envelope import Header, Stamp


class Candidate:
    """The message under test. Its header is decoded at most once, and only if it is needed."""

    __slots__ = ("_header", "_properties", "offset", "packed", "stamp")

    def __init__(self, stamp: Stamp, offset: int, packed: bytes) -> None:
        self.stamp = stamp
        self.offset = offset
        self.packed = packed
        self._header: Header | None = None
        self._properties: dict[str, Any] | None = None

    def header(self) -> Header:
        if self._header is None:
            self._header = envelope.header_of(self.packed)
        return self._header

    def property(self, name: str) -> Any:
        if self._properties is None:
            self._properties = dict(self.header().properties)
        return self._properties.get(name)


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


def _id(message: Candidate) -> str | None:
    stamp = message.stamp
    return envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal + message.offset)


def _priority(message: Candidate) -> int:
    priority = message.header().priority
    return envelope.PRIORITY_DEFAULT if priority is None else priority


def _group(message: Candidate) -> Any:
    key = message.header().key
    return message.property("JMSXGroupID") if key is None else key


# No bare name can start with "@", so these hide no property.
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
    return Term(Kind.ANY, lambda message: message.property(name))
