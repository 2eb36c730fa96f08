"""Remembers the messages that were accepted under a key, so that a retry stores nothing twice."""

import struct
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

from meshmq.errors import Problem

KEYS_MAX = 200_000
KEPT_MS_MAX = 24 * 60 * 60 * 1000
KEPT_MS_MIN = 60_000  # Rather than forget a younger key, the site refuses a new one.

_KEY_BYTES = 16
_RECORD = struct.Struct(f"!{_KEY_BYTES}s8sQQIII")
# More than one, so that old keys drain away, but few, so that no entry is slow.
_FORGOTTEN_PER_KEY = 2

TOO_MANY = Problem(
    "overloaded",
    f"The site has been given {KEYS_MAX:,} idempotency keys within {KEPT_MS_MIN // 1000} s, and "
    "can remember no more. The message was stored nowhere.",
    "Try again in a moment.",
)


class Accepted(NamedTuple):
    key: bytes
    fingerprint: bytes
    time_ms: int
    entry: int
    ordinal: int
    queues: int
    sites: int


def scoped(key: bytes, first_index: int) -> bytes:
    """Tie a key to the tenant that the entry `first_index` created.

    The keys of a deleted tenant with the same name then never match, and expire by age.
    """
    return blake2b(key, digest_size=_KEY_BYTES, salt=first_index.to_bytes(8)).digest()


def reused(message_id: str | None) -> Problem:
    return Problem(
        "idempotency-key-reused",
        f"This Idempotency-Key belongs to the message {message_id}, whose destination or body "
        "differs. The new message was stored nowhere.",
        "Give each message a key of its own.",
    )


class AcceptedKeys:
    """The keys of accepted messages. Times are on the producers' clock, which cannot leap ahead."""

    def __init__(self, records: Iterable[bytes] = ()) -> None:
        self._records = OrderedDict((each[:_KEY_BYTES], each) for each in records)  # Oldest first.

    def capture(self) -> list[bytes]:
        return list(self._records.values())

    def find(self, key: bytes, clock_ms: int) -> Accepted | None:
        if (record := self._records.get(key)) is None:
            return None
        accepted = Accepted(*_RECORD.unpack(record))
        if clock_ms - accepted.time_ms < KEPT_MS_MAX:
            return accepted
        del self._records[key]
        return None

    def fingerprint_of(self, key: bytes) -> bytes | None:
        """Unlike `find`, this changes nothing, and so may be called outside the log."""
        record = self._records.get(key)
        return record and Accepted(*_RECORD.unpack(record)).fingerprint

    def has_room(self, clock_ms: int) -> bool:
        return len(self._records) < KEYS_MAX or self._oldest_age_ms(clock_ms) >= KEPT_MS_MIN

    def add(self, accepted: Accepted) -> None:
        self._records[accepted.key] = _RECORD.pack(*accepted)
        for _ in range(_FORGOTTEN_PER_KEY):
            is_outdated = self._oldest_age_ms(accepted.time_ms) >= KEPT_MS_MAX
            if is_outdated or len(self._records) > KEYS_MAX:
                self._records.popitem(last=False)

    def forget_exports_after(self, index: int) -> None:
        """Forget the keys of messages for other sites from later entries, so a retry is stored."""
        for key, record in list(self._records.items()):
            accepted = Accepted(*_RECORD.unpack(record))
            if accepted.sites and accepted.entry > index:
                del self._records[key]

    def _oldest_age_ms(self, clock_ms: int) -> int:
        return clock_ms - Accepted(*_RECORD.unpack(next(iter(self._records.values())))).time_ms
