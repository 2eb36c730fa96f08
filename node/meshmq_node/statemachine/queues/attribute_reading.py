"""Reads messages' delivery attributes from their headers."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Final

import msgspec
from msgspec.structs import replace

from meshmq import envelope
from meshmq.envelope import HIGH_PRIORITY_MAX, PRIORITY_DEFAULT
from meshmq.envelope_bytes import body_start, headers
from meshmq_node.statemachine.queues.delivery_attributes import (
    NO_ATTRIBUTES,
    DeliveryAttributes,
    HeaderFields,
    HighPriority,
)
from meshmq_node.statemachine.queues.queue import Queue

_decode_high: Final = msgspec.msgpack.Decoder(HighPriority).decode
_NO_FIELDS: Final = HeaderFields()
_decode: Final = msgspec.msgpack.Decoder(HeaderFields).decode


def any_in(envelopes: list[bytes]) -> bool:
    """Whether any of the messages has something that `read` looks for."""
    return any(each and _decode(each) != _NO_FIELDS for each, _ in headers(envelopes))


def read(
    envelopes: list[bytes], stamp_ms: int, *, keys: bool, expiry: bool = True
) -> DeliveryAttributes:
    """Return the messages' attributes.

    `expiry` is false for messages that an operator brings back, which would only expire again.
    """
    runs = [(_decode(each) if each else _NO_FIELDS, count) for each, count in headers(envelopes)]
    if all(each == _NO_FIELDS for each, _ in runs):
        return NO_ATTRIBUTES
    attributes = [each for each, count in runs for _ in range(count)]
    digests = [0 if each.key is None else _digest(each.key) for each in attributes] if keys else []
    priorities = [
        0 if each.priority is None else each.priority - PRIORITY_DEFAULT for each in attributes
    ]
    if not any(
        each.delay_ms or each.due_at_ms or each.ttl_ms or each.expires_at_ms for each in attributes
    ):
        return DeliveryAttributes(_unless_zero(digests), _unless_zero(priorities))
    due = [envelope.due_ms(each, stamp_ms) for each in attributes]
    ends = [envelope.expiry_ms(each, stamp_ms) for each in attributes] if expiry else []
    return DeliveryAttributes(*map(_unless_zero, (digests, priorities, due, ends)))


def needs_framing(queues: Sequence[Queue]) -> bool:
    """Whether even messages with no header have attributes that one of these queues needs."""
    for queue in queues:  # noqa: SIM110  This runs for every run, and a generator costs more.
        if queue.settings.max_waiting_bytes is not None:
            return True
    return False


def completed(
    attributes: DeliveryAttributes, envelopes: list[bytes], queues: Sequence[Queue]
) -> DeliveryAttributes:
    """Add what `read` leaves out, if one of these queues needs it."""
    if attributes is not NO_ATTRIBUTES and any(each.settings.max_priority for each in queues):
        ranks: list[int] = []
        for header, count in headers(envelopes):
            ranks += [_rank(header)] * count
        attributes = replace(attributes, ranks=_unless_zero(ranks))
    if needs_framing(queues):
        attributes = replace(attributes, framing_bytes=[body_start(each) for each in envelopes])
    return attributes


def _rank(header: bytes) -> int:
    if not header or (priority := _decode(header).priority) is None:
        return 0
    try:
        return max(priority, min(_decode_high(header).value, HIGH_PRIORITY_MAX))
    except msgspec.ValidationError:
        return priority


def _digest(key: str) -> int:
    """Hash a key, as keys may be long.

    Among a million keys, the chance that two share a digest is about one in 18 million.
    """
    return int.from_bytes(blake2b(key.encode(), digest_size=8).digest(), "little") | 1


def _unless_zero(numbers: list[int]) -> list[int]:
    return numbers if any(numbers) else []
