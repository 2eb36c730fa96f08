"""Reads envelopes' bytes without decoding them. Every message passes through here.

An envelope's head is everything before its body. Consecutive envelopes mostly share a topic, and
often a whole head, so the work on a list is done once for each such run.
"""

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")


def topic_of(envelope: bytes) -> bytes:
    return envelope[3 : 3 + envelope[0]]


def body_start(envelope: bytes) -> int:
    return 3 + envelope[0] + (envelope[1] << 8 | envelope[2])


def end_of_head(envelopes: list[bytes], start: int, head: bytes, size_max: int) -> int:
    """Return the first index from `start` whose envelope has another head, or is too large."""
    for at in range(start, len(envelopes)):
        other = envelopes[at]
        if len(other) > size_max or not other.startswith(head):
            return at
    return len(envelopes)


def uniform_run(envelopes: list[bytes], start: int, end: int) -> tuple[bytes, int]:
    """Return the head at `start`, and where the run with that same head and size ends."""
    first = envelopes[start]
    head, size = first[: body_start(first)], len(first)
    for at in range(start + 1, end):
        other = envelopes[at]
        if len(other) != size or not other.startswith(head):
            return head, at
    return head, end


def by_topic(
    envelopes: list[bytes], look_up: Callable[[bytes], Value], start: int = 0
) -> list[tuple[Value, int, int]]:
    """Return the runs whose topics give equal values: each value, with its start and its end."""
    runs: list[tuple[Value, int, int]] = []
    if start >= len(envelopes):
        return runs
    first = envelopes[start]
    opening, value = first[: 3 + first[0]], look_up(topic_of(first))
    for at in range(start + 1, len(envelopes)):
        envelope = envelopes[at]
        if not envelope.startswith(opening):
            opening, other = envelope[: 3 + envelope[0]], look_up(topic_of(envelope))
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
        other = envelope[3 + envelope[0] : body_start(envelope)]
        if count and other != header:
            runs.append((header, count))
            count = 0
        header, count = other, count + 1
    return [*runs, (header, count)] if count else runs


def count_topics(envelopes: list[bytes], counts: dict[bytes, int]) -> None:
    for topic, start, end in by_topic(envelopes, bytes):
        counts[topic] = counts.get(topic, 0) + end - start


def split_by_size(envelopes: list[bytes], bytes_max: int) -> list[list[bytes]]:
    """Return runs of at most `bytes_max`. An envelope that is larger makes a run of its own."""
    if sum(map(len, envelopes)) <= bytes_max:
        return [envelopes]
    runs = []
    start = size = 0
    for end, envelope in enumerate(envelopes):
        if size + len(envelope) > bytes_max and end > start:
            runs.append(envelopes[start:end])
            start, size = end, 0
        size += len(envelope)
    return [*runs, envelopes[start:]]
