"""Reads what a queue needs from messages' headers: keys, priorities, due times and expiry."""

from functools import lru_cache
from hashlib import blake2b

import msgspec
from msgspec import Struct, field

from meshmq import envelope
from meshmq.envelope import PRIORITY_DEFAULT
from meshmq.envelope_bytes import headers


class DeliveryAttributes(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Each list has one number for each message, or is empty if all would be 0."""

    keys: list[int] = []
    priorities: list[int] = []  # Each priority minus the default priority.
    due_ms: list[int] = []
    expiry_ms: list[int] = []

    def cut(self, start: int, end: int) -> "DeliveryAttributes":
        if self is NO_ATTRIBUTES:
            return self
        part = slice(start, end)
        return DeliveryAttributes(
            self.keys[part], self.priorities[part], self.due_ms[part], self.expiry_ms[part]
        )


class _HeaderFields(Struct, gc=False):
    """The part of a Header that matters here. Decoding it skips the properties."""

    key: str | None = field(default=None, name="k")
    priority: int | None = field(default=None, name="y")
    expires_at_ms: int | None = field(default=None, name="x")
    due_at_ms: int | None = field(default=None, name="d")
    delay_ms: int | None = field(default=None, name="w")
    ttl_ms: int | None = field(default=None, name="l")


NO_ATTRIBUTES = DeliveryAttributes()
_CACHED_BYTES_MAX = 256
_NO_FIELDS = _HeaderFields()
_decode = msgspec.msgpack.Decoder(_HeaderFields).decode


def has_attributes(header: bytes) -> bool:
    """Whether an encoded header has anything that `read` looks for."""
    return (_decodes_to_any_once if len(header) <= _CACHED_BYTES_MAX else _decodes_to_any)(header)


def _decodes_to_any(header: bytes) -> bool:
    return bool(header) and _decode(header) != _NO_FIELDS


_decodes_to_any_once = lru_cache(1024)(_decodes_to_any)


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


def _digest(key: str) -> int:
    """Hash a key, as keys may be long.

    Among a million keys, the chance that two share a digest is about one in 18 million.
    """
    return int.from_bytes(blake2b(key.encode(), digest_size=8).digest(), "little") | 1


def _unless_zero(numbers: list[int]) -> list[int]:
    return numbers if any(numbers) else []
