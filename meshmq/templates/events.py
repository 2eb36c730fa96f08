"""A message as templates and rules see it. Each part is decoded once, and only if it is needed."""

from typing import Any

from meshmq import envelope
from meshmq.envelope import Header, Stamp
from meshmq.properties import PropertyIndex
from meshmq.templates.bodies import as_utf8, read_json

_UNREAD: Any = object()


class Event:
    __slots__ = ("_document", "_header", "_properties", "offset", "packed", "record", "stamp")

    def __init__(self, stamp: Stamp, offset: int, packed: bytes) -> None:
        """`offset` is the message's place in the run of messages that share the stamp."""
        self.stamp = stamp
        self.offset = offset
        self.packed = packed
        self.record = _UNREAD  # The record that a rule's lookup fetched, if any.
        self._header: Header | None = None
        self._properties: PropertyIndex | None = None
        self._document = _UNREAD

    def id(self) -> str | None:
        stamp = self.stamp
        return envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal + self.offset)

    def topic(self) -> str:
        return envelope.topic_of(self.packed).decode()

    def header(self) -> Header:
        if self._header is None:
            self._header = envelope.header_of(self.packed)
        return self._header

    def properties(self) -> PropertyIndex:
        if self._properties is None:
            self._properties = PropertyIndex(self.header())
        return self._properties

    def body(self) -> bytes:
        return self.packed[envelope.body_start(self.packed) :]

    def text(self) -> bytes:
        """The body in UTF-8. Raises InvalidInput."""
        return as_utf8(self.body(), self.header().content_type)

    def document(self) -> Any:
        """The body's JSON. Raises InvalidInput."""
        if self._document is _UNREAD:
            self._document = read_json(self.text())
        return self._document

    def payload(self) -> Any:
        """The record if one was fetched, or else the body's JSON. Raises InvalidInput."""
        return self.document() if self.record is _UNREAD else self.record
