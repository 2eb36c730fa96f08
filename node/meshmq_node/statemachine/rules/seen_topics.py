"""Keeps a tenant's catalogue of the topics that it has seen lately."""

from itertools import islice
from typing import Final

SEEN_TOPICS_MAX: Final = 2000


def is_listed(topic: bytes) -> bool:
    """Return whether a topic may be shown. A reply address is secret, and a queue is no event."""
    return not topic.startswith((b"#P2P/", b"$reply/"))


def record(
    seen: dict[bytes, tuple[int, int]], counts: list[tuple[bytes, int]], now_ms: int
) -> None:
    """Add to each topic's count, and move it to the end. The earliest topics are evicted."""
    for topic, count in counts:
        if is_listed(topic):
            seen[topic] = (seen.pop(topic)[0] if topic in seen else 0) + count, now_ms
    if len(seen) > SEEN_TOPICS_MAX:
        # A tenth goes at a time, so that a stream of new topics does not pay for this with each.
        for topic in list(islice(seen, len(seen) - SEEN_TOPICS_MAX * 9 // 10)):
            del seen[topic]
