"""Reads envelopes' bytes without decoding them. Every message passes through here.

An envelope's head is everything before its body. Consecutive envelopes often share a header, and
sometimes a whole head, and then the work on it is done only once.
"""

from collections.abc import Callable
from typing import Final, TypeVar

from meshmq import topics

Value = TypeVar("Value")

BYTES: Final = [bytes([each]) for each in range(256)]  # Indexing this is faster than making one.

_HASH: Final = 35
_TOPIC_BYTES_MAX: Final = topics.TOPIC_BYTES_MAX
_LEVELS_MAX: Final = topics.TOPIC_LEVELS_MAX


def topic_of(envelope: bytes) -> bytes:
    return envelope[3 : 3 + envelope[0]]


def body_start(envelope: bytes) -> int:
    return 3 + envelope[0] + (envelope[1] << 8 | envelope[2])


def header_bytes_of(envelope: bytes) -> bytes:
    return envelope[3 + envelope[0] : body_start(envelope)]


def pack_head(topic: bytes, header: bytes) -> bytes:
    size = len(header)
    return b"".join([BYTES[len(topic)], BYTES[size >> 8], BYTES[size & 0xFF], topic, header])


def size_of(envelopes: list[bytes]) -> int:
    size = 0
    for envelope in envelopes:
        size += len(envelope)
    return size


def end_of_head(envelopes: list[bytes], start: int, end: int) -> int:
    """Return the first index after `start` whose envelope has another head, or else `end`."""
    if start + 1 < end:
        head = envelopes[start][: body_start(envelopes[start])]
        for at in range(start + 1, end):
            if not envelopes[at].startswith(head):
                return at
    return end


def first_doubtful(
    envelopes: list[bytes], start: int, body_bytes_max: int, is_valid: Callable[[bytes], bool]
) -> int:
    """Return the first index from `start` whose envelope is not plainly valid, or else the end.

    `is_valid` judges a header.
    """
    head = header = b""
    for at in range(start, len(envelopes)):
        envelope = envelopes[at]
        if not (head and envelope.startswith(head)):
            if len(envelope) < 3 or len(envelope) < body_start(envelope):
                return at
            if not _is_valid_topic(topic_of(envelope)):
                return at
            if (other := header_bytes_of(envelope)) != header and not is_valid(other):
                return at
            head, header = envelope[: body_start(envelope)], other
        if len(envelope) - len(head) > body_bytes_max:
            return at
    return len(envelopes)


def is_within_limits(topic: bytes) -> bool:
    # A short topic cannot have too many levels, so only a long one's are counted.
    return 0 < len(topic) < _LEVELS_MAX or (
        0 < len(topic) <= _TOPIC_BYTES_MAX and topic.count(b"/") < _LEVELS_MAX
    )


def _is_valid_topic(topic: bytes) -> bool:
    try:
        return is_within_limits(topic) and "\0" not in topic.decode()
    except UnicodeError:
        return False


def any_addressed(envelopes: list[bytes]) -> bool:
    """Whether any topic starts with "#", as those do that name a queue or a reply address."""
    return any(envelope[3] == _HASH for envelope in envelopes)


def by_topic(
    envelopes: list[bytes], look_up: Callable[[str], Value], start: int = 0
) -> list[tuple[Value, int, int]]:
    """Return the runs whose topics give equal values: each value, with its start and its end."""
    runs: list[tuple[Value, int, int]] = []
    if start >= len(envelopes):
        return runs
    first = envelopes[start]
    opening, value = first[: 3 + first[0]], look_up(topic_of(first).decode())
    for at in range(start + 1, len(envelopes)):
        envelope = envelopes[at]
        if not envelope.startswith(opening):
            opening, other = envelope[: 3 + envelope[0]], look_up(topic_of(envelope).decode())
            if other is not value and other != value:
                runs.append((value, start, at))
                value, start = other, at
    runs.append((value, start, len(envelopes)))
    return runs


def headers(envelopes: list[bytes]) -> list[tuple[bytes, int]]:
    """Return the encoded headers in order, each with how many envelopes in a row have it."""
    runs = []
    header, count = b"", 0
    for envelope in envelopes:
        other = header_bytes_of(envelope)
        if count and other != header:
            runs.append((header, count))
            count = 0
        header, count = other, count + 1
    return [*runs, (header, count)] if count else runs


def count_topics(envelopes: list[bytes], counts: dict[bytes, int]) -> None:
    topic, count = b"", 0
    for envelope in envelopes:
        if (other := topic_of(envelope)) != topic:
            if count:
                counts[topic] = counts.get(topic, 0) + count
            topic, count = other, 0
        count += 1
    if count:
        counts[topic] = counts.get(topic, 0) + count


def split_by_size(envelopes: list[bytes], bytes_max: int) -> list[list[bytes]]:
    """Return runs of at most `bytes_max`. An envelope that is larger makes a run of its own."""
    if size_of(envelopes) <= bytes_max:
        return [envelopes]
    runs = []
    start = size = 0
    for end, envelope in enumerate(envelopes):
        if size + len(envelope) > bytes_max and end > start:
            runs.append(envelopes[start:end])
            start, size = end, 0
        size += len(envelope)
    return [*runs, envelopes[start:]]
